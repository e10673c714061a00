"""Loading safetensors with the files as the backup, and saving them."""

import contextlib
import io
import json
import mmap
import os
import resource
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tms
from machine import MIB, ROOT
from tensors import equal, noise, same, weights

SAMPLE = ROOT / "tests/data/packed-v1.safetensors"

DTYPES = """bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64
complex64 float8_e5m2 float8_e4m3fn float8_e8m0fnu float8_e4m3fnuz float8_e5m2fnuz
float4_e2m1fn_x2"""


def usual():
    return {"a": weights(5 * MIB), "b": noise(3 * MIB + 1), "c": weights(12, torch.float32)}


def held(tag):
    return tms.stats(tag)["host_bytes"] + tms.stats(tag)["disk_bytes"]


@pytest.fixture(params=[False, True], ids=["plain", "packed"])
def packed(request):
    return request.param


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def test_every_dtype_and_shape_makes_the_round_trip(device, packed, file):
    def of(name, *shape):
        dtype = getattr(torch, name)
        data = noise(torch.Size(shape).numel() * dtype.itemsize)
        return (data % 2 if name == "bool" else data).view(dtype).reshape(shape)

    tensors = {name: of(name, 3, 5) for name in DTYPES.split()}
    tensors |= {"scalar": of("float64"), "empty": torch.empty(0, 7), 'ünï\n"côde': of("uint8", 1)}
    tms.save(tensors, file, packed=packed)
    assert equal(tms.load(file, "a", device=device), tensors)
    if not packed:
        assert equal(load_file(file), tensors)


def write_by_hand(file, header, data=b""):
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_unaligned_tensors_and_offsets_beyond_4_gib(device, file):
    far, values = 5 << 30, torch.arange(3.0)
    header = {
        "gap": {"dtype": "U8", "shape": [far + 1], "data_offsets": [0, far + 1]},
        "odd": {"dtype": "F32", "shape": [3], "data_offsets": [far + 1, far + 13]},
    }
    write_by_hand(file, header)
    with file.open("r+b") as sparse:
        sparse.seek(far + 1, os.SEEK_END)
        sparse.write(values.numpy().tobytes())
    odd = tms.load(file, "a", device=device, paused=True)["odd"]
    assert torch.equal(tms.read_backup(odd), values)
    tms.resume("a")
    assert same(odd, values)
    assert tms.stats("a")["resident_bytes"] == 2 * MIB


def test_a_pause_copies_only_what_has_changed(device, packed, file):
    tms.save(expected := usual(), file, packed=packed)
    original = file.read_bytes()
    tensors = tms.load(file, "a", device=device, paused=True)
    assert (tms.is_paused("a"), tms.stats("a")["resident_bytes"]) == (True, 0)
    tms.resume("a")
    assert (tms.pause("a").bytes_copied, held("a")) == (0, 0)
    tms.resume("a")
    for each in tensors, expected:
        each["a"][:4].copy_(torch.full((4,), 7, dtype=torch.bfloat16))
    assert 0 < tms.pause("a").bytes_copied <= 2 * MIB
    assert equal({name: tms.read_backup(tensor) for name, tensor in tensors.items()}, expected)
    tms.resume("a")
    assert equal(tensors, expected)
    del tensors["b"], expected["b"]
    tms.pause("a")
    tms.resume("a")
    assert equal(tensors, expected)
    assert file.read_bytes() == original


def test_a_write_during_the_first_resume_is_kept(device, file):
    save_file(expected := usual(), file)
    tensors = tms.load(file, "a", device=device, paused=True)
    tms.resume_async("a").wait_for(tensors["c"])
    tensors["c"].copy_(expected["c"].neg_())
    tms.pause("a")
    tms.resume("a")
    assert equal(tensors, expected)


def test_a_residency_spills_only_the_changes(device, file):
    save_file(expected := usual(), file)
    tensors = tms.load(file, "a", device=device)
    tensors["c"].copy_(expected["c"].neg_())
    other = tms.load(file, "b", device=device, paused=True)
    with tms.Residency(12 * MIB, device=device, host_budget_bytes=0) as residency:
        for tag in "ababa":
            with residency.use(tag):
                assert equal(tensors, expected) if tag == "a" else same(other["a"], expected["a"])
    assert held("a") < 5 * MIB
    assert held("b") == 0


@pytest.mark.parametrize("harm", ["delete", "replace"])
def test_a_file_may_be_deleted_or_replaced(harm, device, file):
    save_file(expected := usual(), file)
    tensors = tms.load(file, "a", device=device, paused=True)
    file.unlink() if harm == "delete" else tms.save({"other": noise(9)}, file)
    tms.resume("a")
    assert equal(tensors, expected)


