#!/usr/bin/env bash
# Sets everything up and runs the tests. Each argument is a version of torch, or else "wheel", which
# builds the packages, and tests the wheel under several versions.
source "$(dirname "$0")/environment.sh"
[ $# -gt 0 ] || set -- 2.11
unset PYTHONDONTWRITEBYTECODE # Many tests import libraries anew, and some are installed with no bytecode.

# The tests use a few modules of each engine.
install_engines() { uv pip install --quiet --no-deps --only-binary :all: sglang==1.0.1 vllm==0.36.0; }

has_gpu() { [ -e /dev/nvidiactl ]; }

run_pytest() {
  # Each core has a worker, and torch's idle threads would spin against the others.
  local in_parallel=(env OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist worksteal)
  if has_gpu; then
    "${in_parallel[@]}" -m "not alone" "$@"
    pytest -m alone "$@"
  else
    "${in_parallel[@]}" "$@" # On the fake, each process has a card of its own.
  fi
}

test_core() {
  # The tests take and free many buffers of a few MiB, which malloc would map and fault in anew each time.
  local -x MALLOC_MMAP_THRESHOLD_=$((32 << 20)) MALLOC_TRIM_THRESHOLD_=$((1 << 30))
  cargo test --locked --lib --test core --test layers
  RUSTDOC=$PWD/scripts/rustdoc.sh cargo test --locked --doc
}

test_from_source() {
  use_torch "$1"
  # The core's tests keep about one core busy, so they run beside the other steps.
  test_core &
  local core=$!
  trap wait EXIT
  install_tms
  pip install --quiet --no-build-isolation --no-deps --force-reinstall ./torch_ext/compat
  install_engines
  # Other libraries import these whenever they can, and then print warnings.
  uv pip install --quiet --no-deps --target "$VIRTUAL_ENV/optional" bitsandbytes "torchao<0.18"
  uv pip install --quiet --target "$VIRTUAL_ENV/optional" cupy-cuda13x numba
  local apart=(tests/python/copy/test_quantizers.py tests/python/regions/test_array_libraries.py)
  PYTHONPATH=$VIRTUAL_ENV/optional OMP_NUM_THREADS=1 pytest "${apart[@]}"
  if has_gpu; then wait $core; fi # Some tests measure the whole card.
  run_pytest "${apart[@]/#/--ignore=}" --ignore tests/python/release/test_wheel.py \
    --ignore tests/python/release/test_packaging.py
  wait $core
}

# These build tms anew, as its users would.
test_packages() {
  use_torch 2.11
  cargo test --locked --test package
  pytest tests/python/release/test_packaging.py
}

# What differs between versions is how tms hooks into torch. vLLM and SGLang pin 2.14 and 2.15.
test_wheel() {
  use_torch newest
  install_engines
  local versions=(2.14 2.15 "$(torch_version)")
  scripts/wheel.sh "${versions[@]}"
  for version in "${versions[@]}"; do
    uv pip install --quiet --no-deps --reinstall --target "build/torch-$version" dist/*.whl
    PYTHONPATH=$PWD/build/torch-$version run_pytest \
      tests/python/*/test_{accounting,graphs,routing,stand_in,virtuals,vllm,wheel}.py
    PYTHONPATH=$PWD/build/torch-$version pytest tests/python/offload/test_offload.py -k "one_op or resize"
  done
  test_whole_vllm
}

# vLLM pins many packages, torch among them, so it gets a folder of its own.
test_whole_vllm() {
  uv pip install --quiet --only-binary :all: --target build/vllm vllm==0.36.0
  uv pip install --quiet --no-deps --reinstall --target build/vllm dist/torch_tms-*.whl
  PYTHONPATH=$PWD/build/vllm pytest tests/python/engines/whole_vllm.py
}

for target in "$@"; do
  if [ "$target" = wheel ]; then
    test_packages
    test_wheel
  else
    test_from_source "$target"
  fi
done
