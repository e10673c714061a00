"""Takes samples in a benchmark's process, and sends them to the process that started it."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

SAMPLES: dict[str, list[float]] = defaultdict(list)


@contextmanager
def timed(name: str) -> Iterator[None]:
    """Ends when the GPU is idle, so a resume ends when the data is usable."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    yield
    torch.cuda.synchronize()
    SAMPLES[name].append(1000 * (time.perf_counter() - start))


def publish() -> None:
    """Prints the samples that were taken since the last call, as one line of JSON."""
    print(json.dumps({"card": torch.cuda.get_device_name(), "samples": SAMPLES}), flush=True)
    SAMPLES.clear()


def rss() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def drop_page_cache() -> None:
    """Drops the cached pages of the backup directory's files, including those with no name."""
    directory = Path(os.environ["TMS_DISK_BACKUP_DIR"]).resolve()
    for path in [*Path("/proc/self/fd").iterdir(), *directory.iterdir()]:
        # Another thread may close a descriptor at any moment.
        with suppress(FileNotFoundError):
            if directory in path.resolve().parents and path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
