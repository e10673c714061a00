#!/usr/bin/env bash
# Leaves tms's wheel and the stand-in's in dist/. The arguments are the versions of torch to build for,
# by default all from 2.11 to the newest. The wheels need a glibc as new as this machine's.
source "$(dirname "$0")/environment.sh"
use_torch newest
uv pip install --quiet auditwheel wheel
newest=$(torch_version)
[ $# -gt 0 ] || set -- $(seq --format 2.%g 11 "${newest#2.}")

work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT
build() { pip wheel --quiet --no-build-isolation --no-deps --wheel-dir "$@"; }

# Each build makes a wheel with one libtms in a folder of its own, and their union is the result.
for version in "$@"; do
  uv pip install --quiet --target "build/torch-$version" "torch==$version.*"
  for cuda in ON OFF; do
    build "$work/part" . --config-settings "build-dir=build/wheel-$version" \
      --config-settings "cmake.define.TMS_TORCH_ROOT=$PWD/build/torch-$version/torch" \
      --config-settings cmake.define.TMS_SIDE_BY_SIDE=ON \
      --config-settings "cmake.define.TMS_CUDA=$cuda"
    wheel unpack --dest "$work/union" "$work"/part/*.whl >/dev/null
  done
done
build "$work/untagged" ./torch_ext/compat --config-settings cmake.define.TMS_PORTABLE=ON
wheel pack --dest-dir "$work/untagged" "$work"/union/* >/dev/null

# With no patcher, this fails if a library needs anything but torch and what manylinux allows.
rm -rf dist
for file in "$work"/untagged/*.whl; do
  auditwheel repair --patcher none --exclude 'libtorch*.so' --exclude 'libc10*.so' \
    --wheel-dir dist "$file"
done
