"""What a release offered, as tests/contract describes it, is still there. It may only widen."""

import ctypes
import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from test_server import serving

import narrowing
import tms
from machine import MIB, ROOT, built_with_tms, execute, import_stand_in, require_torchscript, run

CONTRACT = ROOT / "tests/contract"
toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
NAMES = toml.loads((CONTRACT / "names.toml").read_text())


def missing(released, found):
    return [name for name in released if name not in found]


def require_none(findings):
    if report := "\n".join(findings):
        pytest.fail(report)


def narrowings(package):
    name = package.__name__
    stub = narrowing.load((CONTRACT / f"{name}.pyi").read_text(), "released")
    # The release's `import *` gave every name but these.
    submodules = {"cupy", "numba", "binary_wrapper", "entrypoint", "hooks"}
    starred = {*stub.__all__, *stub.__annotations__} - submodules
    assert missing(starred, {*package.__all__} & {*vars(package)}) == []
    return list(narrowing.of_python(stub, package, name))


# Python and the ops.


def test_the_python_package():
    # Only signatures are read, so the real libraries need not be installed.
    numba = Mock(cuda=Mock(HostOnlyCUDAMemoryManager=object))
    sys.modules.update({"cupy": Mock(), "numba": numba, "numba.cuda.cudadrv": Mock()})
    allowed = [f"{entry} has another default" for entry in NAMES["exceptions"]["python_defaults"]]
    require_none(missing(narrowings(tms), allowed))


def test_the_stand_in():
    stand_in = import_stand_in()
    require_none(narrowings(stand_in))
    # Frameworks reach the C functions by this private path.
    stand_in.torch_memory_saver._ensure_initialized()
    shim = stand_in.torch_memory_saver._impl._binary_wrapper.cdll
    source = (CONTRACT / "c_user.c").read_text()
    for name in re.findall(r"^FUNCTION\(.*?, (\w+)", source, re.MULTILINE):
        assert hasattr(shim, name) or hasattr(ctypes.CDLL(tms.library_path), name), name


def test_scopes_can_be_entered_again_and_decorate(tmp_path):
    for scope in tms.region(device="cpu"), tms.outside(), tms.guard(), tms.trace(tmp_path / "a"):
        with scope:
            pass
        assert scope(lambda: "result")() == "result"


def test_the_ops():
    lines = (CONTRACT / "ops.txt").read_text().splitlines()
    released = [narrowing.schema(line) for line in lines if not line.startswith("#")]
    exceptions = [narrowing.schema(line) for line in NAMES["exceptions"]["ops"]]
    require_none(narrowing.of_ops(released, torch._C._jit_get_all_schemas(), exceptions))


def test_the_statistics():
    torch.cuda.init()
    ops, cpu, cuda = torch.ops.tms, torch.device("cpu"), torch.device("cuda")
    with tms.region("a", device=cpu), tms.Residency(MIB, device=cpu) as residency:
        answers = {
            "stats": [tms.stats(), tms.stats("a"), ops.stats(), ops.stats("a")],
            "device_stats": [tms.device_stats(), ops.device_stats(cuda)],
            "residency_stats": [residency.stats(), ops.residency_stats(ops.residency(MIB, cpu))],
        }
    for name, keys in NAMES["statistics"].items():
        for answer in answers[name]:
            assert missing(keys, answer) == [], name


# C, C++ and CMake.


def test_c_and_cxx_programs_build():
    execute(built_with_tms("tests/contract") / "cxx_user", cuda=False)


def test_the_shim():
    shim = Path(tms.library_path).with_name("libtms_preload.so")
    exported = execute("nm", "--dynamic", "--defined-only", shim, cuda=False).split()
    assert missing(NAMES["shim"]["symbols"], exported) == []
    words = re.findall(r"TMS_\w+", shim.read_text("latin-1"))
    assert missing(NAMES["shim"]["variables"], words) == []


def test_the_cmake_options(tmp_path):
    variables = [f"-DCMAKE_PREFIX_PATH={tms.cmake_prefix_path}", f"-DTMS_TORCH_ROOT={tmp_path}"]
    done = subprocess.run(
        ["cmake", "-S", CONTRACT, "-B", tmp_path, *variables], capture_output=True
    )
    assert b"cannot find torch" in done.stderr
    # Building tms needs Rust, so tests/package.rs does that.
    sources = " ".join(
        path.read_text() for path in [ROOT / "CMakeLists.txt", *ROOT.glob("cmake/*")]
    )
    assert missing(NAMES["cmake"]["options"], re.findall(r"(?:\$\{|option\()(\w+)", sources)) == []


