"""`from_pretrained` gives what each library's own loader gives."""

import json
import os
import queue
import threading
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import architectures
import tms
from architectures import answer, decoder, encoder_decoder
from equality import assert_equal_models, modules_of
from machine import MIB, require_hub

HUB = {
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "AutoModelForCausalLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
    "google/flan-t5-small": "AutoModelForSeq2SeqLM",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "microsoft/resnet-50": "AutoModelForImageClassification",
    "facebook/dinov2-small": "AutoModel",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
    "facebook/wav2vec2-base-960h": "AutoModelForCTC",
    "google/ddpm-cifar10-32": "DiffusionPipeline",
}


def both(cls, name, tms_options, **options):
    """The model from tms and the library's own. A tensor that is made up is random."""
    torch.manual_seed(0)
    model = tms.from_pretrained(cls, name, **tms_options, **options)
    torch.manual_seed(0)
    return model, cls.from_pretrained(name, **options)


def share_in_files(tag):
    stats = tms.stats(tag)
    return stats["checkpoint_bytes"] / stats["live_bytes"]


def large_decoder(**options):
    return decoder(hidden_size=512, intermediate_size=1024, num_hidden_layers=6, **options)


@pytest.mark.parametrize("name", HUB)
def test_a_hub_model_is_its_librarys_own_through_a_pause(name, compute):
    import diffusers

    require_hub(name)
    cls = getattr(diffusers if HUB[name].endswith("Pipeline") else transformers, HUB[name])
    model, reference = both(cls, name, {"device": compute})
    assert_equal_models(model, reference)
    assert all(tms.coverage(part).tags.keys() == {name} for part in modules_of(model).values())
    assert all(part.device.type == compute for part in modules_of(model).values())
    # The library fuses Granite's experts, which then have an ordinary backup.
    assert share_in_files(name) > (0.9 if "granite" not in name else 0.05)
    tms.pause()
    tms.resume()
    assert_equal_models(model, reference)


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize("build", [*architectures.ALL, architectures.experts])
def test_each_library_gives_its_own_model(build, paused, device, tmp_path):
    (saved := build()).save_pretrained(tmp_path / "model")
    cls = type(saved)
    if build is architectures.with_lora:
        from peft import AutoPeftModelForCausalLM as cls

        decoder().save_pretrained(tmp_path / "base")
        config = tmp_path / "model/adapter_config.json"
        base = {"base_model_name_or_path": str(tmp_path / "base"), "task_type": "CAUSAL_LM"}
        config.write_text(json.dumps(json.loads(config.read_text()) | base))
    model, reference = both(cls, tmp_path / "model", {"device": device, "paused": paused})
    (tag,) = tms.tags()
    assert (tag, tms.is_paused(tag)) == (str(tmp_path / "model"), paused)
    assert not paused or tms.stats()["peak_resident_bytes"] == 0
    tms.resume()
    assert_equal_models(model, reference)
    assert not tms.coverage(model).untagged


def test_an_adapter_goes_onto_a_model_that_is_loaded_already(compute, tmp_path):
    from peft import PeftModel

    decoder().save_pretrained(tmp_path / "base")
    architectures.with_lora().save_pretrained(tmp_path / "adapter")
    base, reference = both(AutoModelForCausalLM, tmp_path / "base", {"device": compute})
    adapter = str(tmp_path / "adapter")
    model = tms.from_pretrained(PeftModel, base, model_id=adapter, device=compute)
    reference = PeftModel.from_pretrained(reference.to(compute), adapter)
    assert tms.coverage(model).tags.keys() == {str(tmp_path / "base"), adapter}
    tms.pause()
    tms.resume()
    assert torch.equal(answer(model), answer(reference))


def test_only_what_the_loader_changes_takes_an_ordinary_backup(device, tmp_path):
    large_decoder().save_pretrained(tmp_path, max_shard_size="20MB")
    plain = tms.from_pretrained(AutoModelForCausalLM, tmp_path, tag="plain", device=device)
    options = {"tag": "cast", "device": device}
    cast, reference = both(AutoModelForCausalLM, tmp_path, options, dtype=torch.bfloat16)
    assert tms.stats("plain")["checkpoint_bytes"] >= sum(
        weight.nbytes for weight in plain.parameters()
    )
    assert tms.stats("cast")["checkpoint_bytes"] == 0
    assert tms.pause("plain").bytes_copied <= 2 * MIB
    tms.pause("cast")
    tms.resume()
    assert_equal_models(cast, reference)


