"""Forward passes that start while their weights are still arriving.

A weight that was read too early would be unmapped, or hold zeros, so each test compares results.
"""

import asyncio
import contextlib
import copy
import ctypes
import functools
import pickle
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import architectures
import tms
from architectures import answer, decoder, encoder_decoder
from machine import MIB, require_torchscript
from tensors import empty, free_bytes, noise, same, tagged

WIDTH = 1536


def overlapped(model, tag="model", backup=None):
    is_on_gpu = next(model.parameters()).is_cuda
    tms.adopt(model, tag, backup=backup or ("host" if is_on_gpu else "disk"), retain=True)
    return tms.overlap(model)


def stack(layers=6):
    """Each layer has 9 MiB of weights, and so takes more than one batch to resume."""
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers))).requires_grad_(False)


def inputs(device="cpu"):
    return torch.linspace(-1, 1, 4 * WIDTH, device=device).view(4, WIDTH)


def check_from_paused(call, tag="model"):
    expected = call()
    for start in None, tms.resume_async, None:
        tms.pause(tag)
        if start:
            start(tag)
        assert torch.equal(call(), expected)
        tms.resume(tag)


@pytest.mark.parametrize("build", architectures.ALL[:4])
def test_a_forward_pass_wakes_a_paused_model(build, compute):
    model = build().to(compute)
    expected = answer(model)
    overlapped(model)
    check_from_paused(lambda: answer(model))
    assert torch.equal(answer(model), expected)


def test_the_models_of_a_pipeline_may_share_a_tag(compute):
    pipeline = architectures.diffusion().to(compute)
    overlapped(pipeline.unet)
    overlapped(pipeline.vqvae)
    check_from_paused(lambda: answer(pipeline))


@pytest.mark.parametrize("build", [decoder, encoder_decoder])
def test_generate_wakes_a_paused_model(build, compute):
    """For T5 it calls the encoder directly, and not the model."""
    model = build().to(compute)
    model.generation_config.decoder_start_token_id = 0
    overlapped(model)
    ids = torch.arange(3, 11, device=compute)[None]
    check_from_paused(lambda: model.generate(ids, max_new_tokens=6, do_sample=False))


class Irregular(nn.Module):
    """Runs backwards, skips layers, ties weights and reads a child's weight without calling it."""

    def __init__(self):
        super().__init__()
        self.layers = stack()
        self.layers[1].weight = self.layers[4].weight
        self.aliases = [self.layers[3].weight.detach()]
        self.route = [5, 1]

    def forward(self, x):
        for index in self.route:
            x = self.layers[index](x)
        return x @ self.layers[2].weight @ self.aliases[0].t()


def test_a_wrong_guess_of_the_order_changes_no_result(compute):
    with tms.region("model", backup="disk", device=compute), torch.device(compute):
        model = Irregular()
    tms.overlap(model)
    for model.route in [5, 1], [0], [4, 0, 5]:
        check_from_paused(lambda: model(inputs(compute)))


class Raw(nn.Module):
    """Reads its last weight without an op, as a Triton kernel would."""

    def __init__(self):
        super().__init__()
        self.layers = stack()

    def forward(self):
        data = ctypes.string_at(self.layers[-1].weight.data_ptr(), 4 * WIDTH * WIDTH)
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def test_a_kernel_that_bypasses_the_dispatcher_gets_its_weights():
    overlapped(model := Raw())
    check_from_paused(model)


def test_the_order_of_a_forward_pass_replaces_the_order_of_the_parts():
    class Backwards(nn.Sequential):
        def forward(self, x):
            for layer in reversed(self):
                x = layer(x)
            return x

    def first_to_leave():
        tms.pause("model", nbytes=20 * MIB)
        with tms.guard():
            paused = [index for index, layer in enumerate(model) if not is_usable(layer.weight)]
        tms.resume("model")
        return paused

    model = Backwards(*(nn.Linear(2048, 2048, bias=False) for _ in range(6)))
    overlapped(model)
    assert first_to_leave() == [4, 5]
    model(torch.ones(2048))
    assert first_to_leave() == [0, 1]


def is_usable(tensor):
    try:
        tensor.sum()
    except RuntimeError:
        return False
    return True


