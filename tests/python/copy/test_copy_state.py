"""Reading paused tensors into other tensors."""

import random
from itertools import pairwise

import pytest
import torch

import tms
from machine import HAS_GPU, MIB
from tensors import empty, noise, same, tagged, weights
from wrappers import Opaque, Quantised

BACKUPS = [("host", False), ("host", True), ("disk", False), ("mapped", False)]
each_backup = pytest.mark.parametrize(("backup", "retain"), BACKUPS)


@each_backup
@pytest.mark.parametrize("to", ["cpu", "cuda"])
def test_every_backup_is_read_onto_every_device(device, to, backup, retain):
    tms.configure(packing="on")
    data = [weights(5 * MIB + 2), noise(3 * MIB + 1), torch.full([MIB], 7.0), weights(6)]
    source = [tagged(tensor, device, backup=backup, retain=retain) for tensor in data]
    target, outs = ([torch.empty_like(tensor, device=to) for tensor in data] for _ in range(2))
    tms.pause("a")
    tms.copy_state(source, target)
    assert all(
        tms.read_backup(tensor, out=out) is out for tensor, out in zip(source, outs, strict=True)
    )
    assert all(map(same, target + outs, data * 2))
    assert tms.is_paused("a")


@each_backup
def test_targets_may_be_neighbours_from_different_allocations(backup, retain):
    """CUDA refuses a copy that runs from one allocation into the next."""
    pool = sorted((empty(12 * MIB, "cuda") for _ in range(8)), key=torch.Tensor.data_ptr)
    pair = next(
        pair for pair in pairwise(pool) if pair[1].data_ptr() - pair[0].data_ptr() == 12 * MIB
    )
    target, data = [pair[0][-MIB:], pair[1][:MIB]], noise(2 * MIB)
    source = tagged(data, "cuda", backup=backup, retain=retain).chunk(2)
    tms.pause("a")
    tms.copy_state(source, target)
    assert all(map(same, target, data.chunk(2)))


def random_view(rng, shape, dtype, device):
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 2]) for _ in shape]
    base = torch.randn([shape[axis] * steps[axis] + 1 for axis in order], device=device).to(dtype)
    base = base.permute([order.index(axis) for axis in range(len(shape))])
    return base[tuple(slice(1, None, step) for step in steps)]


@pytest.mark.parametrize("seed", range(3))
def test_any_dtypes_and_strides_give_what_copy_gives(compute, seed):
    rng, dtypes = random.Random(seed), [torch.float32, torch.bfloat16, torch.float16, torch.float64]
    shapes = [[rng.choice([0, 1, 3, 17, 64]) for _ in range(rng.randrange(4))] for _ in range(40)]
    backup, retain = BACKUPS[seed]
    with tms.region("a", backup=backup, retain=retain, device=compute):
        source = [random_view(rng, shape, rng.choice(dtypes), compute) for shape in shapes]
    devices = [rng.choice([compute, "cpu"]) for _ in shapes]
    pairs = zip(shapes, devices, strict=True)
    target = [random_view(rng, shape, rng.choice(dtypes), to) for shape, to in pairs]
    expected = [to.clone().copy_(tensor) for tensor, to in zip(source, target, strict=True)]
    tms.pause("a")
    tms.copy_state(source, target)
    assert all(map(torch.equal, target, expected))


def test_a_tensor_larger_than_the_staging_is_converted_in_parts(compute):
    with tms.region("a", backup="host", device=compute):
        source = torch.randn(9000, 9000 if compute == "cuda" else 3000, device=compute)
    expected = source.t().bfloat16()
    target = torch.empty(expected.shape, dtype=torch.bfloat16, device=compute)
    tms.pause("a")
    tms.copy_state(source.t(), target)
    assert torch.equal(target, expected)


def test_the_copy_is_in_the_order_of_the_current_stream():
    data = weights(8 * MIB)
    source, earlier = tagged(data, "cuda", backup="host", retain=True), weights(8 * MIB).cuda()
    target, before = torch.empty_like(source), torch.empty_like(source)
    target.copy_(earlier)
    tms.pause("a")
    with torch.cuda.stream(torch.cuda.Stream()):
        if HAS_GPU:
            torch.cuda._sleep(10**8)
        before.copy_(target)
        tms.read_backup(source, out=target)
        assert same(target, data)
        assert same(before, earlier)


