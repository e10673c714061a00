"""Models that have been added to a residency, and so take their own leases."""

import asyncio
import copy
import functools
import gc
import inspect
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import architectures
import tms
from architectures import answer, decoder, encoder_decoder, with_lora
from machine import MIB, require_hub, require_torchscript, until
from nets import WIDTH, Net, evict, inputs
from tensors import equal, noise, same

ROOM_FOR_ONE = 7 * MIB


def served(device, count=2, budget=ROOM_FOR_ONE, build=Net):
    """A residency, and its models with their right outputs."""
    residency, models = tms.Residency(budget, device=device), []
    for _ in range(count):
        model = build().to(device)
        models.append((model, model(inputs(device))))
        residency.add(model)
    return residency, *models


@pytest.mark.parametrize("method", ["__call__", "forward", "predict"])
def test_each_call_wakes_the_model_and_holds_one_lease(compute, method):
    residency, *models = served(compute)
    leases = []
    for model, expected in models * 2:
        call = getattr(model, method)
        result = call(inputs(compute), lambda: leases.append(residency.stats()["leases"]))
        assert torch.equal(result, expected)
    assert leases == [1] * 4
    assert residency.stats()["leases"] == 0
    assert residency.stats()["misses"] == 4


def test_threads_and_tasks_share_a_budget_while_models_are_added(compute):
    residency, *models = served(compute, 3, 2 * ROOM_FOR_ONE - 4 * MIB)

    def ask(number):
        if number % 10 == 0:
            model = Net().to(compute)
            expected = model(inputs(compute))
            residency.add(model)
            models.append((model, expected))
        model, expected = models[number % len(models)]
        return torch.equal(model(inputs(compute)), expected)

    async def main():
        return await asyncio.gather(*(asyncio.to_thread(ask, number) for number in range(60)))

    assert all(asyncio.run(main()))
    assert tms.stats()["peak_resident_bytes"] <= 10 * MIB
    assert residency.stats()["leases"] == 0


def test_another_thread_waits_until_a_call_has_ended(compute):
    residency, (first, expected), (second, _) = served(compute)
    with ThreadPoolExecutor(1) as pool:

        def during():
            waiting.append(pool.submit(second, inputs(compute)))
            until(lambda: residency.stats()["waiting"])
            # A nested call must not queue behind the request that is waiting for this one.
            assert torch.equal(first(inputs(compute)), expected)
            assert not waiting[0].done()

        waiting = []
        assert torch.equal(first(inputs(compute), during), expected)
        waiting[0].result(60)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_call_that_raises_ends_its_lease(error):
    def fail():
        raise error

    residency, (first, expected), (second, _) = served("cpu")
    with pytest.raises(error) as _traceback:
        first(inputs(), fail)
    assert residency.stats()["leases"] == 0
    second(inputs())
    assert torch.equal(first(inputs()), expected)


def test_calls_of_two_models_nest_if_they_fit_and_raise_if_not():
    _, (first, expected), (second, _) = served("cpu", budget=2 * ROOM_FOR_ONE)
    tms.pause()
    assert torch.equal(first(inputs(), lambda: second(inputs())), expected)
    residency, (first, _), (second, _) = served("cpu")
    with pytest.raises(torch.OutOfMemoryError, match="budget"):
        first(inputs(), lambda: second(inputs()))
    assert residency.stats()["leases"] == 0


def test_generators_take_turns_between_their_steps():
    _, *models = served("cpu")
    streams = [(model.stream(inputs()), expected) for model, expected in models]
    assert all(torch.equal(next(stream), expected) for stream, expected in streams)
    assert all(torch.equal(stream.send(inputs()), expected) for stream, expected in streams)


@pytest.mark.parametrize("build", architectures.ALL)
def test_real_architectures_wake(build, compute):
    model, residency = build().to(compute), tms.Residency(16 * MIB, device=compute)
    expected, tag = answer(model), residency.add(model)
    evict(residency, compute)
    assert tms.is_paused(tag)
    before = residency.stats()
    assert torch.equal(answer(model), expected)
    after = residency.stats()
    assert (after["hits"], after["misses"]) == (before["hits"], before["misses"] + 1)


