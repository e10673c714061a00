"""Real architectures through their whole life in a tag, and the ways that they leave one."""

import logging
import warnings

import pytest
import torch

import architectures
import tms
from architectures import answer, decoder, with_lora

each_architecture = pytest.mark.parametrize("build", architectures.ALL)


@each_architecture
def test_an_adopted_model_is_freed_and_comes_back(build, compute):
    model = build().to(compute)
    expected = answer(model)
    tms.adopt(model, "model", backup="disk")
    found = tms.coverage(model)
    assert (list(found.tags), found.untagged, found.discarded) == (["model"], {}, {})
    assert tms.tag_of(model) == "model"
    with tms.guard():
        assert tms.pause("model").bytes >= found.tags["model"] > 0
        assert tms.stats("model")["resident_bytes"] == 0
        tms.resume("model")
    assert torch.equal(answer(model), expected)


@each_architecture
def test_a_discarded_model_is_refilled_from_a_paused_one(build, compute):
    source, target = build().to(compute), build().to(compute)
    expected = answer(source)
    tms.adopt(source, "source", backup="host", retain=True)
    tms.adopt(target, "target")
    with tms.guard():
        tms.pause("target")
        tms.swap(pause="source", resume="target")
        tms.copy_state(source, target)
    assert torch.equal(answer(target), expected)


def test_fp32_masters_become_a_bf16_generator(compute):
    trainer, generator = (decoder(tie_word_embeddings=True).to(compute) for _ in range(2))
    expected = decoder(tie_word_embeddings=True).to(compute)
    expected.load_state_dict(trainer.state_dict())
    tms.adopt(trainer, "trainer", backup="host")
    tms.pause("trainer")
    tms.copy_state(torch.compile(trainer), generator.bfloat16())
    assert torch.equal(answer(generator), answer(expected.bfloat16()))


def test_a_state_dict_is_not_enough_to_refill_a_model():
    tms.adopt(target := decoder(), "a", backup=None)
    with pytest.warns(UserWarning, match=r"lacks .*rotary_emb\.inv_freq.*tms\.keep"):
        tms.copy_state(decoder().state_dict(), target)


def load(device):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("checkpoint", device_map=device, dtype="bfloat16")


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("in_empty_folder")
def test_a_loader_s_threads_join_a_region_that_asks(compute):
    decoder().save_pretrained("checkpoint")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tms")
        with tms.region("model", backup="disk", device=compute, threads=True):
            model = load(compute)
        tms.pause("model")
    assert tms.coverage(model).untagged == {}


@pytest.mark.usefixtures("in_empty_folder")
def test_weights_that_a_loader_puts_elsewhere_are_reported_once(compute, caplog):
    decoder().bfloat16().save_pretrained("checkpoint")
    with pytest.warns(UserWarning, match=r"threads=True.*tms\.adopt") as warned:  # noqa: PT031
        for _ in range(2):
            with tms.region("model", backup="disk", device=compute):
                model = load(compute)
        tms.pause("model")
    assert [warning.filename for warning in warned if "tms:" in str(warning.message)] == [__file__]
    assert [record.levelno for record in caplog.records if record.name == "tms"] == [
        logging.WARNING
    ]
    assert "lm_head.weight" in tms.coverage(model).untagged


LEAVING = {
    "bfloat16": lambda model: model.bfloat16(),
    "resize_token_embeddings": lambda model: model.resize_token_embeddings(128),
    "share_memory": lambda model: model.share_memory(),
}


@pytest.mark.parametrize("change", LEAVING)
def test_weights_that_leave_after_the_region_are_reported_at_the_pause(change):
    with tms.region("model", backup="disk", device="cpu"):
        model = decoder()
    LEAVING[change](model)
    assert "model.embed_tokens.weight" in tms.coverage(model).untagged
    with pytest.warns(UserWarning, match=r'tms\.adopt\(model, "model"'):
        tms.pause()


def test_adopting_again_picks_up_a_lora_and_its_optimizer(compute):
    base = decoder().to(compute)
    tms.adopt(base, "model", backup="disk")
    addresses = [parameter.data_ptr() for parameter in base.parameters()]
    model = with_lora(base)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad])
    with pytest.warns(UserWarning, match="after its first step"):
        tms.adopt(optimizer, "model")
    ids = torch.arange(8, device=compute)[None]
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    job = {"model": model, "optimizer": optimizer}
    untagged = tms.coverage(job).untagged
    assert "optimizer.state.0.exp_avg" in untagged
    assert all("lora_" in name or name.startswith("optimizer") for name in untagged)
    with pytest.warns(UserWarning, match='split among no tag and tag "model"'):
        assert tms.tag_of(model) is None

    expected, moments = (
        answer(model),
        [state["exp_avg"].clone() for state in optimizer.state.values()],
    )
    tms.adopt(job, "model")
    assert (tms.coverage(job).untagged, tms.coverage(job).discarded) == ({}, {})
    assert [
        weight.data_ptr() for weight in model.parameters() if not weight.requires_grad
    ] == addresses
    with tms.guard():
        tms.pause()
        tms.resume()
    assert torch.equal(answer(model), expected)
    assert all(map(torch.equal, moments, (state["exp_avg"] for state in optimizer.state.values())))
    optimizer.step()


def test_a_transformers_pipeline_stands_for_its_model():
    from transformers import ByT5Tokenizer, pipeline

    model = decoder()
    tms.adopt(
        pipeline("text-generation", model, tokenizer=ByT5Tokenizer(), device="cpu"),
        "model",
        backup="disk",
    )
    assert tms.tag_of(model) == "model"


def test_coverage_prints_the_largest_of_what_a_pause_would_miss_or_lose():
    model = decoder()
    tms.adopt(model.model, "body", backup=None)
    tms.keep(model.buffers())
    found = tms.coverage(model)
    rows = [line.split("  ")[0] for line in str(found).splitlines()]
    assert rows == ["", "tag", "in no tag", *["discarded by a pause"] * 11]
    assert found.untagged == {"lm_head.weight": model.lm_head.weight.nbytes}
    assert set(found.discarded) == {f"model.{name}" for name, _ in model.model.named_parameters()}
    assert "and 10 more" in str(found)