# The command and the server.


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    shutil.copy(ROOT / "tests/data/trace-v1.jsonl", "run.jsonl")
    subprocess.run(["sh", "-ex", CONTRACT / "command.sh"], check=True)


def test_the_server(tmp_path):
    require_torchscript()
    if not (program := built_with_tms("examples") / "server").exists():
        pytest.skip("needs cpp-httplib and nlohmann_json")
    torch.jit.script(torch.nn.Identity()).save(tmp_path / "echo.pt")
    released, tensor = NAMES["server"], {"dtype": "int64", "shape": [2], "data": [5, 6]}
    with serving(program, tmp_path, *" ".join(released["flags"]).split()) as ask:
        (output,) = ask("POST", "/models/echo/infer", {"inputs": [tensor]})[1]["outputs"]
        assert {key: output[key] for key in tensor} == tensor
        switched = [ask("POST", f"/models/echo/{verb}")[1] for verb in ("pause", "resume")]
        for model in *switched, ask("GET", "/models")[1]["models"][0]:
            assert missing(released["model"], model) == []
        assert missing(released["metrics"], ask("GET", "/metrics")[1].split()) == []
        assert "error" in ask("POST", "/models/unknown/pause")[1]


# The environment.


def paused(tag, backup):
    """A paused tensor of 2 MiB, which packing would shrink."""
    with tms.region(tag, backup=backup, retain=False, device="cpu"):
        tensor = torch.randn(MIB, dtype=torch.bfloat16)
    tms.pause(tag)
    return tensor


@pytest.mark.parametrize("variable", ["TMS_DISK_BACKUP_DIR", "TMPDIR"])
def test_the_variables_for_the_disk_s_folder(variable, tmp_path):
    os.environ.pop("TMS_DISK_BACKUP_DIR", None)
    os.environ[variable] = str(tmp_path)
    _tensor = paused("a", "disk")
    assert tmp_path.resolve() in [link.resolve().parent for link in Path("/proc/self/fd").iterdir()]


def test_the_variable_for_the_disk_s_buffer():
    os.environ["TMS_DISK_BACKUP_CHUNK_MB"] = "1"
    _tensor = paused("a", "disk")
    os.environ["TMS_DISK_BACKUP_CHUNK_MB"] = "some"
    with pytest.raises(ValueError, match="TMS_DISK_BACKUP_CHUNK_MB"):
        paused("b", "disk")


@pytest.mark.parametrize("value", ["on", "1", "off", "0", "auto"])
def test_the_variable_for_packing(value):
    os.environ["TMS_PACKING"] = value
    _tensor = paused("a", "host")
    assert (tms.stats("a")["host_bytes"] < 2 * MIB) == (value in ("on", "1"))


@pytest.mark.parametrize("value", ["1", "true", "YES", "on", "0", "false", "NO", "off", ""])
def test_the_variable_for_retaining(value):
    os.environ["TMS_RETAIN_CPU_BACKUP"] = value
    _tensor = paused("a", "host")
    tms.resume("a")
    assert (tms.stats("a")["host_bytes"] > 0) == (value in ("1", "true", "YES", "on"))


def test_the_variable_for_the_backend():
    os.environ["TMS_INIT_CPU_BACKUP_BACKEND"] = "mmap"
    shim = ctypes.CDLL(Path(tms.library_path).with_name("libtms_preload.so"))
    shim.tms_get_cpu_backup_backend.restype = ctypes.c_char_p
    assert shim.tms_get_cpu_backup_backend() == b"mmap"


@pytest.mark.parametrize(
    ("variable", "outcome"),
    [
        ("TMS_INIT_ENABLE_CPU_BACKUP", "refused in RAM"),
        ("TMS_INIT_ENABLE_DISK_BACKUP", "refused on disk"),
        ("TMS_INIT_ENABLE_MAPPED_BACKUP", "usable"),
    ],
)
def test_the_variables_that_are_read_at_the_start(variable, outcome):
    script = """
        import torch, tms
        tensor = torch.arange(1024)
        tms.pause("default")
        try:
            print("usable" if tensor.max() == 1023 else "lost")
        except RuntimeError:
            stats = tms.stats("default")
            print("refused", "on disk" if stats["disk_bytes"] else stats["host_bytes"] and "in RAM")
    """
    variables = dict.fromkeys(["TMS_INIT_ENABLE", "TMS_GUARD", variable], "1")
    assert run(script, cuda=False, **variables) == outcome