@pytest.mark.parametrize("build", [decoder, encoder_decoder, with_lora])
def test_generate_holds_its_lease_between_tokens(build, compute):
    def generate(check):
        criteria = [lambda *_: check() and False]
        return model.generate(
            input_ids=ids, max_new_tokens=4, do_sample=False, stopping_criteria=criteria
        )

    model, residency = build().to(compute), tms.Residency(16 * MIB, device=compute)
    model.generation_config.decoder_start_token_id = 0
    ids, leases = torch.arange(3, 11, device=compute)[None], set()
    expected = generate(lambda: True)
    residency.add(model)
    evict(residency, compute)
    assert torch.equal(generate(lambda: leases.add(residency.stats()["leases"]) or True), expected)
    assert leases == {1}


def test_the_models_inside_a_model_or_a_pipeline_wake_it(compute):
    t5, pipeline = encoder_decoder().to(compute), architectures.diffusion().to(compute)
    ids, latents = torch.arange(8, device=compute)[None], torch.ones(1, 3, 8, 8, device=compute)
    residency = tms.Residency(16 * MIB, device=compute)
    for model, call in (
        (t5, lambda: t5.encoder(ids)),
        (pipeline, lambda: pipeline.vqvae.decode(latents)),
    ):
        expected = call()[0]
        residency.add(model)
        evict(residency, compute)
        assert torch.equal(call()[0], expected)


def test_a_transformers_pipeline_holds_one_lease_for_all_its_inputs(compute):
    from transformers import pipeline

    require_hub(name := "distilbert/distilgpt2")
    write, residency = (
        pipeline(model=name, task="text-generation", device=compute),
        tms.Residency(400e6, device=compute),
    )
    ask = functools.partial(write, ["One", "Two"], max_new_tokens=2, do_sample=False)
    expected = ask()
    assert residency.add(write) == name
    tms.pause()
    assert ask() == expected
    assert (residency.stats()["hits"], residency.stats()["misses"]) == (0, 1)


def test_a_peft_model_wakes_for_the_methods_that_it_passes_on(compute):
    model, residency = with_lora().to(compute), tms.Residency(16 * MIB, device=compute)
    expected = answer(copy.deepcopy(model).merge_and_unload())
    residency.add(model)
    evict(residency, compute)
    merged = model.merge_and_unload()
    del model
    evict(residency, compute)
    assert torch.equal(answer(merged), expected)


def test_an_adapter_that_comes_later_in_another_tag_is_served_too(compute):
    residency, base = tms.Residency(16 * MIB, device=compute), decoder().to(compute)
    tag = residency.add(base)
    tuned = with_lora(base)
    tms.adopt([weight for weight in tuned.parameters() if not tms.tag_of(weight)], "adapter")
    expected = answer(base)
    evict(residency, compute)
    assert tms.is_paused("adapter")
    assert torch.equal(answer(tuned), expected)

    assert residency.add(tuned) == tag
    residency.remove(tuned)
    evict(residency, compute)
    assert torch.equal(answer(base), expected)


def test_adding_a_model_again_adopts_what_it_has_been_given():
    residency, (model, expected) = served("cpu", 1, 16 * MIB)
    tms.pause()
    model.extra = nn.Linear(8, 8)
    with pytest.warns(UserWarning, match="does not free"):
        model(inputs())
    tms.pause()
    model.another = nn.Linear(8, 8)
    assert residency.add(model) == tms.tag_of(model) == "Net"
    assert torch.equal(model(inputs()), expected)


def test_a_model_keeps_its_overlap(compute):
    residency, *models = served(compute)
    for model, _ in models:
        tms.overlap(model)
    for model, expected in models * 2:
        assert torch.equal(model(inputs(compute)), expected)
    for model, expected in models * 2:
        assert torch.equal(model.predict(inputs(compute)), expected)
    assert residency.stats()["leases"] == 0


