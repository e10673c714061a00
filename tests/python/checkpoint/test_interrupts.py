"""Ctrl-C stops long work on checkpoints, and leaves nothing half done."""

import argparse
import contextlib
import itertools
import os
import signal
import sys
import threading
import time

import pytest
import torch

import tms
from _tms_command import checkpoints
from machine import MIB, io_count, until
from tensors import equal, same, weights
from tms._checkpoint.interrupts import run_to_its_end


def press_ctrl_c_when(condition):
    def press():
        until(condition)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press, daemon=True).start()


def many_blocks(count):
    return dict.fromkeys(map(str, range(count)), weights(16 * MIB))


@pytest.mark.parametrize("packed", [False, True])
def test_a_save_stops_early_and_leaves_the_old_checkpoint(packed, tmp_path):
    tms.save(old := {"old": torch.ones(1)}, tmp_path, packed=packed)
    files, before = list(tmp_path.iterdir()), io_count("wchar")
    press_ctrl_c_when(lambda: io_count("wchar") > before + MIB)
    with pytest.raises(KeyboardInterrupt):
        tms.save(many_blocks(256), tmp_path, packed=packed)
    assert io_count("wchar") - before < 1024 * MIB
    assert list(tmp_path.iterdir()) == files
    assert equal(tms.load(tmp_path, "a", device="cpu"), old)


@pytest.mark.parametrize("target", ["model", "packed"])
def test_packing_stops_and_leaves_a_folder_that_loads(target, tmp_path):
    tms.save(many_blocks(32), f"{tmp_path}/model/")
    files, before = list(tmp_path.rglob("*")), io_count("wchar")
    press_ctrl_c_when(lambda: io_count("wchar") > before + MIB)
    with pytest.raises(KeyboardInterrupt):
        checkpoints.pack(
            argparse.Namespace(source=tmp_path / "model", target=f"{tmp_path}/{target}")
        )
    assert list(tmp_path.rglob("*")) == files
    assert len(tms.load(tmp_path / "model", "a", device="cpu", paused=True)) == 32


def test_a_load_stops_and_leaves_no_tag(tmp_path):
    tms.save(many_blocks(64), tmp_path)
    press_ctrl_c_when(lambda: tms.stats()["resident_bytes"] > 0)
    with pytest.raises(KeyboardInterrupt):
        tms.load(tmp_path, "a", device="cpu")
    assert (tms.tags(), tms.stats()["resident_bytes"]) == ([], 0)


@pytest.mark.parametrize("state", ["untagged", "resident", "paused"])
def test_a_module_gets_all_of_a_checkpoint_or_none(state, device, tmp_path):
    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(40)))

    def interrupted_load(tag, delay):
        model = build().to(device)
        if state != "untagged":
            tms.adopt(model, tag)
        if state == "paused":
            tms.pause(tag)
        start = time.perf_counter()
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            tms.load(tmp_path, tag, into=model)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            pass
        elapsed = time.perf_counter() - start
        assert state != "resident" or not tms.is_paused(tag)
        tms.resume()
        pairs = zip(model.parameters(), new.values(), strict=True)
        return {same(own.detach(), loaded) for own, loaded in pairs}, elapsed

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    tms.save(new := {name: -tensor for name, tensor in build().state_dict().items()}, tmp_path)
    whole = min(interrupted_load(tag, 0)[1] for tag in "ab")
    # The shortest delays come before the load has begun, however busy the machine is.
    delays = [1e-6, 1e-5, 1e-4, *(whole * step / 14 for step in range(1, 16))]
    outcomes = [interrupted_load(str(delay), delay)[0] for delay in delays]
    assert {False} in outcomes
    assert {False, True} not in outcomes


def test_a_second_ctrl_c_does_not_leave_the_work_running():
    def work(is_interrupted):
        for _ in range(3):
            time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)
        outcomes.append(is_interrupted.is_set())

    signal.signal(signal.SIGINT, signal.default_int_handler)
    outcomes = []
    with pytest.raises(KeyboardInterrupt):
        run_to_its_end(work)
    assert outcomes == [True]


def test_ctrl_c_at_any_line_of_the_wait_is_a_keyboard_interrupt():
    def interrupt(frame, event, _):
        if event == "line" and next(lines) == chosen:
            raise KeyboardInterrupt
        return interrupt

    def work(_):
        outcomes.append("begun")
        time.sleep(0.002)
        outcomes.append("ended")

    for chosen in itertools.count():
        lines, outcomes = itertools.count(), []
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(interrupt)
            run_to_its_end(work)
            sys.settrace(None)
            break
        assert outcomes in ([], ["begun", "ended"]), chosen
    assert chosen > 5
