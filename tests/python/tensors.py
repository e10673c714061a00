"""Test data that needs no kernel on its device."""

import contextlib
import ctypes

import torch

import machine
import tms


def noise(nbytes):
    """Torch draws and compares one element at a time, so this and `same` work on whole words."""
    with tms.outside():
        raw, whole = torch.empty(nbytes, dtype=torch.uint8), nbytes // 8 * 8
        raw[:whole].view(torch.int64).random_(-(1 << 63), None)
        raw[whole:].random_()
        return raw


def weights(nbytes, dtype=torch.bfloat16):
    with tms.outside():
        return (torch.randn(nbytes // dtype.itemsize) * 0.02).to(dtype)


def empty(nbytes, device):
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def tagged(source, device, tag="a", **options):
    with tms.region(tag, device=device, **options):
        return source.to(device, copy=True)


def same(tensor, expected):
    with tms.outside():
        both = [side.cpu().view(torch.uint8) for side in (tensor, expected)]
        with contextlib.suppress(RuntimeError):  # Not every shape has whole words.
            both = [side.view(torch.int64) for side in both]
        return torch.equal(*both)


def equal(found, expected):
    return found.keys() == expected.keys() and all(
        (tensor.shape, tensor.dtype) == (found[name].shape, found[name].dtype)
        and same(found[name].reshape(-1), tensor.reshape(-1))
        for name, tensor in expected.items()
    )


def used(device):
    """What the system says, not what tms says."""
    if device == "cpu":
        return machine.rss()
    free, total = torch.cuda.mem_get_info()
    return total - free


def is_in_one_allocation(tensor):
    start, size = ctypes.c_size_t(), ctypes.c_size_t()
    ask = ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2
    assert ask(ctypes.byref(start), ctypes.byref(size), ctypes.c_size_t(tensor.data_ptr())) == 0
    return tensor.data_ptr() + tensor.nbytes <= start.value + size.value


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def fill_the_card():
    hoard = []
    for size in 1024 * machine.MIB, 32 * machine.MIB, machine.MIB:
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                hoard.append(empty(size, "cuda"))
    return hoard
