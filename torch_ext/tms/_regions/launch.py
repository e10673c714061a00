"""`TMS_INIT_ENABLE` on a machine with no GPU. The core captures CUDA memory by itself."""

import ctypes
import os

import torch

from .._access.replay import check_replays
from .._base.library import ops
from .._base.logs import forward_log


def _may_have_a_gpu() -> bool:
    """Asking torch could start CUDA, after which the process cannot fork."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return torch.version.cuda is not None and not is_hidden


if ops._launch():
    if _may_have_a_gpu():
        check_replays("default", torch.device("cuda"))
    else:
        ops._capture_cpu_as_launched()
forward_log()
