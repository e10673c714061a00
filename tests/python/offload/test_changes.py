"""An offloaded model is written to, converted, extended and trained, all within its budget."""

import copy
import warnings

import pytest
import torch
from torch import nn

import architectures
import tms
from architectures import WORDS, answer
from machine import MIB

BUDGET = 24 * MIB


def decoder():
    """35 MiB, in matrices of 1 to 2 MiB."""
    sizes = {"hidden_size": 512, "intermediate_size": 768, "num_hidden_layers": 4}
    return architectures.decoder(vocab_size=512, **sizes)


def lora(**options):
    from peft import LoraConfig

    return LoraConfig(
        **{"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    )


def with_lora(model=None, **options):
    from peft import get_peft_model

    return get_peft_model(model or decoder(), lora(**options)).eval()


def diffusion():
    return architectures.diffusion(width=192)


def conditional_unet():
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(
        block_out_channels=(256,),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        cross_attention_dim=256,
    )
    return unet.eval()


@torch.no_grad()
def denoise(unet):
    seeded = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=seeded) for shape in ((1, 4, 8, 8), (1, 3, 256))]
    sample, text = (tensor.to(unet.device) for tensor in inputs)
    return unet(sample, 1, text).sample.cpu()


def halved(model):
    return {name: tensor / 2 for name, tensor in model.state_dict().items()}


def copy_from_a_paused_model(model):
    tms.adopt(source := decoder().bfloat16().to(model.device), "source")
    tms.pause("source")
    tms.copy_state(source, model)
    tms.resume("source")


def convert_one_by_one(model):
    for weight in model.parameters():
        weight.data = weight.data.to(torch.float64)


def fuse_and_unfuse(unet):
    unet.add_adapter(lora(target_modules=["to_q", "conv1"]))
    unet.fuse_lora(lora_scale=0.5)
    unet.unfuse_lora()
    unet.fuse_lora(safe_fusing=True)


def replace_both_models(pipeline):
    other = diffusion().to(pipeline.device)
    pipeline.unet, pipeline.vqvae = other.unet, other.vqvae


def move_a_part_away_and_back(model):
    with warnings.catch_warnings(action="ignore"):
        model.model.layers[0].to("meta")
    model.model.layers[0].to_empty(device=model.device)
    model.load_state_dict(decoder().state_dict())


CHANGES = {
    "load_state_dict": (decoder, lambda model: model.load_state_dict(halved(model))),
    "assign": (decoder, lambda model: model.load_state_dict(halved(model), assign=True)),
    "copy_state": (decoder, lambda model: tms.copy_state(decoder(), model)),
    "copy_state, paused": (decoder, copy_from_a_paused_model),
    "merge": (with_lora, lambda model: model.merge_and_unload()),
    "safe merge": (with_lora, lambda model: model.merge_and_unload(safe_merge=True)),
    "later LoRA": (decoder, lambda model: with_lora(model, r=64)),
    "wider": (decoder, lambda model: model.double()),
    "there and back": (decoder, lambda model: model.half().float()),
    "data": (decoder, convert_one_by_one),
    "embeddings": (decoder, lambda model: model.resize_token_embeddings(640, mean_resizing=False)),
    "away and back": (decoder, move_a_part_away_and_back),
    "channels_last": (conditional_unet, lambda unet: unet.to(memory_format=torch.channels_last)),
    "fuse_qkv": (conditional_unet, lambda unet: unet.fuse_qkv_projections()),
    "fuse_lora": (conditional_unet, fuse_and_unfuse),
    "layerwise": (
        conditional_unet,
        lambda unet: unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
    ),
    "component": (diffusion, replace_both_models),
}


@pytest.mark.filterwarnings("error:tms")
@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_gives_the_same_answer_within_its_budget(name, compute):
    build, change = CHANGES[name]
    model, run = build(), denoise if build is conditional_unet else answer
    twin = copy.deepcopy(model).to(compute)
    handle = tms.offload(model, BUDGET, device=compute)
    for each in twin, model:
        run(each)
        torch.manual_seed(0)
        change(each)
    expected = run(twin)
    assert torch.equal(run(model), expected)
    assert tms.coverage(model).untagged == {}
    tms.pause(handle.tag)
    tms.resume(handle.tag)
    assert torch.equal(run(model), expected)
    held = tms.stats(handle.tag)
    assert held["peak_resident_bytes"] <= BUDGET
    if name != "layerwise":
        assert handle.stats()["device_bytes"] > BUDGET * 0.8
    handle.remove()
    assert torch.equal(run(model), expected)


