"""Finds the ways in which an interface offers less than a released one did."""

import __future__

import ast
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import is_dataclass
from inspect import Parameter
from types import ModuleType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import torch

POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
NAMED = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
SPECIAL = "__init__", "__enter__", "__exit__"


def load(source, name):
    """Runs a stub as the module `name`, whose `__all__` has what the stub did not import."""
    module = sys.modules[name] = ModuleType(name)
    exec(compile(source, name, "exec", __future__.annotations.compiler_flag), vars(module))
    imports = [
        node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    imported = {alias.name for statement in imports for alias in statement.names}
    module.__all__ = [name for name in vars(module) if name[0] != "_" and name not in imported]
    return module


def is_subtype(narrow, wide):
    """Whether every value of the annotation `narrow` is a value of the annotation `wide`."""
    origin, wide_origin = get_origin(narrow) or narrow, get_origin(wide) or wide
    parts, wide_parts = get_args(narrow), get_args(wide)
    if wide in (Any, object) or narrow == wide or (narrow, wide) == (int, float):
        return True
    if origin in (Union, UnionType):
        return all(is_subtype(part, wide) for part in parts)
    if origin is Literal and len(parts) > 1:
        return all(is_subtype(Literal[part], wide) for part in parts)
    if wide_origin in (Union, UnionType):
        return any(is_subtype(narrow, part) for part in wide_parts)
    if origin is Literal:
        return (
            parts[0] in wide_parts if wide_origin is Literal else isinstance(parts[0], wide_origin)
        )
    if origin is wide_origin is Callable and parts and wide_parts:
        (takes, gives), (wide_takes, wide_gives) = parts, wide_parts
        fits = len(takes) == len(wide_takes) and all(map(is_subtype, wide_takes, takes))
        return fits and is_subtype(gives, wide_gives)
    if not (isinstance(origin, type) and isinstance(wide_origin, type)):
        return False
    # A stub's class stands for the real class of the same name.
    is_namesake = wide_origin.__name__ in [base.__name__ for base in origin.__mro__]
    is_derived = is_namesake or issubclass(origin, wide_origin)
    return is_derived and all(map(is_subtype, parts, wide_parts))


def _hints(function):
    hints = get_type_hints(function)
    inner = inspect.unwrap(function)
    # The annotation of a @contextmanager describes the generator inside it.
    if inspect.isgeneratorfunction(inner) and not inspect.isgeneratorfunction(function):
        hints["return"] = AbstractContextManager
    return hints


def _receiver(old, index, parameters):
    """The one of `parameters` that gets the argument that `old` got, however it is passed."""
    rest = next(
        (parameter for parameter in parameters if parameter.kind is Parameter.VAR_POSITIONAL), None
    )
    by_index = (
        [parameter for parameter in parameters if parameter.kind in POSITIONAL][index:] or [rest]
    )[0]
    by_name = next(
        (
            parameter
            for parameter in parameters
            if parameter.kind in NAMED and parameter.name == old.name
        ),
        None,
    )
    match old.kind:
        case Parameter.POSITIONAL_ONLY:
            return by_index
        case Parameter.POSITIONAL_OR_KEYWORD:
            return by_name if by_name is by_index else None
        case Parameter.KEYWORD_ONLY:
            return by_name
        case Parameter.VAR_POSITIONAL:
            return rest if rest is by_index else None
    return next(
        (parameter for parameter in parameters if parameter.kind is Parameter.VAR_KEYWORD), None
    )


def _of_function(old, new, path):
    old_hints, new_hints = _hints(old), _hints(new)
    parameters = list(inspect.signature(new).parameters.values())
    added = {
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind not in VARIADIC
    }
    for index, before in enumerate(inspect.signature(old).parameters.values()):
        place = f"{path}({before.name})"
        if not (after := _receiver(before, index, parameters)):
            yield f"{place} cannot be passed as before"
            continue
        added.discard(after.name)
        if before.default is not before.empty and before.default != after.default:
            yield f"{place} has {'no' if after.default is after.empty else 'another'} default"
        was, now = old_hints.get(before.name), new_hints.get(after.name, Any)
        if was and not is_subtype(was, now):
            yield f"{place} accepts less"
    yield from (f"{path}({name}) is required" for name in sorted(added))
    result = old_hints.get("return", type(None))
    if result is not type(None) and not is_subtype(new_hints.get("return", Any), result):
        yield f"{path} returns something else"


def _of_members(old, new, path):
    declared = vars(old).get("__annotations__", {})
    fields = get_type_hints(new) if is_dataclass(new) else {}
    for name in declared:
        kind = fields.get(name) or type(getattr(new, name, None))
        if not is_subtype(kind, get_type_hints(old)[name]):
            yield f"{path}.{name} is gone, or has another type"
    if is_dataclass(old) and not (is_dataclass(new) and new.__hash__):
        yield f"{path} is no longer a hashable dataclass"
    members = [name for name in vars(old) if name[0] != "_" or name in SPECIAL]
    for name in getattr(old, "__all__", members):
        before, place = getattr(old, name), f"{path}.{name}"
        if isinstance(before, type) and issubclass(before, ModuleType):
            yield from _of_members(before, importlib.import_module(place), place)
        elif hasattr(new, name):
            yield from of_python(before, getattr(new, name), place)
        else:
            yield f"{place} is gone"


def of_python(old, new, path):
    """Yields a sentence for each thing that the stub `old` offers and `new` does not."""
    if new is None:
        yield f"{path} is gone"
    elif get_origin(old):
        if not is_subtype(old, new):
            yield f"{path} accepts less"
    elif isinstance(old, property):
        yield from of_python(old.fget, getattr(new, "fget", None), f"{path}.getter")
        if old.fset:
            yield from of_python(old.fset, getattr(new, "fset", None), f"{path}.setter")
    elif inspect.isfunction(old):
        yield from _of_function(old, new, path) if callable(new) else [f"{path} is not callable"]
    else:
        yield from _of_members(old, new, path)


def schema(text):
    """One of tms's op schemas, from a line as tests/contract/ops.txt has them."""
    text = re.sub(r"\b(Lease|Pending|Pin|Residency)\b", r"__torch__.torch.classes.tms.\1", text)
    return torch._C.parse_schema(f"tms::{text}")


def of_ops(old, new, exceptions=()):
    """Yields a sentence for each schema in `old` that none in `new` can stand in for."""
    for before in old:
        allowed = [
            before,
            *(exception for exception in exceptions if exception.name == before.name),
        ]
        namesakes = [name for name in new if name.name == before.name]
        if not any(now.is_backward_compatible_with(was) for now in namesakes for was in allowed):
            yield f"{before} is now {' and '.join(map(str, namesakes)) or 'gone'}"