def test_an_offloaded_model_is_served(compute):
    model, residency = Net().to(compute), tms.Residency(16 * MIB, device=compute)
    expected, offload = model(inputs(compute)), tms.offload(model, 16 * MIB, device=compute)
    assert residency.add(model) == offload.tag
    evict(residency, compute)
    assert torch.equal(model(inputs(compute)), expected)


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_pickle(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle, through_torch_save])
def test_a_copy_of_an_evicted_model_is_an_ordinary_model(compute, duplicate):
    residency, (model, expected), (other, _) = served(compute)
    other(inputs(compute))
    gc.disable()
    twin = duplicate(model)
    assert residency.stats()["leases"] == 0
    assert (type(twin), vars(twin).keys()) == (Net, vars(Net()).keys())
    tms.pause()
    assert torch.equal(twin(inputs(compute)), expected)


@pytest.mark.parametrize("build", [decoder, architectures.diffusion])
def test_an_evicted_model_saves_itself_for_its_own_class(build, tmp_path):
    def weights(model):
        return getattr(model, "unet", model).state_dict()

    model, residency = build(), tms.Residency(16 * MIB, device="cpu")
    kind, expected = type(model), copy.deepcopy(weights(model))
    residency.add(model)
    evict(residency, "cpu")
    model.save_pretrained(tmp_path)
    assert equal(weights(kind.from_pretrained(tmp_path)), expected)


def test_a_model_keeps_its_names_and_signatures_and_its_class_is_untouched():
    class Registered(Net):
        def __init_subclass__(cls, *, name):
            raise AssertionError

    before = dict(vars(Registered))
    _, (model, _) = served("cpu", 1, build=Registered)
    assert repr(model) == repr(Registered())
    assert inspect.signature(model.forward) == inspect.signature(Registered().forward)
    assert vars(Registered) == before


def sequential():
    return nn.Sequential(Net().layer)


@pytest.mark.parametrize("build", [Net, sequential])
@pytest.mark.parametrize("how", ["wrapper", "in place", "forward", "before"])
def test_compiled_models_share_one_whole_graph_and_hold_leases(compute, build, how):
    def backend(graph, _):
        graphs.append(graph)
        return lambda *tensors: leases.append(residency.stats()["leases"]) or graph(*tensors)

    compiled = functools.partial(torch.compile, backend=backend, fullgraph=True)
    residency, graphs, leases, calls = tms.Residency(ROOM_FOR_ONE, device=compute), [], [], []
    for model in build().to(compute), build().to(compute):
        expected = model(inputs(compute))
        residency.add(model := compiled(model) if how == "before" else model)
        if how == "in place":
            model.compile(backend=backend, fullgraph=True)
        elif how == "forward":
            model.forward = compiled(model.forward)
        calls.append((compiled(model) if how == "wrapper" else model, expected))
    assert all(torch.equal(call(inputs(compute)), expected) for call, expected in calls * 2)
    assert (len(graphs), leases) == (1, [1] * 4)


def test_a_compiled_function_that_calls_a_model_wakes_it():
    _, *models = served("cpu")
    doubled = torch.compile(lambda model, x: model(x) * 2, backend="eager")
    # This graph has no lease in it, so it is good only inside a call.
    (first := models[0][0])(inputs(), lambda: doubled(first, inputs()))
    assert all(torch.equal(doubled(model, inputs()), 2 * right) for model, right in models * 2)


def test_a_real_model_compiles_whole(compute):
    model, residency = decoder().to(compute), tms.Residency(16 * MIB, device=compute)
    expected, compiled = answer(model), torch.compile(model, backend="eager", fullgraph=True)
    residency.add(model)
    for _ in range(2):
        evict(residency, compute)
        assert torch.equal(answer(compiled), expected)


