"""Runs CUDA's kernels on the CPU, so that a whole model can compute on the fake CUDA.

The fake's device memory is host memory, which faults when it is not mapped. Each kernel here reads
and writes it in place. Allocation, streams and graph capture still go through torch and the fake.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from triton.runtime.interpreter import GridExecutor

# These ops have a CUDA implementation that launches nothing.
NOT_KERNELS = {
    "_local_scalar_dense",
    "_reshape_alias",
    "as_strided",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
}

library = torch.library.Library("aten", "IMPL")
captured: list[Callable[[], object]] = []
"""The kernels of the graph that is being captured."""


def alias(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """Views the tensor's address as a kernel does, without keeping its memory alive."""
    storage = tensor.untyped_storage()
    raw = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device(device), storage.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device=device)
    return view.set_(raw, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_cuda:
        return alias(value, "cpu")
    if isinstance(value, torch.Generator):
        return None
    return torch.device("cpu") if isinstance(value, torch.device) else value


def launch(work: Callable[[], Any]) -> Any:
    """Runs `work` behind the current stream's copies, and again at each replay of a graph."""
    if torch.cuda.is_current_stream_capturing():
        captured.append(work)
    else:
        torch.cuda.current_stream().synchronize()
    return work()


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Makes a kernel of a function that works in place on CPU tensors."""

    def run(*args: Any, **kwargs: Any) -> None:
        args, kwargs = tree_map(on_host, (args, kwargs))
        launch(lambda: function(*args, **kwargs))

    return run


def as_declared(value: Any, parameter: torch.Argument) -> Any:
    """Torch passes a number to Python in place of the tensor that it had made of it."""
    is_unwrapped = isinstance(value, int | float) and isinstance(parameter.type, torch.TensorType)
    return torch.tensor(value, device="cpu") if is_unwrapped else value


def run_op(op: torch._ops.OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Runs the op's CPU kernel, and puts its results in memory from the CUDA allocator."""
    args = tuple(map(as_declared, args, op._schema.arguments))
    host_args, host_kwargs = tree_map(on_host, (args, kwargs))
    if "out" in kwargs and not kwargs["out"].numel():  # The op will resize it.
        host_kwargs["out"] = torch.empty(0, dtype=kwargs["out"].dtype, device="cpu")
    inputs = zip(tree_leaves((host_args, host_kwargs)), tree_leaves((args, kwargs)), strict=True)
    originals = {id(view): original for view, original in inputs}
    targets: list[torch.Tensor] = []  # A replay writes its results here.

    def on_device(result: torch.Tensor) -> torch.Tensor:
        if (tensor := originals.get(id(result))) is None:
            tensor = torch.empty_like(result, device="cuda")
        elif tensor.shape != result.shape:
            tensor.resize_(result.shape)
        targets.append(on_host(tensor).copy_(result))
        return tensor

    def work() -> Any:
        results = op(*host_args, **host_kwargs)
        for target, result in zip(targets, tree_leaves(results), strict=False):
            target.copy_(result)
        return results

    return tree_map_only(torch.Tensor, on_device, launch(work))


def replace_torch_kernels() -> None:
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    for name in ["aten::copy_", *names]:
        namespace, _, name = name.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten" and packet not in NOT_KERNELS:
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            with warnings.catch_warnings(action="ignore"):
                library.impl(op, functools.partial(run_op, op), "CUDA")


def interpret_triton_kernels() -> None:
    """It needs `TRITON_INTERPRET=1`. The interpreter would copy each storage out and back."""
    GridExecutor.__call__ = kernel(GridExecutor.__call__)
    GridExecutor._restore_args_dev = lambda *_: None


def replay_kernels_with_graphs() -> None:
    graph_type = torch.cuda.CUDAGraph
    capture_end, replay = graph_type.capture_end, graph_type.replay

    def keep_kernels(graph: Any) -> None:
        capture_end(graph)
        graph.kernels = captured.copy()
        captured.clear()

    def replay_kernels(graph: Any) -> None:
        replay(graph)
        torch.cuda.current_stream().synchronize()
        for work in graph.kernels:
            work()

    graph_type.capture_end, graph_type.replay = keep_kernels, replay_kernels


def install() -> None:
    replace_torch_kernels()
    interpret_triton_kernels()
    replay_kernels_with_graphs()
