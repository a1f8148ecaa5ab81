"""Holds the estimated peak of each step in fixtures/step-peaks against the CUDA compiler's.

Usage: step_peaks.py PYTHON [record]
To estimate, PYTHON has no vendor's compiler. To record the compiler's peaks anew, it has CUDA's.
"""

import json
import statistics
import sys
from pathlib import Path

import shardctl

FOLDER = Path(__file__).parents[1] / "fixtures" / "step-peaks"


def traced(case, python):
    step = str(FOLDER / case["step"])
    return shardctl.trace(step, *case["settings"], topology="8xH100", python=python)


def main():
    python, *options = sys.argv[1:]
    file = FOLDER / "peaks.jsonl"
    cases = [json.loads(line) for line in file.read_text().splitlines()]
    errors = []
    for case in cases:
        trace = traced(case, python)
        if trace.is_estimate == ("record" in options):
            sys.exit("this Python has the wrong compiler for that")
        errors.append(trace.peak_bytes / case["peak_bytes"] - 1)
        codes = [finding.code for finding in trace.findings]
        print(case["step"], *case["settings"], f"{errors[-1]:+.0%}", *codes, flush=True)
        case["peak_bytes"] = trace.peak_bytes
    if "record" in options:
        file.write_text("".join(json.dumps(case) + "\n" for case in cases))
    median = statistics.median(map(abs, errors))
    print(f"median error {median:.1%}, from {min(errors):+.0%} to {max(errors):+.0%}")


if __name__ == "__main__":
    main()
