"""Asking transformers, diffusers and PEFT what a checkpoint's names mean.

A library is imported only for a model of its own, so each stays an optional dependency.
"""

import contextlib
import importlib.util
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

_LIBRARIES = "peft", "transformers", "diffusers"
_PARALLEL = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel
_HUB_OPTIONS = "cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token"


def unwrapped(model: Any) -> Any:
    """The model inside the wrappers of `torch.compile` and of data parallelism."""
    if isinstance(model, _PARALLEL):
        return unwrapped(model.module)
    is_compiled = isinstance(model, torch.nn.Module) and "_orig_mod" in model._modules
    return unwrapped(model._orig_mod) if is_compiled else model


def library_of(model: Any) -> str | None:
    """The library that can save and load `model`, which may be a pipeline."""
    return _library_that_defines("save_pretrained", type(unwrapped(model)))


def gathers_its_shards(model: Any) -> bool:
    """Transformers does so when it saves a model that it has sharded itself."""
    return _field(getattr(unwrapped(model), "config", None), "distributed_config") is not None


def _library_that_defines(method: str, cls: type) -> str | None:
    kinds = [kind for kind in getattr(cls, "__mro__", ()) if method in vars(kind)]
    packages = {kind.__module__.partition(".")[0] for kind in kinds}
    return next((name for name in _LIBRARIES if name in packages), None)


def quantizer_of(cls: type, name: Any, options: dict[str, Any]) -> str | None:
    """The quantization method with which `cls.from_pretrained(name, **options)` would load."""
    config = options.get("quantization_config") or _field(
        options.get("config"), "quantization_config"
    )
    if not config and _library_that_defines("from_pretrained", cls) == "transformers":
        from transformers import PretrainedConfig

        # The loader itself will say what is wrong with a name.
        with contextlib.suppress(OSError, ValueError):
            hub = {key: value for key, value in options.items() if key in _HUB_OPTIONS}
            config = PretrainedConfig.get_config_dict(name, **hub)[0].get("quantization_config")
    return _field(config, "quant_method")  # type: ignore[no-any-return]


def _field(config: object, name: str) -> Any:
    return config.get(name) if isinstance(config, dict) else getattr(config, name, None)


@dataclass
class Reading:
    """How a model's own loader would read a checkpoint."""

    names: dict[str, str]
    """The model's name for each of the checkpoint's that is passed on unchanged."""
    needed: Collection[str]
    """The model's names that such a checkpoint should have."""
    converted: list[str] = field(default_factory=list)
    """The checkpoint's names whose tensors are fused, split or rearranged."""


def reading_of(model: Any, own: Collection[str], stored: Collection[str]) -> Reading:
    """`own` has the model's names, and `stored` the checkpoint's."""
    if isinstance(model, _PARALLEL):
        bare = {name.removeprefix("module."): name for name in stored}
        inner = reading_of(model.module, {name.removeprefix("module.") for name in own}, bare)
        names = {bare[name]: f"module.{new}" for name, new in inner.names.items()}
        return Reading(names, {f"module.{name}" for name in inner.needed}, inner.converted)
    model = unwrapped(model)
    match library_of(model):
        case "transformers":
            return _as_transformers(model, own, stored)
        case "peft":
            return _as_peft(model, own, stored)
        case "diffusers" if hasattr(model, "_fix_state_dict_keys_on_load"):
            model._fix_state_dict_keys_on_load(renamed := {name: name for name in stored})
            return Reading({name: new for new, name in renamed.items()}, own)
    return Reading({name: name for name in stored}, own)


def _transforms_of(model: Any) -> tuple[list[Any], list[Any]]:
    """What renames a checkpoint's tensors, and what converts them. Transformers 4 has neither."""
    if importlib.util.find_spec("transformers.conversion_mapping") is None:
        return [], []
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    transforms = get_model_conversion_mapping(model)
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [other for other in transforms if not isinstance(other, WeightConverter)]
    return renamings, converters


def _as_transformers(model: Any, own: Collection[str], stored: Collection[str]) -> Reading:
    reading, (renamings, converters) = Reading({}, own), _transforms_of(model)
    prefix = f"{model.base_model_prefix}."

    def in_model(name: str) -> str | None:
        """A base model has a prefix before its names when it is under a head."""
        return next(
            (form for form in (name.removeprefix(prefix), prefix + name, name) if form in own), None
        )

    for name in stored:
        renamed, converter = name, None
        if renamings or converters:
            from transformers.core_model_loading import rename_source_key

            renamed, converter = rename_source_key(name, renamings, converters)
        if converter is not None and in_model(renamed):
            reading.converted.append(name)
        else:
            reading.names[name] = in_model(renamed) or in_model(name) or renamed
    return reading


def _as_peft(model: Any, own: Collection[str], stored: Collection[str]) -> Reading:
    """An adapter's checkpoint lacks the base model, and its names omit the adapter's name."""
    from peft import get_peft_model_state_dict

    state = model.state_dict(keep_vars=True)
    names = {id(tensor): name for name, tensor in state.items()}
    saved = get_peft_model_state_dict(model, state, model.active_adapters[0], False, False)
    adapter = {name: names[id(tensor)] for name, tensor in saved.items() if id(tensor) in names}
    is_adapter = any(name in adapter and name not in own for name in stored)
    needed = set(adapter.values()) if is_adapter else own
    return Reading({name: adapter.get(name, name) for name in stored}, needed)


def dtypes_of(model: Any) -> Callable[[str], torch.dtype | None]:
    """Gives the dtype in which the model's loader keeps a weight, whatever dtype the rest has."""
    model = unwrapped(model)
    if library_of(model) == "transformers" and hasattr(model, "_get_dtype_plan"):
        # A tensor that is kept in fp32 may come first, and would pass for the model's dtype.
        dtypes = {weight.dtype for weight in model.parameters() if weight.dtype.itemsize == 2} or {
            model.dtype
        }
        plan = {
            key.replace("*", ".*"): dtype
            for key, dtype in model._get_dtype_plan(dtypes.pop()).items()
        }
        return lambda name: next(
            (dtype for key, dtype in plan.items() if re.search(key, name)), None
        )
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    is_diffusers = library_of(model) == "diffusers"
    return lambda name: torch.float32 if is_diffusers and kept & set(name.split(".")) else None


def keeps_own_layout(model: Any) -> bool:
    """Whether a model that transformers fuses as it loads can be saved as it is in memory."""
    if library_of(model) != "transformers" or hasattr(model, "hf_quantizer"):
        return False
    own = model.state_dict(keep_vars=True).keys()
    if not (splitters := [converter.reverse_transform() for converter in _transforms_of(model)[1]]):
        return False
    from transformers.core_model_loading import rename_source_key

    is_fused = any(rename_source_key(name, [], splitters)[1] for name in own)
    return is_fused and _as_transformers(model, own, own).names == {name: name for name in own}


def require_true_state_dict(modules: Iterable[torch.nn.Module]) -> None:
    """Refuses a layer whose `state_dict` would change it, and give other weights than it has."""
    for part in modules:
        state = getattr(dict(part._parameters.items()).get("weight"), "quant_state", None)
        if getattr(state, "packing_format_for_cpu", False):
            raise ValueError(
                f"tms: cannot save a {type(part).__name__} that has run on this CPU, because "
                "bitsandbytes has repacked its weights and cannot undo that exactly. "
                "Save the model before its first pass"
            )
