"""State that is neither a parameter nor a buffer is saved, copied and paused with the rest."""

import numpy
import pytest
import torch

import tms


class Scaled(torch.nn.Linear):
    def __init__(self, step, device):
        super().__init__(4, 4)
        self.to(device).scale, self.step = torch.rand(4).to(device), step

    def get_extra_state(self):
        return {"scale": self.scale.clone(), "step": self.step}

    def set_extra_state(self, state):
        self.scale, self.step = state["scale"], state["step"]


def test_extra_state_is_paused_and_copied(device):
    source, target = Scaled(1, device), Scaled(2, device)
    expected = source.scale.tolist()
    for tag, model in ("a", source), ("b", target):
        tms.adopt(model, tag)
    tms.pause("a")
    assert tms.tag_of(source.scale) == "a"
    tms.copy_state(source, torch.compile(target))
    assert (target.step, target.scale.tolist(), target.scale.device.type) == (1, expected, device)
    tms.pause("b")
    assert tms.tag_of(target.scale) == "b"
    with pytest.raises(ValueError, match=r'nothing was copied.*"_extra_state"'):
        tms.copy_state(source, torch.nn.Linear(4, 4))


def test_what_a_hook_adds_to_the_state_is_copied():
    def add_scale(module, state, prefix, _):
        state[f"{prefix}scale"] = module.scale

    source, target = (torch.nn.Sequential(torch.nn.Linear(4, 4)) for _ in range(2))
    for model in source, target:
        model.scale = torch.rand(4)
        model.register_state_dict_post_hook(add_scale)
    tms.copy_state(source, target)
    assert torch.equal(target.scale, source.scale)


def test_weights_inside_torchs_own_objects_are_named(tmp_path):
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
        return torch.ao.quantization.quantize_dynamic(model)

    source = build()
    with pytest.warns(UserWarning, match="_packed_params.*a pause does not free it"):
        tms.adopt(source, "a")
    for call in lambda: tms.copy_state(source, build()), lambda: tms.save(source, tmp_path):
        with pytest.raises(ValueError, match="_packed_params"):
            call()


@pytest.mark.parametrize("value", [numpy.ones(3), numpy.int64(3), [0.9], "text", None], ids=repr)
def test_no_value_of_a_dict_is_dropped_in_silence(value, tmp_path):
    source = {"weight": torch.ones(4), "inner": {"other": value}}
    with pytest.raises(ValueError, match=r'cannot save "inner\.other'):
        tms.save(source, tmp_path)
    with pytest.warns(UserWarning, match=r'has not copied "inner\.other'):
        tms.copy_state(source, {"weight": torch.zeros(4), "inner": {"other": 5}})
    assert not list(tmp_path.iterdir())