def test_the_first_layer_runs_before_the_resume_has_ended():
    model, seen = stack(24), []
    overlapped(model)
    model[0].register_forward_hook(lambda *_: seen.append(pending.done()))
    # On a busy machine, the resume may end before this thread gets a core.
    while False not in seen:
        assert len(seen) < 50
        tms.pause("model")
        pending = tms.resume_async("model")
        model(inputs())


def test_backward_follows_a_pass_that_woke_the_model(compute):
    def gradient():
        model.zero_grad()
        model(inputs(compute)).square().sum().backward()
        return model[0].weight.grad.clone()

    model = stack(3).requires_grad_().to(compute)
    overlapped(model)
    check_from_paused(gradient)


def test_a_pass_runs_during_a_swap(compute):
    models = {tag: stack().to(compute) for tag in "ab"}
    expected = {tag: model(inputs(compute)) for tag, model in models.items()}
    for tag, model in models.items():
        overlapped(model, tag)
    tms.pause("b")
    for leaving, arriving in "ab", "ba", "ab":
        pending = tms.swap_async(pause=leaving, resume=arriving)
        assert torch.equal(models[arriving](inputs(compute)), expected[arriving])
        pending.wait()
        assert tms.is_paused(leaving)


@pytest.mark.parametrize("partial", [False, True])
def test_a_lease_may_come_while_its_data_is_arriving(compute, partial):
    models = {tag: stack().to(compute) for tag in "abc"}
    expected = {tag: model(inputs(compute)) for tag, model in models.items()}
    for tag, model in models.items():
        overlapped(model, tag)
    residency = tms.Residency(
        2.6 * tms.stats("a")["resident_bytes"], device=compute, partial=partial
    )
    tms.pause()

    def ask(tag):
        with residency.use(tag, overlap=True, timeout=100):
            return torch.equal(models[tag](inputs(compute)), expected[tag])

    async def ask_async(tag):
        async with residency.use_async(tag, overlap=True) as lease:
            lease.wait_for(models[tag][0])
            return torch.equal(models[tag](inputs(compute)), expected[tag])

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(ask, "abcabcaabbcc"))
    assert all(asyncio.run(ask_async(tag)) for tag in "abc")


def test_threads_wake_one_model_together(compute):
    overlapped(model := stack().to(compute))
    expected = model(inputs(compute))
    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            tms.pause("model")
            assert all(
                torch.equal(result, expected) for result in pool.map(model, [inputs(compute)] * 4)
            )


def test_a_resident_model_compiles_whole_and_a_paused_one_wakes(compute):
    overlapped(model := stack(2).to(compute))
    expected = model(inputs(compute))
    whole = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(whole(inputs(compute)), expected)
    torch.compiler.reset()
    check_from_paused(functools.partial(compiled(model), inputs(compute)))
    torch.compiler.reset()
    tms.pause("model")
    with pytest.raises(RuntimeError, match="tms: the module is paused"):
        whole(inputs(compute))


def with_compiled_method(layers):
    class Part(nn.Sequential):
        @torch.compile(backend="eager")
        def forward(self, x):
            return self[-1](x)

    return Part(*layers)


def compiled(module):
    return torch.compile(module, backend="eager")


def scripted(module):
    require_torchscript()
    return torch.jit.script(module)


@pytest.mark.parametrize("wrap", [scripted, compiled, with_compiled_method])
def test_a_compiled_part_waits_for_everything(wrap):
    model, paused = nn.Sequential(stack(1), wrap(stack(8))), []
    overlapped(model)
    model[0].register_forward_hook(lambda *_: paused.append(tms.is_paused("model")))
    check_from_paused(lambda: model(inputs()))
    assert not any(paused)


def test_a_compiled_module_can_be_overlapped():
    overlapped(model := compiled(nn.Linear(WIDTH, WIDTH)))
    check_from_paused(lambda: model(inputs()))


@pytest.mark.parametrize("is_opaque", [False, True])
def test_a_thread_may_call_a_part_during_another_thread_s_pass(compute, is_opaque):
    def call_last_part():
        time.sleep(0.005)
        with torch.cuda.Stream() if compute == "cuda" else contextlib.nullcontext():
            return model[-1](x).cpu()

    model, x = stack(16).to(compute), inputs(compute)
    if is_opaque:
        model[0].forward = model[0].forward
    expected = model[-1](x).cpu()
    overlapped(model)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            tms.pause("model")
            result = pool.submit(call_last_part)
            model(x)
            assert torch.equal(result.result(), expected)


