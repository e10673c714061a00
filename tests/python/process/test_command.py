"""`tms run`, `tms env` and `tms doctor`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tms
from _tms_command import preload
from machine import HAS_GPU, MIB, environment, execute, python
from tensors import same, tagged, weights

TMS = [sys.executable, "-c", "from _tms_command import main; main()"]
DOCTOR = [python(), *TMS[1:], "doctor"]
SHIM = Path(tms.library_path).with_name("libtms_preload.so")


@pytest.mark.parametrize(("cuda", "device"), [(True, "cuda"), (False, "cpu")])
def test_run_captures_a_whole_program(cuda, device):
    script = f"""import torch, tms
tensor = torch.arange(1000).to("{device}")
tms.pause(), print(tms.stats("default")["disk_bytes"] > 0)
tms.resume(), print(tensor.cpu().sum())"""
    command = ["run", "--capture-all", "--backup", "disk", "--", sys.executable, "-c", script]
    output = execute(*TMS, *command, cuda=cuda, TMS_INIT_ENABLE_CPU_BACKUP="1")
    assert output.split() == ["True", "tensor(499500)"]


@pytest.mark.parametrize("before", ["libm.so.6:libc.so.6", " libm.so.6 libc.so.6:"])
def test_run_keeps_what_is_preloaded(before):
    twice = [*TMS, "run", "--", *TMS, "run", "printenv", "LD_PRELOAD"]
    assert execute(*twice, cuda=False, LD_PRELOAD=before) == f"{SHIM}:libm.so.6:libc.so.6"


def test_run_passes_on_status_and_signals():
    execute(*TMS, "run", "--", "sh", "-c", "exit 42", status=42)
    execute(*TMS, "run", "--", "sh", "-c", "kill -PIPE $$", status=-signal.SIGPIPE)
    script = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done"
    command = [*TMS, "run", "--", "sh", "-c", script]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == 7


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [([], 1, "give a command"), (["no-such"], 127, "cannot run no-such"), (["/"], 126, "denied")],
)
def test_run_says_why_it_cannot(command, status, message):
    done = subprocess.run([*TMS, "run", "--", *command], capture_output=True, text=True)
    assert (done.returncode, message in done.stderr) == (status, True)


def test_env_survives_a_shell(tmp_path):
    odd = tmp_path / "it's$(x)`y`\"*.so"
    odd.symlink_to(SHIM)
    lines = execute(*TMS, "env", "--capture-all", cuda=False, LD_PRELOAD=str(odd))
    shown = execute("sh", "-c", f"{lines}\nprintenv LD_PRELOAD TMS_INIT_ENABLE", cuda=False)
    assert shown.splitlines() == [f"{SHIM}:{odd}", "1"]


def test_a_shim_may_have_a_space_in_its_path(tmp_path):
    shim = tmp_path / "my env" / SHIM.name
    shim.parent.mkdir()
    shim.write_bytes(SHIM.read_bytes())
    assert str(shim) in execute("cat", "/proc/self/maps", cuda=False, **preload.variables(shim))
    with pytest.raises(ValueError, match="cannot take the path"):
        preload.variables(Path("/a:b/shim.so"))


def test_doctor_finds_nothing_wrong():
    report = execute(*TMS, "doctor")
    for part in "torch:", "cuda:0 has VMM support", "a cuda tensor went", "huge pages:", "of RAM":
        assert part in report
    assert "Only CPU tensors" in execute(*DOCTOR, cuda=False)
    assert "NCCL" not in report


def test_doctor_notes_settings_that_work_but_may_surprise():
    variables = {"NCCL_GRAPH_REGISTER": "1", "TMS_DISK_BACKUP_DIR": "/dev/shm"}
    report = execute(*DOCTOR, cuda=False, **variables)
    assert "unset NCCL_GRAPH_REGISTER" in report
    assert "is on tmpfs" in report


@pytest.mark.skipif(HAS_GPU, reason="only the fake's driver can be made old")
def test_doctor_notices_an_old_driver():
    assert "12.8 is too old" in execute(*DOCTOR, status=1, FAKE_CUDA_DRIVER="12080")


@pytest.mark.skipif(HAS_GPU, reason="only the fake can pose as another GPU")
@pytest.mark.parametrize(
    ("variables", "lack"),
    [
        ({"FAKE_CUDA_WSL": "1"}, "unlike WSL2's"),
        ({"FAKE_CUDA_CAPABILITY": "6"}, "compute capability 7.0"),
        ({"FAKE_CUDA_DRIVER": "12000"}, "driver 530"),
    ],
)
def test_a_gpu_that_cannot_run_the_kernels_works_and_says_what_it_lacks(variables, lack):
    os.environ.update(variables)
    tensor = tagged(source := weights(8 * MIB), "cuda")
    with pytest.warns(UserWarning, match=f"cuda:0 will copy backups whole.*{lack}"):
        tms.pause()
    tms.resume()
    assert same(tensor, source)
    # Torch itself needs a newer driver than 12.0, which the doctor counts as a failure.
    assert lack in execute(*DOCTOR, status=int("FAKE_CUDA_DRIVER" in variables))


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, "Remove backend:cudaMallocAsync"),
        ({"TMS_DISK_BACKUP_DIR": os.devnull}, "must name a writable directory"),
        ({"TMS_DISK_BACKUP_CHUNK_MB": "0"}, "use a positive number of MiB"),
        ({"TMS_INIT_ENABLE": "sure"}, "use 0 or 1"),
    ],
)
def test_doctor_names_a_remedy(variables, remedy):
    assert remedy in execute(*DOCTOR, cuda=False, status=1, **variables)