def test_the_backup_does_not_grow_with_the_changes(compute):
    handle = tms.offload(model := decoder(), BUDGET, device=compute)

    def backup():
        held = tms.stats(handle.tag)
        return held["host_bytes"] + held["disk_bytes"]

    before = backup()
    for _ in range(3):
        model.double().float().load_state_dict(decoder().state_dict())
    handle.resize(BUDGET)
    assert backup() < 2.2 * before if compute == "cuda" else backup() == before
    addresses = [weight.data_ptr() for weight in model.parameters() if weight.dim() == 2]
    assert max(addresses) - min(addresses) < 4 * 35 * MIB


def test_a_change_that_does_not_fit_changes_nothing(compute):
    model = nn.Sequential(nn.LayerNorm(2048), nn.Linear(2048, 512), nn.Linear(512, 8192))
    twin, x = copy.deepcopy(model).to(compute), torch.randn(2048, device=compute)
    tms.offload(model, (18 if compute == "cpu" else 20) * MIB, device=compute)
    optimizer = torch.optim.SGD(model.parameters())
    for change in [
        model.double,
        lambda: model.load_state_dict(halved(twin)),
        lambda: tms.copy_state(halved(twin), model),
        lambda: model.append(nn.Linear(4096, 2048, device=compute)),
        lambda: (model(x).sum().backward(), optimizer.step()),
    ]:
        with pytest.raises(ValueError, match="the least that would do is"):
            change()
        assert torch.equal(model(x), twin(x))
    with pytest.raises(RuntimeError, match="with room to save a change"):
        model[2].weight.detach().zero_()


def test_a_weight_that_something_else_depends_on_stays_with_a_warning():
    tms.offload(model := decoder(), BUDGET, device="cpu")
    tms.adopt(other := decoder(), "other")
    with pytest.warns(UserWarning, match='1.0 MiB stay outside the budget .* in tag "other"'):
        model.lm_head = other.lm_head
    assert tms.tag_of(other.lm_head.weight) == "other"

    shared = torch.from_dlpack(weight := torch.ones(512, 512))
    with pytest.warns(UserWarning, match="an array may point at their memory"):
        model.model.embed_tokens.weight.data = weight
    assert shared.sum() == 512 * 512


def test_views_follow_a_tensor_that_becomes_a_weight(compute):
    handle = tms.offload(model := decoder(), BUDGET, device=compute)
    values = torch.zeros(512, 512, device=compute)
    model.lm_head.weight = nn.Parameter(values)
    values[3] = 1
    assert tms.tag_of(values) == handle.tag
    assert model.lm_head.weight.sum() == 512


def test_a_move_to_another_device_is_reported():
    tms.offload(model := decoder(), BUDGET, device="cpu")
    with pytest.warns(UserWarning, match="weights that move off cpu leave the offload"):
        model.to("meta")


def train(model, steps=3):
    text = torch.arange(WORDS // 2, device=model.device)[None]
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    for _ in range(steps):
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(text, labels=text).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def test_parameters_that_come_to_be_trained_become_resident(compute):
    twin = copy.deepcopy(model := decoder()).to(compute)
    handle = tms.offload(model, BUDGET, device=compute)
    for each in model, twin:
        each.requires_grad_(False).lm_head.requires_grad_()
    ordinary = handle.stats()["ordinary_bytes"]
    assert list(train(model)) == list(train(twin))
    assert model.lm_head.weight.untyped_storage().resizable()
    assert ordinary <= handle.stats()["ordinary_bytes"]
    assert tms.stats(handle.tag)["peak_resident_bytes"] <= BUDGET


def test_a_trainer_resumes_from_a_checkpoint_with_frozen_weights(compute, tmp_path):
    from transformers import Trainer, TrainingArguments

    def run(**options):
        torch.manual_seed(0)
        model = with_lora(target_modules=["q_proj", "embed_tokens"])
        tms.offload(model, BUDGET, device=compute)
        sizes = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 1}
        arguments = TrainingArguments(tmp_path, report_to=[], use_cpu=compute == "cpu", **sizes)
        data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 4
        Trainer(model, arguments, train_dataset=data).train(**options)
        return answer(model.eval())

    assert torch.equal(run(), run(resume_from_checkpoint=str(tmp_path / "checkpoint-1")))


