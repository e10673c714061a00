"""Served models that have a part in common."""

import pytest
import torch
from torch import nn

import tms
from architectures import answer, decoder
from machine import MIB
from nets import Net, evict, inputs


def sharing(part, device, count):
    """Models that have `part` and 4 MiB of their own, with their right outputs."""
    models = [nn.Sequential(part, Net().to(device)) for _ in range(count)]
    return [(model, model(inputs(device))) for model in models]


@pytest.mark.parametrize("how", ["add", "adopt"])
def test_models_that_share_a_part_take_turns_beside_it(compute, how):
    residency, part = tms.Residency(10 * MIB, device=compute), Net().to(compute)
    models = sharing(part, compute, 3)
    residency.add(part) if how == "add" else tms.adopt(part, "Net")
    tags = [residency.add(model) for model, _ in models]
    assert tags == [tms.tag_of(model[1]) for model, _ in models]
    assert len({*tags, tms.tag_of(part)}) == 4
    assert tags == [residency.add(model) for model, _ in models]
    assert all(torch.equal(model(inputs(compute)), expected) for model, expected in models * 2)
    assert tms.stats()["peak_resident_bytes"] <= 10 * MIB
    for model, _ in models:
        with residency.use(model):
            assert not any(tms.is_paused(tms.tag_of(own)) for own in model)
    with pytest.raises(torch.OutOfMemoryError, match="needs 12"):
        residency.use([models[0][0], tags[1]])
    with pytest.raises(ValueError, match="add it first"):
        residency.use(Net())
    part.bfloat16()
    assert how == "adopt" or tms.tag_of(part) == "Net"


def test_a_model_that_shares_a_part_does_not_grow_the_other_model_s_tag(compute):
    residency, models = (
        tms.Residency(14 * MIB, device=compute),
        sharing(Net().to(compute), compute, 3),
    )
    tags = [residency.add(model) for model, _ in models]
    assert all(torch.equal(model(inputs(compute)), expected) for model, expected in models * 2)
    assert [tms.stats(tag)["live_bytes"] for tag in tags] == [8 * MIB, 4 * MIB, 4 * MIB]
    assert tms.stats()["peak_resident_bytes"] <= 14 * MIB
    last = models[2][0].bfloat16()
    assert [tms.tag_of(part) for part in last] == [tags[0], tags[2]]


def test_one_model_s_may_discard_does_not_reach_a_part_of_another(compute):
    residency, part = tms.Residency(16 * MIB, device=compute), Net().to(compute)
    (first, expected), (second, _) = sharing(part, compute, 2)
    tms.adopt(part, "part", backup=None)
    residency.add(first)
    residency.add(second, may_discard=True)
    with pytest.raises(torch.OutOfMemoryError, match="cannot be evicted"):
        evict(residency, compute)
    assert torch.equal(first(inputs(compute)), expected)


def test_a_model_that_cannot_fit_beside_the_tag_of_its_part_is_refused_and_told_why(compute):
    residency, part = tms.Residency(10 * MIB, device=compute), Net().to(compute)
    (first, _), (second, _) = models = sharing(part, compute, 2)
    tag = residency.add(first)
    with pytest.raises(torch.OutOfMemoryError, match="adopt the shared parts"):
        residency.add(second)
    assert (tms.tags(), tms.tag_of(second[1])) == ([tag], None)
    with residency.use(tag):
        tms.adopt(part, "shared")
    residency.add(second)
    assert all(torch.equal(model(inputs(compute)), expected) for model, expected in models * 2)


def test_a_model_whose_tags_cannot_fit_together_is_refused():
    residency, (first, second) = tms.Residency(10 * MIB, device="cpu"), sharing(Net(), "cpu", 2)
    tms.adopt(first[0], "first")
    tms.adopt(second[0][1], "second")
    with pytest.raises(torch.OutOfMemoryError, match='the whole of "first", "second"'):
        residency.add(second[0])


def test_an_overlap_does_not_wake_its_model_for_a_part_that_another_calls(compute):
    residency, part = tms.Residency(10 * MIB, device=compute), Net().to(compute)
    models = sharing(part, compute, 3)
    tms.adopt(part, "part")
    for model, _ in models:
        residency.add(model)
    for overlapped, _ in models:
        tms.overlap(overlapped)
        tms.pause()
        assert all(torch.equal(model(inputs(compute)), expected) for model, expected in models * 2)


def test_a_model_that_moves_to_another_residency_leaves_a_shared_part_served(compute):
    old, new = (tms.Residency(16 * MIB, device=compute) for _ in range(2))
    old.add(base := decoder().to(compute))
    models = [nn.ModuleList([base, Net().to(compute)]) for _ in range(2)]
    with old.use(base):
        expected = answer(base)
    tags = [old.add(model) for model in models]
    assert [old.add(model) for model in models] == tags == [tms.tag_of(own) for _, own in models]
    new.add(models[0])
    tms.pause()
    assert torch.equal(answer(base), expected)
    with old.use(models[1]):
        assert (tms.is_paused(tags[0]), tms.is_paused(tags[1])) == (True, False)
