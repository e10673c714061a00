"""A copy that begins while the swap from its source to its target is still running."""

import pytest
import torch

import tms
from machine import HAS_GPU, MIB
from tensors import equal, noise, tagged, weights


def contents():
    return {"small": noise(999), "packs": weights(17 * MIB), "noise": noise(3 * MIB)}


def sides(device, **options):
    def side(tag, **options):
        return {name: tagged(own, device, tag, **options) for name, own in contents().items()}

    generator = side("generator", backup=None)
    tms.pause()
    return side("trainer", **options), generator


@pytest.mark.parametrize(
    "options", [{"retain": True}, {"retain": False}, {"backup": "disk"}], ids=str
)
def test_the_target_gets_the_latest_weights(device, options):
    trainer, generator = sides(device, **options)
    for _ in range(2):
        tms.copy_state(expected := contents(), trainer)
        pending = tms.swap_async(pause="trainer", resume="generator")
        tms.copy_state(trainer, generator)
        assert equal(generator, expected)
        pending.wait()
        tms.swap(pause="generator", resume="trainer")
        assert equal(trainer, expected)


def test_the_copy_ends_before_the_rest_of_the_trainer_has_left():
    trainer, generator = sides("cuda")
    _moments = [tagged(weights(32 * MIB), "cuda", "optimizer") for _ in range(32 if HAS_GPU else 3)]
    pending = tms.swap_async(pause=["trainer", "optimizer"], resume="generator")
    tms.copy_state(trainer, generator)
    assert not pending.done()
    tms.resume("trainer")
    assert equal(generator, trainer)


@pytest.mark.gpu
def test_master_weights_are_converted_meanwhile():
    expected = [weights(100 * MIB, torch.float32) for _ in range(4)]
    generator = [tagged(own.bfloat16() * 0, "cuda", "generator", backup=None) for own in expected]
    tms.pause()
    trainer = [tagged(own, "cuda", "trainer") for own in expected]
    tms.swap_async(pause="trainer", resume="generator")
    tms.copy_state(trainer, generator)
    assert all(map(torch.equal, generator, (own.bfloat16().cuda() for own in expected)))


def test_a_discarded_source_is_refused(device):
    trainer, generator = sides(device, backup=None)
    tms.swap_async(pause="trainer", resume="generator")
    with pytest.raises(ValueError, match="the source has no backup"):
        tms.copy_state(trainer, generator)