@pytest.mark.parametrize("how", ["export", "strict export", "script"])
def test_a_leased_model_can_be_exported(how):
    residency, (model, expected) = served("cpu", 1, build=sequential)
    with residency.use(tms.tag_of(model)):
        if how == "script":
            require_torchscript()
            exported = torch.jit.script(model)
        else:
            exported = torch.export.export(model, (inputs(),), strict=how != "export").module()
        assert torch.equal(exported(inputs()), expected)


def test_deleting_a_model_frees_it_at_once_but_a_bound_method_keeps_it():
    residency, model = tms.Residency(ROOM_FOR_ONE, device="cpu"), Net()
    gc.disable()
    expected, tag = model(inputs()), residency.add(model)
    predict, reference = model.predict, weakref.ref(model)
    del model, residency
    tms.pause()
    assert torch.equal(predict(inputs()), expected)
    del predict
    assert (reference(), tms.stats(tag)["live_bytes"]) == (None, 0)
    assert not torch.nn.modules.module._global_module_registration_hooks


@pytest.mark.parametrize("ending", ["model", "tag", "close"])
def test_removing_and_closing_undo_everything(ending):
    def traces():
        hooks = dict(torch.nn.modules.module._global_module_registration_hooks)
        return hooks, [(type(part), set(vars(part))) for part in (model, *model.unet.modules())]

    model, residency = architectures.diffusion(), tms.Residency(16 * MIB, device="cpu")
    expected, before = answer(model), traces()
    tag = residency.add(model)
    assert residency.add(model) == tag
    residency.close() if ending == "close" else residency.remove(tag if ending == "tag" else model)
    assert traces() == before
    tms.pause()
    with pytest.raises(RuntimeError, match="paused"):
        answer(model)
    tms.resume()
    assert torch.equal(answer(model), expected)
    assert ending == "close" or residency.stats()["resident_bytes"] == 0


def test_methods_that_were_bound_while_a_model_was_served_outlast_that():
    residency, (model, expected) = served("cpu", 1)
    calls = model, model.predict, torch.compile(model, backend="eager")
    model(inputs())
    residency.close()
    assert all(torch.equal(call(inputs()), expected) for call in calls)


def test_a_model_that_is_removed_during_a_call_keeps_its_lease():
    def during():
        residency.remove(model)
        with pytest.raises(RuntimeError, match="leased"):
            tms.pause()

    residency, (model, expected) = served("cpu", 1)
    assert torch.equal(model(inputs(), during), expected)
    tms.pause()


def test_removing_a_model_leaves_a_tag_that_another_model_needs():
    residency, first, second = tms.Residency(16 * MIB, device="cpu"), Net(), Net()
    expected = second(inputs())
    tms.adopt([first, second], "both")
    assert (residency.add(first), residency.add(second)) == ("both", "both")
    residency.remove(first)
    evict(residency, "cpu")
    assert (tms.is_paused("both"), type(first)) == (True, Net)
    assert torch.equal(second(inputs()), expected)


def test_a_model_counts_in_the_last_residency_that_it_was_added_to():
    old, (model, expected) = served("cpu", 1)
    new = tms.Residency(16 * MIB, device="cpu")
    model(inputs())
    new.add(model)
    assert (old.stats()["resident_bytes"], new.stats()["resident_bytes"]) == (0, 4 * MIB)
    old.close()
    evict(new, "cpu")
    assert torch.equal(model(inputs()), expected)


@pytest.mark.parametrize("has_shared_part", [False, True])
def test_adding_models_never_goes_over_the_budget(device, has_shared_part):
    residency, weights = tms.Residency(10 * MIB, device=device), [noise(4 * MIB) for _ in range(6)]
    models = [nn.Module() for _ in weights]
    (part := nn.Module()).register_buffer("weight", noise(MIB).to(device))
    for model, weight in zip(models, weights, strict=True):
        model.part = part if has_shared_part else None
        model.register_buffer("weight", weight.to(device, copy=True))
        model.register_buffer("tied", model.weight)
        with residency.use(residency.add(model)):
            assert same(model.weight, weight)
            assert model.tied.data_ptr() == model.weight.data_ptr()
    assert tms.tags() == ["Module", *(f"Module {number}" for number in range(2, 7))]
    assert tms.stats()["peak_resident_bytes"] <= 10 * MIB


