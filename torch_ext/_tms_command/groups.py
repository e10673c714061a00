"""`tms ps` and `tms evict`."""

import argparse
import csv
import json
import subprocess
from typing import Any

from tms._base.library import ops
from tms._base.table import name_text, size_text, table


def ps(options: argparse.Namespace) -> None:
    groups = json.loads(ops._describe_groups())
    used = _used_on_gpus() if any(group["device"] != "cpu" for group in groups) else {}
    for group in groups:
        for process in group["processes"]:
            process["bytes"] = sum(tag["bytes"] for tag in process["tags"])
            total = used.get((group["device"], process["pid"]))
            process["outside_bytes"] = total and max(total - process["bytes"], 0)
    text = "\n\n".join(map(_group_text, groups)) or "No process shares a budget."
    print(json.dumps(groups) if options.json else text)


def _used_on_gpus() -> dict[tuple[str, int], int]:
    """The driver's own count for each GPU and process, which includes the CUDA context."""
    query = "--query-compute-apps=gpu_uuid,pid,used_memory"
    try:
        output = subprocess.check_output(["nvidia-smi", query, "--format=csv,noheader,nounits"])
    except (OSError, subprocess.CalledProcessError):
        return {}
    rows = csv.reader(output.decode().splitlines(), skipinitialspace=True)
    return {(gpu, int(pid)): int(mib) << 20 for gpu, pid, mib in rows if mib.isdigit()}


def _group_text(group: dict[str, Any]) -> str:
    rows = [["PID", "TAG", "BYTES", "LEASES", "WAITING"]]
    for process in group["processes"]:
        pid = str(process["pid"])
        for tag in process["tags"] or [{"tag": "-", "bytes": 0, "leases": 0, "waiting": 0}]:
            counts = str(tag["leases"]), str(tag["waiting"])
            rows.append([pid, name_text(tag["tag"]), size_text(tag["bytes"]), *counts])
        if outside := process["outside_bytes"]:
            rows.append([pid, "(outside the budget)", size_text(outside), "", ""])
    taken = size_text(sum(process["bytes"] for process in group["processes"]))
    budget = size_text(group["budget_bytes"])
    return f"{name_text(group['group'])} on {group['device']}: {taken} of {budget}\n{table(rows)}"


def evict(options: argparse.Namespace) -> None:
    tags = json.loads(ops._evict_groups(options.group))
    lines = [
        f"{name_text(tag['tag'])} of process {tag['pid']}, {size_text(tag['bytes'])}: "
        + (f"stays, because {tag['problem']}" if tag["problem"] else "paused")
        for tag in tags
    ]
    print(json.dumps(tags) if options.json else "\n".join(lines) or "No tag is resident.")
    if any(tag["problem"] for tag in tags):
        raise SystemExit(1)