def frozen_stack():
    layers = [nn.Conv1d(256, 256, 3, padding=1) for _ in range(16)]
    layers += nn.Flatten(0), nn.Unflatten(0, (16, 512))
    return nn.Sequential(*layers, *(nn.Linear(512, 512) for _ in range(16))).requires_grad_(False)


def loss_of(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return (model(x) @ model[-1].weight.t()[:, 1:]).float().square().sum()


def test_autocast_keeps_no_copy_of_a_weight_for_the_backward_pass(compute):
    twin = copy.deepcopy(model := frozen_stack()).to(compute)
    tms.offload(model, 16 * MIB, device=compute)
    x = torch.randn(256, 32, device=compute, requires_grad=True)
    (expected,) = torch.autograd.grad(loss_of(twin, x), x)
    with tms.region("step", device=compute):
        loss = loss_of(model, x)
    # Each convolution saves its input, and the last op its result.
    assert tms.stats("step")["live_bytes"] < 16 * x.nbytes / 2 + 2 * MIB
    before = tms.stats("step")["live_bytes"]
    for _ in range(2):
        with tms.region("step", device=compute):
            assert torch.equal(torch.autograd.grad(loss, x, retain_graph=True)[0], expected)
    assert tms.stats("step")["live_bytes"] == before


def test_a_backward_pass_never_reads_newer_weights_than_its_forward_pass(compute):
    handle = tms.offload(model := frozen_stack(), 20 * MIB, device=compute)
    x = torch.randn(256, 32, device=compute, requires_grad=True)
    loss = loss_of(model, x)
    model[20].weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="was written to between a forward pass"):
        loss.backward()
    (expected,), loss = torch.autograd.grad(loss_of(model, x), x), loss_of(model, x)
    handle.remove()
    assert torch.equal(torch.autograd.grad(loss, x)[0], expected)


def test_a_backward_pass_after_an_optimizer_s_step_has_the_old_weights(compute):
    twin = copy.deepcopy(model := frozen_stack()).to(compute)
    tms.offload(model, 20 * MIB, device=compute)
    x, gradients = torch.randn(256, 32, device=compute, requires_grad=True), []
    for each in model, twin:
        loss, weight = loss_of(each, x), each[20].weight
        weight.grad = torch.ones_like(weight)
        torch.optim.SGD(each.parameters(), lr=1).step()
        gradients += torch.autograd.grad(loss, x)
    assert torch.equal(*gradients)


def test_a_weight_that_a_graph_reads_is_not_made_resident():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    tms.offload(model, BUDGET, device="cuda")
    graph, weight = torch.cuda.CUDAGraph(), model[0].weight
    with torch.cuda.graph(graph), torch.no_grad():
        weight.clone()
    weight.grad = torch.empty_like(weight)
    with pytest.raises(RuntimeError, match="a CUDA graph depends on its memory"):
        torch.optim.SGD([weight]).step()


def test_only_weights_with_gradients_become_resident_and_the_last_is_reported():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    handle, optimizer = (
        tms.offload(model, BUDGET, device="cpu"),
        torch.optim.SGD(model.parameters()),
    )
    model[1](torch.ones(256)).sum().backward()
    optimizer.step()
    handle.resize(BUDGET)
    assert handle.stats()["resident_bytes"] == model[0].weight.nbytes
    model(torch.ones(256)).sum().backward()
    with pytest.warns(UserWarning, match="has ended, because all its weights are trained"):
        optimizer.step()


def test_a_buffer_that_a_pass_sets_is_an_activation():
    tms.offload(model := decoder(), BUDGET, device="cpu")
    model.register_buffer("mask", torch.ones(2 * BUDGET, dtype=torch.bool))
    assert tms.tag_of(model.mask) is None


@pytest.mark.parametrize("way", ["set_", "_parameters"])
def test_a_replacement_that_torch_has_no_hook_for_is_reported(way, device):
    tms.offload(
        model := torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))),
        20 * MIB,
        device=device,
    )
    model[1].weight = torch.nn.Parameter(torch.ones(512, 512).to(device))
    new = torch.ones(512, 512).to(device)

    def replace():
        if way == "set_":
            model[1].weight.requires_grad_(False).set_(new)
        else:
            model[1]._parameters["weight"] = torch.nn.Parameter(new)

    with pytest.warns(UserWarning, match='"weight" of a Linear was replaced .* outside the budget'):
        replace()
    assert torch.equal(model[1].weight.cpu(), torch.ones(512, 512))