def test_nothing_is_written_unless_everything_matches():
    with tms.region("lost", backup=None, device="cpu"):
        lost = torch.ones(4)
    with tms.region("asleep", backup="disk", device="cpu"):
        asleep = torch.ones(4)
    tms.pause()
    ones, zeros, tied = (lambda: torch.ones(4)), torch.zeros(4), torch.zeros(4)
    pairs = {
        "fine": (ones(), zeros, None),
        "shape": (ones(), torch.zeros(5), r"shape \[4\] and the target \[5\]"),
        "discarded": (lost, ones(), 'pausing tag "lost" discarded it'),
        "paused": (ones(), asleep, '"asleep" is paused'),
        "meta": (ones(), torch.ones(4, device="meta"), "meta device"),
        "kind": (ones(), torch.ones(4, dtype=torch.int64), "does not fit"),
        "expanded": (ones(), torch.ones(1).expand(4), "expanded"),
        "tied": (ones(), tied, None),
        "twin": (ones() * 2, tied, "tied to tied in the target"),
    }
    source, target = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    with pytest.raises(ValueError, match="nothing was copied") as raised:
        tms.copy_state(source | {"extra": ones()}, target | {"absent": ones()})
    problems = {name: problem for name, (*_, problem) in pairs.items() if problem}
    problems |= {"extra": "missing from the target", "absent": "missing from the source"}
    assert all(raised.match(f"\n  {name}: .*{problem}") for name, problem in problems.items())
    assert len(str(raised.value).splitlines()) == 1 + len(problems)
    assert not zeros.any()


def test_a_target_may_not_be_the_source_of_another_name():
    first, second = torch.zeros(4), torch.ones(4)
    with pytest.raises(ValueError, match="overlaps the source of another name"):
        tms.copy_state([first, second], [second, first])
    assert second.all()


def test_state_that_is_no_tensor_is_not_left_out_in_silence():
    class Scaled(Quantised):
        def __tensor_flatten__(self):
            return ["codes", "scale"], {"zero_point": self.zero_point}

    class Stateful(torch.nn.Linear):
        def get_extra_state(self):
            return id(self)

    source, target = (Scaled(torch.ones(4, dtype=torch.int8), torch.ones(1)) for _ in range(2))
    source.zero_point, target.zero_point = 3, 5
    with pytest.raises(ValueError, match="nothing was copied"):
        tms.copy_state([source], [target])
    with pytest.raises(ValueError, match='differ in "_extra_state"'):
        tms.copy_state(Stateful(2, 2), Stateful(2, 2))


def test_one_name_is_enough_for_tied_weights():
    tied = torch.zeros(4)
    tms.copy_state({"embedding": torch.ones(4)}, {"embedding": tied, "head": tied})
    assert tied.all()


def test_autograd_notices_that_a_target_has_changed():
    weight = torch.nn.Parameter(torch.ones(4))
    loss = weight.square().sum()
    tms.copy_state(torch.zeros(4), weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("wrapper", [Quantised, Opaque])
def test_everything_looks_inside_wrappers(wrapper, device):
    codes, scale = noise(MIB), weights(512)
    source = wrapper(codes.to(device, copy=True), scale.to(device, copy=True))
    target = wrapper(empty(MIB, device), torch.empty_like(scale, device=device))
    assert tms.coverage({"w": source}).untagged == {"w.codes": MIB, "w.scale": 512}
    tms.adopt(source, "a")
    tms.keep(source)
    assert tms.tag_of(source) == "a"
    with pytest.raises(RuntimeError, match="not paused"):
        tms.read_backup(source)
    tms.pause("a")
    tms.copy_state({"w": source}, {"w": target})
    for copy in tms.read_backup(source), target:
        assert type(copy) is wrapper
        assert same(copy.codes, codes)
        assert same(copy.scale, scale)
    with pytest.raises(ValueError, match=rf"w \({wrapper.__name__} .*missing from the target"):
        tms.copy_state({"w": source}, {"w": empty(MIB, device)})
    with tms.pin(host := wrapper(codes, scale)):
        assert host.codes.is_pinned()
        assert host.scale.is_pinned()