def test_a_tensor_that_the_loader_writes_in_place_is_not_taken_from_the_file(device, tmp_path):
    class Editing(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *args, **kwargs):
            model = super().from_pretrained(*args, **kwargs)
            model.lm_head.weight.data[50, 7] = 123
            return model

    large_decoder().save_pretrained(tmp_path)
    model, reference = both(Editing, tmp_path, {"device": device, "paused": True})
    tms.resume()
    assert_equal_models(model, reference)
    assert 0.99 < share_in_files(str(tmp_path)) < 1


def test_a_head_that_differs_from_its_tied_embedding_stays(device, tmp_path):
    (saved := decoder()).save_pretrained(tmp_path)
    saved.config.tie_word_embeddings = True
    saved.config.save_pretrained(tmp_path)
    model, reference = both(AutoModelForCausalLM, tmp_path, {"device": device})
    assert_equal_models(model, reference)
    assert torch.equal(model.lm_head.weight.cpu(), saved.lm_head.weight)


def test_the_librarys_arguments_are_passed_on(device, tmp_path):
    saved = encoder_decoder()
    saved.generation_config.max_new_tokens = 7
    saved.save_pretrained(tmp_path / "inner", variant="small")
    options = {"subfolder": "inner", "variant": "small", "dtype": torch.float16}
    (model, report), (reference, expected) = both(
        AutoModelForSeq2SeqLM, tmp_path, {"device": device}, output_loading_info=True, **options
    )
    assert_equal_models(model, reference)
    assert {weight.dtype for weight in model.parameters()} == {torch.float16, torch.float32}
    assert (model.generation_config.max_new_tokens, report) == (7, expected)


def test_a_pickled_checkpoint_loads_and_its_file_may_then_change(device, tmp_path):
    (saved := decoder()).config.save_pretrained(tmp_path)
    torch.save(saved.state_dict(), file := tmp_path / "pytorch_model.bin")
    model = tms.from_pretrained(AutoModelForCausalLM, tmp_path, tag="a", device=device, paused=True)
    os.truncate(file, 0)
    tms.resume()
    assert tms.stats("a")["checkpoint_bytes"] == 0
    assert all(map(torch.equal, model.cpu().parameters(), saved.parameters()))


def test_a_paused_load_reads_no_weights(device, tmp_path):
    def mapped_and_read():
        lines = Path("/proc/self/io").read_text() + Path("/proc/self/status").read_text()
        figures = dict(line.split()[:2] for line in lines.splitlines() if len(line.split()) > 1)
        return int(figures["rchar:"]) + 1024 * int(figures["VmHWM:"])

    if not Path("/proc/self/pagemap").exists():
        pytest.skip("this kernel does not say which pages have been written")
    decoder().save_pretrained(tmp_path / "small")
    (saved := decoder(vocab_size=200_000)).save_pretrained(tmp_path / "large")
    tms.from_pretrained(AutoModelForCausalLM, tmp_path / "small", device=device, paused=True)
    Path("/proc/self/clear_refs").write_text("5")
    before = mapped_and_read()
    tms.from_pretrained(AutoModelForCausalLM, tmp_path / "large", device=device, paused=True)
    assert mapped_and_read() - before < saved.lm_head.weight.nbytes / 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_a_budget_the_model_is_never_whole_on_the_device(dtype, compute, tmp_path):
    large_decoder().save_pretrained(tmp_path)
    options = {"device": compute, "budget_bytes": 16 * MIB}
    model, reference = both(AutoModelForCausalLM, tmp_path, options, dtype=dtype)
    assert torch.equal(answer(model), answer(reference.to(compute)))
    assert tms.stats()["peak_resident_bytes"] <= 16 * MIB < reference.get_memory_footprint()


