"""Checks and conversions that give a plainer error than a schema mismatch would."""

import math
import numbers
import operator
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Literal, SupportsIndex, TypeAlias, cast

import torch

Backup: TypeAlias = Literal["auto", "host", "disk", "mapped"] | None
Device: TypeAlias = torch.device | str | int | None
Size: TypeAlias = float | str
Tags: TypeAlias = str | Iterable[str]


class _Omitted(str):
    """A default that can be told from the same word when a caller passes it."""


AUTO = cast(Literal["auto"], _Omitted("auto"))
"""The default backup, which gives way to what has been chosen for a tag before."""


def tag_name(tag: object) -> str:
    if not isinstance(tag, str):
        raise TypeError(f"tms: a tag is a str, not {type(tag).__name__}")
    try:
        tag.encode()
    except UnicodeEncodeError:
        raise ValueError(f"tms: the tag {tag!r} is not valid Unicode") from None
    return tag


def tag_names(*arguments: Tags) -> list[str]:
    """The tags in arguments that are each a tag or a list of tags, without repeats."""
    names: list[object] = []
    for tags in arguments:
        names += (
            tags if isinstance(tags, Iterable) and not isinstance(tags, str | bytes) else [tags]
        )
    return list(dict.fromkeys(map(tag_name, names)))


_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)(e\+?\d{1,2})?\s*(?:([kmgt])(i?))?(b?)\s*", re.IGNORECASE)


def _bytes_in(text: str) -> float:
    match = _SIZE.fullmatch(text) if len(text) < 100 else None
    if not match:
        raise ValueError(f'tms: {text[:100]!r} is not a size such as "8GB" or "1.5GiB"')
    digits, exponent, prefix, is_binary, unit = match.groups("")
    if prefix and not is_binary and (not unit or (prefix + unit).istitle()):
        other = "bits or bytes" if unit else "a power of 1,000 or of 1,024"
        raise ValueError(
            f"tms: the unit of {text!r} could mean {other}. "
            f'Write "{prefix.upper()}B" or "{prefix.upper()}iB"'
        )
    power = " kmgt".index(prefix.lower() or " ")
    return float(Decimal(digits + exponent) * (1024 if is_binary else 1000) ** power)


def size(nbytes: SupportsIndex | Size) -> int:
    """A number of bytes, which may be written as `4e9`, `"4GB"` or `"4GiB"`."""
    if isinstance(nbytes, str):
        nbytes = _bytes_in(nbytes)
    if isinstance(nbytes, SupportsIndex):
        nbytes = operator.index(nbytes)
    elif not isinstance(nbytes, numbers.Real):
        raise TypeError(f"tms: a size is a number of bytes, not {nbytes!r}")
    elif math.isnan(nbytes):
        raise ValueError("tms: a size cannot be NaN")
    elif 0 < abs(nbytes) < 1:
        raise ValueError(f"tms: a size is a number of bytes, not a fraction such as {nbytes}")
    return int(max(-1, min(nbytes, 2**63 - 1)))


def backup_name(backup: object) -> str | None:
    """None if the caller has not chosen one. The core refuses a name that it does not know."""
    return None if backup is AUTO else "none" if backup is None else str(backup)


def retain_choice(retain: object) -> bool | None:
    return None if retain is None else bool(retain)


def device_of(device: Device) -> torch.device | None:
    if isinstance(device, int):
        return torch.device("cuda", device)
    return None if device is None else torch.device(device)
