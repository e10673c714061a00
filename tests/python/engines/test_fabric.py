"""Fabric handles, through which a connector exports memory over multi-node NVLink."""

import ctypes

import pytest

import receiver
import tms
from machine import HAS_GPU, MIB, call
from tensors import noise, same, tagged

DESCRIPTOR, FABRIC = 1, 8
NOT_PERMITTED, NOT_SUPPORTED = "800", "801"


class Properties(ctypes.Structure):
    """CUDA's `CUmemAllocationProp`."""

    _fields_ = [
        *((name, ctypes.c_int) for name in ("type", "handle_types", "location_type", "device")),
        ("rest", ctypes.c_uint64 * 2),
    ]


def handle_types(tensor) -> int:
    """Asks the driver, as a connector does."""
    driver, handle, found = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64(), Properties()
    address = ctypes.c_void_p(tensor.data_ptr())
    assert driver.cuMemRetainAllocationHandle(ctypes.byref(handle), address) == 0
    assert driver.cuMemGetAllocationPropertiesFromHandle(ctypes.byref(found), handle) == 0
    assert driver.cuMemRelease(handle) == 0
    return found.handle_types


def driver_grants_fabric() -> bool:
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    wanted = Properties(type=1, handle_types=DESCRIPTOR | FABRIC, location_type=1)
    size, flags = ctypes.c_size_t(2 * MIB), ctypes.c_uint64()
    return driver.cuMemCreate(ctypes.byref(handle), size, ctypes.byref(wanted), flags) == 0


def print_handle_types() -> None:
    """Prints them before a pause and after a resume. Another process then maps the memory."""
    source = noise(4 * MIB)
    tensor = tagged(source, "cuda")
    before = handle_types(tensor)
    tms.pause()
    tms.resume()
    print(before, handle_types(tensor))
    assert same(tensor, source)
    with receiver.started() as other:
        other.keep(tensor)
        assert other.read() == source.numpy().tobytes()
        other.drop()


@pytest.mark.skipif(HAS_GPU, reason="a real GPU cannot be told what to support")
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"FAKE_CUDA_FABRIC": "0"}, DESCRIPTOR | FABRIC),
        ({"FAKE_CUDA_FABRIC": NOT_PERMITTED}, DESCRIPTOR),
        ({"FAKE_CUDA_FABRIC": NOT_SUPPORTED}, DESCRIPTOR),
        ({"FAKE_CUDA_FABRIC": "0", "FAKE_CUDA_DRIVER": "12020"}, DESCRIPTOR),
    ],
    ids=["permitted", "no IMEX channel", "unsupported", "old driver"],
)
def test_memory_is_shareable_with_or_without_fabric(variables: dict[str, str], expected: int):
    assert call(print_handle_types, **variables) == f"{expected} {expected}"


def test_memory_has_fabric_handles_if_this_driver_grants_them():
    found = handle_types(tagged(noise(MIB), "cuda"))
    print(f"descriptor: {bool(found & DESCRIPTOR)}, fabric: {bool(found & FABRIC)}", flush=True)
    assert found == (DESCRIPTOR | FABRIC if driver_grants_fabric() else DESCRIPTOR)
