"""The type that a model has while it is served, whose methods hold a lease.

Hooks would miss `generate` and a direct `forward`. Wrappers in the model's own attributes would
miss `__call__` and make a reference cycle, and a patch of its class would reach other instances.
"""

import copy
import copyreg
import functools
import inspect
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

import torch

if TYPE_CHECKING:
    from .served import Served

Function = TypeVar("Function", bound=Callable[..., Any])

_FIELD = "_tms_served"
CAST = "_apply"
"""The method behind `to`, `half` and their like."""
_ALWAYS = "__call__", "__deepcopy__", "forward", "generate", "load_state_dict", "save_pretrained"
_LIBRARIES = "torch", "transformers", "diffusers", "peft", "huggingface_hub"

_copyreg: Any = copyreg
_frames: Any = torch._C._dynamo.eval_frame


def _skipped(function: Function, callees: Any) -> Function:
    """`torch.compiler.disable` would import the compiler, which takes seconds."""
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, callees)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def never_compiled(function: Function) -> Function:
    return _skipped(function, _frames._FrameAction.SKIP)


def _only_callees_compiled(function: Function) -> Function:
    return _skipped(function, _frames._FrameAction.DEFAULT)


@never_compiled
def served_of(model: Any) -> "Served | None":
    """A bound method of the subclass may be called after its model has been removed."""
    served: Served | None = model.__dict__.get(_FIELD)
    return served


class _Leasing:
    """What every subclass has. In its order of bases, this comes before the model's own class."""

    def __init_subclass__(cls) -> None:
        """Keeps the subclass out of any registry that the model's class has."""

    def __prepare_scriptable__(self) -> Any:
        """TorchScript gets an ordinary model with the same parts."""
        return copy.copy(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A copy or a pickle is of the model's own class."""
        kind = _own_class(type(self))
        reduced: Any = super().__reduce_ex__(protocol)
        build, arguments, *rest = reduced
        if rest and isinstance(rest[0], dict):
            rest[0] = {name: value for name, value in rest[0].items() if name != _FIELD}
        if build in (_copyreg.__newobj__, _copyreg._reconstructor):
            served = served_of(self)
            lease = None if served is None else _LeaseInMemo(served.lease())
            return _copyreg._reconstructor, (kind, object, lease), *rest
        return kind if build is type(self) else build, arguments, *rest


class _LeaseInMemo:
    """Stands for None. A pickler or a deep copy keeps it, and so its lease, until it is done."""

    def __init__(self, lease: torch.ScriptObject) -> None:
        self._lease = lease

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def _own_class(kind: type) -> type:
    return kind.__bases__[0] if kind.__mro__[1] is _Leasing else kind


def _methods_to_lease(kind: type) -> Iterator[str]:
    """A library's base classes have many methods that need no weights, so those are left out."""
    names = {CAST, *_ALWAYS}
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        is_architecture = issubclass(base, torch.nn.Module) and "forward" in vars(base)
        if package != "torch" and (is_architecture or package not in _LIBRARIES):
            public = (name for name in vars(base) if not name.startswith("_"))
            names.update(name for name in public if not hasattr(torch.nn.Module, name))
    for name in names:
        method = inspect.getattr_static(kind, name, None)
        is_async = inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
        if inspect.isfunction(method) and not is_async:
            yield name


def _is_exporting() -> bool:
    """The versions of torch that have this flag say that `torch.compile` is exporting too."""
    return bool(getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting()))


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _leasing(kind: type, name: str) -> Callable[..., Any]:
    """The method `name` of `kind`, inside a lease."""
    # The compiler starts at no frame of torch's own, so it needs another around such a `forward`.
    is_torch_s = name == "forward" and str(getattr(kind, name).__module__).startswith("torch.")

    @_only_callees_compiled
    def method(self: _Leasing, /, *args: Any, **kwargs: Any) -> Any:
        original, served = getattr(kind, name), served_of(self)
        if is_torch_s:
            original = functools.partial(_call, original)
        if served is None or served.thread.is_in_call:
            return original(self, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            if _is_exporting():
                return original(self, *args, **kwargs)
            torch._dynamo.graph_break("tms: a served model takes its lease outside any graph")
        end_call = served.begin_call(name)
        try:
            return original(self, *args, **kwargs)
        finally:
            end_call()

    def generator(self: _Leasing, /, *args: Any, **kwargs: Any) -> Any:
        return (yield from _Steps(self, getattr(kind, name)(self, *args, **kwargs)))

    wrapper = generator if inspect.isgeneratorfunction(getattr(kind, name)) else method
    return functools.wraps(getattr(kind, name), updated=())(wrapper)


class _Steps(Generator[Any, Any, Any]):
    """Holds a lease for each step of a generator, so one that is left waiting holds no room."""

    def __init__(self, model: _Leasing, steps: Generator[Any, Any, Any]) -> None:
        self._model, self._steps = model, steps

    def send(self, value: Any) -> Any:
        served = served_of(self._model)
        end_call = served.begin_call("send") if served else lambda: None
        try:
            return self._steps.send(value)
        finally:
            end_call()

    def throw(self, *error: Any) -> Any:
        return self._steps.throw(*error)


_subclasses: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()
"""Models of one class share a subclass, and so share their compiled graphs."""


def _subclass_of(kind: type) -> type:
    if (subclass := _subclasses.get(kind)) is not None:
        return subclass

    class Metaclass(type(kind)):  # type: ignore[misc]
        def mro(cls) -> list[type]:
            """As a true base, `_Leasing` could give another layout, which no instance can take."""
            own, *bases = super().mro()
            return [own, *bases] if _Leasing in bases else [own, _Leasing, *bases]

        def __eq__(cls, other: object) -> bool:
            """Diffusers looks a component's exact type up among those that a pipeline takes."""
            return other is cls or other is _own_class(cls)

        def __hash__(cls) -> int:
            return id(cls)

    names = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    methods = {name: _leasing(kind, name) for name in _methods_to_lease(kind)}
    return _subclasses.setdefault(kind, Metaclass(kind.__name__, (kind,), names | methods))


def install(model: Any, served: "Served") -> None:
    if not isinstance(model, _Leasing):
        object.__setattr__(model, "__class__", _subclass_of(type(model)))
    vars(model)[_FIELD] = served


def uninstall(model: Any) -> None:
    """If another library has derived the model's type from tms's since, that type must stay."""
    vars(model).pop(_FIELD, None)
    object.__setattr__(model, "__class__", _own_class(type(model)))
