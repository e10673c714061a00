import shutil
import subprocess
import sys

import pytest

from machine import ROOT, run


def test_a_wheel_from_a_git_url_works_elsewhere(tmp_path, monkeypatch):
    if not shutil.which("cargo") or not (ROOT / ".git").exists():
        pytest.skip("builds the last commit, and so needs Rust and a git checkout")
    # Cargo would mistake what it builds from the commit for a build of the working tree.
    monkeypatch.delenv("CARGO_TARGET_DIR", raising=False)
    # Optimising would take most of the time.
    for name, value in {"OPT_LEVEL": "0", "LTO": "off", "CODEGEN_UNITS": "256"}.items():
        monkeypatch.setenv(f"CARGO_PROFILE_RELEASE_{name}", value)
    monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", "CMAKE_CXX_FLAGS_RELEASE=-O0")
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    build = ["wheel", "--no-build-isolation", "--no-deps", "--no-cache-dir", f"git+{ROOT.as_uri()}"]
    subprocess.run([*pip, *build], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("torch_tms-*-py3-none-linux_*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)

    script = """
        import torch, tms
        with tms.region(backup="host", device="cpu"):
            tensor = torch.arange(128.0)
        print(tms.cmake_prefix_path, tms.pause().bytes, tms.resume().bytes, tensor.sum().item())
    """
    assert run(script, PYTHONPATH=str(site)) == f"{site}/tms 512 512 8128.0"
    assert not list(site.glob("torch_memory_saver*"))
    for part in "py.typed", "include/tms/tms.h", "lib/cmake/tms/tmsConfig.cmake":
        assert (site / "tms" / part).is_file()
