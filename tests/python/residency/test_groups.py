"""Processes that share a budget: who is evicted, and who is served when."""

import ctypes
import json
import os
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tms
from machine import HAS_GPU, MIB, until
from members import SIZE, Member, command, die_with_the_test, until_listed, use_all


def test_the_least_recently_used_tag_of_any_member_leaves(group, device):
    first, second = (Member(group, 3, tags, device) for tags in ("ab", "cd"))
    for member, tag in (first, "a"), (second, "c"), (first, "b"):
        member.use(tag)
    first.lease("a")
    until_listed(group, "a", leases=1)
    first.release("a")
    until_listed(group, "a", leases=0)
    second.use("d")
    assert (first.resident(), second.resident()) == ({"a": 8, "b": 8}, {"d": 8})
    second.use("c")
    assert (first.resident(), second.resident()) == ({"a": 8}, {"c": 8, "d": 8})


def test_a_lease_holds_the_others_up_and_they_are_served_in_order(group):
    holder, *others = (Member(group, 1, tag) for tag in "abcd")
    holder.lease("a")
    with pytest.raises(TimeoutError, match=f"process {holder.pid} has 8"):
        others[0].use("b", 0.2)
    for member, tag in zip(others, "bcd", strict=True):
        member.start("use", tag)
        until_listed(group, tag, waiting=1)
    holder.release("a")
    times = [member.finish() for member in others]
    assert times == sorted(times)


def test_a_request_that_fits_goes_past_one_that_waits_for_a_long_lease(group):
    holder, large, small = (Member(group, 2, tags) for tags in ("a", "bc", "d"))
    holder.lease("a")
    large.start("run", use_all, ["b", "c"])
    until_listed(group, "b", waiting=1)
    small.use("d")
    holder.release("a")
    large.finish()
    assert (holder.resident(), small.resident()) == ({}, {})


def keep_busy(program, tag):
    """Two threads take turns so that the tag has a lease for as long as it takes new ones."""

    def loop():
        while True:
            with program.residency.use(tag):
                time.sleep(0.01)

    for _ in range(2):
        threading.Thread(target=loop, daemon=True).start()
        time.sleep(0.005)


def test_a_member_that_is_never_idle_starves_no_one(group):
    busy, other = Member(group, 1, "a"), Member(group, 1, "b")
    busy.run(keep_busy, "a")
    for _ in range(3):
        until_listed(group, "a", leases=2)
        other.lease("b")
        assert busy.resident() == {}
        other.release("b")


def test_a_partial_request_takes_only_what_it_needs(group):
    first, second = Member(group, 1.5, "a"), Member(group, 1.5, "b", partial=True)
    first.use("a")
    second.use("b")
    assert first.resident() == {"a": 4}
    first.use("a")
    until(lambda: second.resident() == {})


def grow(program, tag):
    with tms.region(tag, backup="disk", device="cpu"):
        program.residency.add(tag)
        program.load(tag)


def prefetch(program, tag):
    program.residency.prefetch(tag)


def test_loading_and_prefetching_evict_other_members_too(group):
    first, second = Member(group, 1, "a"), Member(group, 1, "")
    first.use("a")
    second.run(grow, "b")
    until(lambda: first.resident() == {})
    # A prefetch gives up on a tag that its owner's record still shows as in use.
    second.lease("b")
    until_listed(group, "b", leases=1)
    second.release("b")
    until_listed(group, "b", leases=0)
    first.run(prefetch, "a")
    until(lambda: (first.resident(), second.resident()) == ({"a": 8}, {}))


def hold_the_gil(_program, fifo):
    ctypes.PyDLL(None).open(bytes(fifo), os.O_RDONLY)


