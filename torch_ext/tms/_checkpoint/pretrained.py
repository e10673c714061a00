"""Loading a model as its own library does, into a tag.

The library loads onto the CPU, where a tensor that it passes on unchanged is only a mapping of its
file, and costs nothing. tms then gives each such tensor that file as its backup.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from .._access.replay import check_replays
from .._adopt import adopted
from .._base.arguments import Device, Size, device_of, size, tag_name
from .._base.library import ops
from .._base.logs import logged
from .._base.tensors import Search
from .._copy.other_state import held_tensors
from .._offload.offload import offload
from .._regions.region_scope import RegionScope
from .._switching import switching
from . import libraries
from .interrupts import run_to_its_end
from .load import removing_if_unused, resume
from .moving import Others, move_loaded
from .warm_up import warming_up

_STRATEGIES = "auto", "balanced", "balanced_low_0", "sequential"


@logged
def from_pretrained(
    cls: Any,
    name_or_path: Any,
    *,
    tag: str | None = None,
    device: Device = None,
    paused: bool = False,
    budget_bytes: Size | None = None,
    **kwargs: Any,
) -> Any:
    """What `cls.from_pretrained(name_or_path, **kwargs)` gives, on `device` and in `tag`.

    Each tensor that the library passes on unchanged from a safetensors file has that file as its
    backup. One that it casts, fuses, quantizes, makes up or reads from a `.bin` file has an
    ordinary backup. So has one that the library puts on a GPU by itself. It does that under a
    `device_map` of several devices, and for a quantizer that is given a `quantization_config` or a
    `device_map`, because a quantizer may choose its layout by the device.

    `PeftModel` takes its base as `name_or_path` and the adapter as `model_id`. A base that is in a
    tag stays in it, and the adapter goes to its device.

    Args:
        cls: A class of transformers, diffusers or PEFT, for a model or a pipeline.
        tag: By default the name or the path, with any `subfolder` after it. Two loads of one name
            share that tag, and so pause and resume together.
        device: By default the current GPU if there is one, or else the CPU. A `device_map` that
            means one device does the same.
        paused: Leave the tag paused, and take none of the device's memory. Weights that keep their
            files are not read, except under gVisor, which hides `/proc/self/pagemap`. A model is
            then quantized on the CPU, which may round a few codes otherwise than a GPU. PEFT and
            some quantizers still use the GPU for a moment.
        budget_bytes: Offload the model into this much of the device. It is never whole there or in
            RAM, because what the library casts or fuses passes through scratch files.
    """
    if not callable(getattr(cls, "from_pretrained", None)):
        raise TypeError(
            f"tms: expected a class with a from_pretrained, such as AutoModel, not {cls!r}"
        )
    tag = tag_name(_default_tag(name_or_path, kwargs) if tag is None else tag)
    if isinstance(name_or_path, str | Path) and str(name_or_path).startswith("~"):
        name_or_path = Path(name_or_path).expanduser()
    budget = None if budget_bytes is None else size(budget_bytes)
    is_placed = kwargs.get("device_map") is not None
    if device is None and not is_placed:
        device = getattr(name_or_path, "device", None)  # An adapter goes where its base is.
    target, is_resident = _take_device(device, kwargs), not paused and budget is None
    if target is None and not is_resident:
        raise ValueError("tms: a paused or offloaded model needs one device, and no device_map")
    if target is not None and (method := libraries.quantizer_of(cls, name_or_path, kwargs)):
        if is_resident and (is_placed or kwargs.get("quantization_config") is not None):
            # A quantizer may choose its layout and its kernels by the device.
            kwargs["device_map"] = target
        elif method == "bitsandbytes":
            # It would take a GPU, although its layout is the same on every device.
            kwargs["device_map"] = torch.device("cpu")

    # The model lives in this frame alone, so that a failure frees it.
    def load() -> Any:
        with _outside_tags(uses_scratch_files=budget is not None):
            result = _call(cls, name_or_path, kwargs)
        # With `output_loading_info`, a report follows the model.
        model = result[0] if isinstance(result, tuple) else result
        _place(model, tag, target, paused, budget)
        if (is_placed or kwargs.get("use_kernels")) and getattr(model, "use_kernels", False):
            # Transformers has chosen its kernels for the CPU.
            model.set_use_kernels(True, kwargs.get("kernel_config"))
        return result

    dtype = kwargs.get("dtype", kwargs.get("torch_dtype"))
    with removing_if_unused(tag), warming_up(target if is_resident else None, dtype):
        return load()


def _call(cls: Any, name_or_path: Any, kwargs: dict[str, Any]) -> Any:
    try:
        result = cls.from_pretrained(name_or_path, **kwargs)
    except OSError as error:
        if isinstance(name_or_path, str | os.PathLike) and any(Path(name_or_path).glob("*.packed")):
            raise OSError(
                f"tms: {name_or_path} is packed; `tms unpack` restores it, and `tms.load` reads it"
            ) from error
        raise
    if not isinstance(result, tuple | torch.nn.Module) and not hasattr(result, "components"):
        raise TypeError(f"tms: {cls.__name__} gives no model, so call its own from_pretrained")
    return result


def _default_tag(name_or_path: object, kwargs: dict[str, Any]) -> object:
    """`PeftModel` takes a model first, and the adapter's name as `model_id`."""
    name = kwargs.get("model_id", name_or_path)
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"tms: a {type(name).__name__} has no name to use as the tag; pass `tag`")
    parts = filter(None, (name, kwargs.get("subfolder")))
    return b"/".join(map(os.fsencode, parts)).decode(errors="replace")


def _take_device(device: Device, kwargs: dict[str, Any]) -> torch.device | None:
    """Takes out a `device_map` that means one device. Any other gives None, and is passed on."""
    places = kwargs.pop("device_map", None)
    if isinstance(places, dict) and list(places) == [""]:
        places = places[""]
    if places in _STRATEGIES and torch.cuda.device_count() <= 1:
        places = None
    if places is not None and device is not None:
        raise ValueError("tms: pass `device` or `device_map`, and not both")
    if isinstance(places, dict) or places in _STRATEGIES:
        kwargs["device_map"] = places
        return None
    return ops._one_device(device_of(device if places is None else places))  # type: ignore[no-any-return]


def _place(
    model: Any, tag: str, device: torch.device | None, paused: bool, budget: int | None
) -> None:
    modules: list[torch.nn.Module] = []
    found = dict(Search(on_module=modules.append, other_state=held_tensors)(model))
    if name := next((name for name, tensor in found.items() if tensor.is_meta), None):
        raise ValueError(
            f'tms: the library has left "{name}" on the meta device. '
            "To run a model that does not fit, pass `budget_bytes` and no device_map"
        )
    others = Others.STAY if budget is not None else Others.STORED if paused else Others.COPIED
    move_loaded(list(found.values()), modules, tag, device, others)
    if budget is not None:
        offload(model, budget, tag=tag, device=device)
    else:
        adopted.follow(modules, tag)
        check_replays(tag, device)
    if paused:
        switching.pause(tag)
    else:
        run_to_its_end(lambda is_interrupted: resume(tag, is_interrupted))


@contextmanager
def _outside_tags(*, uses_scratch_files: bool) -> Iterator[None]:
    """Inside, new tensors are on the CPU and in no tag, also on a loader's own threads."""
    with ExitStack() as stack:
        stack.enter_context(RegionScope(ops._open_outside, threads=True))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if uses_scratch_files:
            region = ops.current_regions()[-1]
            stack.callback(ops._use_scratch_files, region, False)
            ops._use_scratch_files(region, True)
        yield
