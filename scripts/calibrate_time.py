"""Fits the efficiencies of `plan` to published runs, and prints them and the errors."""

import json
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from shardctl.core.request import Request
from shardctl.cost import efficiencies
from shardctl.cost.efficiencies import Efficiencies
from shardctl.cost.limits import limits_of
from shardctl.cost.timing import CostModel
from shardctl.search.candidates import Variant
from shardctl.sources.load import load

RUNS = Path(__file__).parents[1] / "fixtures" / "published-runs.jsonl"

# Where the fit starts, and what it leans to where the runs say little.
GUESS = Efficiencies(
    dense=0.8,
    attention=0.5,
    routed=0.55,
    quantized=0.7,
    recurrent=1.7,  # two steps that MaxText's users profiled imply 1.1 on a v5e and 2.6 on a v6e
    links=0.8,
    network=0.7,
    weights_wait=0.15,
    far_weights_wait=0.4,
    gradients_wait=0.3,
    activations_wait=0.5,
    host_wait=0.1,
    memory_passes=2.5,
    routing_passes=15,
)
OF_EACH_CHIP = ("dense", "attention", "routed")  # the others are shared by a platform
LEANING = 0.1


class Run(NamedTuple):
    model: str
    chip: str
    seconds: float
    weight: float  # a sweep over cluster sizes counts for little more than one run
    planned: Variant

    def error(self, table):
        estimator = self.planned.estimator
        dump = self.planned.dump
        options = self.planned.work.options
        model = CostModel(dump.topology, table[self.chip])
        shares = estimator.shares(dump.mesh, options)
        timing = model.timing(estimator.step_cost(options, shares), shares, options.accumulation)
        return timing.step / self.seconds - 1


def read_runs():
    runs = []
    for line in RUNS.read_text().splitlines():
        record = json.loads(line)
        target = {"topology": record["topology"], "slices": record["slices"]}
        launch = load(Request("default", tuple(record["args"]), **target))
        dump = launch.dump
        chip = dump.topology.chip
        planned = Variant(launch, limits_of(chip))
        relative = efficiencies.measured_relative(chip)
        runs.append(Run(record["model"], relative, record["step_seconds"], 1, planned))
    groups = [(run.model, run.chip) for run in runs]
    weights = [groups.count(group) ** -0.5 for group in groups]
    return [run._replace(weight=weight) for run, weight in zip(runs, weights, strict=True)]


def unknown_of(chip, field):
    if field in OF_EACH_CHIP:
        return chip, field
    return ("gpu" if chip == "H100" else "tpu"), field


UNKNOWNS = sorted(
    {unknown_of(chip, field) for chip in efficiencies.MEASURED for field in Efficiencies._fields}
)


def table_of(values):
    known = dict(zip(UNKNOWNS, values, strict=True))
    table = {}
    for chip in efficiencies.MEASURED:
        table[chip] = Efficiencies(
            *(known[unknown_of(chip, name)] for name in Efficiencies._fields)
        )
    return table


def fitted(runs):
    start = np.array([getattr(GUESS, field) for _, field in UNKNOWNS])

    def residuals(values):
        table = table_of(values)
        errors = [run.weight * np.log1p(run.error(table)) for run in runs]
        return np.concatenate([errors, LEANING * np.log(values / start)])

    most = [100 if field.endswith(("passes", "recurrent")) else 1 for _, field in UNKNOWNS]
    fit = least_squares(
        residuals, start, bounds=(0.02, most), loss="soft_l1", f_scale=0.1, ftol=1e-3
    )
    return table_of([round(float(value), 2) for value in fit.x])


def summary(label, errors):
    sizes = [abs(error) for error in errors]
    within = sum(size <= 0.2 for size in sizes)
    median = statistics.median(sizes)
    most = np.quantile(sizes, 0.8)
    print(f"| {label} | {len(sizes)} | {median:.1%} | {most:.0%} | {max(sizes):.0%} | {within} |")


def main():
    runs = read_runs()
    for chip, values in fitted(runs).items():
        print(chip, values)

    left_out = []
    for model in sorted({run.model for run in runs}):
        table = fitted([run for run in runs if run.model != model])
        left_out += [(run, run.error(table)) for run in runs if run.model == model]
    print("| Runs | Number | Median error | Four in five | Worst | Within 20% |")
    summary("Fitted, as in use", [run.error(efficiencies.MEASURED) for run in runs])
    summary("Left out by whole models", [error for _, error in left_out])
    for chip in efficiencies.MEASURED:
        summary(f"Of those, {chip}", [error for run, error in left_out if run.chip == chip])


if __name__ == "__main__":
    main()
