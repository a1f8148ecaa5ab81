"""Fits the copies of `plan` to the compilers' peaks, and prints them and the errors."""

import json
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from shardctl.core.request import Request
from shardctl.cost import copies, estimate, memory
from shardctl.cost.limits import Limits
from shardctl.search.candidates import Candidate, Model
from shardctl.sources.load import load

PEAKS = Path(__file__).parents[1] / "fixtures" / "peak-memory"
KEYS = list(copies.for_platform("tpu"))
LEANING = 0.1  # towards the numbers that the lists of buffers show


class Case(NamedTuple):
    record: dict
    planned: Candidate

    @property
    def platform(self):
        return self.planned.topology.chip.platform

    @property
    def fitted_the_chip(self):
        """Where it did not, the compiler has traded speed for room, which is not modelled."""
        return self.record["peak_bytes"] <= self.planned.topology.chip.memory

    @property
    def is_modelled(self):
        return self.fitted_the_chip and not self.planned.model.work.missing

    @property
    def error(self):
        return self.planned.estimate.peak_bytes / self.record["peak_bytes"] - 1


def read_cases(name):
    cases = []
    for line in (PEAKS / f"{name}.jsonl").read_text().splitlines():
        record = json.loads(line)
        launch = load(Request("default", tuple(record["args"])))
        dump = launch.dump
        chip = dump.topology.chip
        model = Model(launch, Limits(chip.memory, share=None, host=None))  # as the compiler has it
        cases.append(Case(record, model.candidate(dump.topology, dump.mesh, model.work.options)))
    return cases


def sizes(case, table):
    """For each moment, what is needed and what is slack."""
    estimator = case.planned.model.estimator
    options = case.planned.estimate.options
    shares = estimator.shares(case.planned.mesh, options)
    held = estimator.memory_of(options, table).moments(estimator.logits_are_smaller(shares))
    rows = []
    for moment in held:
        slack = sum(each.size.on(shares) for each in moment.held if each.part == memory.SLACK)
        whole = sum(each.size.on(shares) for each in moment.held)
        if not moment.is_certain:
            slack = whole
        rows.append([whole - slack, slack])
    return np.array(rows)


def linear_form(case, table):
    """The sizes as they are, and how they grow with each number of copies."""
    now = sizes(case, table)
    growth = [sizes(case, {**table, key: table[key] + 1}) - now for key in KEYS]
    return now, np.stack(growth, axis=-1)


def fitted(cases):
    table = copies.as_listed()
    start = np.array([table[key] for key in KEYS])
    forms = [linear_form(case, table) for case in cases]

    def residuals(values):
        errors = []
        for case, (now, growth) in zip(cases, forms, strict=True):
            state = case.planned.estimate.state
            held = now + growth @ (values - start)
            fullest = estimate.FULLEST * case.planned.topology.chip.memory
            peak = max(state + held[:, 0].max(), min(state + held.sum(axis=1).max(), fullest))
            errors.append(np.log(peak / case.record["peak_bytes"]))
        return np.concatenate([errors, LEANING * np.log((values + 0.2) / (start + 0.2))])

    # Slack is a share of buffers of which there is one.
    most = [1.001 if moment == "slack" else np.inf for moment, _ in KEYS]
    fit = least_squares(residuals, start, bounds=(0, most), loss="soft_l1", f_scale=0.05)
    return {key: round(float(value), 2) for key, value in zip(KEYS, fit.x, strict=True)}


def summary(label, cases):
    errors = [abs(case.error) for case in cases]
    within = sum(error <= 0.1 for error in errors)
    median = statistics.median(errors)
    print(f"| {label} | {len(errors)} | {median:.1%} | {max(errors):.0%} | {within} |")


def main():
    calibration = read_cases("calibration")
    compiled = [case for case in calibration if case.is_modelled]
    tables = {}
    for platform in ("tpu", "gpu"):
        tables[platform] = fitted([case for case in compiled if case.platform == platform])
    listed = copies.as_listed()
    for key in KEYS:
        print(key, (listed[key], tables["tpu"][key], tables["gpu"][key]))

    print("| Launches | Number | Median error | Worst | Within 10% |")
    for name, cases in (("Fitted", calibration), ("Held out", read_cases("held-out"))):
        for platform in ("tpu", "gpu"):
            summary(f"{name}, {platform.upper()}", [c for c in cases if c.platform == platform])
    summary("Held out, GPU, other attention kernels", read_cases("gpu-kernels"))


if __name__ == "__main__":
    main()
