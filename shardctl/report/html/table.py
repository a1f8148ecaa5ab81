"""The data from which table.js draws the rows. Rows that are alike share one kind."""

from collections.abc import Hashable, Sequence
from typing import Any

from shardctl.core.dump import Dump
from shardctl.report import by_axis, explain, show
from shardctl.report.html.colours import class_of
from shardctl.report.spans import Line

_COLUMNS = 104  # of an explanation


def data(dump: Dump, view: show.View, entries: Sequence[show.Entry]) -> dict[str, Any]:
    axes = list(by_axis.shown_axes(dump.mesh, view.size_one))
    numbers: dict[Hashable, int] = {}
    kinds: list[dict[str, Any]] = []
    rows = []
    for entry in entries:
        array = entry.row.first
        counts = (len(entry.row.arrays), len(entry.row.slots), entry.slot_bytes)
        key = (array.likeness, array.origin, counts, tuple(entry.marks))
        if key not in numbers:
            numbers[key] = len(kinds)
            kinds.append(_kind(dump, entry, axes))
        rows.append([entry.name, numbers[key]])
    return {"axes": axes, "kinds": kinds, "rows": rows}


def _kind(dump: Dump, entry: show.Entry, axes: Sequence[str]) -> dict[str, Any]:
    array = entry.row.first
    dimensions = [by_axis.split_by(array, axis) for axis in axes]
    count, slots = show.sizes(dump, entry)
    figures = show.figures(entry._replace(bytes=count, slot_bytes=slots))
    return {
        "remarks": _spans([*entry.tags, *entry.marks]),
        "shape": _spans(by_axis.shape(array, dump.mesh)),
        "cells": [_spans(by_axis.cell(*pair)) for pair in zip(axes, dimensions, strict=True)],
        "copied": [axis for axis, name in zip(axes, dimensions, strict=True) if not name],
        "names": " ".join(array.name_of(index) for index in range(len(array.logical or ()))),
        "figures": {
            "copies": [entry.copies or 0, figures.copies],
            "bytes": [count or 0, figures.per_device],
            "optimizer": [slots or 0, figures.optimizer],
        },
        "why": [_spans(line) for line in explain.of_a_row(dump, entry.row, _COLUMNS)],
    }


def _spans(line: Line) -> Line:
    return [(text, class_of(style)) for text, style in line if text]
