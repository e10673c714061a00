"""The stand-in for torch_memory_saver, call by call. test_frameworks.py uses it as a whole."""

import importlib.metadata
import os
from pathlib import Path

import pytest
import torch
from packaging.specifiers import SpecifierSet

import tms
from machine import MIB, import_stand_in, run
from tensors import empty, free_bytes, noise, same, tagged

stand_in = import_stand_in()
saver = stand_in.torch_memory_saver


def test_it_is_found_where_the_original_is():
    assert importlib.metadata.version("torch_memory_saver") in SpecifierSet(">=0.0.9.post1")
    stem = "torch_memory_saver_hook_mode_preload"
    path = Path(stand_in.__file__).parents[1] / f"{stem}.abi3.so"
    assert stand_in.get_binary_path() == stand_in.utils.get_binary_path_from_package(stem) == path
    assert b"TMS_INIT_ENABLE_DISK_BACKUP" in path.read_bytes()
    with pytest.raises(RuntimeError, match="has no library 'other'"):
        stand_in.utils.get_binary_path_from_package("other")


@pytest.mark.parametrize("before", [None, "", "a.so b.so"])
def test_configure_subprocess_restores_the_environment(before):
    os.environ.pop("LD_PRELOAD", None)
    os.environ.update({} if before is None else {"LD_PRELOAD": before})
    original, inside = dict(os.environ), []

    @stand_in.hooks.mode_preload.configure_subprocess()
    def launch():
        inside.extend(os.environ["LD_PRELOAD"].split(":"))
        raise KeyError

    with pytest.raises(KeyError):
        launch()
    assert inside == [str(stand_in.get_binary_path()), *(before or "").split()]
    assert dict(os.environ) == original


def test_backups(tmp_path):
    source, other = noise(3 * MIB), stand_in.TorchMemorySaver()
    saver.set_disk_backup_dir(tmp_path / "new")
    with saver.region("host", enable_cpu_backup=True, cpu_backup_backend="mmap"):
        in_ram = source.cuda()
        with other.region("disk", enable_disk_backup=True):
            on_disk = source.cuda()
    with saver.region():
        discarded = source.cuda()
    assert saver.get_cpu_backup(in_ram) is None
    saver.pause("unknown")
    assert not any(map(tms.is_paused, tms.tags()))

    other.pause()
    assert same(saver.get_cpu_backup(in_ram[5:], zero_copy=True), source[5:])
    assert saver.get_cpu_backup(source.cuda()) is None
    with pytest.raises(RuntimeError, match="it has no backup"):
        saver.get_cpu_backup(discarded)
    assert tms.stats("disk")["disk_bytes"] >= 3 * MIB
    saver.resume("unknown")
    saver.resume()
    assert same(in_ram, source)
    assert same(on_disk, source)


def test_retaining_can_be_turned_on_and_off_at_any_time():
    source = noise(4 * MIB)
    with saver.region(enable_cpu_backup=True):
        tensor = source.cuda()
    for retains, copied, held in [(False, 4, 0), (True, 4, 4), (True, 0, 4), (False, 0, 0)]:
        saver.retain_cpu_backup = retains
        assert tms.pause().bytes_copied == copied * MIB
        saver.resume()
        assert (tms.stats()["host_bytes"], saver.retain_cpu_backup) == (held * MIB, retains)
    assert same(tensor, source)


def test_retaining_is_read_at_the_resume(device):
    source = noise(4 * MIB)
    tensor = tagged(source, device, backup="host", retain=False)
    saver.pause()
    held = saver.get_cpu_backup(tensor, zero_copy=True)
    saver.retain_cpu_backup = True
    saver.resume()
    assert same(tensor, source)
    tensor.copy_(noise(4 * MIB))
    view, copy = (saver.get_cpu_backup(tensor, zero_copy) for zero_copy in (True, False))
    assert view.data_ptr() == held.data_ptr() != copy.data_ptr()
    assert same(view, source)
    assert same(copy, source)
    saver.pause()
    saver.retain_cpu_backup = False
    saver.resume()
    assert saver.get_cpu_backup(tensor) is None