# The comparisons themselves.

IMPORTS = """
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal
"""
RECORD = "@dataclass(frozen=True)\nclass A: "
GETTER = "class A:\n @property\n def p(self) -> int: ..."


def compared(old, new):
    stubs = [narrowing.load(IMPORTS + source, name) for name, source in [("o", old), ("n", new)]]
    return list(narrowing.of_python(*stubs, "m"))


@pytest.mark.parametrize(
    ("less", "more"),
    [
        ("", "def f(): ..."),
        ("def f(a): ...", "def f(a, b=1): ..."),
        ("def f(a): ...", "def f(a=1): ..."),
        ("def f(*, a): ...", "def f(a): ..."),
        ("def f(a, /): ...", "def f(a): ..."),
        ("def f(): ...", "def f(*a): ..."),
        ("def f(): ...", "def f(**a): ..."),
        ("def f(a: str): ...", "def f(a: str | None): ..."),
        ("def f(*a: str): ...", "def f(*a: str | Iterable[str]): ..."),
        ("def f(a: list[str]): ...", "def f(a: Iterable[str]): ..."),
        ("def f(a: Literal[1, 2]): ...", "def f(a: Literal[1, 2, 3]): ..."),
        ("def f(a: Callable[[int], bool]): ...", "def f(a: Callable[[int], object]): ..."),
        ("def f() -> int | None: ...", "def f() -> int: ..."),
        ("def f() -> None: ...", "def f() -> int: ..."),
        ("T = Literal[1] | None", "T = Literal[1, 2] | None"),
        ("class A: ...", "class A:\n def __enter__(self): ..."),
        (RECORD + "a: int", RECORD + "a: int; b: int = 0"),
        ("@dataclass\nclass A: a: int", RECORD + "a: int"),
        (GETTER, GETTER + "\n @p.setter\n def p(self, value): ..."),
    ],
)
def test_python_may_widen_and_not_narrow(less, more):
    assert compared(less, more) == []
    assert compared(more, less) != []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x: int", "x = 'text'"),
        ("def f(a): ...", "def f(b): ..."),
        ("def f(a, b): ...", "def f(b, a): ..."),
        ("def f(a): ...", "def f(a, *, b): ..."),
        ("def f(a): ...", "def f(*a): ..."),
        ("def f(*a): ...", "def f(b=1, *a): ..."),
        ("def f(a=1): ...", "def f(a=2): ..."),
        ("def f() -> dict[str, int]: ...", "def f() -> dict[str, str]: ..."),
        (RECORD + "a: int; b: int", RECORD + "b: int; a: int"),
        (RECORD + "a: int", RECORD + "a: int | None"),
    ],
)
def test_python_may_not_change(old, new):
    assert compared(old, new) != []


@pytest.mark.parametrize(
    ("new", "is_allowed"),
    [
        ("f(str a, int b=1, bool c=False) -> int", True),
        ("f(str? a=None, int b=1) -> int", True),
        ("f(str a, int b=1) -> int; f.tags(str[] a) -> int", True),
        ("f.tag(str a, int b=1) -> int", False),
        ("g(str a, int b=1) -> int", False),
        ("f(str a) -> int", False),
        ("f(str z, int b=1) -> int", False),
        ("f(int a, int b=1) -> int", False),
        ("f(str a, int b) -> int", False),
        ("f(str a, int b=2) -> int", False),
        ("f(str a, *, int b=1) -> int", False),
        ("f(str a, int b=1, *, int c) -> int", False),
        ("f(str a, int b=1) -> int?", False),
        ("f(str a, int b=1) -> (int, int)", False),
    ],
)
def test_an_op_may_only_widen(new, is_allowed):
    old, now = narrowing.schema("f(str a, int b=1) -> int"), map(narrowing.schema, new.split("; "))
    assert (list(narrowing.of_ops([old], list(now))) == []) == is_allowed
