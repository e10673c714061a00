"""`TMS_WHOLE_BLOCKS`, under which RDMA can register each tensor."""

import random

import pytest

import tms
from machine import MIB, call
from tensors import is_in_one_allocation, noise, same, tagged


def churn():
    rng, tags, is_whole = random.Random(16), {"a": [], "b": []}, True
    for round in range(10):
        tag, other = ("a", "b") if round % 2 else ("b", "a")
        live = tags[tag]
        for _ in range(6):
            source = noise(rng.choice([700, MIB - 1, 3 * MIB + 512, 11 * MIB, 37 * MIB]))
            live.append((tagged(source, "cuda", tag, backup="host"), source))
            if rng.random() < 0.5:
                del live[rng.randrange(len(live))]
        is_whole &= all(is_in_one_allocation(tensor) for tensor, _ in live)
        if round == 0:
            tms.pause(tag)
            continue
        tms.swap(tag, other)
        is_whole &= all(is_in_one_allocation(tensor) for tensor, _ in tags[other])
        assert all(same(tensor, source) for tensor, source in tags[other])
    print(is_whole)


@pytest.mark.parametrize(("value", "is_whole"), [("1", "True"), ("0", "False")])
def test_each_tensor_has_one_physical_allocation(value, is_whole):
    assert call(churn, TMS_WHOLE_BLOCKS=value) == is_whole