def test_a_member_is_evicted_while_python_holds_the_gil(group, device, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    first, second = (Member(group, 1, tag, device) for tag in "ab")
    first.use("a")
    first.start("run", hold_the_gil, fifo)
    time.sleep(0.1)
    second.use("b")
    fifo.write_text("")
    first.finish()
    assert first.resident() == {}


def test_a_tag_that_cannot_be_evicted_is_named(group):
    first, second = Member(group, 1, "a", backup=None), Member(group, 1, "b")
    first.use("a")
    with pytest.raises(torch.OutOfMemoryError, match=f"a of process {first.pid}"):
        second.use("b")


def lose_the_directory(_program, directory):
    tms.configure(disk_backup_dir=directory)
    directory.rmdir()


def test_another_members_failure_reaches_the_request(group, tmp_path):
    first, second = Member(group, 1, "a"), Member(group, 1, "b")
    first.use("a")
    first.run(lose_the_directory, tmp_path)
    with pytest.raises(torch.OutOfMemoryError, match=f"process {first.pid}.*the disk backup"):
        second.use("b")
    first.use("a")


def use_in_ram(program, tag):
    program.backup = "host"
    program.load(tag)
    program.use(tag)


def test_a_tag_that_cannot_be_saved_does_not_protect_its_neighbour(group, tmp_path):
    first, second = Member(group, 2, "a", "cuda"), Member(group, 2, "c", "cuda")
    first.use("a")
    first.run(use_in_ram, "b")
    first.run(lose_the_directory, tmp_path)
    second.use("c")
    assert first.resident() == {"a": 8}


def release_with_no_descriptors(program, tag):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    program.release(tag)
    time.sleep(0.1)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_record_that_could_not_be_written_is_written_later(group):
    first = Member(group, 1, "a")
    first.lease("a")
    until_listed(group, "a", leases=1)
    first.run(release_with_no_descriptors, "a")
    until_listed(group, "a", leases=0)


def drop_the_residency(program):
    del program.residency


def test_a_lease_keeps_its_process_in_the_group(group):
    first, second = (Member(group, 1, tag) for tag in "ab")
    first.lease("a")
    first.run(drop_the_residency)
    with pytest.raises(TimeoutError):
        second.use("b", 0.2)


def test_an_idle_member_never_wakes(group):
    def switches():
        statuses = (path.read_text() for path in Path(f"/proc/{idle.pid}/task").glob("*/status"))
        return [
            line for status in statuses for line in status.splitlines() if "ctxt_switches" in line
        ]

    idle, other = Member(group, 2, "a"), Member(group, 2, "b")
    idle.use("a")
    other.use("b")

    def stays_asleep():
        before = switches()
        for _ in range(12):
            other.use("b")
            time.sleep(0.1)
        return switches() == before

    until(stays_asleep)


def folder_of(member):
    mapped = Path(f"/proc/{member.pid}/maps").read_text().split()
    return Path(next(word for word in mapped if word.endswith("/doorbell"))).parent


def test_members_must_agree(group):
    first = Member(group, 2, "")
    with pytest.raises(ValueError, match=f"process {first.pid} has a budget of {2 * SIZE} bytes"):
        tms.Residency(SIZE, device="cpu", shared=group)
    record = folder_of(first) / "record.json"
    with first.stopped():
        header, _ = json.loads(record.read_text())
        record.write_text(json.dumps([header | {"version": 1}, ["anything"]]))
        with pytest.raises(RuntimeError, match=f"process {first.pid} has version 1"):
            tms.Residency(2 * SIZE, device="cpu", shared=group)
    for name in "", "x" * 256:
        with pytest.raises(ValueError, match="1 to 255 bytes"):
            tms.Residency(SIZE, device="cpu", shared=name)


def become_nobody_and_join(_program, group, folder):
    os.setuid(65534)
    die_with_the_test()  # A change of user has cancelled it.
    with pytest.raises(PermissionError):
        (folder / "record.json").read_text()
    # This has a name like a member's, and is no member's.
    (lookalike := folder.with_name(folder.name + "0")).write_text("")
    with tms.Residency(5 * SIZE, device="cpu", shared=group):
        return lookalike


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
def test_another_user_has_groups_of_their_own(group):
    first, stranger = Member(group, 1, "a"), Member(f"{group}2", 1, "")
    lookalike = stranger.run(become_nobody_and_join, group, folder_of(first))
    first.use("a")
    Member(group, 1, "b").use("b")
    lookalike.unlink()
    assert first.resident() == {}


@pytest.mark.skipif(HAS_GPU, reason="needs two GPUs whose order can be changed")
def test_devices_are_matched_by_their_uuids(group):
    first = Member(group, 1, "a", "cuda:0", visible="0,1")
    elsewhere = Member(group, 1, "b", "cuda:0", visible="1,0")
    second = Member(group, 1, "c", "cuda:1", visible="1,0")
    first.use("a")
    elsewhere.use("b")
    assert first.resident() == {"a": 8}
    second.use("c")
    assert (first.resident(), elsewhere.resident()) == ({}, {"b": 8})


def test_the_commands_list_and_evict(group):
    first, second = Member(group, 3, "ab"), Member(group, 3, "c")
    first.use("a")
    first.lease("b")
    second.use("c")
    until_listed(group, "b", leases=1, bytes=SIZE)
    until_listed(group, "c", leases=0, bytes=SIZE)
    (text,) = (table for table in command("ps").split("\n\n") if table.startswith(repr(group)))
    assert "on cpu: 24.0 MiB of 24.0 MiB" in text
    assert [str(first.pid), "b", "8.0", "MiB", "1", "0"] in map(str.split, text.splitlines())
    assert sorted(command("evict", group).splitlines()) == [
        f"a of process {first.pid}, 8.0 MiB: paused",
        f"b of process {first.pid}, 8.0 MiB: stays, because it is in use",
        f"c of process {second.pid}, 8.0 MiB: paused",
    ]
    assert (first.resident(), second.resident()) == ({"b": 8}, {})
    second.use("c")


def test_ps_shows_what_a_process_has_outside_the_budget(group, tmp_path):
    member = Member(group, 1, "a", "cuda")
    member.use("a")
    until_listed(group, "a", bytes=SIZE)

    def find():
        return next(
            entry for entry in json.loads(command("ps", "--json")) if entry["group"] == group
        )

    (program := tmp_path / "nvidia-smi").write_text(
        f"#!/bin/sh\necho '{find()['device']}, {member.pid}, 508'; echo 'GPU-0, 1, [N/A]'"
    )
    program.chmod(0o700)
    os.environ["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    assert find()["processes"][0]["outside_bytes"] == 500 * MIB


def test_a_tag_in_two_members_counts_once(group):
    with tms.region("a", device="cpu"):
        tensor = torch.ones(SIZE, dtype=torch.uint8)
    members = [tms.Residency(SIZE * 1.5, device="cpu", shared=group) for _ in range(2)]
    for member in members * 2:
        with member.use("a", timeout=30):
            assert tensor.all()
    with members[0].use("a"), members[1].use("a", timeout=30):
        until(lambda: sum(member.stats()["resident_bytes"] for member in members) == SIZE)
    assert [member.stats()["evictions"] for member in members] == [0, 0]


def test_a_tag_counts_once_while_its_old_member_waits_for_it(group):
    tensors = []
    for tag, units in {"a": 2, "b": 2, "c": 2, "d": 1}.items():
        with tms.region(tag, device="cpu"):
            tensors.append(torch.ones(units * SIZE, dtype=torch.uint8))
    tms.pause()
    old, new = members = [tms.Residency(5 * SIZE, device="cpu", shared=group) for _ in range(2)]
    with old.use("a"), new.use("d"):
        pass
    with ThreadPoolExecutor(1) as pool, new.use("b"):
        waiting = pool.submit(lambda: old.use(["a", "c"], timeout=30).__enter__())
        until(lambda: old.stats()["waiting"])
        with new.use("a", timeout=30):
            until(lambda: sum(member.stats()["resident_bytes"] for member in members) == 5 * SIZE)
        time.sleep(0.05)  # The idle tag must not be evicted for the member that is waiting for it.
        assert [member.stats()["evictions"] for member in members] == [0, 0]
        old.close()
    assert "closed" in str(waiting.exception())
