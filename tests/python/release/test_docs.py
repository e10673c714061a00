"""The manual's examples run, its links lead somewhere, and it leaves no public name out."""

import re
import sys
import zlib
from pathlib import Path

import pytest
import torch

import tms
from machine import HAS_GPU, ROOT, built_with_tms, execute, import_stand_in, python, require_hub

OTHERS = "README.md", "CHANGELOG.md", "torch_ext/compat/README.md"
PAGES = [*(ROOT / name for name in OTHERS), *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [code for kind, code in FENCE.findall(page.read_text()) if kind == language]


def runnable(page):
    """Of the shell's blocks, those that try tms's own command. The others install or measure."""
    commands = [code for code in blocks(page, "sh") if code.startswith("tms ")]
    interpreter = sys.executable if page == ROOT / "README.md" else python()
    return [
        *([interpreter, "-c", code] for code in blocks(page, "python")),
        *(["sh", "-e", "-c", code] for code in commands),
    ]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if runnable(page)], ids=lambda page: page.name
)
def test_the_python_and_shell_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    if any("torch_memory_saver" in code for code in blocks(page, "python")):
        import_stand_in()
    if any("from_pretrained" in code for code in blocks(page, "python")):
        require_hub()
        monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "error")
    for command in runnable(page):
        execute(*command, cuda=HAS_GPU)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "cpp")], ids=lambda page: page.name
)
def test_the_cxx_examples_build_and_run(page):
    (program,), (linking,) = blocks(page, "cpp"), blocks(page, "cmake")
    start = "cmake_minimum_required(VERSION 3.24)\nproject(app CXX)\nadd_executable(app app.cpp)\n"
    # The folder is named after its contents, so that an example is compiled only when it changes.
    project = f"build/manual/{zlib.crc32((start + linking + program).encode()):08x}"
    (ROOT / project).mkdir(parents=True, exist_ok=True)
    for name, text in ("app.cpp", program), ("CMakeLists.txt", start + linking):
        if not (file := ROOT / project / name).exists():
            file.write_text(text)
    execute(built_with_tms(project) / "app", cuda=HAS_GPU)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    named = re.findall(r'<a id="(.*?)">', page.read_text())
    return named + [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]


def test_every_link_leads_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\(([^)]+)\)", FENCE.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), (page, link)
            assert not anchor or anchor in anchors(target), (page, link)


def test_every_function_op_and_variable_is_in_the_manual():
    def words(*pages):
        return set(re.findall(r"\w+", " ".join(page.read_text() for page in pages)))

    functions = {name for name in tms.__all__ if name.islower()}
    schemas = [schema.name for schema in torch._C._jit_get_all_schemas()]
    ops = {name.removeprefix("tms::") for name in schemas if re.match("tms::[a-z]", name)}
    variables = {
        name for name in words(ROOT / "src/base/settings.rs") if re.match(r"TMS_\w*[A-Z]$", name)
    }
    assert min(map(len, (functions, ops, variables))) > 5
    assert functions | variables <= words(*PAGES)
    assert ops <= words(ROOT / "docs/reference/ops.md")
