"""The examples and the C++ benchmark, on the GPU if there is one. Their kernels must really run."""

import re
import subprocess
import sys
import uuid

from machine import HAS_GPU, ROOT, built_with_tms, environment, execute, require_hub


def python(script, *arguments):
    return execute(sys.executable, "-W", "ignore", ROOT / script, *arguments, cuda=HAS_GPU)


def test_the_rl_loop_learns_in_less_room_than_its_two_halves():
    output = python("examples/rl.py")
    rewards = [float(reward) for reward in re.findall(r"reward (\S+),", output)]
    trainer, generator, budget = map(int, re.findall(r"(\d+) MiB", output))
    assert rewards[0] < 0.2 < 0.6 < rewards[-1]
    assert max(trainer, generator) < budget < trainer + generator


def test_the_asyncio_server_replaces_a_hub_model_while_it_serves():
    require_hub()
    *answers, last = python("examples/asyncio_server.py").splitlines()
    # Each version gives one answer, however often it was evicted.
    assert sorted(text.split(":")[0] for text in set(answers)) == ["chat", "story", "story"]
    peak = re.fullmatch(
        r"tags \['chat v1', 'story v3'\], [1-9]\d* evictions, at most (\d+) MB", last
    )
    assert int(peak[1]) <= 550


def test_a_hub_model_gives_one_text_under_every_budget():
    require_hub()
    streamed = re.findall(r"(\d+) streamed", python("examples/offload.py"))
    assert int(streamed[0]) > int(streamed[1]) >= int(streamed[2]) == 0


def test_an_aot_inductor_package_is_paused_from_cxx(tmp_path):
    python("examples/aoti/compile.py", tmp_path)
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
        subprocess.Popen(
            [sys.executable, script, name, "--group", group, "--turns", "9999"], **options
        )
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
