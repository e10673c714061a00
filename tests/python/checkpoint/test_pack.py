"""`tms pack` and `tms unpack`, on folders as people keep them."""

import argparse
import os
import sys

import pytest
from test_checkpoints import cached, usual

import tms
from _tms_command import checkpoints
from machine import execute
from tensors import equal


def test_pack_and_unpack_give_back_every_byte(tmp_path):
    snapshot = cached(tmp_path / "hub", expected := usual())
    script = f"""
import sys, _tms_command
for sys.argv[1:] in ["pack", "{snapshot}", "packed"], ["unpack", "packed", "plain"]:
    _tms_command.main()"""
    os.chdir(tmp_path)
    execute(sys.executable, "-W", "ignore", "-c", script, cuda=False)
    for original in snapshot.iterdir():
        assert (tmp_path / "plain" / original.name).read_bytes() == original.read_bytes()
    size = (tmp_path / "packed/model-00001-of-00003.safetensors.packed").stat().st_size
    assert size / expected["a"].nbytes < 0.71
    assert equal(tms.load("packed", "a", device="cpu"), expected)


def pack(source, target):
    checkpoints.pack(argparse.Namespace(source=source, target=str(target)))


def test_a_folder_that_fails_to_pack_leaves_no_file_and_can_be_packed_again(tmp_path):
    snapshot, target = cached(tmp_path / "hub", expected := usual()), tmp_path / "packed"
    (snapshot / "docs").mkdir()
    (snapshot / "docs/card.md").write_text("A model")
    whole = (last := tmp_path / "hub/blobs/c").read_bytes()
    last.write_bytes(whole[:-1])
    with pytest.raises(ValueError, match=r'00003\.safetensors" is cut short'):
        pack(snapshot, target)
    assert not target.exists()
    last.write_bytes(whole)
    pack(snapshot, target)
    assert (target / "docs/card.md").read_text() == "A model"
    assert equal(tms.load(target, "a", device="cpu"), expected)


def test_packing_a_folder_overwrites_nothing(tmp_path):
    snapshot = cached(tmp_path / "hub", expected := usual())
    with pytest.raises(ValueError, match="has links"):
        pack(snapshot, snapshot)
    with pytest.raises(ValueError, match="is not empty"):
        pack(snapshot, tmp_path)
    (tmp_path / "taken/inner").mkdir(parents=True)
    with pytest.raises(ValueError, match="is not empty"):
        pack(snapshot, tmp_path / "taken")
    tms.save(expected, f"{tmp_path}/own/")
    pack(tmp_path / "own", tmp_path / "own")
    assert [path.name for path in (tmp_path / "own").iterdir()] == ["model.safetensors.packed"]
    assert equal(tms.load(tmp_path / "own", "a", device="cpu"), expected)
    tms.save(expected, tmp_path / "own/model.safetensors")
    with pytest.raises(ValueError, match="has a packed file of the same name"):
        tms.load(tmp_path / "own", "b", device="cpu")


def test_packing_follows_linked_folders_and_keeps_modes(tmp_path):
    for folder in "model/unet", "elsewhere":
        tms.save(expected := usual(), f"{tmp_path}/{folder}/")
    (tmp_path / "elsewhere/model.safetensors").chmod(0o600)
    (tmp_path / "elsewhere/run.sh").touch(0o750)
    (tmp_path / "model/vae").symlink_to("../elsewhere")
    pack(tmp_path / "model", tmp_path / "packed")
    modes = {path.name: path.stat().st_mode & 0o777 for path in (tmp_path / "packed/vae").iterdir()}
    assert modes == {"model.safetensors.packed": 0o600, "run.sh": 0o750}
    assert equal(tms.load(tmp_path / "packed/vae", "a", device="cpu"), expected)
    (tmp_path / "elsewhere/loop").symlink_to("../model")
    with pytest.raises(ValueError, match="is a link to a folder that it is in"):
        pack(tmp_path / "model", tmp_path / "again")


def test_a_folder_that_lacks_a_shard_is_not_packed(tmp_path):
    snapshot = cached(tmp_path / "hub", usual())
    for name in "model-00002-of-00003.safetensors", "model.safetensors.index.json":
        (snapshot / name).unlink()
        with pytest.raises(ValueError, match=r'00002-of-00003.safetensors" is a missing shard'):
            pack(snapshot, tmp_path / "packed")
    assert not (tmp_path / "packed").exists()