def test_a_stored_alias_may_be_handed_to_another_thread():
    class Delegating(nn.Sequential):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(torch.mm, x, self.aliases["last"]).result()

    overlapped(model := Delegating(*stack(12)))
    model.aliases = {"last": model[-1].weight.detach()}
    check_from_paused(lambda: model(inputs()))


def test_parts_that_are_added_later_in_other_tags_are_woken():
    overlapped(model := stack(1))
    with tms.region("built", backup="disk", device="cpu"):
        model.append(stack(1))
    model.append(stack(1))
    tms.adopt(model[-1], "adopted", backup="disk")
    for tag in "built", "adopted":
        check_from_paused(lambda: model(inputs()), tag)


def test_an_early_lease_raises_if_its_swap_fails():
    overlapped(model := stack(2))
    tms.pause("model")
    _other = tagged(noise(20 * MIB), "cpu", "other", backup="disk")
    residency = tms.Residency(30 * MIB, device="cpu")
    residency.add("other")
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, -1))
    for wait in lambda lease: lease.wait_for(model), lambda _: model(inputs()):
        with pytest.raises(RuntimeError, match="too large"):  # noqa: PT012
            lease = residency.use("model", overlap=True)
            time.sleep(0.2)
            wait(lease)
        lease = None
    assert residency.stats()["resident_bytes"] <= 30 * MIB


def test_an_overlap_that_cannot_work_is_reported():
    tms.adopt(model := stack(1), "discarded", backup=None)
    with pytest.warns(UserWarning, match="parameters with no backup"):
        tms.overlap(model)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_in_a_pass_leaves_the_model_usable(error):
    def fail(*_):
        raise error

    overlapped(model := stack())
    expected = model(inputs())
    tms.pause("model")
    with model[1].register_forward_hook(fail), pytest.raises(error):
        model(inputs())
    assert torch.equal(model(inputs()), expected)
    assert type(model[0]._parameters) is dict
    check_from_paused(lambda: model(inputs()))


def test_a_resident_model_has_one_hook_and_a_copy_has_no_overlap():
    handle = overlapped(model := stack(2))
    assert tms.overlap(model) is handle
    check_from_paused(lambda: model(inputs()))
    expected = model(inputs())
    assert (
        sum(len(part._forward_pre_hooks) + len(part._forward_hooks) for part in model.modules())
        == 1
    )
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    tms.pause("model")
    assert all(torch.equal(twin(inputs()), expected) for twin in copies)
    handle.remove()
    assert tms.is_paused("model")
    assert not any(part._forward_pre_hooks or part._forward_hooks for part in model.modules())


def test_what_cannot_be_overlapped_is_refused():
    with pytest.raises(ValueError, match="none of the module's tensors is in a tag"):
        tms.overlap(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="takes a module"):
        tms.overlap("model")


@pytest.mark.gpu
@pytest.mark.alone
def test_a_wake_with_no_room_raises_and_loses_nothing():
    overlapped(model := stack(24).cuda())
    x = inputs("cuda")
    expected = model(x)
    tms.pause("model")
    ballast = empty(free_bytes() - 64 * MIB, "cuda")
    with pytest.raises(torch.OutOfMemoryError):
        model(x)
    del ballast
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("backup", ["host", "disk"])
def test_wait_for_makes_its_tensors_usable(device, backup):
    sources = [noise(12 * MIB) for _ in range(6)]
    tensors = [tagged(source, device, backup=backup, retain=True) for source in sources]
    other = tagged(sources[0], device, "other", backup="disk")
    tms.pause()
    pending = tms.resume_async("a")
    for index in 5, 0, 3:
        pending.wait_for({"weight": [tensors[index]]})
        assert same(tensors[index], sources[index])
    with pytest.raises(ValueError, match='"other", which is paused and is not being resumed'):
        pending.wait_for(other)
    pending.wait()
    assert all(map(same, tensors, sources))
