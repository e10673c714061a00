"""Copies from the handles of `share_state`, whose tensors another process has."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tms
from machine import MIB, until
from other_process import Other
from tensors import equal, fill_the_card, noise, same, tagged, used, weights
from tms._copy import owner_check
from tms._copy.shared_state import opened
from wrappers import Opaque, Quantised


def contents():
    small = {f"small {index}": noise(100 + index) for index in range(70)}
    return {
        "packs": weights(11 * MIB + 6),
        "noise": noise(3 * MIB),
        "zeros": torch.zeros(999),
    } | small


def blank(state, device):
    return {name: torch.ones_like(tensor).to(device) for name, tensor in state.items()}


def test_every_kind_of_source_is_copied_and_stays_as_it_is(device, tmp_path):
    expected = contents()
    tms.save(expected, tmp_path / "state.safetensors")

    def owner():
        def shared(tag, **options):
            state = {name: tagged(own, device, tag, **options) for name, own in expected.items()}
            return tag, state, tms.share_state(state)

        kinds = [shared("retained", retain=True), shared("once", retain=False)]
        kinds += [shared("disk", backup="disk"), shared("mapped", backup="mapped")]
        loaded = tms.load(tmp_path / "state.safetensors", "file", device=device, paused=True)
        yield tms.share_state(loaded)
        assert tms.stats("file")["resident_bytes"] == 0
        yield kinds[0][2]
        tms.pause("retained", nbytes=MIB)
        assert tms.stats("retained")["resident_bytes"] > 0
        yield kinds[0][2]
        for tag, _, handle in kinds:
            tms.pause(tag)
            before = tms.stats(tag)
            yield handle
            assert tms.stats(tag) == before
        tms.resume()
        assert all(equal(state, expected) for _, state, _ in kinds)
        yield None

    with Other(owner) as other:
        while handle := other():
            assert len(pickle.dumps(handle)) < 8000
            for place in "cuda", "cpu":
                tms.copy_state(handle, target := blank(expected, place))
                assert equal(target, expected)


def test_a_handle_gives_the_latest_weights_in_any_dtype_and_layout(compute):
    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(*(torch.nn.Linear(33, 33) for _ in range(3)))
        model[2].weight = model[0].weight
        model.register_buffer("unsaved", torch.rand(5, 7).t()[1:, ::2], persistent=False)
        model.register_buffer("empty", torch.empty(0, 3))
        return model.to(compute)

    def owner():
        tms.adopt(model := build(1), "a")
        yield tms.share_state(torch.nn.ModuleDict({"_orig_mod": model}))
        tms.copy_state(build(2), model)
        yield tms.pause()

    with Other(owner) as other:
        handle, target = other(), build(0).bfloat16()
        for seed in 1, 2:
            assert tms.copy_state(handle, target) == ([], [])
            expected = build(seed).bfloat16()
            assert equal(target.state_dict(), expected.state_dict())
            assert torch.equal(target.unsaved, expected.unsaved)
            if seed == 1:
                other()
        with pytest.raises(ValueError, match=r"1\.bias: missing from the target"):
            tms.copy_state(handle, target[:1])
        left_out = tms.copy_state(handle, target[:2], strict=False)
        assert left_out == ([], ["empty", "2.bias"])


class Counting(torch.nn.Linear):
    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]


def test_wrappers_and_extra_state_are_shared():
    def build(steps):
        torch.manual_seed(steps)
        (model := Counting(4, 4)).steps = steps
        wrappers = [kind(noise(64), torch.rand(1)) for kind in (Opaque, Quantised)]
        return [model, *wrappers, torch.rand(3, dtype=torch.complex64).conj()]

    tms.adopt(source := build(1), "a")
    tms.pause()
    tms.copy_state(tms.share_state(source), target := build(2))
    tms.resume()
    assert target[0].steps == 1
    assert all(equal(vars(target[index]), vars(source[index])) for index in (1, 2))
    assert torch.equal(target[3], source[3])


def test_what_cannot_be_shared_is_named():
    offloaded, discarded = torch.nn.Linear(512, 512), tagged(noise(8), "cpu", backup=None)
    tms.pause()
    _offload = tms.offload(offloaded, 64 * MIB, device="cpu")
    for tensor, cause in [
        (noise(8), "it is in no tag"),
        (torch.empty(8, device="meta"), "it is in no tag"),
        (torch.eye(2).to_sparse(), "it is not a dense tensor"),
        (offloaded.weight, "it is offloaded"),
        (discarded, ".*has no backup"),
    ]:
        with pytest.raises(ValueError, match=f'cannot share "odd": {cause}'):
            tms.share_state({"odd": tensor})


@pytest.mark.alone
def test_a_copy_takes_little_memory_and_gives_it_back(device):
    def owner():
        source = tagged(noise(MIB).repeat(128), device)
        tms.copy_state(handle := tms.share_state(source), source.new_empty(source.shape))
        yield handle
        while True:
            yield used(device)

    with Other(owner) as other:
        handle, target = other(), noise(MIB).repeat(128).to(device)
        tms.copy_state(handle, target)
        before = other()
        with opened(handle) as state:
            tms.copy_state(state, target)
            during = other()
        assert during - before < 48 * MIB
        until(lambda: other() <= during - 12 * MIB)


@pytest.mark.alone
def test_a_full_card_sends_a_paused_tensor_through_the_host():
    expected = weights(6 * MIB)

    def owner():
        source = tagged(expected, "cuda")
        tms.pause()
        yield tms.share_state(source)
        yield len(_hoard := fill_the_card())

    with Other(owner) as other:
        handle, target = other(), torch.ones_like(expected).cuda()
        tms.copy_state(handle, target.clone())
        other()
        tms.copy_state(handle, target)
        assert same(target, expected)


def with_an_owner(device):
    """The other process runs each function that it is sent on its list of tensors."""

    def owner():
        tensors = [tagged(noise(3 * MIB), device) for _ in range(2)]
        action = yield tms.share_state(tensors)
        while True:
            action = yield action(tensors)

    return Other(owner)


def flip_a_byte(tensors):
    tensors[1][-1:].copy_(~tensors[1][-1:].cpu())


def free_one(tensors):
    tensors.pop()
    tms.empty_cache()


def test_a_change_during_a_copy_is_an_error(device):
    def changed():
        return pytest.raises(RuntimeError, match=r"partly written.*has changed them")

    with with_an_owner(device) as other:
        handle, target = other(), [noise(3 * MIB).to(device) for _ in range(2)]
        with changed(), opened(handle) as state:
            tms.copy_state(state, target)
            other(flip_a_byte)
        # This change would be undone by the end.
        with changed(), opened(handle) as state:
            other(flip_a_byte)
            tms.copy_state(state, target)
            other(flip_a_byte)
        tms.copy_state(handle, target)
        with pytest.raises(RuntimeError, match="has been freed"), opened(handle) as state:  # noqa: PT012
            other(free_one)
            tms.copy_state(state, target)
        with pytest.raises(RuntimeError, match="has been freed"):
            tms.copy_state(handle, target)


def layers():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))


def test_a_module_that_has_other_tensors_is_an_error_before_anything_is_written():
    def new():
        return torch.nn.Parameter(torch.rand(4, 4))

    def assign(model):
        model.load_state_dict(layers().state_dict(), assign=True)

    def wrap(model):
        model[0] = torch.nn.ModuleDict({"base_layer": model[0]})

    weight, target = 'replaced "0.weight"', layers()
    before = {name: tensor.clone() for name, tensor in target.state_dict().items()}
    for change, cause in [
        (lambda model: setattr(model[0], "weight", new()), f"{weight};"),
        (lambda model: model[0]._parameters.update(weight=new()), weight),
        (lambda model: setattr(model[0].weight, "data", new().data), weight),
        (lambda model: setattr(model[0].weight, "data", model[0].weight.data.t()), weight),
        (lambda model: torch.utils.swap_tensors(model[0].weight, new()), weight),
        (lambda model: model.to(torch.bfloat16), f"{weight} and changed others"),
        (assign, weight),
        (lambda model: setattr(model, "0", torch.nn.Linear(4, 4)), weight),
        (lambda model: model[1].running_var.set_(torch.ones(4)), 'replaced "1.running_var"'),
        (lambda model: model.append(torch.nn.Linear(4, 4)), 'added "2.weight"'),
        (lambda model: model.pop(1), 'removed "1.weight"'),
        (wrap, 'removed "0.weight"'),
    ]:
        tms.adopt(model := layers(), "a")
        handle, _kept = tms.share_state(model), (model.state_dict(), list(model))
        change(model)
        with pytest.raises(RuntimeError, match=f"nothing was copied.* the owner has {cause}"):
            tms.copy_state(handle, target)
        assert equal(target.state_dict(), before)


def test_a_module_that_gets_the_same_memory_back_is_still_copied():
    tms.adopt(model := layers(), "a")
    handle = tms.share_state(model)
    model.float().load_state_dict(model.state_dict(), assign=True)
    tms.copy_state(handle, target := layers())
    assert equal(target.state_dict(), model.state_dict())


def test_wrapping_a_block_or_filling_a_cache_changes_no_tensor():
    tms.adopt(model := layers(), "a")
    handle, expected = tms.share_state(model), model.state_dict()
    model[0] = torch.compile(model[0])
    model[1].register_buffer("cache", torch.ones(4), persistent=False)
    tms.copy_state(handle, target := layers())
    assert equal(target.state_dict(), expected)


def test_a_weight_that_a_cast_has_freed_is_named():
    tms.adopt(model := layers(), "a")
    handle = tms.share_state(model)
    model.bfloat16()
    with pytest.raises(RuntimeError, match=r'replaced "0\.weight"'):
        tms.copy_state(handle, layers())


def test_an_optimizer_that_has_other_state_is_an_error():
    with tms.region("a", device="cpu"):
        (weight := torch.ones(4, requires_grad=True)).sum().backward()
        (optimizer := torch.optim.SGD([weight], momentum=0.9)).step()
    handle, old = tms.share_state(optimizer), optimizer.state[weight]["momentum_buffer"]
    optimizer.state[weight]["momentum_buffer"] = old + 1
    with pytest.raises(RuntimeError, match=r'replaced "state\.0\.momentum_buffer"'):
        tms.copy_state(handle, optimizer)
    optimizer.state[weight]["momentum_buffer"] = object()
    with pytest.raises(RuntimeError, match="could not search its module"):
        tms.copy_state(handle, {"state.0.momentum_buffer": old})


def test_a_step_that_stands_still_half_done_is_an_error():
    class Halting(torch.optim.SGD):
        def step(optimizer):
            tms.copy_state(of_other, layers())
            with pytest.raises(RuntimeError, match="in the middle of an optimizer's step"):
                tms.copy_state(handle, layers())

    tms.adopt([model := layers(), other := layers()], "a")
    handle, of_other = tms.share_state(model), tms.share_state(other)
    Halting(model.parameters()).step()
    tms.copy_state(handle, layers())


class Scaled(torch.nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "scale"] = self.scale


class ScaledPipeline:
    def __init__(self):
        self.components = {"net": Scaled(4, 4)}
        self.components["net"].scale = torch.rand(1)


def test_a_pipeline_that_has_another_model_or_other_scales_is_an_error():
    with tms.region("a", device="cpu"):
        pipeline = ScaledPipeline()
    handle, model = tms.share_state(pipeline), pipeline.components["net"]
    tms.copy_state(handle, target := ScaledPipeline())
    model.scale, old = torch.rand(1), model.scale
    with pytest.raises(RuntimeError, match=r'replaced "net\.scale";'):
        tms.copy_state(handle, target)
    model.scale, pipeline.components = old, target.components
    with pytest.raises(RuntimeError, match=r'replaced "net\.weight"'):
        tms.copy_state(handle, target)


def test_a_handle_keeps_no_module_alive():
    tms.adopt(model := layers(), "a")
    handle, state = tms.share_state(model), model.state_dict()
    tms.copy_state(handle, layers())
    references = [weakref.ref(held) for held in (model, model[0], model[0].weight)]
    del model
    assert not any(reference() is not None for reference in references)
    with pytest.raises(RuntimeError, match=r'removed "0\.weight"'):
        tms.copy_state(handle, state)


def test_an_owner_that_holds_the_gil_holds_no_reader_up_for_ever(monkeypatch):
    ours, theirs = multiprocessing.Pipe()

    def owner():
        tms.adopt(model := layers(), "a")
        yield [tms.share_state(source) for source in (model, model.state_dict())]
        # These calls keep the GIL.
        library, byte = ctypes.PyDLL(None), ctypes.create_string_buffer(1)
        library.write(theirs.fileno(), byte, 1)
        yield library.read(theirs.fileno(), byte, 1)

    with Other(owner) as other, ThreadPoolExecutor(1) as pool:
        (of_module, of_state), blocked = other(), pool.submit(other)
        try:
            os.read(ours.fileno(), 1)
            tms.copy_state(of_state, expected := layers())
            with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="holds the GIL"):  # noqa: PT012
                patch.setattr(owner_check, "PATIENCE", 0.1)
                tms.copy_state(of_module, layers())
        finally:
            os.write(ours.fileno(), b"!")
        assert blocked.result() == 1
        tms.copy_state(of_module, target := layers())
        assert equal(target.state_dict(), expected.state_dict())


def test_an_owner_that_frees_its_tensors_at_any_moment_survives():
    target = torch.empty(40 * MIB, dtype=torch.uint8)
    with ThreadPoolExecutor(1) as pool:
        for step in range(12):
            source = tagged(torch.tensor(step + 1, dtype=torch.uint8).expand(40 * MIB), "cpu")
            copy = pool.submit(tms.copy_state, tms.share_state(source), target)
            time.sleep(0.004 * step)
            del source
            if error := copy.exception():
                assert "has been freed" in str(error)
            else:
                assert target.min() == target.max() == step + 1


@pytest.mark.parametrize("retain", [False, True])
def test_a_copy_leaves_the_owner_s_graph_capture_alone(retain):
    expected = weights(3 * MIB)

    def owner():
        sources = [tagged(expected, "cuda", tag, retain=retain) for tag in ("paused", "resident")]
        tms.pause("paused")
        graph, result = torch.cuda.CUDAGraph(), torch.empty_like(sources[1])
        with torch.cuda.graph(graph):
            result.copy_(sources[1])
            yield list(map(tms.share_state, sources))
        graph.replay()
        yield same(result, expected)

    with Other(owner) as other:
        (paused, resident), target = other(), torch.ones_like(expected).cuda()
        tms.copy_state(paused, target)
        assert same(target, expected)
        with pytest.raises(RuntimeError, match="captur"):
            tms.copy_state(resident, target)
        assert other()


def fork_a_child(_):
    """The child keeps its parent's sockets open."""
    if (child := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    return child


@pytest.mark.parametrize("has_a_child", [False, True])
def test_the_death_of_an_owner_is_an_error_at_once(has_a_child):
    gone, start = "the process that owns it cannot be reached", time.monotonic()
    with with_an_owner("cpu") as other:
        handle, target = other(), [noise(3 * MIB) for _ in range(2)]
        with pytest.raises(RuntimeError, match=gone), opened(handle) as state:  # noqa: PT012
            child = other(fork_a_child) if has_a_child else None
            other.kill()
            tms.copy_state(state, target)
        with pytest.raises(RuntimeError, match=gone):
            tms.copy_state(handle, target)
    assert time.monotonic() - start < 30
    if child:
        os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("fate", ["ends", "is killed", "is silent"])
def test_a_switch_waits_for_a_reader_but_not_for_ever(fate):
    expected = noise(MIB)

    def reader():
        handle, target = (yield), noise(MIB)
        try:
            with opened(handle) as state:
                yield
                tms.copy_state(state, target)
        except RuntimeError as error:
            yield str(error)
        yield same(target, expected)

    with Other(reader) as other:
        source = tagged(expected, "cpu")
        other()
        other(tms.share_state(source))
        (pause := threading.Thread(target=tms.pause)).start()
        pause.join(0.3)
        assert pause.is_alive()
        if fate == "ends":
            assert other() is True
        elif fate == "is killed":
            other.kill()
        pause.join(30 if fate == "is silent" else 5)
        assert tms.is_paused("a")
        assert fate != "is silent" or "was silent for 10s" in other()
