"""CUDA tensors in a tag, sent through torch.multiprocessing to a process that knows no tms."""

import os
import signal

import pytest
import torch

import receiver
import tms
from machine import HAS_GPU, MIB, call
from tensors import noise, same, tagged, used


def shares_and_pauses(backup):
    source = noise(40 * MIB)
    shared, private = (tagged(source, "cuda", backup=backup) for _ in range(2))
    with receiver.started() as other:
        other.keep(shared[MIB:])
        before = used("cuda")
        assert tms.pause().bytes == 40 * MIB
        assert tms.stats("a")["resident_bytes"] == 40 * MIB
        assert 30 * MIB <= before - used("cuda") <= 42 * MIB
        assert other.read() == source[MIB:].numpy().tobytes()
        other.zero()
        tms.resume()
        source_after = torch.cat([source[:MIB], torch.zeros_like(source[MIB:])])
        assert same(shared, source_after)
        other.drop()
        assert tms.pause().bytes == 80 * MIB
    tms.resume()
    assert backup is None or (same(shared, source_after) and same(private, source))


@pytest.mark.alone
@pytest.mark.parametrize("backup", ["host", None])
def test_a_pause_frees_only_what_no_other_process_maps(backup):
    call(shares_and_pauses, backup)


def loses_its_receiver():
    tensor = tagged(noise(MIB), "cuda")
    with receiver.started() as other:
        other.keep(tensor)
        assert tms.pause().bytes == 0
        os.kill(other.pid(), signal.SIGKILL)
        other.process.join()
    assert tms.pause().bytes == MIB
    assert tms.stats()["resident_bytes"] == 0
    # Torch would warn at exit that the receiver never let go.
    os._exit(0)


def test_a_receiver_that_is_killed_holds_nothing():
    call(loses_its_receiver)


def frees_before_its_receiver():
    with receiver.started() as other:
        other.keep(tagged(noise(MIB), "cuda"))
        other.drop()
        assert tms.pause().bytes == 0
        assert tms.stats()["live_bytes"] == 0


def test_a_tensor_that_both_sides_have_freed_is_not_backed_up():
    call(frees_before_its_receiver)


def reaches_the_other_device():
    tensor = tagged(source := noise(MIB), "cuda")
    with receiver.started() as other:
        other.keep(tensor)
        assert other.read_by_way_of_a_peer() == source.numpy().tobytes()
        assert HAS_GPU or other.is_within_reach_on_the_fake()


def test_a_received_tensor_is_within_reach_of_a_peer():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    call(reaches_the_other_device)


def sends_every_kind():
    source, graph = noise(3000), torch.cuda.CUDAGraph()
    tms.capture_all(backup="host")
    small = [source.cuda() for _ in range(50)][-1]
    with tms.outside():
        plain = source.cuda()
    with tms.graph(graph):
        captured = [small.clone() for _ in range(2)][-1]
    graph.replay()
    with receiver.started() as other:
        other.keep(plain)
        assert (other.read(), other.has_tms()) == (source.numpy().tobytes(), False)
        for tensor in small, captured:
            other.keep(tensor)
            assert other.read() == source.numpy().tobytes()
        other.keep(torch.empty(0, device="cuda"))
        tms.pause()
        with pytest.raises(RuntimeError, match='tag "default", which is paused'):
            other.keep(small)


def test_small_plain_and_graph_tensors_travel():
    call(sends_every_kind)