def test_with_a_budget_a_cast_model_is_never_whole_in_ram(tmp_path):
    def anonymous():
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.partition("RssAnon:")[2].split()[0])

    def watch():
        while not is_done.wait(0.002):
            samples.append(anonymous())

    saved = decoder(hidden_size=1024, intermediate_size=2048, num_hidden_layers=10).bfloat16()
    saved.save_pretrained(tmp_path)
    samples, is_done = [anonymous()], threading.Event()
    threading.Thread(target=watch).start()
    options = {"device": "cpu", "budget_bytes": 32 * MIB, "dtype": torch.float32}
    model = tms.from_pretrained(AutoModelForCausalLM, tmp_path, **options)
    is_done.set()
    assert max(samples) - samples[0] < model.get_memory_footprint() / 3


def test_a_region_and_a_default_device_do_not_capture_the_load(tmp_path):
    decoder().save_pretrained(tmp_path)
    with tms.region("other", device="cpu"), torch.device("meta"):
        model = tms.from_pretrained(AutoModelForCausalLM, tmp_path, tag="a", device="cpu")
    assert_equal_models(model, AutoModelForCausalLM.from_pretrained(tmp_path))
    assert tms.coverage(model).tags.keys() == {"a"}


@pytest.mark.parametrize("places", ["cuda", "cuda:0", 0, {"": 0}, torch.device("cuda")], ids=str)
def test_a_device_map_may_name_the_device(places, tmp_path):
    decoder().save_pretrained(tmp_path)
    model = tms.from_pretrained(AutoModelForCausalLM, tmp_path, tag="a", device_map=places)
    assert model.device == torch.device("cuda", 0)
    assert share_in_files("a") > 0.99


def test_a_load_that_fails_says_why_and_leaves_no_tag(tmp_path):
    decoder().save_pretrained(tmp_path)
    for options, kind, cause in [
        ({"device": "cpu", "device_map": "cpu"}, ValueError, "not both"),
        ({"device": "cpu", "budget_bytes": 1}, ValueError, "budget"),
        ({"device_map": {"model": "cpu", "lm_head": "cpu"}, "paused": True}, ValueError, "one dev"),
        ({"subfolder": "nothing"}, (OSError, ValueError), str(tmp_path)),
    ]:
        with pytest.raises(kind, match=cause):
            tms.from_pretrained(AutoModelForCausalLM, tmp_path, **options)
    with pytest.raises(TypeError, match="a class with a from_pretrained"):
        tms.from_pretrained(str(tmp_path), AutoModelForCausalLM)
    with pytest.raises(TypeError, match="AutoConfig gives no model"):
        tms.from_pretrained(transformers.AutoConfig, tmp_path)
    tms.save(decoder(), tmp_path / "packed", packed=True)
    with pytest.raises(OSError, match="`tms unpack` restores it"):
        tms.from_pretrained(AutoModelForCausalLM, tmp_path / "packed")
    torch.cuda.init()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    with pytest.raises(torch.OutOfMemoryError):
        tms.from_pretrained(AutoModelForCausalLM, tmp_path, device="cuda")
    assert tms.tags() == []


def test_a_file_that_is_replaced_during_the_load_gives_the_weights_that_were_read(tmp_path):
    class Overtaken(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *args, **kwargs):
            model = super().from_pretrained(*args, **kwargs)
            save_file({name: -tensor for name, tensor in load_file(file).items()}, tmp_path / "new")
            (tmp_path / "new").replace(file)
            return model

    (saved := decoder()).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    model = tms.from_pretrained(Overtaken, tmp_path, device="cpu")
    assert torch.equal(answer(model), answer(saved))


@pytest.mark.gpu
def test_warming_up_leaves_nothing_in_a_tag_and_draws_no_random_number(monkeypatch):
    from tms._checkpoint import warm_up

    tms.adopt(weight := torch.ones(8, device="cuda", dtype=torch.bfloat16), "a")
    tms.pause()
    tms.capture_all("a")
    state, results, steps = torch.cuda.get_rng_state(), queue.Queue(), warm_up._STEPS
    monkeypatch.setattr(warm_up, "_STEPS", [lambda x, f=step: results.put(f(x)) for step in steps])
    with warm_up.warming_up(weight.device, "float16"):
        assert all(results.get(timeout=60) is not None for _ in steps)
    assert tms.stats("a")["peak_live_bytes"] < 1024
    assert torch.equal(torch.cuda.get_rng_state(), state)
