"""Running compiled code on offloaded weights.

Inductor's kernels read memory without an op. So each of its graphs runs as if it were one op, which
has all the graph's weights on loan. Dynamo ends a graph where they would no longer fit the budget.
"""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch._higher_order_ops.utils import _in_hop_compile
from torch._subclasses.fake_tensor import FakeTensorConverter

from .._base.library import ops, unseen
from .._base.patches import Patch, wrap, wrapping
from .._base.table import size_text
from .._base.tensors import plain_tensors
from .members import Members, owner_of
from .raw_reads import is_offloaded

_STAGING = 4 << 20
"""The most that the least staging and the rounding to pages take from a budget."""

_traced = weakref.WeakKeyDictionary[object, defaultdict[Members, dict[int, int]]]()
"""The sizes of each graph's weights, by its fake mode, their offload and their storages."""

_fake_weights = weakref.WeakSet[torch.UntypedStorage]()


def _room_of_a_graph(owner: Members, *, may_break: bool) -> int:
    """A graph takes half of the ring if it can, so that the next one is loaded while it runs."""
    stats = unseen(ops.offload_stats, owner.handle)
    room = stats["budget_bytes"] - stats["ordinary_bytes"] - _STAGING
    total = stats["resident_bytes"] + stats["packed_bytes"] + stats["streamed_bytes"]
    return int(room // 2 if may_break and total > room else room)


def _count(fake_mode: object, weight: torch.Tensor, owner: Members) -> None:
    from torch._dynamo.exc import Unsupported
    from torch._dynamo.symbolic_convert import tls

    sizes = _traced.setdefault(fake_mode, defaultdict(dict))[owner]
    storage = weight.untyped_storage()
    tracer = getattr(tls, "current_tx", None)
    if tracer and tracer.output.fake_mode is fake_mode and sizes and storage._cdata not in sizes:
        room = _room_of_a_graph(owner, may_break=not tracer.one_graph)
        if sum(sizes.values()) + storage.nbytes() > room:
            raise Unsupported(
                f'tms: the offload in tag "{owner.tag}" has room for {size_text(max(room, 0))} of '
                "weights in one graph. Compile the model block by block, or raise the budget"
            )
    sizes[storage._cdata] = storage.nbytes()


def _make_fake(
    original: Callable[..., Any],
    converter: Any,
    /,
    fake_mode: Any,
    t: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # What `torch.cond` and its kind compile by themselves runs as ordinary ops.
    makes_kernels = torch._guards.CompileContext.try_get() is not None and not _in_hop_compile()
    if makes_kernels and isinstance(t, torch.Tensor):
        _inductor.use(support_compiling)
        for weight in filter(is_offloaded, plain_tensors(t)):
            if owner := owner_of(weight):
                _count(fake_mode, weight, owner)
    fake = original(converter, fake_mode, t, *args, **kwargs)
    if makes_kernels and isinstance(t, torch.Tensor) and is_offloaded(t):
        _fake_weights.add(fake.untyped_storage())
    return fake


def _partition(original: Callable[..., Any], joint: Any, *args: Any, **kwargs: Any) -> Any:
    """Has the backward pass cast each weight again. Saved casts would be as large as the model."""
    from torch.utils.checkpoint import CheckpointPolicy

    def is_weight(value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.untyped_storage() in _fake_weights

    inputs = joint.graph.find_nodes(op="placeholder")
    derived = {node for node in inputs if is_weight(node.meta.get("val"))}
    for node in joint.graph.nodes:
        is_cast = node.target is torch.ops.prims.convert_element_type.default
        if (is_cast or getattr(node.target, "is_view", False)) and node.args[0] in derived:
            derived.add(node)
            # The partitioner saves what a later checkpointed region reads, and none is later.
            node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=sys.maxsize)
    return original(joint, *args, **kwargs)


def _tensors(values: Sequence[object]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _run_graph(original: Callable[..., Any], graph: Any, inputs: Sequence[object]) -> Any:
    written = _tensors([inputs[index] for index in graph.mutated_input_idxs])
    try:
        loans = unseen(ops._lend, _tensors(inputs), written)
    except ValueError as error:
        raise ValueError(
            f"{error}. This op is a compiled graph. If it was compiled before the offload or for a "
            "larger budget, call torch.compiler.reset()"
        ) from None
    try:
        return original(graph, inputs)
    finally:
        del loans


def _run_cuda_graph(
    original: Callable[..., Any], manager: Any, inputs: list[object], function: object
) -> Any:
    """Inductor's CUDA graphs would record addresses in the ring, which change from call to call."""
    if any(map(is_offloaded, _tensors(inputs))):
        return manager.ids_to_funcs[function].model(inputs)
    return original(manager, inputs, function)


@Patch
def _inductor(undo: ExitStack) -> None:
    from torch._inductor import compile_fx, cudagraph_trees, output_code

    wrap(undo, output_code.CompiledFxGraph, "__call__", _run_graph)
    wrap(undo, cudagraph_trees.CUDAGraphTreeManager, "_run", _run_cuda_graph)
    wrap(undo, compile_fx, "min_cut_rematerialization_partition", _partition)
    # Torch's caches must not give a graph that was partitioned for resident weights.
    config = torch.compiler.config
    undo.callback(setattr, config, "cache_key_tag", config.cache_key_tag)
    config.cache_key_tag += "tms.offload"


def support_compiling(undo: ExitStack) -> None:
    wrap(undo, FakeTensorConverter, "from_real_tensor", _make_fake)
    # Inductor takes a second to import, so a program that has not done so waits until it compiles.
    if "torch._inductor.output_code" in sys.modules:
        _inductor.use(support_compiling)
    undo.callback(_inductor.release, support_compiling)


def _get_compiled_call(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    return model.__call__ if owner_of(model) else original(model, *args, **kwargs)


def eager_generation_of(kind: type) -> Patch:
    """With a static cache, transformers would compile the whole model unasked, as one graph."""
    return wrapping(kind, "get_compiled_call", _get_compiled_call)
