#!/usr/bin/env bash
# Sets everything up and runs all tests, on the given torch versions or on both supported ones.
source "$(dirname "$0")/environment.sh"
[ $# -gt 0 ] || set -- 2.11 newest

use_torch "$1"
cargo test --locked --lib --test core --test layers
cargo test --locked --doc
for version in "$@"; do
  use_torch "$version"
  install_tms
  pip install --quiet --no-build-isolation --no-deps --force-reinstall ./torch_ext/compat
  # The tests use a few modules of each engine, and skip where it has no wheel.
  uv pip install --quiet --no-deps --only-binary :all: sglang==1.0.1 vllm==0.35.0 || true
  cargo test --locked --test package
  pytest --numprocesses auto --maxprocesses 4 -m "not alone"
  pytest -m alone
done
