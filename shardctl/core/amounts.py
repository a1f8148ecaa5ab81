"""Bytes or operations on one device, as a sum that can be worked out for any mesh and batch."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes


class Split(NamedTuple):
    """Which part of something one device has."""

    axes: Axes = ()  # each divides it
    rows: Axes | None = None  # if given, the whole is that of one sequence, and these share them
    microbatches: int = 1  # that the sequences are cut into first
    only_if_even: bool = False  # every device takes all the sequences if they do not divide
    # If given, it is there only where these split sequences that could have a device each.
    needless: Axes | None = None
    only_with: Axes | None = None  # if given, it is there only where one of these splits anything


class Shares(dict[Split, float]):
    """What each split comes to on one mesh, with this many sequences in a forward pass."""

    def __init__(self, mesh: Mesh, sequences: int) -> None:
        self.mesh = mesh
        self.sequences = sequences

    def __missing__(self, split: Split) -> float:
        share = 1 / self.mesh.ways(split.axes)
        if split.rows is not None:
            share *= self._rows(split.rows, split)
        if split.needless is not None and not self._splits_needlessly(split.needless):
            share = 0
        if split.only_with is not None and self.mesh.ways(split.only_with) == 1:
            share = 0
        self[split] = share
        return share

    def _splits_needlessly(self, axes: Axes) -> bool:
        return self.mesh.ways(axes) > 1 and 2 * self.sequences > self.mesh.devices

    def _rows(self, axes: Axes, split: Split) -> int:
        sequences = self.sequences // split.microbatches
        rows, left_over = divmod(sequences, self.mesh.ways(axes))
        if not left_over:
            return rows
        if split.only_if_even:
            return sequences
        return rows + 1  # the compiler pads


class Amount:
    __slots__ = ("terms",)

    def __init__(self, terms: Mapping[Split, float] | None = None) -> None:
        """Each term is a whole, under the way in which it is split."""
        self.terms = terms or {}

    @classmethod
    def of(cls, whole: float, split: Split) -> "Amount":
        return cls({split: whole})

    @classmethod
    def sum(cls, amounts: Iterable["Amount"]) -> "Amount":
        terms: dict[Split, float] = {}
        for amount in amounts:
            for split, whole in amount.terms.items():
                terms[split] = terms.get(split, 0) + whole
        return cls(terms)

    def __add__(self, other: "Amount") -> "Amount":
        return Amount.sum([self, other])

    def __sub__(self, other: "Amount") -> "Amount":
        return self + other * -1

    def __mul__(self, factor: float) -> "Amount":
        return Amount({split: whole * factor for split, whole in self.terms.items()})

    def split_over(self, axes: Axes) -> "Amount":
        terms = {}
        for split, whole in self.terms.items():
            terms[split._replace(axes=(*split.axes, *axes))] = whole
        return Amount(terms)

    def only_with(self, axes: Axes) -> "Amount":
        terms = {}
        for split, whole in self.terms.items():
            terms[split._replace(only_with=axes)] = whole
        return Amount(terms)

    def on(self, shares: Shares) -> float:
        total = 0.0
        for split, whole in self.terms.items():
            total += whole * shares[split]
        return total
