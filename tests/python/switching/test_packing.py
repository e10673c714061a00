"""Weights of 8 bits pack to near their entropy, in every place where tms keeps bytes."""

import math

import pytest
import torch

import tms
from machine import MIB
from tensors import same, tagged


@pytest.fixture(params=[torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8], ids=str)
def dtype(request):
    return request.param


def quantized(nbytes, dtype):
    """A matrix with a scale for each row, and a zero point if it is unsigned."""
    weight = torch.randn(nbytes // 640, 640)
    weight /= weight.abs().amax(1, keepdim=True)
    if dtype.is_floating_point:
        return (weight * torch.finfo(dtype).max).to(dtype)
    return (weight * 127 + 128 * (dtype == torch.uint8)).round().to(dtype)


def entropy(tensor):
    shares = torch.bincount(tensor.view(torch.uint8).flatten()) / tensor.nbytes
    return float(torch.special.entr(shares).sum()) / math.log(256)


@pytest.mark.parametrize(("backup", "nbytes"), [("host", 5 * MIB), ("disk", MIB // 2)])
def test_a_backup_is_near_the_entropy(backup, nbytes, dtype, device):
    tms.configure(packing="on")
    source = quantized(nbytes, dtype)
    tensor = tagged(source, device, backup=backup, retain=False)
    assert 0 < tms.pause().bytes_copied / source.nbytes - entropy(source) < 0.03
    # The CPU unpacks what the device has packed.
    assert same(tms.read_backup(tensor), source)
    tms.resume()
    assert same(tensor, source)


def test_a_checkpoint_is_near_the_entropy(dtype, tmp_path):
    source, file = quantized(3 * MIB // 2, dtype), tmp_path / "model.safetensors"
    tms.save({"weight": source}, file, packed=True)
    assert file.stat().st_size / source.nbytes - entropy(source) < 0.03
    assert same(tms.load(file, "a", device="cpu")["weight"], source)


@pytest.mark.gpu
def test_many_chunks_at_once_survive_beside_wider_weights(dtype):
    """It keeps a GPU busy with blocks of both codes, so that a race between threads can show."""
    sources = [quantized(3 * MIB, dtype).view(torch.uint8), torch.randn(MIB // 2).bfloat16()]
    whole = torch.cat([source.view(torch.uint8).flatten() for source in sources]).cuda().repeat(64)
    tensor = tagged(whole, "cuda", backup="host")
    for shift in 2, 4098, 3 * MIB:
        tensor.copy_(expected := whole.roll(shift))
        assert tms.pause().bytes_copied < 0.95 * tensor.nbytes
        tms.resume()
        assert torch.equal(tensor, expected)
