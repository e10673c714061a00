"""Filling real architectures from their checkpoints."""

import pytest
import torch
from accelerate import init_empty_weights

import architectures
import tms
from architectures import answer, decoder, encoder_decoder
from equality import assert_same_values
from machine import MIB
from tensors import noise, same, tagged


def empty_twin(model):
    with init_empty_weights():
        twin = type(model)(model.config)
    twin.tie_weights()
    return twin.eval()


@pytest.mark.parametrize("build", [decoder, encoder_decoder, architectures.convolutional])
def test_a_paused_model_is_saved_and_loaded_into_an_empty_one(build, compute, tmp_path):
    model = build().to(compute, memory_format=torch.contiguous_format)
    expected, twin = answer(model), empty_twin(model)
    tms.adopt(model, "saved", backup="disk")
    tms.pause("saved")
    tms.save(model, tmp_path)
    model.config.save_pretrained(tmp_path)
    tms.load(tmp_path, "loaded", into=twin, device=compute)
    assert torch.equal(answer(twin), expected)
    assert len(list(twin.parameters())) == len(list(model.parameters()))
    assert tms.coverage(twin).tags.keys() == {"loaded"}
    assert torch.equal(answer(type(model).from_pretrained(tmp_path).to(compute)), expected)


def test_shards_come_in_as_overlap_and_offload_need_them(compute, tmp_path):
    model = decoder(hidden_size=512, intermediate_size=768, num_hidden_layers=4).to(compute)
    model.save_pretrained(tmp_path, max_shard_size="10MB")
    twins = {tag: empty_twin(model) for tag in ("overlapped", "offloaded")}
    for tag, twin in twins.items():
        tensors = tms.load(tmp_path, tag, into=twin, device=compute, paused=True)
    assert tms.stats()["peak_resident_bytes"] <= 2 * MIB
    assert tensors["lm_head.weight"] is twins["offloaded"].lm_head.weight
    tms.overlap(twins["overlapped"])
    tms.offload(twins["offloaded"], 16 * MIB, device=compute)
    for twin in twins.values():
        assert torch.equal(answer(twin), answer(model))
    assert tms.stats("offloaded")["peak_resident_bytes"] <= 16 * MIB


def test_a_module_keeps_its_parameters_and_its_dtype(tmp_path):
    model, twin = decoder(), decoder().bfloat16()
    tms.save(model.model, tmp_path)
    twin.lm_head = torch.nn.Identity()
    before = list(twin.parameters())
    with pytest.raises(ValueError, match="a paused load cannot convert it"):
        tms.load(tmp_path, "a", into=twin, device="cpu", paused=True)
    tms.load(tmp_path, "a", into=twin, device="cpu")
    tms.pause("a")
    tms.resume("a")
    for old, new, source in zip(before, twin.parameters(), model.model.parameters(), strict=True):
        assert new is old
        assert torch.equal(new, source.bfloat16())


def test_all_that_does_not_match_is_listed_and_nothing_changes(device, tmp_path):
    state = decoder().state_dict()
    state["surplus"], state["lm_head.weight"] = state.pop("model.norm.weight"), torch.ones(2)
    tms.save(state, tmp_path)
    with torch.device("meta"):
        model = decoder()
    with pytest.raises(ValueError, match="nothing was loaded") as error:
        tms.load(tmp_path, "a", into=model, device=device)
    for problem in [
        "model.norm.weight: missing from the checkpoint",
        "surplus: unexpected",
        "lm_head.weight: the checkpoint has shape [2] and the module [96, 128]",
        "model.rotary_emb.inv_freq: this buffer is in no checkpoint",
    ]:
        assert problem in str(error.value)
    assert all(weight.is_meta for weight in model.parameters())
    assert tms.tags() == []


def test_a_lenient_load_keeps_what_the_checkpoint_lacks(tmp_path):
    model, twin = decoder(), decoder()
    torch.nn.init.normal_(model.lm_head.weight)
    torch.nn.init.constant_(twin.model.norm.weight, 3)
    state = model.state_dict()
    state["surplus"] = state.pop("model.norm.weight")
    tms.save(state, tmp_path)
    tensors = tms.load(tmp_path, "a", into=twin, device="cpu", strict=False)
    tms.pause("a")
    tms.resume("a")
    assert "surplus" not in tensors
    assert torch.equal(twin.lm_head.weight, model.lm_head.weight)
    assert twin.model.norm.weight.unique().tolist() == [3]
    assert tms.coverage(twin).tags.keys() == {"a"}


