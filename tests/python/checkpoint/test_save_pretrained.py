"""`save(model, folder)` writes what the model's own `from_pretrained` reads."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import architectures
import tms
from architectures import answer, decoder
from equality import assert_same_values
from machine import MIB, require_hub
from tensors import equal


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


@pytest.mark.parametrize("state", ["resident", "paused", "offloaded"])
@pytest.mark.parametrize("build", [*architectures.ALL, architectures.experts])
def test_the_library_reads_a_saved_model(build, state, device, tmp_path, capfd):
    def built():
        torch.manual_seed(0)
        return build()

    (expected := built()).save_pretrained(tmp_path / "theirs")
    model = built()
    if state == "offloaded":
        tms.offload(model, 24 * MIB, device=device)
    else:
        tms.adopt(model.to(device), "a")
    if state == "paused":
        tms.pause()
    capfd.readouterr()
    tms.save(model, tmp_path / "ours")
    assert capfd.readouterr() == ("", "")
    assert state != "paused" or tms.is_paused("a")
    assert names_in(tmp_path / "ours") == names_in(tmp_path / "theirs")
    torch.manual_seed(0)
    base = [decoder()] if build is architectures.with_lora else []
    assert_same_values(type(expected).from_pretrained(*base, tmp_path / "ours"), expected)


def test_a_cast_and_the_generation_config_are_saved(tmp_path):
    model = decoder().bfloat16()
    model.generation_config.max_new_tokens = 7
    tms.save(torch.compile(model), tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (loaded.dtype, loaded.generation_config.max_new_tokens) == (torch.bfloat16, 7)
    assert all(map(torch.equal, loaded.parameters(), model.parameters()))


def test_a_model_is_saved_over_the_files_that_are_its_backup(device, tmp_path):
    (expected := decoder()).save_pretrained(tmp_path, max_shard_size="300KB")
    (tmp_path / "notes.txt").write_text("Mine")
    model = tms.from_pretrained(AutoModelForCausalLM, tmp_path, tag="a", device=device)
    model.lm_head.weight.data.copy_(expected.lm_head.weight.data.neg_())
    tms.pause()
    tms.save(model, tmp_path)
    tms.resume()
    assert {name for name in names_in(tmp_path) if "config" not in name} == {
        "model.safetensors",
        "notes.txt",
    }
    assert_same_values(AutoModelForCausalLM.from_pretrained(tmp_path), expected)
    assert_same_values(model, expected)


@pytest.mark.parametrize(
    "rival",
    [
        "pytorch_model.bin",
        "model.fp16.safetensors",
        "diffusion_pytorch_model.safetensors",
        "model.safetensors.packed",
        "adapter_config.json",
        "model_index.json",
    ],
)
def test_a_folder_with_a_checkpoint_that_a_loader_might_prefer_is_refused(rival, tmp_path):
    (tmp_path / rival).write_text("Old")
    with pytest.raises(ValueError, match=f"{tmp_path} has {rival}"):
        tms.save(decoder(), tmp_path)
    assert names_in(tmp_path) == {rival}


@pytest.mark.parametrize("shard", ["900KB", "5GB"])
@pytest.mark.parametrize("epsilon", [1e-6, 1.0], ids=["same config", "other config"])
def test_a_crash_before_each_rename_leaves_one_whole_checkpoint(epsilon, shard, tmp_path):
    def crash_before(step):
        def dying(change):
            def changing(*args, **kwargs):
                if not next(steps_left):
                    os.kill(os.getpid(), signal.SIGKILL)
                return change(*args, **kwargs)

            return changing

        steps_left = iter(range(step, -1, -1))
        os.replace, os.unlink = dying(os.replace), dying(os.unlink)
        tms.save(new, folder)
        os._exit(0)

    torch.set_num_threads(1)
    old, new = decoder(), decoder(rms_norm_eps=epsilon)
    answers, status, step = [answer(old), answer(new)], 1, 0
    while status:
        old.save_pretrained(folder := tmp_path / str(step), max_shard_size=shard)
        (folder / "notes.txt").write_text("Mine")
        status = os.waitpid(os.fork() or crash_before(step), 0)[1]
        found = answer(AutoModelForCausalLM.from_pretrained(folder))
        assert any(torch.equal(found, known) for known in answers[not status :])
        assert (folder / "notes.txt").read_text() == "Mine"
        step += 1
    assert step > 3


def test_other_threads_save_as_usual_meanwhile(tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    from safetensors.torch import save_file
    from transformers import LlamaForCausalLM, modeling_utils

    class Slow(LlamaForCausalLM):
        def save_pretrained(self, folder, **options):
            with ThreadPoolExecutor() as pool:
                pool.submit(other.save_pretrained, tmp_path / "other").result()
            super().save_pretrained(folder, **options)

    other = decoder()
    tms.save(Slow(other.config), tmp_path / "packed", packed=True)
    assert "model.safetensors.packed" in names_in(tmp_path / "packed")
    assert_same_values(AutoModelForCausalLM.from_pretrained(tmp_path / "other"), other)
    assert modeling_utils.safe_save_file is save_file


def test_the_working_directory_takes_another_model(tmp_path):
    decoder().save_pretrained(folder := tmp_path / "model")
    os.chdir(folder)
    tms.save(new := decoder(num_hidden_layers=1), ".")
    assert folder.samefile(".")
    assert not list(tmp_path.rglob(".tms-*"))
    assert_same_values(AutoModelForCausalLM.from_pretrained("."), new)


def test_a_file_that_an_index_would_hide_is_refused(tmp_path):
    decoder().save_pretrained(tmp_path, max_shard_size="300KB")
    with pytest.raises(ValueError, match=r"index\.json in place of the new model\.safetensors"):
        tms.save(decoder(), tmp_path / "model.safetensors")


def test_a_paused_model_is_saved_in_inference_mode(tmp_path):
    tms.adopt(model := architectures.convolutional(), "a")
    tms.pause()
    with torch.inference_mode():
        tms.save(model, tmp_path)
    tms.resume()
    assert_same_values(type(model).from_pretrained(tmp_path), model)


def test_a_wrapped_model_and_a_pipeline_of_transformers_are_saved_as_the_model(tmp_path):
    from transformers import pipeline

    require_hub(name := "sentence-transformers/all-MiniLM-L6-v2")
    extractor = pipeline("feature-extraction", name, device="cpu")
    model = extractor.model
    wrapped = torch.nn.DataParallel(model)
    for folder, saved in ("wrapped", wrapped), ("pipeline", extractor):
        tms.save(saved, tmp_path / folder)
        assert_same_values(type(model).from_pretrained(tmp_path / folder), model)
    assert "module.pooler.dense.bias" not in tms.load(tmp_path / "wrapped", "a", into=wrapped)
    assert tms.tag_of(model) == "a"


def test_a_model_that_is_only_renamed_is_saved_under_the_hubs_names(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    model = Dinov2Model(Dinov2Config(hidden_size=24, num_hidden_layers=1))
    model.save_pretrained(tmp_path / "theirs")
    tms.save(model, tmp_path / "ours")
    assert equal(*(load_file(tmp_path / side / "model.safetensors") for side in ("ours", "theirs")))
