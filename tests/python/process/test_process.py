"""Loading, forking, exiting and the environment."""

import os
import signal

import pytest
import torch

import tms
from machine import MIB, run
from tensors import noise, same, tagged


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_process_exits_quietly_whatever_is_going_on(device):
    script = f"""
        import torch, tms
        kept = []
        for backup in None, "host", "disk", "mapped":
            with tms.region(str(backup), backup=backup, retain=True, device="{device}"):
                kept.append(torch.rand(1 << 22).to("{device}"))
        kept.append(tms.pin(torch.ones(99)))
        tms.capture_all(device="{device}")
        tms.pause()
        tms.resume_async("disk", "host")
    """
    assert run(script) == ""


def test_a_killed_process_leaves_no_file(tmp_path):
    script = """
        import os, torch, tms
        with tms.region(backup="disk", device="cpu"):
            tensor = torch.rand(1 << 20)
        tms.pause()
        print(tms.stats()["disk_bytes"], flush=True)
        os.kill(os.getpid(), 9)
    """
    assert run(script, status=-signal.SIGKILL, TMS_DISK_BACKUP_DIR=str(tmp_path)) == str(4 * MIB)
    assert list(tmp_path.iterdir()) == []


def test_a_forked_child_leaves_its_parents_tags_alone(device):
    source = noise(32 * MIB)
    tensors = [tagged(source, device, kind, backup=kind, retain=True) for kind in ("host", "disk")]
    tms.pause()
    pending = tms.resume_async("host")
    with tms.region("open", device="cpu"):
        child = os.fork()
    if child == 0:
        tensors.clear()
        with pytest.raises(RuntimeError, match="belongs to the process that forked"):
            pending.wait()
        own = tagged(source[:100], "cpu", "own", backup="disk")
        works = tms.tags() == ["own"] and tms.pause().bytes == tms.resume().bytes == 128
        os._exit(0 if works and own.tolist() == source[:100].tolist() else 1)
    assert os.waitpid(child, 0)[1] == 0
    tms.resume()
    assert all(same(tensor, source) for tensor in tensors)


def test_data_loader_workers_run_while_tags_are_paused(device):
    source = noise(MIB)
    tensor = tagged(source, device, backup="disk")
    tms.pause()
    tms.capture_all("all", backup="host", device="cpu")
    data = torch.utils.data.TensorDataset(torch.arange(64))
    loader = torch.utils.data.DataLoader(data, 8, num_workers=2, multiprocessing_context="fork")
    assert sum(batch.sum().item() for (batch,) in loader) == 2016
    tms.resume()
    assert same(tensor, source)


@pytest.mark.parametrize(("name", "value"), [("TMS_PACKING", "maybe"), ("TMS_GUARD", "maybe")])
def test_a_malformed_variable_is_named_and_nothing_is_lost(name, value):
    source = noise(MIB)
    tensor = tagged(source, "cpu", backup="host")
    os.environ[name] = value
    with pytest.raises(ValueError, match=f'{name}.* is "{value}"; use'):
        tms.pause()
    assert same(tensor, source)


def test_another_torch_version_gives_the_command_that_mends_it():
    script = """
        import torch
        torch.__version__ = "2.3.1"
        try:
            import tms
        except ImportError as error:
            print(error)
    """
    output = run(script)
    assert "and this is torch 2.3 with CUDA. Run: " in output
    assert "-m pip install --no-build-isolation --no-deps --force-reinstall" in output
