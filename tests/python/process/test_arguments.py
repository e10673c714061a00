"""Calls that cannot do what their caller wants say so, and input works as people type it."""

import os
import subprocess
import sys
import warnings
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing

import tms
from machine import MIB, environment, execute, python, require_torchscript, run
from tensors import empty, noise, same, tagged, weights


def warned_by(action):
    """Each warning, if the action is done twice."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        action()
        action()
    assert all(warning.filename == __file__ for warning in warned)
    return "\n".join(str(warning.message) for warning in warned)


def enter(tag, **options):
    with tms.region(tag, **{"device": "cpu"} | options):
        pass


def pause_on_tmpfs():
    tms.configure(disk_backup_dir="/dev/shm")
    with tms.region("a", backup="disk", device="cpu"):
        _kept = empty(MIB, "cpu")
    tms.pause("a")


MISTAKES = {
    "retain=True but no backup": lambda: enter("a", backup=None, retain=True),
    "frees no RAM": lambda: tms.adopt(noise(64), "a", backup="host"),
    "never held a tensor": lambda: (enter("a"), tms.pause("a")),
    'unknown tag "wieghts"': lambda: (enter("weights"), tms.set_limit("wieghts", 4e9)),
    "tmpfs": pause_on_tmpfs,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_reported_once_at_the_caller_and_in_the_log(message, caplog):
    (line,) = warned_by(MISTAKES[message]).splitlines()
    assert message in line
    assert f"tms: {caplog.messages[0]}" == line


def test_sound_use_is_not_reported():
    def use():
        _kept = tagged(noise(MIB), "cuda", backup="host", retain=True)
        with tms.region("b", backup="disk", device="cpu"):
            _model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LazyLinear(8))
            with tms.outside():
                _other = torch.nn.Linear(8, 8)
        tms.set_limit("a", 4e9)
        enter("unused")
        tms.pause()

    warnings.filterwarnings("ignore", "Lazy")
    assert warned_by(use) == ""


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_paused_tensor_cannot_be_sent_or_shared(strategy):
    torch.multiprocessing.set_sharing_strategy(strategy)
    tensor = tagged(data := noise(MIB), "cpu", backup="disk")
    tms.pause("a")
    for send in ForkingPickler.dumps, torch.Tensor.share_memory_:
        with pytest.raises(RuntimeError, match='tag "a", which is paused'):
            send(tensor)
    tms.resume("a")
    assert same(tensor, data)


def test_the_guard_lets_views_through_but_no_read(device):
    with tms.region("a", backup="disk", device=device):
        model = torch.nn.Linear(8, 8, device="meta").to_empty(device=device)
    tms.pause("a")
    with tms.guard():
        view = model.state_dict()["weight"][2:].t().unsqueeze(0)
        assert tms.read_backup(view).shape == (1, 8, 6)
        for read in view.contiguous, view.tolist, view.flatten, view.clone, view[0, 0, 0].item:
            with pytest.raises(RuntimeError, match="paused"):
                read()


def test_adopt_changes_a_backup_only_when_told(device):
    first, second = (noise(MIB).to(device) for _ in range(2))
    tms.adopt(first, "a", backup="disk")
    address = first.data_ptr()
    tms.adopt([first, second], "a")
    assert (first.data_ptr(), tms.coverage([first, second]).discarded) == (address, {})
    tms.adopt(first, "b")
    assert tms.coverage([first]).discarded == {}
    tms.adopt(first, "b", backup=None)
    assert tms.coverage([first]).discarded == {"0": MIB}


def test_a_tag_remembers_its_backup_when_all_its_tensors_are_replaced():
    model = torch.nn.Linear(64, 64)
    tms.adopt(model, "a", backup="disk")
    tms.adopt(model.bfloat16(), "a")
    assert (tms.tag_of(model), tms.coverage(model).discarded) == ("a", {})


def test_adopt_inside_a_region_takes_the_region_s_backup():
    tensor = noise(MIB)
    with tms.region("a", backup="disk", device="cpu"):
        tms.adopt(tensor, "a")
    assert tms.coverage([tensor]).discarded == {}


def test_a_kept_storage_stays_kept_when_it_is_resized():
    tensor = (data := noise(MIB)).clone()
    tms.adopt(tensor, "a")
    tms.keep(tensor)
    tensor.resize_(2 * MIB)
    tms.pause("a")
    assert same(tms.read_backup(tensor[:MIB]), data)
    with pytest.warns(UserWarning, match="nothing to keep"):
        tms.keep(data)


def test_unusual_modules_are_searched_and_built_without_complaint():
    with tms.region("a", backup="disk", device="cpu", retain=1):
        model = torch.nn.Sequential(torch.nn.Embedding(8, 8, sparse=True))
        with torch._subclasses.FakeTensorMode():
            torch.nn.Linear(8, 8)
    model(torch.arange(4)).sum().backward()
    model[0].parent = model
    found = tms.coverage({"model": model, "others": [None]})
    assert list(found.untagged) == ["model.0.weight.grad.indices", "model.0.weight.grad.values"]


def test_a_scripted_module_is_searched_and_built_without_complaint():
    require_torchscript()
    with tms.region("a", backup="disk", device="cpu"):
        scripted = torch.jit.script(torch.nn.Linear(8, 8))
    assert not tms.coverage([scripted]).untagged


def test_an_adopted_storage_stays_in_its_tag_when_it_is_resized(device):
    tensor, data = empty(MIB, device), noise(MIB)
    tms.adopt(tensor, "a", backup="disk")
    tensor.untyped_storage().resize_(0)
    with tms.region("other", device=device):
        tensor.untyped_storage().resize_(MIB)
    tensor.copy_(data).resize_(2 * MIB)
    assert tms.pause("a").bytes == 2 * MIB
    assert same(tms.read_backup(tensor[:MIB]), data)


@pytest.mark.parametrize(
    ("spelling", "packs"),
    [*((text, True) for text in ["ON", "true", " 1\r", "'Yes'"]), ("Off", False), ("FALSE", False)],
)
def test_a_variable_may_be_spelt_in_the_usual_ways(spelling, packs):
    os.environ["TMS_PACKING"] = spelling
    _kept = tagged(weights(4 * MIB), "cpu", backup="disk")
    assert (tms.pause().bytes_copied < 3 * MIB) == packs


def test_a_malformed_variable_is_reported_at_the_import():
    command = [python(), "-c", "import tms"]
    done = subprocess.run(command, env=environment(TMS_PACKING="sure"), capture_output=True)
    assert (done.returncode, b'(TMS_PACKING) is "sure"' in done.stderr) == (0, True)


def test_a_daemon_thread_inside_a_call_does_not_abort_the_exit():
    script = """
        import threading, time, torch, tms

        with tms.region("a", backup="disk", device="cpu"):
            tensor = torch.ones(1 << 18)

        def work(call):
            while True:
                call()

        for call in tms.pause, tms.resume, tms.stats, lambda: tms.resume_async().wait():
            threading.Thread(target=work, args=[call], daemon=True).start()
        time.sleep(0.2)
        print("done")
    """
    assert [run(script, cuda=False) for _ in range(3)] == ["done"] * 3


def test_a_process_that_crashes_leaves_its_trace(tmp_path):
    script = f"""if True:
        import os, torch, tms
        with tms.trace({str(tmp_path / "trace")!r}), tms.region("a", device="cpu"):
            kept = [torch.empty(1024) for _ in range(3)]
            os.kill(os.getpid(), 9)
    """
    execute(python(), "-c", script, status=-9, cuda=False)
    replay = sys.executable, "-m", "tms", "replay", "--partial", tmp_path / "trace"
    assert "peak live 12.0 KiB" in execute(*replay, cuda=False)


SIZES = {
    "8GB": 8 * 10**9,
    "8GiB": 8 << 30,
    " 1.1 gb\n": 1_100_000_000,
    "512\u00a0MiB": 512 << 20,
    "512Mi": 512 << 20,
    ".5TB": 5 * 10**11,
    "64000kB": 64 * 10**6,
    "4e9": 4 * 10**9,
    "67108864 B": 64 << 20,
}
NOT_SIZES = {
    "8G": "could mean a power of 1,000 or of 1,024",
    "8Gb": "could mean bits or bytes",
    **dict.fromkeys(["", "GB", "1,5GB", "-1GB", "50%", "8GB 2", "9" * 10**6], "is not a size"),
}


def test_a_size_may_be_text():
    handle = tms.offload(_kept := [noise(MIB)], "64MiB", device="cpu")
    for text, nbytes in SIZES.items():
        handle.resize(text)
        assert handle.stats()["budget_bytes"] == nbytes
    for text, cause in NOT_SIZES.items():
        with pytest.raises(ValueError, match=cause):
            handle.resize(text)
