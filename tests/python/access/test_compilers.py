"""The ops are never dropped or moved. tests/consumer covers a saved module in a C++ host."""

import pytest
import torch

import tms
from machine import HAS_GPU, MIB
from tensors import tagged


def test_torchscript_runs_ops_whose_results_are_unused():
    tensor = tagged(torch.ones(MIB), "cpu", backup="host")
    unit = torch.jit.CompilationUnit("""
def cycle(x: Tensor) -> Tuple[Tensor, bool, bool]:
    torch.ops.tms.pause("a")
    during = torch.ops.tms.is_paused("a")
    torch.ops.tms.resume()
    after = torch.ops.tms.is_paused("a")
    torch.ops.tms.region_enter("b", "host", device=x.device)
    y = x + 1
    torch.ops.tms.region_exit()
    return y, during, after
""")
    # The optimised plan takes over on the third call.
    for _ in range(4):
        result, *states = unit.cycle(tensor)
        assert (tms.tag_of(result), result.sum().item(), states) == ("b", 2 * MIB, [True, False])


def by_ops(weight, x):
    y = weight * x
    paused = torch.ops.tms.pause("a")
    y = y + 1
    torch.ops.tms.resume("a")
    return y * weight, paused


def by_package(weight, x):
    y = weight * x
    paused = tms.pause("a").bytes
    with tms.region("b", device=x.device):
        y = y + 1
    tms.resume("a")
    return y * weight, paused


@pytest.mark.parametrize("function", [by_ops, by_package])
def test_torch_compile_breaks_its_graph_around_them(compute, function):
    if not HAS_GPU:
        # Inductor would look for a real driver.
        torch.cuda.is_available = lambda: False
    weight = tagged(torch.full([MIB], 2.0), compute, backup="host")
    compiled = torch.compile(function)
    for _ in range(3):
        result, paused = compiled(weight, torch.ones(1, device=compute))
        assert (result.unique().item(), paused, tms.is_paused("a")) == (6, 4 * MIB, False)


def test_a_whole_graph_is_refused_and_nothing_runs():
    weight = tagged(torch.ones(8), "cpu")
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"tms\.pause"):
        torch.compile(by_ops, fullgraph=True, backend="eager")(weight, weight)
    assert not tms.is_paused("a")
