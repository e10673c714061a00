import threading

import pytest
import torch

import tms
from machine import MIB, run
from tensors import empty, noise, same, tagged


def test_the_innermost_region_wins(device):
    before = empty(8, device)
    with tms.region("outer", device=device):
        with tms.region("inner", device=device):
            inner = empty(8, device)
            with tms.outside():
                opted_out = empty(8, device)
        outer = empty(8, device)
    tensors = [before, inner, opted_out, outer, outer[3:], empty(8, device)]
    assert [tms.tag_of(t) for t in tensors] == [None, "inner", None, "outer", "outer", None]
    assert tms.tags() == ["inner", "outer"]


def test_a_region_covers_only_its_device():
    with tms.region("host", device="cpu"), tms.region("card"):
        assert [tms.tag_of(empty(8, device)) for device in ("cpu", "cuda")] == ["host", "card"]
    with tms.region("card"):
        assert tms.tag_of(empty(8, "cpu")) is None


def test_one_region_is_entered_nested_and_from_threads(device):
    region = tms.region(backup="host", device=device)
    sources, copies = [noise(MIB + n) for n in range(4)], {}
    inside = threading.Barrier(len(sources))

    @region
    def copy(index):
        with region:
            inside.wait()
            copies[index] = sources[index].to(device, copy=True)

    threads = [threading.Thread(target=copy, args=[n]) for n in range(len(sources))]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert tms.pause("default").bytes >= 4 * MIB
    tms.resume()
    assert all(same(copies[n], source) for n, source in enumerate(sources))


def test_capture_all_reaches_other_threads_and_a_region_does_not(device):
    def tag_on_a_thread():
        tags = []
        thread = threading.Thread(target=lambda: tags.append(tms.tag_of(empty(8, device))))
        thread.start()
        thread.join()
        return tags[0]

    with tms.region("mine", device=device):
        assert tag_on_a_thread() is None
        tms.capture_all("all", device=device)
        assert (tag_on_a_thread(), tms.tag_of(empty(8, device))) == ("all", "mine")
    with tms.outside():
        assert tms.tag_of(empty(8, device)) is None
    tms.stop_capture()
    assert tag_on_a_thread() is None


@pytest.mark.parametrize("tag", ["权重 🙂", "../a/b", "nul\0inside", " "])
def test_any_string_is_a_tag(device, tag):
    source = noise(100)
    tensor = tagged(source, device, tag, backup="disk")
    assert (tms.tags(), tms.tag_of(tensor)) == ([tag], tag)
    tms.pause(tag)
    tms.resume(tag)
    assert same(tensor, source)


def test_empty_and_absurd_tensors(device):
    with tms.region(device=device):
        nothing = empty(0, device)
        for size in 1 << 44, 1 << 62:
            with pytest.raises(torch.OutOfMemoryError, match='in tag "default"'):
                empty(size, device)
        assert tms.tag_of(nothing.resize_(100)) == "default"
    assert tms.tag_of(empty(0, device)) is tms.tag_of(empty(8, "meta")) is None


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"tag": ""}, ValueError, "must not be empty"),
        ({"tag": 3}, TypeError, "a tag is a str, not int"),
        ({"tag": "\ud800"}, ValueError, "not valid Unicode"),
        ({"backup": "cpu"}, ValueError, 'unknown backup kind "cpu"; use "none", "host"'),
        ({"backup": True}, ValueError, 'unknown backup kind "True"'),
        ({"device": "meta"}, ValueError, "only CPU and CUDA"),
        ({"device": 99}, ValueError, "there is no cuda:99"),
    ],
)
def test_a_bad_region_is_refused(arguments, error, message):
    with pytest.raises(error, match=message), tms.region(**arguments):
        pass
    assert tms.tags() == []


def test_an_unbalanced_exit_is_an_error():
    with pytest.raises(RuntimeError, match="has not entered one"):
        torch.ops.tms.region_exit()


def test_with_no_gpu_the_default_is_the_cpu_and_cuda_is_refused():
    script = """
        import torch, tms
        with tms.region():
            print(tms.tag_of(torch.ones(3)))
        for call in tms.region(device="cuda").__enter__, lambda: tms.pin(torch.ones(3)):
            try:
                call()
            except RuntimeError as error:
                print("CUDA is not usable" in str(error))
    """
    assert run(script, cuda=False).split() == ["default", "True", "True"]