@pytest.mark.parametrize("paused", [False, True])
def test_a_paused_module_takes_a_second_checkpoint(compute, paused, tmp_path):
    model = decoder().to(compute)
    twin = empty_twin(model)
    tms.save(model, tmp_path)
    tms.load(tmp_path, "a", into=twin, device=compute)
    tms.pause("a")
    torch.nn.init.normal_(model.lm_head.weight)
    tms.save(model, tmp_path)
    with tms.guard():
        tms.load(tmp_path, "a", into=twin, paused=paused, device=compute)
    assert tms.is_paused("a") == paused
    tms.resume("a")
    assert torch.equal(answer(twin), answer(model))


def test_names_are_matched_through_wrappers_and_heads(tmp_path):
    model = decoder()
    torch.nn.init.normal_(model.model.norm.weight)
    tms.save(torch.compile(model), f"{tmp_path}/new/")
    base = decoder().model
    tms.load(tmp_path / "new", "a", into=torch.compile(base), device="cpu", strict=False)
    assert torch.equal(base.norm.weight, model.model.norm.weight)


def test_an_offloaded_module_is_refused(tmp_path):
    tms.save(model := decoder(), tmp_path)
    expected = answer(model)
    tms.offload(model, 16 * MIB, device="cpu")
    with pytest.raises(ValueError, match="cannot load into an offloaded module"):
        tms.load(tmp_path, "a", into=model)
    assert torch.equal(answer(model), expected)


def test_a_save_leaves_nothing_out_in_silence(tmp_path):
    class Scaled(torch.nn.Linear):
        def get_extra_state(self):
            return {"scale": 2}

    with pytest.raises(ValueError, match="pass them in a dict"):
        tms.save(Scaled(2, 2), tmp_path)
    with pytest.raises(ValueError, match='cannot save "step"'):
        tms.save({"weight": torch.ones(2), "step": 7}, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_paused_module_keeps_its_weights_if_the_new_ones_do_not_fit(tmp_path):
    model, other = (torch.nn.Linear(4096, 4096, bias=False) for _ in range(2))
    expected = model.weight.detach().clone()
    tms.save(other, tmp_path)
    tms.adopt(model.cuda(), "a")
    tms.pause()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    with pytest.raises(torch.OutOfMemoryError):
        tms.load(tmp_path, "a", into=model)
    torch.cuda.set_per_process_memory_fraction(1.0)
    tms.resume()
    assert torch.equal(model.weight.cpu(), expected)


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize("state", ["resident", "paused", "discarded", "mapped"])
@pytest.mark.parametrize(
    ("dtype", "device"),
    [
        (torch.float32, "cpu"),
        (torch.float32, "cuda"),
        (torch.bfloat16, "cpu"),
        pytest.param(torch.bfloat16, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_weights_that_are_in_the_tag_keep_their_addresses(dtype, state, paused, device, tmp_path):
    def build():
        sizes = (1024, 1000), (7, 3), (512, 2048)
        return torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))

    tms.save(new := build(), tmp_path)
    model = build().to(dtype).to(device)
    with tms.region("a", device=device):
        neighbour = (expected := noise(1000)).to(device, copy=True)
    backup = {"discarded": None, "mapped": "mapped" if device == "cuda" else "disk"}
    tms.adopt(model, "a", backup=backup.get(state, "auto"))
    aliases = [weight.detach() for weight in model.parameters()]
    addresses = [alias.data_ptr() for alias in aliases]
    if state != "resident":
        tms.pause("a")
    if paused and dtype != torch.float32:
        with pytest.raises(ValueError, match="a paused load cannot convert it"):
            tms.load(tmp_path, "a", into=model, paused=True)
        return
    tms.load(tmp_path, "a", into=model, paused=paused)
    assert tms.is_paused("a") == paused
    tms.pause("a")
    tms.resume("a")
    assert [weight.data_ptr() for weight in model.parameters()] == addresses
    for alias, source in zip(aliases, new.parameters(), strict=True):
        assert same(alias, source.detach().to(dtype))
    assert same(neighbour, expected)
    assert tms.stats("a")["live_bytes"] < 1.01 * sum(alias.nbytes for alias in aliases)


def test_a_head_that_differs_from_its_tied_embedding_is_refused(device, tmp_path):
    state, twin = decoder().state_dict(), empty_twin(decoder(tie_word_embeddings=True))
    tms.save(state, tmp_path)
    with pytest.raises(ValueError, match=r"ties it to lm_head\.weight.*tms\.from_pretrained"):
        tms.load(tmp_path, "a", into=twin, device=device)
    tms.save(state | {"lm_head.weight": state["model.embed_tokens.weight"].clone()}, tmp_path)
    tms.load(tmp_path, "a", into=twin, device=device)
    assert twin.lm_head.weight is twin.model.embed_tokens.weight


def test_layers_that_would_overflow_stay_in_float32(tmp_path):
    (model := encoder_decoder()).save_pretrained(tmp_path)
    tms.load(tmp_path, "a", into=(twin := empty_twin(model).half()), device="cpu")
    assert_same_values(twin, type(model).from_pretrained(tmp_path, dtype=torch.float16))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_a_lenient_load_does_not_drop_the_scales_of_8_bit_weights(dtype, tmp_path):
    tms.save({"0.weight": torch.ones(4, 4).to(dtype), "0.weight_scale": torch.ones(())}, tmp_path)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False))
    with pytest.raises(ValueError, match=r"0\.weight: it may need 0\.weight_scale"):
        tms.load(tmp_path, "a", into=model, strict=False, device="cpu")


