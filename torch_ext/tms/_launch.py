"""`TMS_INIT_ENABLE` on a machine with no GPU. The core captures CUDA memory by itself."""

import ctypes
import os

import torch

from ._library import ops
from ._logs import forward_log


def _may_have_a_gpu() -> bool:
    """Asking torch could start CUDA, after which the process cannot fork."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return torch.version.cuda is not None and not is_hidden


_captures_all, _backup = ops._launch()
if _captures_all and not _may_have_a_gpu():
    ops.capture_all("default", _backup, False, torch.device("cpu"))
forward_log()