def test_a_backup_that_was_retained_late_comes_to_skip_what_is_unchanged():
    tensor = tagged(source := noise(4 * MIB), "cuda", backup="host", retain=False)
    for _ in range(2):
        saver.pause()
        saver.retain_cpu_backup = True
        saver.resume()
    assert same(tensor, source)
    assert tms.pause().bytes_copied == 0


def test_the_variable_for_retaining_may_be_unset_after_the_first_call():
    with stand_in.utils.change_env("TMS_RETAIN_CPU_BACKUP", "1"), saver.region():
        pass
    assert saver.retain_cpu_backup


@pytest.mark.alone
def test_the_margin_stays_free():
    torch.cuda.init()
    with saver.region():
        saver.memory_margin_bytes = free_bytes() - 256 * MIB
        _fits = empty(128 * MIB, "cuda")
        with pytest.raises(torch.OutOfMemoryError):
            empty(256 * MIB, "cuda")
        saver.memory_margin_bytes = 0
        empty(256 * MIB, "cuda")


def test_disable_gives_its_memory_back():
    with saver.region():
        saver.pause()
        with saver.disable(), saver.disable():
            assert tms.tag_of(empty(64 * MIB, "cuda")) is None
        assert torch.cuda.memory_reserved() == 0


def test_the_c_settings_follow_regions_and_steer_them():
    saver._ensure_initialized()
    cdll = saver._impl._binary_wrapper.cdll

    def state():
        getters = "interesting_region", "current_tag", "enable_cpu_backup", "enable_disk_backup"
        settings = [getattr(cdll, f"tms_get_{name}")() for name in getters]
        return *settings, tms.tag_of(empty(8, "cuda"))

    assert state() == (False, b"default", False, False, None)
    with saver.region("a", enable_cpu_backup=True, cpu_backup_backend="mmap"):
        assert state() == (True, b"a", True, False, "a")
        assert cdll.tms_get_cpu_backup_backend() == b"mmap"
        with saver.disable():
            assert state() == (False, b"a", True, False, None)
        cdll.tms_set_interesting_region(False)
        cdll.tms_set_current_tag(b"b")
        cdll.tms_set_enable_disk_backup(True)
        assert state() == (False, b"b", False, True, None)
        cdll.tms_set_interesting_region(True)
        assert state() == (True, b"b", False, True, "b")
    assert state() == (False, b"default", False, False, None)

    cdll.tms_set_interesting_region(True)
    assert state() == (True, b"default", False, False, "default")
    with pytest.raises(RuntimeError, match="has not entered one"):
        torch.ops.tms.region_exit()
    with pytest.raises(RuntimeError, match="must be valid UTF-8"):
        cdll.tms_set_current_tag(b"\xff")


def test_a_graph_may_name_a_pool_that_cannot_be_paused():
    pool, tensor = torch.cuda.graph_pool_handle(), noise(MIB).cuda()
    plain = torch.cuda.CUDAGraph()
    with torch.cuda.graph(plain, pool=pool):
        outputs = [tensor.clone()]

    def capture():
        with saver.cuda_graph(graph := torch.cuda.CUDAGraph(), pool=pool, tag="graph"):
            outputs.append(tensor.clone())
        return graph

    capture()
    (was_reset := capture()).reset()
    kept = capture()
    assert kept.pool() == capture().pool() != pool
    assert [tms.tag_of(output) for output in outputs] == [None, *["graph"] * 4]
    del was_reset


@pytest.mark.parametrize("has_users", [True, False])
def test_the_caller_may_go_on_naming_a_pool_that_was_substituted(has_users):
    pool, tensor = torch.cuda.graph_pool_handle(), (source := noise(MIB)).cuda()
    with torch.cuda.graph(plain := torch.cuda.CUDAGraph(), pool=pool):
        outputs = [tensor.clone()]
    if not has_users:
        plain.reset()
    with saver.cuda_graph(graph := torch.cuda.CUDAGraph(), pool=pool, tag="graph"):
        # SGLang does this around each allocation of symmetric memory.
        torch._C._cuda_endAllocateToPool(0, pool)
        torch._C._cuda_beginAllocateCurrentThreadToPool(0, pool)
        outputs.append(tensor.clone())
    assert [tms.tag_of(output) for output in outputs] == [None, "graph"]
    saver.pause()
    saver.resume()
    graph.replay()
    assert same(outputs[1], source)


