"""Holds the time that `trace` gives any step against published runs of MaxText's.

Usage: time_recipes.py PYTHON, where that is the interpreter of MaxText's environment.
"""

import json
import shlex
import statistics
import sys
from pathlib import Path

import shardctl
from shardctl.core.topology import parse_topology

HERE = Path(__file__).parent
RUNS = HERE.parent / "fixtures" / "published-runs.jsonl"
MOST_DEVICES = 256


def chosen_runs():
    """The first of each model and chip that is on one slice of TPUs."""
    runs = {}
    for run in map(json.loads, RUNS.read_text().splitlines()):
        topology = parse_topology(run["topology"])
        is_one_tpu_slice = topology.chip.platform == "tpu" and run["slices"] == 1
        if is_one_tpu_slice and topology.devices <= MOST_DEVICES:
            runs.setdefault((run["model"], topology.chip.name), run)
    return list(runs.values())


def main():
    errors = []
    for run in chosen_runs():
        label = f"{run['model']} on {run['topology']}"
        launch = f"launch={shlex.join(run['args'])}"
        step = f"{HERE / 'maxtext_step.py'}:build"
        try:
            trace = shardctl.trace(step, launch, topology=run["topology"], python=sys.argv[1])
        except shardctl.ShardctlError as error:
            print(f"{label}: {error.message[:200]}", flush=True)
            continue
        if trace.step_seconds is None:
            print(f"{label}: no time; {trace.findings}", flush=True)
            continue
        errors.append(trace.step_seconds / run["step_seconds"] - 1)
        print(
            f"{label}: {errors[-1]:+.0%} {[note.message for note in trace.notes[1:]]}", flush=True
        )
    sizes = [abs(error) for error in errors]
    print(f"{len(sizes)} runs, median error {statistics.median(sizes):.0%}, worst {max(sizes):.0%}")


if __name__ == "__main__":
    main()
