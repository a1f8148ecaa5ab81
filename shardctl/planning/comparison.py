"""The question that compares topologies, and its answer. `sizing` finds the one for the other."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from shardctl.core.chips import Chip
from shardctl.core.diagnostics import Diagnostic, ShardctlError
from shardctl.core.framework import Launch
from shardctl.core.topology import Topology, chip_named
from shardctl.search.candidates import TIE, Candidate

DAY = 86_400
_TOKENS = r"(?P<number>\d+(\.\d+)?(e\+?\d\d?)?) *(?P<unit>[kmbgt]?)"
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}


class Question(NamedTuple):
    topologies: Sequence[str] = ()  # a chip's name alone means its sizes
    global_batch: int | None = None  # with none, it grows with the devices
    tokens: float | None = None  # of the whole run
    days: float | None = None  # that it may take
    prices: Mapping[str, float] = {}  # of a chip for an hour, by the chip's own name


class Offer(NamedTuple):
    """A topology, with its best launch if any fits."""

    topology: Topology
    verdict: str
    question: Question
    reason: str = ""  # why there is no launch, or why it is not vouched for
    best: Candidate | None = None
    arguments: str = ""
    step_seconds: float | None = None
    step_tokens: int | None = None  # None for a step of the user's own that takes none
    mfu: float | None = None
    error: float = 0  # of its times, as a share
    fits: bool = False  # or it may, and `unverified` is ignored
    configured_fault: str = ""  # what is wrong with the launch as it was given
    is_refused: bool = False  # for a setting, so that no other size would do

    @property
    def chips(self) -> int:
        return self.topology.devices // self.topology.chip.devices_per_chip

    @property
    def tokens_per_second(self) -> float | None:
        if not self.step_seconds or self.step_tokens is None:
            return None
        return self.step_tokens / self.step_seconds

    @property
    def rate(self) -> float:
        """By which offers are compared: tokens a second, or else steps."""
        return (self.step_tokens or 1) / self.step_seconds if self.step_seconds else 0

    @property
    def days(self) -> float | None:
        if self.question.tokens is None or self.tokens_per_second is None:
            return None
        return self.question.tokens / self.tokens_per_second / DAY

    @property
    def chip_hours(self) -> float | None:
        return None if self.days is None else self.days * 24 * self.chips

    @property
    def cost(self) -> float | None:
        price = self.question.prices.get(self.topology.chip.name)
        return None if price is None or self.chip_hours is None else price * self.chip_hours

    @property
    def is_in_time(self) -> bool:
        limit = self.question.days
        return self.fits and (limit is None or (self.days or math.inf) <= limit)

    def span(self, time: float) -> tuple[float, float]:
        """The range of a time, or of what grows with it."""
        return time / (1 + self.error), time / (1 - self.error)


class Sizes(NamedTuple):
    """What stands out among the sizes of one chip."""

    chip: Chip
    offers: list[Offer]  # smallest first
    smallest: Offer | None
    smallest_in_time: Offer | None  # only with a number of days
    largest_efficient: Offer | None


class Comparison(NamedTuple):
    question: Question
    launch: Launch  # on any of the topologies
    offers: list[Offer]  # all that were tried
    shown: list[Offer]
    chips: list[Sizes]  # of those that were named alone
    notes: list[Diagnostic]

    @property
    def configured_fault(self) -> str:
        """With one topology the question is about the launch as it was given, too."""
        return self.offers[0].configured_fault if len(self.offers) == 1 and not self.chips else ""

    @property
    def has_answer(self) -> bool:
        return bool(self.eligible) and not self.configured_fault

    @property
    def eligible(self) -> list[Offer]:
        return [offer for offer in self.shown if offer.is_in_time]

    @property
    def fastest(self) -> list[Offer]:
        return _ties(self.eligible, lambda offer: 1 / offer.rate)

    @property
    def cheapest(self) -> list[Offer]:
        """Empty unless every one has a price."""
        if any(offer.cost is None for offer in self.eligible):
            return []
        return _ties(self.eligible, lambda offer: offer.cost or 0)


def _ties(offers: Sequence[Offer], figure: Callable[[Offer], float]) -> list[Offer]:
    """The one with the least, and those that the error cannot tell from it."""
    ranked = sorted(offers, key=figure)

    def is_tied(offer: Offer) -> bool:
        best = ranked[0]
        if offer.topology.chip.name == best.topology.chip.name:  # they err together
            return figure(offer) <= figure(best) * (1 + TIE)
        return offer.span(figure(offer))[0] <= best.span(figure(best))[1]

    return list(filter(is_tied, ranked))


def parse_tokens(text: str) -> float:
    match = re.fullmatch(_TOKENS, text.strip().lower().replace("_", "").replace(",", ""))
    is_ambiguous = re.search(r",(?!\d{3}(\D|$))", text)  # such as 1,5T
    if not match or is_ambiguous or not 1 <= float(match["number"]) * _UNITS[match["unit"]] < 1e30:
        message = f"cannot read {text!r} as a number of tokens"
        raise ShardctlError(message, help="write it as 300B, 1.5T or 2e12")
    return float(match["number"]) * _UNITS[match["unit"]]


def parse_prices(words: Sequence[str]) -> dict[str, float]:
    prices: dict[str, float] = {}
    for word in words:
        name, _, dollars = word.partition("=")
        chip = chip_named(name)
        if chip is None or not re.fullmatch(r"\$?(\d{1,9}\.?\d*|\.\d+)", dollars.strip()):
            advice = "give a chip, and its dollars for an hour, as in v5p=4.20"
            raise ShardctlError(f"cannot read {word!r} as a price", help=advice)
        price = float(dollars.strip().removeprefix("$"))
        if prices.setdefault(chip.name, price) != price:
            raise ShardctlError(f"the {chip.name} has two prices", help="keep one")
    return prices
