#!/usr/bin/env bash
# Generates the Python and C++ reference into the folder that is given, by default docs/reference.
# It needs Doxygen, and the checkout installed in the lint environment.
source "$(dirname "$0")/environment.sh"
use_torch 2.11
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT

doxygen - <<END
INPUT = cpp/include/tms/tms.h
OUTPUT_DIRECTORY = $work
GENERATE_XML = YES
GENERATE_HTML = NO
GENERATE_LATEX = NO
EXTRACT_ALL = YES
AUTOLINK_SUPPORT = NO
MACRO_EXPANSION = YES
PREDEFINED = TMS_API=
QUIET = YES
END
DOXYGEN_XML=$work/xml sphinx-build --quiet --fail-on-warning --builder markdown docs/reference/source "$work/pages"
target=${1:-docs/reference}
cp "$work/pages/python.md" "$target"
# The Markdown builder has no anchors for Doxygen's links, so the C++ page goes without links.
sed -E '/^<a id=/d; s/\[([^][]*)\]\(#[^)]*\)/\1/g; s/ +$//' "$work/pages/cpp.md" | cat --squeeze-blank >"$target/cpp.md"
