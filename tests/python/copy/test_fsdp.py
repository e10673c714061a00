"""FSDP2 models, which show unsharded copies of some weights after a forward pass."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import tms
from ranks import on_ranks, one_rank


def whole(seed, device="cpu"):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(8, 7), torch.nn.Linear(7, 5), torch.nn.Linear(5, 1)
    return torch.nn.Sequential(*layers).to(device)


def sharded(model, mesh, **options):
    """The first layer has a group of its own, and the others belong to the root."""
    model = copy.deepcopy(model)
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def output(model):
    weight = model[0].weight
    return model(torch.ones(2, 8, dtype=weight.dtype, device=weight.device))


def evaluated(model, mesh, **options):
    with torch.no_grad():
        output(model := sharded(model, mesh, **options))
    assert shows_copies(model)
    return model


def shows_copies(model):
    return type(model[1].weight) is torch.nn.Parameter


def shards_of(model):
    return [tensor.to_local() for tensor in model.state_dict().values()]


@pytest.mark.parametrize(
    "view",
    [
        lambda model: model,
        lambda model: list(model),
        lambda model: dict(model.named_parameters()),
    ],
    ids=["module", "parts", "parameters"],
)
def test_a_copy_reaches_the_shards_and_the_next_pass(compute, view):
    with one_rank(compute) as mesh:
        expected = whole(1, compute)
        source, target = evaluated(expected, mesh), evaluated(whole(2, compute), mesh)
        tms.copy_state(view(source), view(target))
        assert shows_copies(source)
        assert torch.equal(output(target), output(expected))
        assert all(map(torch.equal, shards_of(target), expected.parameters()))


def test_a_copy_into_an_earlier_state_dict_reaches_the_next_pass(compute):
    with one_rank(compute) as mesh:
        expected, target = whole(1, compute), sharded(whole(2, compute), mesh)
        state, bystander = target.state_dict(), evaluated(expected, mesh)
        output(target)
        tms.copy_state(expected, state)
        assert torch.equal(output(target), output(expected))
        assert shows_copies(bystander)


def test_the_source_is_the_masters_and_not_their_rounded_copies(compute):
    with one_rank(compute) as mesh:
        expected, target = whole(1, compute), whole(2, compute)
        source = evaluated(expected, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        tms.adopt(source, "a")
        tms.pause()
        # The last of these reshards the model.
        for view in lambda: source, lambda: dict(source.named_parameters()), source.state_dict:
            tms.copy_state(whole(2), target)
            tms.copy_state(view(), target)
            assert all(map(torch.equal, target.parameters(), expected.parameters()))


def test_named_parameters_stand_for_shards_that_a_step_has_changed(compute):
    with one_rank(compute) as mesh:
        model, target = sharded(whole(1, compute), mesh), whole(2, compute)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        output(model).sum().backward()
        output(model)
        tms.adopt(model, "a")
        handle = tms.share_state(parameters := dict(model.named_parameters()))
        optimizer.step()
        assert shows_copies(model)
        for given in parameters, handle:
            tms.copy_state(whole(2), target)
            tms.copy_state(given, target)
            shards = [shard.to_local() for shard in optimizer.param_groups[0]["params"]]
            assert all(map(torch.equal, target.parameters(), shards))


@pytest.mark.parametrize("view", [lambda model: model, torch.nn.Module.parameters])
def test_adopt_and_keep_take_the_shards_and_the_copies(compute, view):
    with one_rank(compute) as mesh:
        model = evaluated(expected := whole(1, compute), mesh)
        assert {"1.weight._local_tensor", "1.weight.unsharded"} <= {*tms.coverage(model).untagged}
        tms.adopt(view(model), "a", backup=None)
        assert not tms.coverage(model).untagged
        tms.keep(view(model))
        assert not tms.coverage(model).discarded
        tms.pause()
        tms.resume()
        assert torch.equal(output(model), output(expected))
        assert all(map(torch.equal, shards_of(model), expected.parameters()))


def test_copies_survive_a_tag_that_discards(compute):
    with one_rank(compute) as mesh:
        model = sharded(expected := whole(1, compute), mesh)
        with tms.region("activations", backup=None, device=compute), torch.no_grad():
            output(model)
        for _ in range(2):
            tms.pause()
        tms.resume()
        assert torch.equal(output(model), output(expected))


def test_a_pause_finds_the_gradients_of_hidden_shards(compute):
    with one_rank(compute) as mesh:
        tms.adopt(model := sharded(whole(1, compute), mesh), "a")
        output(model).sum().backward()
        gradient = model[1].weight.grad
        output(model)
        assert (shows_copies(model), tms.tag_of(model), tms.tag_of(gradient)) == (True, "a", None)
        tms.pause()
        assert tms.tag_of(gradient) == "a"


def test_a_pass_wakes_a_root_that_showed_only_copies(compute):
    with one_rank(compute) as mesh:
        expected = whole(1, compute)
        tms.adopt(model := fully_shard(copy.deepcopy(expected), mesh=mesh), "a")
        output(model)
        tms.overlap(model)
        model.reshard()
        tms.pause()
        assert torch.equal(output(model), output(expected))


def test_a_save_or_a_load_is_refused_and_says_what_to_do(compute, tmp_path):
    with one_rank(compute) as mesh:
        expected, model = whole(1, compute), fully_shard(whole(2, compute), mesh=mesh)
        output(model)
        tms.save(expected, tmp_path)
        for given in model, {"model": model}:
            with pytest.raises(ValueError, match=r"DTensor.*copy_state"):
                tms.save(given, tmp_path)
        with pytest.raises(ValueError, match=r"sharded module.*copy_state"):
            tms.load(tmp_path, "a", into=model)
        assert shows_copies(model)
        tms.copy_state(tms.load(tmp_path, "a", paused=True), model)
        assert torch.equal(output(model), output(expected))


def test_a_model_that_has_a_library_is_refused_alike(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    with one_rank("cpu") as mesh:
        tms.adopt(model := fully_shard(transformers.LlamaForCausalLM(config), mesh=mesh), "a")
        tms.pause()
        with pytest.raises(ValueError, match=r"DTensor.*copy_state"):
            tms.save(model, tmp_path)


def test_two_ranks_hand_over_after_each_step():
    @on_ranks(2)
    def _(rank):
        mesh = dist.init_device_mesh("cpu", (2,))
        policy, reference = sharded(whole(1), mesh), evaluated(whole(2), mesh)
        generator, optimizer = whole(3).bfloat16(), torch.optim.Adam(policy.parameters(), 0.1)
        tms.adopt(policy, "trainer")
        tms.adopt(generator, "generator", backup=None)
        tms.pause("generator")
        for _ in range(2):
            output(policy).sum().backward()
            optimizer.step()
            weights = [tensor.full_tensor().bfloat16() for tensor in policy.state_dict().values()]
            expected = output(policy)
            tms.distributed.swap("trainer", "generator")
            tms.copy_state(policy, generator)
            tms.copy_state(policy, reference)
            assert all(map(torch.equal, generator.parameters(), weights))
            assert torch.equal(output(reference), expected)
            tms.distributed.swap("generator", "trainer")


def test_one_rank_may_look_between_forward_and_backward():
    @on_ranks(2)
    def _(rank):
        mesh = dist.init_device_mesh("cpu", (2,))
        model, other = sharded(expected := whole(1), mesh), sharded(whole(2), mesh)
        loss = output(model).sum()
        if rank == 0:
            tms.coverage(model)
            tms.adopt(model, "a")
            tms.pause()
            tms.copy_state(model, other)
            tms.resume()
        assert shows_copies(model)
        loss.backward()
        output(expected).sum().backward()
        for own, wanted in zip(model.parameters(), expected.parameters(), strict=True):
            assert torch.equal(own.grad.full_tensor(), wanted.grad)


def test_one_rank_may_copy_the_parameters_of_a_model_that_is_unsharded():
    @on_ranks(2)
    def _(rank):
        model = fully_shard(whole(1), mesh=dist.init_device_mesh("cpu", (2,)))
        model.unshard()
        if rank == 0:
            tms.copy_state(dict(model.named_parameters()), target := whole(2))
            assert torch.equal(output(target), output(whole(1)))


def test_copies_that_are_prefetched_or_on_a_smaller_mesh_are_dropped_too():
    @on_ranks(4)
    def _(rank):
        mesh, expected = dist.init_device_mesh("cpu", (4,)), whole(1)
        prefetching = evaluated(whole(2), mesh)
        prefetching[0].unshard(async_op=True)
        halved = fully_shard(torch.nn.Linear(8, 8), mesh=mesh, reshard_after_forward=2)
        halved(inputs := torch.ones(8))
        assert len(halved.weight.to_local()) == 4
        torch.manual_seed(0)
        tms.copy_state([expected, layer := torch.nn.Linear(8, 8)], [prefetching, halved])
        assert torch.equal(output(prefetching), output(expected))
        assert torch.equal(halved(inputs), layer(inputs))
