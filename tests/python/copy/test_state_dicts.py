"""`copy_state` takes what `load_state_dict` takes."""

import warnings

import pytest
import torch
from torch import nn

import tms
from tensors import equal, same
from wrappers import Quantised


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.embedding, self.head = nn.Linear(4, 4), nn.Embedding(8, 4), nn.Linear(4, 8)
        self.head.weight = self.embedding.weight
        self.register_buffer("rotary", torch.rand(4), persistent=False)


def test_a_state_dict_may_lack_the_unsaved_buffers(device):
    source, target, last = (Model().to(device) for _ in range(3))
    expected = {name: own.cpu().clone() for name, own in source.state_dict().items()}
    rotary = target.rotary.cpu().clone()
    tms.adopt(source, "a")
    tms.pause()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert tms.copy_state(source.state_dict(), target) == ([], [])
        tms.copy_state(source, last.state_dict())
    assert equal(target.state_dict(), expected)
    assert equal(last.state_dict(), expected)
    assert same(target.rotary, rotary)
    with pytest.raises(ValueError, match=r"body\.bias: missing from the source$"):
        tms.copy_state({name: own for name, own in expected.items() if name != "body.bias"}, target)


@pytest.mark.parametrize("side", ["source", "target"])
def test_a_state_dict_that_leaves_discarded_buffers_unfilled_gets_a_warning(device, side):
    source, target, other = (Model().to(device) for _ in range(3))
    other.register_buffer("cache", torch.ones(4).to(device), persistent=False)
    tms.adopt([other, target], "a", backup=None)
    pair = (source.state_dict(), target) if side == "source" else (source, target.state_dict())
    with pytest.warns(UserWarning, match=f'the {side} lacks "rotary", whose') as warned:
        tms.copy_state(*pair)
    assert len(warned) == 1
    tms.keep(target.buffers())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tms.copy_state(*pair)


def test_without_strict_the_rest_is_left_out_and_named(device):
    target, reference = Model().to(device), Model()
    reference.load_state_dict(target.state_dict())
    state = Model().state_dict() | {"value_head": torch.ones(1)}
    del state["body.weight"]
    left_out = tms.copy_state(state, torch.compile(target), strict=False)
    assert left_out == reference.load_state_dict(state, strict=False)
    assert equal(target.state_dict(), reference.state_dict())
    del state["head.weight"]
    assert tms.copy_state(state, target, strict=False).missing_keys == ["body.weight"]


def test_without_strict_a_name_that_both_have_must_still_fit():
    target = {"weight": torch.zeros(4), "bias": torch.zeros(4)}
    for misfit in torch.ones(5), Quantised(torch.ones(4, dtype=torch.int8), torch.ones(1)):
        with pytest.raises(ValueError, match="nothing was copied"):
            tms.copy_state({"weight": misfit, "bias": torch.ones(4)}, target, strict=False)
    with pytest.warns(UserWarning, match='copied nothing.*"model.bias"'):
        tms.copy_state({"model.bias": torch.ones(4)}, target, strict=False)
    assert not target["bias"].any()


def test_a_part_that_is_called_module_keeps_its_name():
    target = nn.ModuleDict({"module": nn.Linear(1, 1), "other": nn.Linear(1, 1)})
    tms.copy_state({"module.bias": torch.tensor([5.0])}, target, strict=False)
    assert target["module"].bias.item() == 5


def test_a_weight_is_not_copied_without_its_scale():
    def add_scale(module, state, prefix, _):
        state[f"{prefix}scale"] = module.scale

    target = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    target[0].scale = torch.ones(1)
    target[0].register_state_dict_post_hook(add_scale)
    assert "0.scale" in tms.copy_state({"1.bias": torch.ones(1)}, target, strict=False).missing_keys
    with pytest.raises(ValueError, match=r"0\.scale: missing from the source$"):
        tms.copy_state({"0.weight": torch.ones(1, 1)}, target, strict=False)


def test_the_extra_state_of_a_state_dict_is_set():
    class Counting(nn.Linear):
        def get_extra_state(self):
            return self.counts

        def set_extra_state(self, state):
            self.counts = state

    source, target = (nn.Sequential(Counting(1, 1)) for _ in range(2))
    source[0].counts, target[0].counts = {"steps": range(3), "sum": torch.ones(1)}, None
    left_out = tms.copy_state({"0.bias": torch.ones(1)}, target, strict=False)
    assert left_out.missing_keys == ["0.weight", "0._extra_state"]
    tms.copy_state(source.state_dict(), target)
    assert target[0].counts == source[0].counts
    assert target[0].counts["sum"] is not source[0].counts["sum"]
