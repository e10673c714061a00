"""The preload shim: in a plain CUDA program, beside torch, and where it has nothing to do."""

import subprocess
from pathlib import Path

import pytest

import tms
from machine import MIB, ROOT, SITE, cuda_headers, execute, run

LIB = Path(tms.library_path).parent
SHIM = str(LIB / "libtms_preload.so")
RUNTIME = SITE / "nvidia/cu13/lib/libcudart.so.13"
EVERYTHING = {"LD_PRELOAD": SHIM, "TMS_INIT_ENABLE": "1", "TMS_INIT_ENABLE_CPU_BACKUP": "1"}


@pytest.mark.alone
def test_a_plain_cuda_program(tmp_path):
    includes = [f"-I{folder}" for folder in [*cuda_headers(), LIB.parent / "include"]]
    link = [RUNTIME, f"-Wl,-rpath,{RUNTIME.parent}", "-o", tmp_path / "plain"]
    subprocess.run(["c++", "-fPIC", *includes, ROOT / "tests/plain/main.cpp", *link], check=True)
    assert (
        execute(tmp_path / "plain", LD_PRELOAD=SHIM, TMS_INIT_ENABLE_CPU_BACKUP="1") == "it works"
    )


def test_other_programs_load_nothing_more():
    def libraries(**variables):
        maps = execute(
            "sh", "-c", "ls / > /dev/null && cat /proc/self/maps", cuda=False, **variables
        )
        return {Path(line.split()[-1]).name for line in maps.splitlines() if ".so" in line}

    assert libraries(**EVERYTHING) - libraries() <= {"libtms_preload.so", "libdl.so.2"}


@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_tensors_from_before_the_import_are_captured_once(settings):
    script = """
        import torch
        source = torch.rand(1 << 20)
        early = source.cuda()
        import tms
        with tms.outside():
            plain = source.cuda()
        print(tms.tag_of(early), tms.tag_of(plain), tms.stats()["live_bytes"], tms.pause().bytes)
        print(torch.equal(plain.cpu(), source))
        tms.resume()
        print(torch.equal(early.cpu(), source))
    """
    output = run(script, **EVERYTHING, PYTORCH_ALLOC_CONF=settings)
    assert output.split() == ["default", "None", str(4 * MIB), str(4 * MIB), "True", "True"]


@pytest.mark.parametrize("copies", [1, 2])
def test_another_library_s_memory_joins_a_region_and_torch_s_own_does_not(tmp_path, copies):
    script = """
        import ctypes, torch, tms
        runtime, data = ctypes.CDLL(None), ctypes.c_void_p()
        torch.cuda.init()
        with tms.region("a"):
            assert runtime.cudaMalloc(ctypes.byref(data), ctypes.c_size_t(1000)) == 0
            raw = torch.cuda.caching_allocator_alloc(1 << 25)
            with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
                pooled = torch.empty(1 << 20, device="cuda")
        print(tms.pause().bytes, runtime.cudaFree(data), tms.stats()["live_bytes"])
    """
    second = tmp_path / "second.so"
    second.write_bytes(Path(SHIM).read_bytes())
    assert run(script, LD_PRELOAD=":".join([SHIM, str(second)][:copies])) == "1024 0 0"


def test_a_pool_with_an_allocator_of_its_own_stays_torch_s(tmp_path):
    plugin = """
        int cudaMalloc(void**, long), cudaFree(void*);
        void* take(long len) { void* data = 0; cudaMalloc(&data, len); return data; }
        void give(void* data) { cudaFree(data); }
    """
    library = tmp_path / "plugin.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=plugin, text=True, check=True
    )
    script = f"""
        import os, torch, tms
        plugin = torch.cuda.memory.CUDAPluggableAllocator("{library}", "take", "give")
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(plugin.allocator())):
            first, second = torch.ones(8).cuda(), torch.ones(8).cuda()
        del first
        tms.pause()
        print(tms.tag_of(second), second.cpu().sum().item(), flush=True)
        os._exit(0)  # Torch may destroy the allocator before the pool.
    """
    assert run(script, **EVERYTHING) == "None 8.0"


def test_a_torch_program_needs_no_import():
    script = """
        import ctypes, torch
        shim = ctypes.CDLL(None)
        assert shim.tms_region_enter() == 0
        tensor = torch.empty(1 << 20, device="cuda")
        print(torch.cuda.memory_reserved(), shim.tms_pause(None), torch.cuda.memory_reserved())
    """
    assert run(script, LD_PRELOAD=SHIM) == f"{4 * MIB} 0 0"


def test_another_torch_is_left_alone_and_a_pause_says_so(tmp_path):
    for name in "libtms_preload.so", "libtms_core.so", "libtms.so":
        (tmp_path / name).write_bytes((LIB / name).read_bytes())
    (tmp_path / "build.json").write_text('{"torch": "2.1", "cuda": "ON"}')
    script = """
        import ctypes, torch
        tensor, shim = torch.ones(8).cuda(), ctypes.CDLL(None)
        shim.tms_preload_error.restype = ctypes.c_char_p
        print(shim.tms_pause(None), shim.tms_preload_error(), tensor.cpu().sum())
        try:
            import tms
        except ImportError as error:
            print(error)
    """
    output = run(script, **{**EVERYTHING, "LD_PRELOAD": str(tmp_path / "libtms_preload.so")})
    for part in "303", "does not fit the process's torch", "tensor(8.)", "another copy of tms":
        assert part in output


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"TMS_INIT_ENABLE": "2"}, 'TMS_INIT_ENABLE is "2"; use 0 or 1'),
        ({"TMS_INIT_ENABLE_DISK_BACKUP": "true"}, "TMS_INIT_ENABLE_DISK_BACKUP, not both"),
        ({"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, "nothing would be paused"),
    ],
)
def test_what_cannot_be_captured_is_not_paused_in_silence(variables, message):
    script = """
        import torch
        torch.cuda.is_available()
        try:
            import tms
            tms.pause()
        except (ValueError, RuntimeError) as error:
            print(error)
    """
    assert message in run(script, **{**EVERYTHING, **variables})


def test_a_child_that_is_forked_before_cuda_starts_captures_too():
    script = """
        import os, torch, tms
        if os.fork() == 0:
            print(tms.tag_of(torch.empty(8, device="cuda")), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run(script, **EVERYTHING) == "default"
