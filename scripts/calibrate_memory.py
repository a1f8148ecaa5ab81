"""Fits the corrections of `cost/copies.py` to the compilers' peaks, and prints the errors."""

import json
import statistics
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from shardctl.core.request import Request
from shardctl.cost import copies, estimate, memory
from shardctl.cost.limits import Limits
from shardctl.search.candidates import Candidate, Variant
from shardctl.search.launches import configured
from shardctl.sources.load import load

PEAKS = Path(__file__).parents[1] / "fixtures" / "peak-memory"
LISTED = copies.listed()
KEYS = [key for key, count in LISTED.items() if count]
CORRECTIONS_KEPT = 10
# Few launches have a tensor axis, and without this most of them come out too low.
ALWAYS_KEPT = ("mlp", "widened")
FULLEST_RUN = 0.98  # of a chip's memory
LEANING = 0.1  # towards the counts that the lists of buffers show


class Case(NamedTuple):
    record: dict
    planned: Candidate

    @property
    def platform(self):
        return self.planned.topology.chip.platform

    @property
    def fitted_the_chip(self):
        """Where it did not, the compiler has traded speed for room, which is not modelled."""
        return self.record.get("peak_bytes", 0) <= self.planned.topology.chip.memory

    @property
    def is_modelled(self):
        return self.fitted_the_chip and not self.planned.variant.work.missing

    @property
    def error(self):
        return self.planned.estimate.peak_bytes / self.record["peak_bytes"] - 1


def read_cases(name, folder=PEAKS):
    cases = []
    for line in (folder / f"{name}.jsonl").read_text().splitlines():
        record = json.loads(line)
        target = {key: record[key] for key in ("topology", "slices") if "step_seconds" in record}
        launch = load(Request("default", tuple(record["args"]), **target))
        dump = launch.dump
        chip = dump.topology.chip
        model = Variant(
            launch, Limits(chip.memory, share=None, host=None)
        )  # as the compiler has it
        cases.append(Case(record, model.candidate(dump.topology, dump.mesh, model.work.options)))
    return cases


def sizes(case, table):
    """For each phase, what is needed and what is slack."""
    estimator = case.planned.variant.estimator
    options = case.planned.estimate.options
    shares = estimator.shares(case.planned.mesh, options)
    transformer = estimator.transformer(table)
    rows = []
    for phase in transformer.step_cost(options, transformer.logits_are_smaller(shares)).phases:
        slack = sum(each.size.on(shares) for each in phase.buffers if each.kind == memory.SLACK)
        whole = sum(each.size.on(shares) for each in phase.buffers)
        if not phase.is_certain:
            slack = whole
        rows.append([whole - slack, slack])
    return np.array(rows)


class Peaks:
    """The estimated peaks of some cases, as a function of the corrections."""

    def __init__(self, cases):
        listed = [sizes(case, LISTED) for case in cases]
        phases = max(len(each) for each in listed)
        # By case, phase, and needed or slack; and what each key contributes to that.
        self.listed = np.zeros((len(cases), phases, 2))
        self.of_key = {key: np.zeros_like(self.listed) for key in KEYS}
        for index, (case, now) in enumerate(zip(cases, listed, strict=True)):
            self.listed[index, : len(now)] = now
            for key in KEYS:
                self.of_key[key][index, : len(now)] = now - sizes(case, {**LISTED, key: 0})
        self.state = np.array([case.planned.estimate.state for case in cases])
        self.fullest = estimate.FULLEST * np.array([c.planned.topology.chip.memory for c in cases])
        # A published run has no peak. All that is known is that it fitted its chip.
        self.is_published = np.array(["peak_bytes" not in case.record for case in cases])
        self.memory = np.array([case.planned.topology.chip.memory for case in cases])
        self.compiled = np.array([case.record.get("peak_bytes", 1) for case in cases])

    def log_errors(self, corrections):
        live = self.listed.copy()
        for key, correction in corrections.items():
            live += (correction - 1) * self.of_key[key]
        needed = self.state + live[..., 0].max(axis=1)
        with_slack = np.minimum(self.state + live.sum(axis=2).max(axis=1), self.fullest)
        errors = np.log(np.maximum(needed, with_slack) / self.compiled)
        excesses = np.maximum(np.log(needed / (FULLEST_RUN * self.memory)), 0)
        return np.where(self.is_published, excesses, errors)


def moves(keys, corrections):
    """How far the corrections move their counts. A small count may move further."""
    listed = np.array([LISTED[key] for key in keys])
    return np.log((listed * corrections + 0.2) / (listed + 0.2))


def fit(peaks, keys):
    """The best corrections for these keys."""

    def residuals(values):
        errors = peaks.log_errors(dict(zip(keys, values, strict=True)))
        return np.concatenate([errors, LEANING * moves(keys, values)])

    # Slack is a share of buffers of which there is one.
    most = [1.001 / LISTED[key] if key[0] == "slack" else np.inf for key in keys]
    best = least_squares(
        residuals, np.ones(len(keys)), bounds=(0, most), loss="soft_l1", f_scale=0.05
    )
    return {key: round(float(value), 2) for key, value in zip(keys, best.x, strict=True)}


def fitted(peaks):
    """Fits all, and then again with only those that moved most."""
    moved = abs(moves(KEYS, list(fit(peaks, KEYS).values())))
    furthest = np.argsort(-moved)[:CORRECTIONS_KEPT]
    kept = dict.fromkeys([*(KEYS[index] for index in furthest), ALWAYS_KEPT])
    corrections = fit(peaks, list(kept))
    return fit(peaks, [key for key, value in corrections.items() if abs(value - 1) > 0.05])


def summary(label, cases):
    errors = [abs(case.error) for case in cases]
    within = sum(error <= 0.1 for error in errors)
    median = statistics.median(errors)
    print(f"| {label} | {len(errors)} | {median:.1%} | {max(errors):.0%} | {within} |")


def main():
    calibration = read_cases("calibration")
    published = read_cases("published-runs", PEAKS.parent)
    compiled = [case for case in calibration + published if case.is_modelled]
    for platform in ("tpu", "gpu"):
        print(platform, fitted(Peaks([case for case in compiled if case.platform == platform])))

    print("| Launches | Number | Median error | Worst | Within 10% |")
    for name, cases in (("Fitted", calibration), ("Held out", read_cases("held-out"))):
        for platform in ("tpu", "gpu"):
            summary(f"{name}, {platform.upper()}", [c for c in cases if c.platform == platform])
    summary("Held out, GPU, other attention kernels", read_cases("gpu-kernels"))
    summary("Fresh, GPU", read_cases("fresh"))
    verdicts = [configured(case.planned.variant.launch).verdict for case in published]
    print("Published runs:", Counter(verdicts))


if __name__ == "__main__":
    main()
