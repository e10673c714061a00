"""What is measured. `python cases.py CASE TOOL` runs one in this process and prints its samples."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

import torch

import first_token
import handover
import offloading
import shapes
from quantizers import QUANTIZERS
from sampling import SAMPLES, drop_page_cache, publish, rss, timed
from tools import TOOLS, Backup, Tool


def verify(tool: Tool, tag: str, expected: list[int]) -> None:
    if shapes.checksum(tool.models[tag]) != expected:
        sys.exit("the restored bytes differ")


def cycle(tool: Tool, pause: str, resume: str) -> None:
    expected, backup = shapes.checksum(tool.models["a"]), tool.backups["a"]
    if backup == "disk":
        time.sleep(1)  # For the file system to free the last backup.
    free, resident = torch.cuda.mem_get_info()[0], rss()
    with timed(pause):
        tool.pause("a")
    SAMPLES["bytes freed"].append(torch.cuda.mem_get_info()[0] - free)
    SAMPLES["bytes of RAM"].append(rss() - resident)
    if backup == "disk":
        drop_page_cache()
    with timed(resume):
        tool.resume("a")
    if backup:
        verify(tool, "a", expected)


def switch(
    name: str, model: str, backup: Backup, retain: bool = False, noise: bool = False
) -> None:
    """All contents change between cycles. Under `retain`, 1% of the tensors and none do too."""
    tool = TOOLS[name]()
    tool.load("a", model, backup, retain)
    shapes.fill(tool.models["a"], noise)
    cycle(tool, "first pause", "first resume")
    for _ in range(
        15 if backup is None else 5 if retain or name in ("tms", "stand-in", "raw") else 2
    ):
        shapes.fill(tool.models["a"], noise)
        cycle(tool, "pause", "resume")
        if retain and not noise:
            cycle(tool, "pause, unchanged", "resume, unchanged")
            shapes.fill(tool.models["a"][4::100])
            cycle(tool, "pause, 1% changed", "resume, 1% changed")


def copy_raw(nbytes: int) -> None:
    """A case has a raw copy of its own, since the link's speed differs between processes."""
    host = torch.empty(nbytes // 32, dtype=torch.uint8, pin_memory=True)
    card = torch.empty_like(host, device="cuda")
    for step, target, source in [("raw pause", host, card), ("raw resume", card, host)] * 5:
        with timed(step):
            for _ in range(32):
                target.copy_(source, non_blocking=True)


def random_bytes(name: str) -> None:
    switch(name, "dense", "host", retain=True, noise=True)
    copy_raw(shapes.nbytes("dense"))


def quantized(kind: str) -> None:
    """The dense model in 8 bits, with a retained backup."""
    tool = TOOLS["tms"]()
    tensors = tool.load("a", "dense", "host", retain=True, dtype=torch.uint8)
    for prefix in ["first ", "", "", ""]:
        for tensor in tensors:
            weight = torch.randn(tensor.shape, device="cuda").view(-1, tensor.shape[-1])
            tensor.view_as(weight).copy_(QUANTIZERS[kind](weight).view(torch.uint8))
        cycle(tool, f"{prefix}pause", f"{prefix}resume")
        cycle(tool, "pause, unchanged", "resume, unchanged")
    copy_raw(shapes.nbytes("dense") // 2)


def swap(name: str) -> None:
    """Two dense models, on a card with room for 1.1."""
    tool, expected = TOOLS[name](), {}
    for tag in "b", "a":
        tool.load(tag, "dense", "host", retain=True)
        shapes.fill(tool.models[tag])
        expected[tag] = shapes.checksum(tool.models[tag])
        tool.pause(tag)
    tool.resume("a")
    spare = torch.cuda.mem_get_info()[0] - shapes.nbytes("dense") // 10
    ballast = torch.empty(spare, dtype=torch.uint8, device="cuda")
    out, back = "a", "b"
    for label in ["unchanged"] * 6 + ["changed"] * 6:
        if label == "changed":
            shapes.fill(tool.models[out])
            expected[out] = shapes.checksum(tool.models[out])
        with timed(label):
            tool.swap(out, back)
        verify(tool, back, expected[back])
        out, back = back, out
    del ballast


def allocate(name: str) -> None:
    """Before tms is loaded and after, in one process, since processes differ by more than 3%.

    The clock speed drifts by more than that too. So each batch is timed against one on the meta
    device, which has no allocator of ours, outside the region.
    """

    def batch(device: torch.device) -> float:
        start = time.perf_counter()
        for _ in range(1000):
            torch.empty(256, device=device)
        return time.perf_counter() - start

    def measure(
        label: str, scope: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        for _ in range(400):
            with scope():
                seconds = batch(torch.device("cuda"))
            SAMPLES[label].append(seconds / batch(torch.device("meta")))

    measure("torch")
    import tms

    measure("inside", tms.region)
    measure("outside")


def scale(count: str) -> None:
    """Allocate many small tensors, free every third, pause, resume and free the rest."""
    import tms

    def run(count: int) -> None:
        resident = rss()
        with timed("all"), tms.region():
            tensors = [torch.empty(1024, device="cuda").normal_() for _ in range(count)]
            del tensors[::3]
            tms.pause()
            tms.resume()
            SAMPLES["bytes of RAM"].append(rss() - resident)
            tensors.clear()

    run(100)
    SAMPLES.clear()
    run(int(count))


def pin(way: str) -> None:
    """The first call on 3 GiB, and then a copy to the GPU."""
    import tms

    tensor = torch.arange(3 << 28, dtype=torch.int32)
    if way == "shared in place":
        tensor.share_memory_()
    on_card, resident = torch.empty_like(tensor, device="cuda"), rss()
    with ExitStack() as pins:
        with timed("pin"):
            source = tensor.pin_memory() if way == "pin_memory" else tensor
            if way.endswith("in place"):
                pins.enter_context(tms.pin(tensor))
        SAMPLES["bytes of RAM"].append(rss() - resident)
        for _ in range(3):
            with timed("copy"):
                on_card.copy_(source, non_blocking=True)
    if not torch.equal(on_card, tensor.cuda()):
        sys.exit("the copied bytes differ")


RIVALS = ["tms", "baseline", "peer"]
CASES: dict[str, tuple[Callable[[str], None], list[str]]] = {
    "host": (partial(switch, model="dense", backup="host"), ["tms", "stand-in", "peer", "raw"]),
    "retained": (partial(switch, model="dense", backup="host", retain=True), [*RIVALS, "stand-in"]),
    "noise": (random_bytes, ["tms"]),
    "8-bit": (quantized, ["e4m3", "int8"]),
    "discard": (partial(switch, model="dense", backup=None), RIVALS),
    "moe": (partial(switch, model="moe", backup=None), RIVALS),
    "disk": (partial(switch, model="small", backup="disk"), ["tms", "peer"]),
    "swap": (swap, RIVALS),
    "first-token": (first_token.measure, ["tms", "baseline"]),
    "offload": (offloading.measure, ["tms", "baseline", "accelerate"]),
    "handover": (handover.through_the_link, [*RIVALS, "stand-in"]),
    "handover-host": (handover.through_the_host, ["tms"]),
    "allocate": (allocate, ["tms"]),
    "scale": (scale, ["10000", "100000"]),
    "pin": (pin, ["pageable", "pin_memory", "in place", "shared in place"]),
}

if __name__ == "__main__":
    CASES[sys.argv[1]][0](sys.argv[2])
    publish()
