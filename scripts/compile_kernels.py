"""Compile the kernels in src/codec to the PTX that the core embeds; with --check, only compare.

The compiler is NVRTC 12.1 from the `nvidia-cuda-nvrtc-cu12` wheel. Drivers accept PTX from older
compilers only, so an old one serves the most machines.
"""

import argparse
import ctypes
import importlib.metadata
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "src/codec/kernels.cu"
TARGET = SOURCE.with_suffix(".ptx")
OPTIONS = [b"--gpu-architecture=compute_70", b"--std=c++17", b"-default-device"]
OPTIONS.append(b"--include-path=" + bytes(SOURCE.parent))


def compile_to_ptx(source: bytes) -> bytes:
    wheel = importlib.metadata.distribution("nvidia-cuda-nvrtc-cu12")
    nvrtc = ctypes.CDLL(str(wheel.locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")))
    program = ctypes.c_void_p()

    def fetch(part: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, text)
        return text.value

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, SOURCE.name.encode(), 0, None, None)
    options = (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options) != 0:
        sys.exit(fetch("ProgramLog").decode())
    return fetch("PTX")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the PTX is out of date")
    check = parser.parse_args().check
    ptx = compile_to_ptx(SOURCE.read_bytes() + SOURCE.with_name("rows.cu").read_bytes())
    if not check:
        TARGET.write_bytes(ptx)
    elif TARGET.read_bytes() != ptx:
        sys.exit(f"{TARGET.name} is out of date: run scripts/compile_kernels.py")


if __name__ == "__main__":
    main()