def test_a_graph_gets_its_backup_although_its_pool_has_none():
    pool, tensor, graphs = torch.cuda.graph_pool_handle(), (source := noise(MIB)).cuda(), []
    for has_backup in False, True:
        graphs.append(torch.cuda.CUDAGraph())
        with saver.cuda_graph(graphs[-1], pool=pool, enable_cpu_backup=has_backup):
            output = tensor.clone()
    graphs[-1].replay()
    saver.pause()
    saver.resume()
    assert same(output, source)


def test_a_plain_graph_is_paused_too_when_all_is_captured():
    script = """
        import torch, tms
        source = torch.arange(1 << 22)
        static = source.cuda()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = static.clone()
        tms.pause()
        print(tms.tag_of(out), torch.cuda.memory_reserved() <= 2 << 20)
        try:
            with torch.cuda.graph(torch.cuda.CUDAGraph(), pool=graph.pool()):
                torch.empty(8, device="cuda")
        except RuntimeError as error:
            print("while it is paused" in str(error))
        tms.resume()
        graph.replay()
        print(torch.equal(out.cpu(), source))
    """
    output = run(script, TMS_INIT_ENABLE="1", TMS_INIT_ENABLE_CPU_BACKUP="1")
    assert output.split() == ["default", "True", "True", "True"]


def test_disable_makes_tensors_that_any_process_can_open():
    script = """
        import torch
        from torch_memory_saver import torch_memory_saver as saver
        # Two threads may leave in the order in which they have entered.
        from torch_memory_saver._segments import without_expandable_segments
        (earlier := without_expandable_segments()).__enter__()
        with saver.disable():
            earlier.__exit__(None, None, None)
            inside = torch.empty(1 << 24, device="cuda")
        outside = torch.empty(1 << 25, device="cuda")
        expandable = {it["address"]: it["is_expandable"] for it in torch.cuda.memory_snapshot()}
        print(expandable[inside.data_ptr()], expandable[outside.data_ptr()])
        print(torch.cuda.memory._snapshot()["allocator_settings"]["garbage_collection_threshold"])
    """
    settings = "expandable_segments:True,garbage_collection_threshold:0.5"
    assert run(script, PYTORCH_ALLOC_CONF=settings).split() == ["False", "True", "0.5"]


def test_the_variables():
    script = """
        import torch, tms
        from torch_memory_saver import torch_memory_saver as saver
        tensor = torch.rand(1 << 23).cuda()
        saver.pause()
        saver.resume()
        print(saver._impl._binary_wrapper.cdll.tms_get_cpu_backup_backend().decode())
        print(saver.retain_cpu_backup, tms.stats()["host_bytes"] > 0)
    """
    on = dict.fromkeys(["TMS_INIT_ENABLE", "TMS_INIT_ENABLE_CPU_BACKUP"], "true")
    output = run(script, **on, TMS_RETAIN_CPU_BACKUP="1", TMS_INIT_CPU_BACKUP_BACKEND="mmap")
    assert output.split() == ["mmap", "True", "True"]


def test_bad_arguments_are_named():
    for options, message in [
        ({"enable_cpu_backup": True, "enable_disk_backup": True}, "not both"),
        ({"cpu_backup_backend": "mmap"}, "needs enable_cpu_backup"),
        ({"enable_cpu_backup": True, "cpu_backup_backend": "tape"}, "is 'tape'"),
    ]:
        with pytest.raises(ValueError, match=message), saver.region(**options):
            pass
    for name, value in ("hook_mode", "other"), ("memory_margin_bytes", -1):
        with pytest.raises(ValueError, match=name):
            setattr(saver, name, value)
