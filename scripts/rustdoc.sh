#!/bin/sh
# Only with this variable does rustdoc check that a compile_fail test fails with the error that it names.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@"
