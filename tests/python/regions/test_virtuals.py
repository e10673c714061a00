"""A virtual of torch's allocator that tms does not override compiles, and runs a stub."""

import re
from collections import Counter

from machine import ROOT, SITE

CLASSES = {
    "core/Allocator.h": "struct C10_API Allocator {",
    "core/CachingDeviceAllocator.h": "struct C10_API DeviceAllocator ",
    "cuda/CUDACachingAllocator.h": "class CUDAAllocator ",
}


def code(path):
    return re.sub(r"//.*|/\*(?s:.*?)\*/", "", path.read_text())


def test_every_virtual_is_forwarded():
    declared = Counter()
    for header, opening in CLASSES.items():
        body = code(SITE / "torch/include/c10" / header).split(opening)[1].split("\n};")[0]
        declared.update(re.findall(r"\bvirtual\b[^(~]*?(\w+)\(", body))
    forwarding = code(ROOT / "cpp/src/cuda/forwarding.h")
    overridden = Counter(re.findall(r"(\w+)\([^{};]*\boverride\b", forwarding))
    assert declared.total() >= 48
    assert declared - overridden == Counter()

    # A guard that CMake does not know would leave its virtual out.
    guards = set(re.findall(r"#ifdef TMS_HAS_(\w+)", forwarding))
    assert guards <= set((ROOT / "cmake/cuda.cmake").read_text().replace(")", " ").split())
