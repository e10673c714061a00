"""Random public operations on a model in each state give the right result or one of tms's errors.

The operations are all of `Tensor`'s public methods, some functions, and calls on the whole model.
"""

import copy
import io
import math
import pickle
import random
import re
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import tms
from machine import MIB

WIDTH = 192
"""A weight is then large enough to be offloaded."""
LAYERS = 40

# These take a tensor out of its tag or its offload for good.
REPLACING = {"share_memory_", "resize_", "resize_as_", "resize", "set_", "numpy"}
# These give addresses, uninitialised memory, or facts about a storage.
INCOMPARABLE = {"data_ptr", "const_data_ptr", "new", "new_empty", "new_empty_strided", "is_set_to"}
# A failed check in one of these kernels ends a CUDA context, with or without tms.
ASSERTING = {"multinomial", "bernoulli", "bernoulli_"}
# The results of these would take gigabytes.
HUGE = {"kron", "diag_embed", "diagflat"}

METHODS = sorted(
    name
    for name in set(dir(torch.Tensor)) - REPLACING - ASSERTING - HUGE
    if not name.startswith("_") and callable(getattr(torch.Tensor, name))
)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def gradient(model, inputs):
    inputs = inputs.clone().requires_grad_()
    return torch.autograd.grad(model(inputs).sum(), inputs)


ON_A_TENSOR = {
    "repr": lambda weight, other: repr(weight),
    "index": lambda weight, other: weight[other[0] > 0],
    "item": lambda weight, other: float(weight[1, 2]),
    "assign": lambda weight, other: weight.__setitem__(3, other[0]),
    "out": lambda weight, other: torch.add(other, other, out=weight),
    "source": lambda weight, other: other.clone().copy_(weight),
    "cat": lambda weight, other: torch.cat([other, weight]),
    "linear": lambda weight, other: functional.linear(other, weight),
    "foreach": lambda weight, other: torch._foreach_mul([other, weight], 2),
    "vmap": lambda weight, other: torch.vmap(torch.dot)(weight, other),
    "deepcopy": lambda weight, other: copy.deepcopy(weight),
    "pickle": lambda weight, other: pickle.loads(pickle.dumps(weight)),
    "save": lambda weight, other: saved(weight),
    "array": lambda weight, other: torch.from_numpy(np.array(weight.cpu().clone().numpy())),
    "dlpack": lambda weight, other: torch.from_dlpack(weight).clone(),
    "bytes": lambda weight, other: weight.untyped_storage()[5],
    "storage": lambda weight, other: weight.untyped_storage().clone()[5],
}

ON_A_MODEL = {
    "forward": lambda model, other: model(other),
    "backward": gradient,
    "deepcopy": lambda model, other: copy.deepcopy(model).state_dict(),
    "save": lambda model, other: saved(model.state_dict()),
    "load_state_dict": lambda model, other: model.load_state_dict(model.state_dict()),
    "shapes": lambda model, other: [tensor.shape for tensor in model.state_dict().values()],
}


def choose(rng):
    """A name, and a function of a model, the index of a layer and a tensor like its weight."""
    if (kind := rng.random()) < 0.05:
        name = rng.choice(sorted(ON_A_MODEL))
        return name, lambda model, layer, other: ON_A_MODEL[name](model, other)
    if kind < 0.25:
        name = rng.choice(sorted(ON_A_TENSOR))
        return name, lambda model, layer, other: ON_A_TENSOR[name](weight(model, layer), other)
    name, shape = rng.choice(METHODS), rng.randrange(4)
    return name, lambda model, layer, other: getattr(weight(model, layer), name)(
        *[(), (other,), (1,), (0, 1)][shape]
    )


def weight(model, layer):
    """An alias, so that a change of shape does not reach the model."""
    return model[layer].weight.detach()


def outcome(call, *arguments):
    # `torch.manual_seed` would walk the stack for each kind of device that has not started.
    for generator in torch.default_generator, *torch.cuda.default_generators:
        generator.manual_seed(0)
    try:
        return settled(call(*arguments)), None
    except Exception as error:
        return None, error


def settled(value):
    """Plain data. A result may be a view, which is read only now."""
    if isinstance(value, torch.Tensor):
        dense = value.dequantize() if value.is_quantized else value.to_dense()
        return dense.cpu().clone()
    if isinstance(value, dict):
        return settled(list(value.values()))
    if isinstance(value, list | tuple):
        return [settled(item) for item in value]
    is_plain = isinstance(value, int | float | complex | str)
    return value if is_plain else type(value).__name__


def agree(found, expected):
    if isinstance(expected, torch.Tensor):
        return found.shape == expected.shape and torch.allclose(found, expected, equal_nan=True)
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(agree, found, expected))
    return found == expected or (math.isnan(found) and math.isnan(expected))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("state", ["resident", "paused", "arriving", "offloaded"])
@pytest.mark.parametrize("origin", ["adopted", "region"])
def test_each_operation_is_right_or_refused(origin, state, seed, compute):
    warnings.simplefilter("ignore")
    rng = random.Random(f"{origin} {state} {seed}")
    torch.manual_seed(seed)
    layers = (nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
    twin = nn.Sequential(*layers).to(compute).requires_grad_(False)
    other = torch.randn(WIDTH, WIDTH, device=compute)
    with tms.region("model", device=compute) if origin == "region" else tms.outside():
        model = copy.deepcopy(twin)
    if origin == "adopted":
        tms.adopt(model, "model")
    if state == "offloaded":
        tms.offload(model, (4 if compute == "cpu" else 14) * MIB, device=compute)
    if state == "paused":
        tms.pause()

    refusals = 0
    for _ in range(300 if state == "arriving" else 1000):
        (name, call), layer = choose(rng), rng.randrange(LAYERS)
        before = weight(twin, layer).clone()
        expected, twins_error = outcome(call, twin, layer, other.clone())
        if state == "arriving":
            tms.pause()
            tms.resume_async()
        found, error = outcome(call, model, layer, other.clone())
        if error is None:
            assert twins_error is None, (name, twins_error)
            assert name in INCOMPARABLE or agree(found, expected), name
        else:
            weight(twin, layer).copy_(before)
            assert twins_error or re.search('tms: .*(tag "model"|is offloaded)', str(error)), (
                name,
                error,
            )
            refusals += twins_error is None
        if not torch.equal(weight(twin, layer), before) or (
            error and state in ("resident", "arriving")
        ):
            weight(twin, layer).copy_(before)
            weight(model, layer).copy_(before)

    assert (refusals > 0) == (state in ("paused", "offloaded")) or state == "arriving"
    tms.resume()
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
