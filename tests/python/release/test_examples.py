"""The examples and the C++ benchmark, on the GPU if there is one. Their kernels must really run."""

import re
import subprocess
import uuid

from machine import HAS_GPU, ROOT, built_with_tms, environment, execute, python, require_hub


def run_script(script, *arguments):
    return execute(python(), "-Wignore", ROOT / script, *arguments, cuda=HAS_GPU)


def test_a_generator_in_another_process_gets_a_hub_model_s_weights_after_each_step():
    require_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    checksums = re.findall(r"weights (\w+),", run_script("examples/rl.py", "--steps", "2"))
    assert len(set(checksums)) == len(checksums) == 3


def test_the_asyncio_server_replaces_a_hub_model_while_it_serves():
    require_hub()
    *answers, last = run_script("examples/asyncio_server.py").splitlines()
    # Each version gives one answer, however often it was evicted.
    assert sorted(text.split(":")[0] for text in set(answers)) == ["chat", "story", "story"]
    peak = re.fullmatch(
        r"tags \['chat v1', 'story v3'\], [1-9]\d* evictions, at most (\d+) MB", last
    )
    assert int(peak[1]) <= 550


def test_a_hub_model_gives_one_text_under_every_budget():
    require_hub()
    streamed = re.findall(r"(\d+) streamed", run_script("examples/offload.py"))
    assert int(streamed[0]) > int(streamed[1]) >= int(streamed[2]) == 0


def test_an_aot_inductor_package_is_paused_from_cxx(tmp_path):
    run_script("examples/aoti/compile.py", tmp_path)
    output = execute(built_with_tms("examples") / "aoti", tmp_path, cuda=HAS_GPU)
    assert re.fullmatch(r"paused 64 MiB on \S+\nresumed, with the same output", output)


def test_the_residency_benchmark_checks_every_answer():
    output = execute(built_with_tms("benches/residency") / "residency", cuda=False)
    for host in "tms", "baseline":
        requests, misses = map(int, re.search(rf"\| {host} \| (\d+) \| (\d+)", output).groups())
        assert 0 < misses < requests == 1000
    assert re.search(r"peak resident bytes \| (\d+) \| <= \1 ", output)


def test_two_programs_with_hub_models_take_turns():
    require_hub()
    group, script = str(uuid.uuid4()), ROOT / "examples/take_turns.py"
    options = {"env": environment(cuda=HAS_GPU), "stdout": subprocess.PIPE, "text": True}
    programs = [
        subprocess.Popen([python(), script, name, "--group", group, "--turns", "9999"], **options)
        for name in ("writer", "critic")
    ]
    try:
        for program in programs:
            answers, evictions = set(), 0
            while evictions < 3:
                answer, count = program.stdout.readline().rsplit(", after ", 1)
                answers, evictions = answers | {answer}, int(count.split()[0])
            assert len(answers) == 1
    finally:
        for program in programs:
            program.kill()
