"""The scales of bitsandbytes and torchao are saved, copied and paused with the weights."""

from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

import tms
from architectures import answer, decoder
from tensors import equal

# Importing them would start CUDA, which must not happen before a test's process is forked.
pytestmark = pytest.mark.skipif(
    not (find_spec("bitsandbytes") and find_spec("torchao")),
    reason="needs bitsandbytes and torchao",
)


def nf4(**options):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True} | options
    return BitsAndBytesConfig(load_in_4bit=True, **options)


def int8():
    return BitsAndBytesConfig(load_in_8bit=True)


def torchao_int8():
    from torchao.quantization import Int8WeightOnlyConfig

    return TorchAoConfig(Int8WeightOnlyConfig(version=2))


@pytest.fixture(params=[nf4, int8, torchao_int8])
def config(request):
    return request.param


def quantized(folder, config, device):
    if not folder.exists():
        decoder().bfloat16().save_pretrained(folder)
    options = {"quantization_config": config, "device_map": device}
    return AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize("paused", [False, True])
def test_a_model_is_quantized_as_it_loads(config, paused, compute, tmp_path):
    # A paused load quantizes on the CPU.
    quantized(tmp_path / "a", config(), "cpu" if paused else compute).save_pretrained(
        tmp_path / "b"
    )
    expected = answer(AutoModelForCausalLM.from_pretrained(tmp_path / "b", device_map=compute))
    options = {"quantization_config": config(), "device": compute, "paused": paused}
    model = tms.from_pretrained(AutoModelForCausalLM, tmp_path / "a", **options)
    for _ in range(2):
        assert not tms.coverage(model).untagged
        tms.resume()
        assert torch.equal(answer(model), expected)
        tms.pause()


def test_a_paused_quantized_model_is_saved_and_copied(config, compute, tmp_path):
    source, target = (quantized(tmp_path / name, config(), compute) for name in "ab")
    expected = answer(quantized(tmp_path / "a", config(), compute))
    tms.adopt(source, "a")
    assert not tms.coverage(source).untagged
    tms.pause()
    tms.save(source, tmp_path / "saved")
    tms.copy_state(source, target)
    assert torch.equal(answer(target), expected)
    for load in AutoModelForCausalLM.from_pretrained, tms_load:
        assert torch.equal(answer(load(tmp_path / "saved", device_map=compute)), expected)


def tms_load(folder, **options):
    return tms.from_pretrained(AutoModelForCausalLM, folder, **options)


def test_a_file_gets_the_scales_and_load_refuses_to_drop_them(tmp_path):
    model, file = quantized(tmp_path / "a", nf4(), "cpu"), tmp_path / "model.safetensors"
    tms.save(model, file)
    assert equal(load_file(file), model.state_dict())
    with pytest.raises(ValueError, match=r"absmax.*tms\.from_pretrained"):
        tms.load(file, "a", into=model, strict=False, device="cpu")


def test_codes_of_another_kind_are_not_copied(tmp_path):
    source = quantized(tmp_path / "a", nf4(), "cpu")
    target = quantized(tmp_path / "b", nf4(bnb_4bit_quant_type="fp4"), "cpu")
    expected = {name: tensor.clone() for name, tensor in target.state_dict().items()}
    with pytest.raises(ValueError, match=r"nothing was copied.*quant_type"):
        tms.copy_state(source, target)
    assert equal(target.state_dict(), expected)


def test_a_model_that_has_run_is_saved_right_or_refused(tmp_path):
    config = nf4(bnb_4bit_use_double_quant=False)
    model, target = (quantized(tmp_path / name, config, "cpu") for name in "ab")
    expected, _ = answer(model), answer(target)
    tms.copy_state(model, target)
    # Only on some CPUs does bitsandbytes repack the weights at their first use.
    if getattr(model.model.layers[0].mlp.up_proj.weight.quant_state, "packing_format_for_cpu", 0):
        with pytest.raises(ValueError, match="cannot save a Linear4bit that has run"):
            tms.save(model, tmp_path / "saved")
    else:
        tms.save(model, tmp_path / "saved")
        assert torch.equal(answer(tms_load(tmp_path / "saved", device="cpu")), expected)
    assert torch.equal(answer(model), expected)
    assert torch.equal(answer(target), expected)


def test_a_quantized_model_is_offloaded_with_its_scales(config, compute, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4}
    decoder(**sizes).bfloat16().save_pretrained(tmp_path / "a")
    # A GPU would choose other codes than the CPU does.
    (model := quantized(tmp_path / "a", config(), "cpu")).save_pretrained(tmp_path / "b")
    twin = AutoModelForCausalLM.from_pretrained(tmp_path / "b", device_map=compute)
    handle = tms.offload(model, "16MiB", device=compute)
    assert not tms.coverage(model).untagged
    expected = answer(twin)
    for _ in range(2):
        assert torch.equal(answer(model), expected)
    assert handle.stats()["streamed_bytes"] > 0
    assert tms.stats(handle.tag)["peak_resident_bytes"] <= 16 << 20
