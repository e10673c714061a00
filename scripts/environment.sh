# Sourced by the other scripts.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$PWD/target}"
export CMAKE_BUILD_PARALLEL_LEVEL="${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
# pip would set this and CMake would not, and cargo builds the core again whenever it changes.
export CXX="${CXX:-c++}"
original_path=$PATH

# use_torch VERSION: activates .venv-VERSION, with that torch ("2.11" or "newest") and the tools.
use_torch() {
  local venv=$PWD/.venv-$1 torch="torch==$1.*"
  [ "$1" != newest ] || torch=torch
  export PATH=$venv/bin:$original_path VIRTUAL_ENV=$venv
  if ! cmp -s scripts/requirements.txt "$venv/requirements.txt"; then
    python3 -m venv "$venv"
    pip install --quiet uv
    uv pip install --quiet --compile-bytecode "$torch" --requirement scripts/requirements.txt
    cp scripts/requirements.txt "$venv/"
  fi
}

# configure_with_tms FOLDER: configures a CMake project against the installed tms.
configure_with_tms() {
  cmake -S "$1" -B "$VIRTUAL_ENV/$1" -G Ninja --log-level=WARNING -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
    -DCMAKE_PREFIX_PATH="$(python -c 'import tms; print(tms.cmake_prefix_path)')"
}

# Builds the checkout and installs it into the active environment.
install_tms() {
  pip install --quiet --no-build-isolation --no-deps --force-reinstall . \
    --config-settings "build-dir=$VIRTUAL_ENV/tms-build"
  # pip gives the headers today's date, which would have every C++ program compiled again.
  for header in cpp/include/tms/*; do
    touch --no-create --reference "$header" "$VIRTUAL_ENV"/lib/python*/site-packages/tms/"${header#cpp/}"
  done
}

# Prints the active environment's version of torch, as in 2.11.
torch_version() {
  python -c 'import importlib.metadata as m; print(*m.version("torch").split(".")[:2], sep=".")'
}
