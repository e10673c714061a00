"""The wheel, which has a libtms for each kind of torch."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

import tms
from machine import SITE, execute, run

LIBRARY = Path(tms.library_path)
VERSION = re.match(r"\d+\.\d+", torch.__version__)[0]

if LIBRARY.parent.name == "lib":
    pytest.skip("tms was built from source, not by scripts/wheel.sh", allow_module_level=True)


def test_a_torch_without_cuda_gets_a_library_without_cuda():
    script = """
        import torch
        torch.version.cuda = None
        import tms
        with tms.region(backup="disk"):
            tensor = torch.arange(128.0)
        print(tms.library_path, tms.pause().bytes, tms.resume().bytes, tensor.sum().item())
    """
    library, *figures = run(script, cuda=False).split()
    assert (Path(library).parent.name, figures) == (
        f"torch-{VERSION}-cpu",
        ["512", "512", "8128.0"],
    )
    needed = re.findall(r"NEEDED.*\[(.*)\]", execute("readelf", "--dynamic", library))
    assert "libc10.so" in needed
    assert not [name for name in needed if "cuda" in name]


def test_the_shim_finds_the_library_for_the_torch_of_its_process():
    script = """
        import ctypes, torch
        tensor = torch.arange(1 << 20).cuda()
        ctypes.CDLL(None).tms_pause(None)
        print(torch.cuda.memory_allocated())
    """
    shim = str(LIBRARY.parents[1] / "libtms_preload.so")
    assert run(script, LD_PRELOAD=shim, TMS_INIT_ENABLE="1") == "0"


def test_cmake_finds_the_library_for_its_torch(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.24)
        project(app CXX)
        find_package(tms REQUIRED)
        file(GENERATE OUTPUT found CONTENT $<TARGET_FILE:tms::tms>)
    """)
    prefix = f"-DCMAKE_PREFIX_PATH={tms.cmake_prefix_path};{SITE}/torch"
    subprocess.run(["cmake", ".", prefix], cwd=tmp_path, check=True)
    assert (tmp_path / "found").read_text() == tms.library_path
    assert LIBRARY.parent.name == f"torch-{VERSION}-cuda"
