"""Finding the ways in which a module may read its weights unseen by the dispatcher."""

import functools
from collections.abc import Iterable, Iterator

import torch

FIELDS_OF_EVERY_MODULE = vars(torch.nn.Module()).keys()


def is_scripted(part: torch.nn.Module) -> bool:
    return isinstance(part, torch.jit.ScriptModule)


def is_opaque(parts: Iterable[torch.nn.Module]) -> bool:
    """Compiled code reads memory without an op, and a replaced `forward` may be compiled."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() not in (None, False) or any(
        is_scripted(part)
        or part._compiled_call_impl is not None
        or "forward" in vars(part)
        or _has_compiled_method(type(part))  # type: ignore[arg-type]
        for part in parts
    )


@functools.lru_cache(1024)
def _has_compiled_method(kind: type) -> bool:
    return any(
        hasattr(member, "_torchdynamo_orig_callable")
        and not getattr(member, "_torchdynamo_disable", False)
        for base in kind.__mro__
        for member in vars(base).values()
    )


def stored_tensors(parts: Iterable[torch.nn.Module]) -> Iterator[torch.Tensor]:
    """The tensors in plain attributes, lists and dicts, which may be aliases of weights."""
    for attributes in map(vars, parts):
        for name in attributes.keys() - FIELDS_OF_EVERY_MODULE:
            value = attributes[name]
            if isinstance(value, dict):
                value = list(value.values())
            items = value if isinstance(value, list | tuple) else [value]
            yield from (item for item in items if isinstance(item, torch.Tensor))
