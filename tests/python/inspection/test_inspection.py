"""Statistics, the summary, logs, and the trace with its commands."""

import html.parser
import logging
import sys

import pytest
import torch

import tms
from _tms_command import main
from machine import MIB, ROOT
from tensors import empty, noise, tagged


def test_peaks_and_counts(device):
    def read(tag=None):
        keys = "live_bytes", "peak_live_bytes", "peak_resident_bytes", "allocations", "frees"
        return [tms.stats(tag)[key] for key in keys]

    tagged(noise(6 * MIB), device, "a")
    tms.empty_cache()
    kept = tagged(noise(3 * MIB), device, "b")
    assert (read("a"), read()) == ([0, 6 * MIB, 6 * MIB, 1, 1], [3 * MIB, 6 * MIB, 6 * MIB, 2, 1])
    assert (tms.stats("b")["efficiency_percent"], tms.stats("b")["driver_calls"] > 0) == (75, True)
    tms.reset_peak_stats()
    assert read()[:3] == [kept.nbytes, 3 * MIB, 4 * MIB]


def test_the_summary_shows_tags_and_what_lies_outside():
    tensors = [tagged(noise(16 * MIB), "cuda", tag) for tag in ("weights", "new\nline")]
    tensors.append(empty(32 * MIB, "cuda"))
    tms.pause("weights")
    figures = tms.device_stats()
    assert (figures["tms_bytes"], figures["torch_bytes"]) == (16 * MIB, 32 * MIB)
    _, other, weights, overall, _, card = tms.summary().splitlines()
    assert other.split()[:4] == ["'new\\nline'", "resident", "16.0", "MiB"]
    assert weights.split()[:2] == ["weights", "paused"]
    assert overall.split()[:2] == ["(all)", "32.0"]
    assert "tms 16.0 MiB, torch 32.0 MiB, other" in card


def test_the_cores_log_reaches_logging():
    records = []
    logger = logging.getLogger("tms")
    logger.addFilter(records.append)
    tensor = tagged(noise(MIB), "cpu", "100%s", backup="disk")
    tms.pause()
    assert records == []
    logger.setLevel(logging.INFO)
    tms.resume(tms.tag_of(tensor))
    (record,) = records
    assert record.getMessage().startswith('resume "100%s" (1.00 MiB): copied 1.00 MiB in ')


def command(*arguments):
    sys.argv = ["tms", *map(str, arguments)]
    main()


def test_a_trace_is_drawn_and_replayed(tmp_path, capsys):
    hostile = "<script>alert(1)</script>"
    with tms.trace(tmp_path / "trace.jsonl"):
        tensors = [tagged(noise(4 * MIB), "cuda", tag) for tag in ("weights", hostile)]
        tms.pause("weights")
        tms.resume()
        tensors.clear()
        with pytest.raises(RuntimeError, match=r"is being written to .* already"):
            tms.trace(tmp_path / "other").__enter__()
    command("report", tmp_path / "trace.jsonl")
    elements, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda name, attributes: elements.append((name, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "trace.html").read_text())
    assert f"{hostile} " in texts
    assert not any(
        name == "script" or {"src", "href"} & set(attributes) for name, attributes in elements
    )
    assert (
        sum(name == "rect" and attributes["class"] == "paused" for name, attributes in elements)
        == 1
    )

    command("replay", tmp_path / "trace.jsonl")
    assert "peak live 8.0 MiB, peak resident 8.0 MiB" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["report", "replay"])
def test_a_bad_trace_gets_a_message(name, tmp_path):
    (tmp_path / "cut").write_bytes((ROOT / "tests/data/trace-v1.jsonl").read_bytes()[:400])
    files = {"cut": "is truncated after 3 events", "none": "No such file", ROOT: "Is a directory"}
    for file, message in {**files, torch.__file__: "is not a tms trace"}.items():
        with pytest.raises(SystemExit, match=message):
            command(name, tmp_path / file)
    command(name, "--partial", tmp_path / "cut")
