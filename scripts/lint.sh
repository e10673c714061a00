#!/usr/bin/env bash
# Checks formatting, lints and types, and that the embedded PTX and the reference match their sources.
source "$(dirname "$0")/environment.sh"
use_torch 2.11
uv pip install --quiet --requirement scripts/requirements-lint.txt

cargo fmt --check
cargo clippy --locked --all-targets -- --deny warnings
ruff format --check
ruff check
mypy
python scripts/compile_kernels.py --check
git ls-files -z '*.c' '*.cpp' '*.h' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run --Werror

install_tms
mkdir -p build/reference
scripts/reference.sh build/reference
for page in python cpp; do diff --unified {docs,build}/reference/$page.md; done

# clang-tidy takes each file's flags from the build that has it.
fake=$(PYTHONPATH=tests/python python -c 'import machine; print(machine.fake_cuda().parent)')
tidy() { git ls-files -z "${@:2}" | xargs -0 -n 1 -P "$(nproc)" clang-tidy --quiet -p "$1"; }
tidy "$fake" 'tests/fake_cuda/*.cpp'
for project in tests/consumer tests/contract examples benches/residency; do
  configure_with_tms "$project"
  tidy "$VIRTUAL_ENV/$project" "$project/*.c" "$project/*.cpp"
done
cmake -B "$VIRTUAL_ENV/tms-tidy" -G Ninja --log-level=WARNING -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DTMS_UNITY=OFF
tidy "$VIRTUAL_ENV/tms-tidy" 'cpp/*.cpp'
mapfile -t headers < <(PYTHONPATH=tests/python python -c \
  'import machine; print(*machine.cuda_headers(), sep="\n")')
clang-tidy --quiet tests/plain/main.cpp -- -Icpp/include "${headers[@]/#/-isystem}"
