"""Where each launch stands in a chart of memory against step time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardctl.search.candidates import Candidate

_GIBIBYTE = 2**30
_TICKS = 5
_HEADROOM = 1.06


class Tick(NamedTuple):
    place: float  # in per cent, from the left or the bottom
    label: str


class Chart(NamedTuple):
    points: list[tuple[float, float]]
    limit: float
    times: list[Tick]
    memories: list[Tick]


def chart(candidates: Sequence[Candidate], limit: int) -> Chart:
    """Memory starts at zero. Time does not, since the launches differ by little."""
    slowest = _HEADROOM * max(candidate.seconds for candidate in candidates)
    fastest = min(candidate.seconds for candidate in candidates) / _HEADROOM
    most = _HEADROOM * max(limit, *(candidate.needed for candidate in candidates))
    points = []
    for candidate in candidates:
        across = 100 * (candidate.seconds - fastest) / (slowest - fastest)
        points.append((across, 100 * candidate.needed / most))
    return Chart(
        points=points,
        limit=100 * limit / most,
        times=_ticks(fastest, slowest, "s"),
        memories=_ticks(0, most / _GIBIBYTE, "GiB"),
    )


def _ticks(low: float, high: float, unit: str) -> list[Tick]:
    least_step = (high - low) / _TICKS
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_step)
    ticks = []
    for count in range(math.ceil(low / step), math.floor(high / step) + 1):
        value = count * step
        ticks.append(Tick(100 * (value - low) / (high - low), f"{value:g} {unit}"))
    return ticks