def overwrite(file):
    with file.open("r+b") as opened:
        opened.seek(-MIB, os.SEEK_END)
        opened.write(b"something else")


def overwrite_unseen(file):
    before = file.stat()
    overwrite(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut_short(file):
    os.truncate(file, MIB)


@pytest.mark.parametrize("harm", [overwrite, overwrite_unseen, cut_short])
def test_a_file_that_changes_in_place_is_named(harm, device, packed, file):
    tms.save(usual(), file, packed=packed)
    os.utime(file, (0, 0))
    tensors = tms.load(file, "a", device=device, paused=harm is not overwrite_unseen)
    tms.pause("a")
    harm(file)
    for read in tms.resume, lambda: tms.read_backup(tensors["b"]):
        with pytest.raises((RuntimeError, ValueError), match=r'safetensors" (has been|is damaged)'):
            read()
    assert (tms.is_paused("a"), tms.stats("a")["resident_bytes"]) == (True, 0)


def test_a_pause_saves_what_its_file_no_longer_has(device, file):
    save_file(expected := usual(), file)
    tensors = tms.load(file, "a", device=device)
    cut_short(file)
    tms.pause("a")
    tms.resume("a")
    assert equal(tensors, expected)


def cached(root, tensors):
    """Shards as the hub's cache has them: links from a snapshot to blobs."""
    snapshot = root / "snapshots/0a1b"
    for folder in snapshot, root / "blobs", root / "refs":
        folder.mkdir(parents=True)
    (root / "refs/main").write_text("0a1b")
    shards = {name: f"model-0000{n}-of-00003.safetensors" for n, name in enumerate(tensors, 1)}
    (root / "blobs/index").write_text(json.dumps({"weight_map": shards}), encoding="utf-8-sig")
    for name in tensors:
        save_file({name: tensors[name]}, root / "blobs" / name)
    for blob, name in (shards | {"index": "model.safetensors.index.json"}).items():
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    return snapshot


def test_a_sharded_checkpoint_loads_from_its_index_or_its_folder(device, tmp_path):
    snapshot = cached(tmp_path, expected := usual())
    index = snapshot / "model.safetensors.index.json"
    for path in tmp_path, snapshot, str(index):
        assert equal(tms.load(path, "a", device=device), expected)
    (tmp_path / "blobs/b").rename(tmp_path / "b")
    for _ in "with the index", "without":
        with pytest.raises(ValueError, match=r'00002-of-00003.safetensors" is a missing shard'):
            tms.load(snapshot, "a", device=device)
        index.unlink(missing_ok=True)
    (tmp_path / "b").rename(tmp_path / "blobs/b")
    assert equal(tms.load(snapshot, "a", device=device), expected)


def test_each_kind_of_bad_file_is_named(file, tmp_path):
    save_file(usual(), file)
    good = file.read_bytes()
    torch.save({"a": noise(9)}, tmp_path / "zip.bin")
    torch.save({"a": noise(9)}, tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    for contents, cause in [
        (good[:-1], "cut short, as by a broken download"),
        (good[:20], "cut short, as by a broken download"),
        (b"", "empty or cut short"),
        (good + b"\0", "1 bytes after its last tensor"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        ((tmp_path / "zip.bin").read_bytes(), "is a pickle"),
        ((tmp_path / "old.bin").read_bytes(), "is a pickle"),
        (b"GGUF\3\0\0\0" + bytes(40), "is a GGUF file"),
        (b"\n<!DOCTYPE html><html>", "is a web page"),
        ((1 << 40).to_bytes(8, "little") + good[8:], "oversized header"),
        (good.replace(b"BF16", b"BF17"), "malformed header"),
        (bytes(100), "is not a safetensors file"),
        (SAMPLE.read_bytes().replace(b'packed":"1"', b'packed":"3"'), 'version "3"'),
        (SAMPLE.read_bytes().replace(b'"ramp"', b'"lamp"'), "is damaged"),
    ]:
        file.write_bytes(contents)
        with pytest.raises(ValueError, match=f'model.safetensors" .*{cause}'):
            tms.load(file, "a", device="cpu")
    write_by_hand(file, {"x": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}, bytes(3))
    with pytest.raises(ValueError, match='"x": torch has no F6_E2M3'):
        tms.load(file, "a", device="cpu")
    assert tms.stats()["live_bytes"] == 0


def test_each_kind_of_bad_path_is_named(tmp_path):
    def refused(path, cause, kind=ValueError):
        with pytest.raises(kind, match=cause):
            tms.load(path, "a", device="cpu")

    refused(tmp_path / "nothing", "nothing", FileNotFoundError)
    refused(tmp_path, "has no safetensors file")
    (tmp_path / "pytorch_model.bin").touch()
    refused(tmp_path, "pytorch_model.bin.* is a pickle")
    os.mkfifo(tmp_path / "pipe")
    refused(tmp_path / "pipe", "not a regular file")
    for name in "xy":
        save_file({"a": noise(1)}, tmp_path / f"{name}.safetensors")
    refused(tmp_path, r'several checkpoints; name one of \["x.safetensors", "y.safetensors"\]')
    for shards, cause in [
        ({"a": "../x.safetensors"}, "outside its folder"),
        ({"b": "x.safetensors"}, 'lacks "b"'),
        ({"a": "x.safetensors", "b": "y.safetensors"}, "an earlier shard has too"),
        (None, "is not the index"),
    ]:
        (tmp_path / "index.json").write_text(json.dumps({"weight_map": shards}))
        refused(tmp_path / "index.json", cause)
    assert tms.tags() == []


def test_paused_and_strided_tensors_are_saved_without_a_resume(device, file):
    def views(large):
        return {"large": large, "columns": large[:, :1000].t(), "row": large.view(1, -1)}

    large = weights(70 * MIB, torch.float32).view(2, -1)
    with tms.region("a", backup="disk", device=device):
        moved = large.to(device, copy=True)
    tms.configure(packing="off")
    tms.pause("a")
    tms.reset_peak_stats()
    tms.save(views(moved), file.parent)
    assert equal(load_file(file), views(large))
    assert tms.stats()["peak_resident_bytes"] == 0


def test_a_failed_save_leaves_the_old_file(packed, file):
    tms.save(expected := usual(), file)
    with tms.region("a", backup=None, device="cpu"):
        discarded = torch.ones(9)
    tms.pause("a")
    for tensors, cause in [
        ({"x": discarded}, '"x", which has no backup'),
        ({"x": torch.empty(1, device="meta")}, '"x", which is on the meta device'),
        ({"x": torch.zeros(1, dtype=torch.complex128)}, "safetensors has no"),
        ({"__metadata__": noise(1)}, "that name is taken"),
    ]:
        with pytest.raises(ValueError, match=cause):
            tms.save(tensors, file, packed=packed)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
    with pytest.raises(RuntimeError, match=r"model.safetensors.*too large"):
        tms.save(usual(), file, packed=packed)
    assert list(file.parent.iterdir()) == [file]
    assert equal(load_file(file), expected)


def test_no_flipped_bit_in_a_packed_file_gives_other_tensors(file):
    tms.save(expected := {"a": weights(256)}, file, packed=True)
    good, unnoticed = file.read_bytes(), []
    for bit in range(8 * len(good)):
        file.unlink()
        file.write_bytes((int.from_bytes(good, "little") ^ 1 << bit).to_bytes(len(good), "little"))
        with contextlib.suppress(ValueError, RuntimeError):
            tms.load(file, "a", device="cpu")
            unnoticed.append(bit)
    assert unnoticed == []
    file.write_bytes(good)
    assert equal(tms.load(file, "a", device="cpu"), expected)


@pytest.mark.parametrize("has_index", [False, True])
def test_capitals_shards_from_zero_and_nan_load(has_index, tmp_path):
    expected = usual()
    shards = {name: f"model-0000{n}-of-00003.SAFETENSORS" for n, name in enumerate(expected)}
    for name, shard in shards.items():
        save_file({name: expected[name]}, tmp_path / shard)
    if has_index:
        index = {"metadata": {"loss": float("nan")}, "weight_map": shards}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert equal(tms.load(tmp_path, "a", device="cpu"), expected)


def test_a_save_keeps_the_mode_of_the_file_that_it_replaces(file):
    file.touch(0o600)
    tms.save(usual(), file)
    assert file.stat().st_mode & 0o777 == 0o600


def test_freeing_a_tensor_does_not_make_its_neighbours_changed(device, file):
    save_file({name: noise(MIB // 4) for name in "abcd"}, file)
    tensors = tms.load(file, "a", device=device)
    del tensors["b"]
    assert tms.pause("a").bytes_copied == 0


def sample():
    """What tests/data/packed-v1.safetensors holds."""
    ramp = ((torch.arange(6000) * 7919 % 2003 - 1001) / 2**15).to(torch.bfloat16)
    return {"ramp": ramp, "odd": torch.arange(7, dtype=torch.uint8)}


def test_version_1_of_the_packed_format_loads(device):
    assert equal(tms.load(SAMPLE, "a", device=device), sample())
    assert load_file(SAMPLE)["blocks"].numel() < 0.9 * sample()["ramp"].nbytes


def sample_of_version_2():
    """What tests/data/packed-v2.safetensors holds. Its last row of 512 bytes is not whole."""
    steps = torch.arange(20_100)
    bell = sum(steps * steps % prime % 4 for prime in (1009, 2003, 3001, 4001)) - 6
    return {"bell": bell.to(torch.int8)}


def test_version_2_of_the_packed_format_loads(device):
    file, expected = SAMPLE.with_stem("packed-v2"), sample_of_version_2()
    assert equal(tms.load(file, "a", device=device), expected)
    assert load_file(file)["blocks"].numel() < 0.9 * expected["bell"].nbytes


@pytest.mark.parametrize(("version", "tensors"), [("1", sample), ("2", sample_of_version_2)])
def test_a_packed_file_has_the_lowest_version_that_it_can(version, tensors, file):
    tms.save(tensors(), file, packed=True)
    with safe_open(file, "pt") as container:
        assert container.metadata()["tms.packed"] == version
    assert equal(tms.load(file, "a", device="cpu"), tensors())


def test_a_progress_bar_is_shown_only_when_asked_for(file):
    save_file(usual(), file)
    sys.stderr = io.StringIO()
    tms.load(file, "a", device="cpu")
    assert sys.stderr.getvalue() == ""
    tms.load(file, "b", device="cpu", progress=True)
    assert "Loading b: 100%" in sys.stderr.getvalue()


@pytest.mark.parametrize("packed", [False, True])
def test_a_save_leaves_no_folder_that_cannot_be_loaded(packed, tmp_path):
    tms.save(expected := usual(), tmp_path, packed=packed)
    with pytest.raises(ValueError, match="which a loader could read"):
        tms.save(usual(), tmp_path, packed=not packed)
    assert equal(tms.load(tmp_path, "a", device="cpu"), expected)


def copy_over(file, other):
    shutil.copy2(other, file)


def write_through_a_mapping(file, other):
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as mapping:
        # On tmpfs, a page that is read first can be written with no fault.
        assert mapping[:] != other.read_bytes()
        mapping[:] = other.read_bytes()
    os.utime(file, (0, 0))


@pytest.fixture(params=[None, "/dev/shm"])
def twins(request):
    """Two checkpoints of one size and time, of ones and of twos."""
    with tempfile.TemporaryDirectory(dir=request.param) as folder:
        files = [Path(folder, f"{value}.safetensors") for value in (1, 2)]
        for value, file in enumerate(files, 1):
            # Torch's threads must not start before the test's process is forked.
            save_file(
                {"weight": torch.frombuffer(bytearray([value]) * MIB, dtype=torch.uint8)}, file
            )
            os.utime(file, (0, 0))
        yield files


@pytest.mark.parametrize("overwrite", [copy_over, write_through_a_mapping])
def test_a_write_that_keeps_the_time_never_gives_other_weights(overwrite, twins, device):
    resident = tms.load(twins[0], "resident", device=device)["weight"]
    _unread = tms.load(twins[0], "unread", device=device, paused=True)
    overwrite(*twins)
    with pytest.raises(RuntimeError, match=r"1\.safetensors"):
        tms.resume("unread")
    tms.pause("resident")
    tms.resume("resident")
    assert resident.cpu().eq(1).all()


def test_a_mapping_from_before_the_load_never_gives_other_weights(twins, device):
    with twins[0].open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as mapping:
        mapping[-1] = 1
        loaded = [tms.load(twins[0], tag, device=device, paused=True)["weight"] for tag in "ab"]
        tms.resume("a")
        mapping[-1] = 2
        with pytest.raises(RuntimeError, match=r"1\.safetensors"):
            tms.resume("b")
        tms.pause("a")
        tms.resume("a")
    assert loaded[0].cpu().eq(1).all()


def test_a_rename_a_link_and_a_new_mode_are_not_writes(twins, device):
    weight = tms.load(twins[0], "a", device=device, paused=True)["weight"]
    twins[0].chmod(0o400)
    os.link(twins[0], twins[0].with_name("link"))
    twins[0].rename(twins[0].with_name("moved"))
    tms.resume("a")
    assert tms.pause("a").bytes_copied == 0
    assert tms.read_backup(weight).eq(1).all()


def test_a_load_that_fails_through_the_op_leaves_no_tag(twins):
    torch.cuda.init()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    with pytest.raises(torch.OutOfMemoryError):
        torch.ops.tms.load(str(twins[0]), "a", torch.device("cuda"))
    assert tms.tags() == []