def test_old_names_are_read_as_the_library_reads_them(tmp_path):
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(hidden_size=24, num_hidden_layers=1, vocab_size=9))
    state = model.state_dict()
    tms.save(
        {name.replace("Norm.weight", "Norm.gamma"): state[name].normal_() for name in state},
        tmp_path,
    )
    tms.load(tmp_path, "a", into=(twin := empty_twin(model)), device="cpu")
    assert_same_values(twin, model)


def test_a_checkpoint_that_its_loader_fuses_is_refused(tmp_path):
    (model := architectures.experts()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"its library converts this tensor.*from_pretrained"):
        tms.load(tmp_path, "a", into=model, strict=False, device="cpu")


def test_an_adapter_is_loaded_into_its_model(tmp_path):
    source, model = architectures.with_lora(), architectures.with_lora()
    tms.copy_state(
        *(
            {n: t for n, t in side.state_dict().items() if "lora" not in n}
            for side in (source, model)
        )
    )
    source.save_pretrained(tmp_path)
    tms.load(tmp_path, "a", into=model, device="cpu")
    assert_same_values(model, source)


def test_a_resident_module_takes_a_checkpoint_without_a_pause(device, tmp_path):
    tms.save(new := torch.nn.Linear(8, 8), tmp_path)
    cache = tagged(expected := noise(MIB), device, backup=None)
    tms.adopt(model := torch.nn.Linear(8, 8).to(device), "a")
    with tms.Residency(64 * MIB, device=device) as residency, residency.use("a"):
        tms.load(tmp_path, "a", into=model)
    assert same(cache, expected)
    tms.pause()
    tms.resume()
    assert_same_values(model, new)


@pytest.mark.parametrize("is_paused", [False, True])
def test_parameters_that_only_share_their_data_become_separate(is_paused, device, tmp_path):
    new, model = (torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in "ab")) for _ in "ab")
    tms.save(new, tmp_path)
    model.to(device)[1].weight.data = model[0].weight.data
    tms.adopt(model, "a")
    if is_paused:
        tms.pause()
    tms.load(tmp_path, "a", into=model)
    assert_same_values(model, new)


def test_a_lenient_load_does_not_pass_over_a_weight_that_is_stored_as_codes(tmp_path):
    tms.save({"0.qweight": torch.ones(1, 4, dtype=torch.int32), "0.bias": torch.ones(4)}, tmp_path)
    with pytest.raises(ValueError, match=r"0\.qweight: it may be a quantized weight"):
        tms.load(tmp_path, "a", into=torch.nn.Sequential(torch.nn.Linear(4, 4)), strict=False)
