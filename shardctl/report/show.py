"""The result of `show`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardctl.core import fold
from shardctl.core.arrays import BATCH
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump
from shardctl.core.wording import plural, size
from shardctl.inspecting import ShowResult, View, state_parts
from shardctl.report import notation
from shardctl.report.arrays import axis_table, commonest_dtype, known_sum, list_entries, wide_table
from shardctl.report.document import Block, Document, Facts, Heading, Items, caveat
from shardctl.report.findings import finding_item
from shardctl.report.spans import Line, dim, joined, line

_MOST_SLOT_NAMES = 6
ACTIVATIONS_CAVEAT = (
    "Sizes are for one layer of each kind, and their sum is no peak of memory. "
    "`shardctl plan` estimates the peak."
)


def document(result: ShowResult) -> Document:
    dump = result.launch.dump
    view = result.view
    entries = list_entries(dump, result.arrays, view, result.findings)
    if view.wide:
        table = wide_table(entries, dump.mesh, view, view.noun)
    else:
        table = axis_table(entries, dump.mesh, view)

    footer: list[Block] = []
    if view.activations:  # their sum would mean nothing
        footer.append(caveat(ACTIVATIONS_CAVEAT))
    else:
        footer += _state_memory(dump, is_filtered=len(result.arrays) < len(dump.arrays))
    if result.findings:
        items = [finding_item(finding, dump) for finding in result.findings]
        footer.append(Items(items, summary=_findings_line(result.findings)))
    return Document("show", [header(dump, view), [table], footer])


def header(dump: Dump, view: View) -> tuple[Heading, Facts]:
    summary = ("batch", _batch_line(dump)) if view.activations else ("weights", _state_line(dump))
    return notation.header(dump, summary, size_one=view.size_one)


def _state_memory(dump: Dump, is_filtered: bool) -> Iterator[Block]:
    if dump.bytes_per_device is not None:
        yield notation.memory(
            state_parts(dump), dump.topology.chip.memory if dump.topology else None
        )
    sentences = state_caveats(dump)
    if is_filtered:
        sentences.append("Totals include the arrays that are filtered out.")
    yield caveat(*sentences)


def state_caveats(dump: Dump) -> list[str]:
    """Say what the state's memory per device leaves out."""
    whole = None if dump.mesh.sizes else known_sum(each.nbytes for each in dump.arrays.values())
    if whole is not None:
        return [f"It holds {size(whole)} in all, and names no mesh. -t and --rules shard it."]
    if dump.bytes_per_device is None:
        return ["This source does not give every dtype, shape and spec, so memory is not known."]
    sentences = []
    on_host = known_sum(array.bytes_per_device for array in dump.arrays.values() if array.host)
    if on_host:
        sentences.append(f"Another {size(on_host)} per device is in host memory.")
    sentences.append("Activations and gradients are not counted.")
    return sentences


def _findings_line(findings: Sequence[Diagnostic]) -> Line:
    marks = dict.fromkeys((finding.code, finding.severity) for finding in findings)
    codes = joined(", ", map(line, marks))
    return line(plural(len(findings), "finding"), ": ", codes, ". `shardctl check` has the fixes.")


def _state_line(dump: Dump) -> Line:
    """Name the dtype of the weights, and the optimizer's slots with any other dtype."""
    dtype = commonest_dtype(dump)
    count = sum(array.is_parameter for array in dump.arrays.values())
    weights = plural(count, "array")
    if dtype:
        weights += f", {dtype}"
    slots = _slot_names(dump, dtype)[:_MOST_SLOT_NAMES]
    if not slots:
        return line(weights)
    return line(weights, notation.DOT, f"optimizer slots {', '.join(slots)}")


def _slot_names(dump: Dump, usual_dtype: str | None) -> list[str]:
    dtypes_by_name: dict[str, set[str | None]] = defaultdict(set)
    for name, slot in fold.slots_by_name(dump):
        dtypes_by_name[name].add(slot.dtype)

    names = []
    for name, dtypes in dtypes_by_name.items():
        if usual_dtype in dtypes:
            names.append(name)
        else:
            dtype = min(map(str, dtypes))  # any one will do, if it is the same on every run
            names.append(f"{name} ({dtype})")
    return names


def _batch_line(dump: Dump) -> Line:
    """Name the global batch, and the dtype of the activations."""
    activations = dump.activations or {}
    said = [dim("not given")]
    if BATCH in activations:
        said = line(notation.batch_size(activations[BATCH]))
    dtype = commonest_dtype(dump, among_activations=True)
    if dtype:
        said += line(notation.DOT, f"activations in {dtype}")
    return said