def test_a_new_lora_joins_the_tag_of_its_base(compute):
    residency, base = tms.Residency(16 * MIB, device=compute), decoder().to(compute)
    with residency.use(tag := residency.add(base)):
        expected = answer(tuned := with_lora(base))
    assert residency.add(tuned) == tms.tag_of(tuned) == tag
    evict(residency, compute)
    assert torch.equal(answer(tuned), expected)


def test_a_model_stays_resident_if_there_is_room_for_all():
    _, *models = served("cpu", 3, 20 * MIB)
    assert [tms.is_paused(tms.tag_of(model)) for model, _ in models] == [False, False, True]


def test_a_model_that_starts_paused_keeps_the_aliases_that_the_program_has():
    residency, _ = served("cpu", 1)
    alias = (model := Net()).layer.weight.detach()
    tag = residency.add(model)
    assert tms.is_paused(tag)
    with residency.use(tag):
        assert alias.data_ptr() == model.layer.weight.data_ptr()


def test_fifty_checkpoints_are_served_by_a_loop(compute, tmp_path):
    (original := decoder()).save_pretrained(tmp_path)
    expected, residency = answer(original.to(compute)), tms.Residency(12 * MIB, device=compute)
    options = {"device": compute, "paused": True}
    models = [
        tms.from_pretrained(type(original), tmp_path, tag=str(number), **options)
        for number in range(50)
    ]
    assert [residency.add(model) for model in models] == list(map(str, range(50)))
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(result, expected) for result in pool.map(answer, models))
    assert tms.stats()["peak_resident_bytes"] <= 12 * MIB


def test_what_cannot_be_served_is_refused_before_anything_changes():
    (closed := tms.Residency(1e9, device="cpu")).close()
    roomy, model = tms.Residency(1e9, device="cpu"), Net()
    for residency, argument, error, message in [
        (tms.Residency(3 * MIB, device="cpu"), model, torch.OutOfMemoryError, "needs 4.* on cpu"),
        (tms.Residency(1e9, device="cuda"), model, ValueError, "is on cpu, which this residency"),
        (closed, model, RuntimeError, "closed"),
        (roomy, nn.ReLU(), ValueError, "it has no tensors"),
        (roomy, Net().to("meta"), ValueError, "meta device"),
        (roomy, [model], TypeError, "a tag is a str"),
    ]:
        with pytest.raises(error, match=message):
            residency.add(argument)
    assert (tms.tags(), type(model)) == ([], Net)


def test_another_pipeline_can_be_made_from_a_served_one():
    pipeline = architectures.diffusion()
    expected = answer(pipeline)
    with tms.Residency("1GB", device="cpu") as residency:
        tag = residency.add(pipeline)
        other = type(pipeline).from_pipe(pipeline)
        tms.pause(tag)
        assert torch.equal(answer(other), expected)


@pytest.mark.filterwarnings("error:tms")
def test_a_cast_of_an_evicted_model_stays_within_the_budget(compute):
    residency, *models = served(compute, count=4)
    for model, _ in models:
        model.bfloat16()
    for model, expected in models:
        assert torch.allclose(model(inputs(compute).bfloat16()).float(), expected, atol=0.05)
        assert tms.coverage(model).untagged == {}
    assert 0 < residency.stats()["resident_bytes"] <= ROOM_FOR_ONE


def test_the_next_call_says_that_a_new_weight_is_outside_the_budget():
    _residency, (model, _) = served("cpu", count=1)
    model.layer.bias = nn.Parameter(torch.zeros(WIDTH))
    with pytest.warns(UserWarning, match="does not free 4.0 KiB"):
        model(inputs())
