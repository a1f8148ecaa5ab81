"""The findings of `trace`, on whether a step's replicas agree."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from shardctl.checks.finding import described
from shardctl.core.diagnostics import Diagnostic, Origin, Severity
from shardctl.core.mesh import Mesh

if TYPE_CHECKING:  # only `trace` needs the probe
    from shardctl.probe.protocol import (
        CauseEntry,
        FaultEntry,
        FaultKind,
        Place,
        Rejection,
        StepAnswer,
    )

_CONTROL_FLOW: tuple[FaultKind, ...] = ("cond", "while", "scan")
_END_OF_SENTENCE = r"(?<=[a-z\])])\. |\n"
_LONGEST_JAX_ERROR = 200


def origins_of(place: Place | None) -> tuple[Origin, ...]:
    if place is None:
        return ()
    return (Origin.in_source(place["file"], place["line"]),)


def _output_paths(answer: StepAnswer, indexes: Iterable[int]) -> tuple[str, ...]:
    return tuple(answer["outputs"][index]["path"] for index in indexes)


def _finding(
    answer: StepAnswer, fault: FaultEntry, message: str, help: str, severity: Severity = "error"
) -> Diagnostic:
    """At the fault's line, and about the outputs that it reaches."""
    return Diagnostic(
        message,
        help,
        paths=_output_paths(answer, fault["outputs"]),
        origins=origins_of(fault["at"]),
        severity=severity,
    )


def _cause(fault: FaultEntry) -> CauseEntry:
    """Of a fault whose kind always has one."""
    assert fault["cause"] is not None
    return fault["cause"]


def _disable_check_advice(answer: StepAnswer) -> str:
    return f"pass {answer['jax']['check_keyword']}=False to shard_map"


@described("not-replicated", "error")
def not_replicated(answer: StepAnswer, fault: FaultEntry, mesh: Mesh) -> Diagnostic:
    """A shard_map output is declared replicated over an axis, but can differ along it.

    JAX keeps each device's own value, so the replicas silently drift apart. With its check off it
    never looks, and with its check on it still passes a `cond` or `while` whose predicate differs
    between devices.
    """
    message = f"declared replicated, but differs along {fault['axis']}: {_why_it_differs(fault)}"
    return _finding(answer, fault, message, _how_to_replicate(answer, fault))


def _why_it_differs(fault: FaultEntry) -> str:
    cause = _cause(fault)
    if cause["kind"] == "predicate":
        return (
            f"the predicate of this {fault['operation']} differs between devices, "
            "so they can take different paths"
        )

    if cause["kind"] == "input":
        source = cause["input_name"] or "an input"
        why = (
            f"it is computed from {source}, which is split over {fault['axis']}, "
            "with no reduction since"
        )
        if fault["operation"] == "cond":
            why += " in at least one branch of this cond"
        return why

    why = f"it comes from {cause['kind']}"  # a collective
    for origin in origins_of(cause["at"]):
        why += f" at {origin}"
    return why


def _how_to_replicate(answer: StepAnswer, fault: FaultEntry) -> str:
    axis = fault["axis"]
    cause_kind = _cause(fault)["kind"]
    pmean = f"jax.lax.pmean(x, {axis!r})"
    if cause_kind == "predicate":
        return (
            f"compute the predicate from reduced values, as with {pmean}; "
            "JAX's own check does not see this"
        )
    if cause_kind == "input" and fault["operation"] == "cond":
        return f"apply {pmean} in every branch, or before the cond"
    if cause_kind == "input" and fault["gradient"]:
        advice = f"average the gradients with jax.lax.pmean(grads, {axis!r})"
        if answer["jax"]["sums_gradients"]:
            advice += f"; {answer['jax']['check_keyword']}=True alone would sum them instead"
        return advice
    return f"reduce it first, as with {pmean} or pmax; or put {axis!r} in its out_specs"


@described("double-sum", "error or warning")
def double_sum(answer: StepAnswer, fault: FaultEntry, mesh: Mesh) -> Diagnostic:
    """A gradient is summed twice over an axis, so it is too large by that axis's size.

    From JAX 0.6.1, with `check_vma` on, autodiff itself sums the gradient of a replicated
    parameter. A `pmean` after it then does nothing, and a `psum` multiplies. For a value that is no
    gradient this is a warning. A repeated `pmean` is harmless, and is not reported.

    With the check off, a gradient taken through a `psum` or `pmean` is summed again on the way
    back. That is a warning unless a `pmean` or a division by the axis's size follows.
    """
    count = mesh.sizes[fault["axis"]]
    if fault["kind"] == "inflated":
        return _inflated(answer, fault, count)

    first_sum = "autodiff"
    if _cause(fault)["summed_by"] == "user":
        first_sum = "an earlier psum or pmean"
    context = "the gradient" if fault["gradient"] else "the value"
    severity: Severity = "error" if fault["gradient"] else "warning"
    message = (
        f"{context} is {count} times too large: {first_sum} has already summed it "
        f"over {fault['axis']}, so {_effect_of_second_sum(fault)}"
    )
    return _finding(answer, fault, message, _how_to_sum_once(answer, fault, count), severity)


def _effect_of_second_sum(fault: FaultEntry) -> str:
    kind = _cause(fault)["kind"]
    if kind == "weight":
        return "these weights change nothing"
    if fault["operation"] == "reduce_scatter":
        return "this psum_scatter adds equal values"
    if kind == "mean":
        return "this pmean changes nothing"
    return "this psum multiplies it"


def _how_to_sum_once(answer: StepAnswer, fault: FaultEntry, count: int) -> str:
    cause = _cause(fault)
    by_autodiff = cause["summed_by"] == "autodiff"
    if cause["kind"] == "weight":
        return "weight the loss in place of the gradient, and differentiate its psum"
    if fault["operation"] == "reduce_scatter":
        if by_autodiff:
            return _disable_check_advice(answer)
        return f"divide its result by {count}"
    if not by_autodiff:
        return "remove this psum"

    function = "pmean" if cause["kind"] == "mean" else "psum"
    return (
        f"remove this {function}, and differentiate jax.lax.{function}(loss, {fault['axis']!r}) "
        f"instead; or keep it, and {_disable_check_advice(answer)}"
    )


def _inflated(answer: StepAnswer, fault: FaultEntry, count: int) -> Diagnostic:
    message = (
        f"the gradient is {count} times too large, unless the loss was divided by {count} for it: "
        f"autodiff turns this sum over {fault['axis']} into another, of equal values"
    )
    advice = (
        f"take jax.lax.pmean(grads, {fault['axis']!r}) for a parameter that every device has "
        f"whole; divide by {count} only for one that is split over {fault['axis']}"
    )
    return _finding(answer, fault, message, advice, severity="warning")


@described("mixed-examples", "error")
def mixed_examples(answer: StepAnswer, fault: FaultEntry, mesh: Mesh) -> Diagnostic:
    """Gradients of single examples are summed over the devices before they are used.

    With `check_vma` on, autodiff sums the gradient of a replicated parameter, under `vmap` too. So
    each row holds the sum of one example from every device, and clipping it bounds nothing.
    """
    axis = fault["axis"]
    message = (
        f"autodiff sums these per-example gradients over {axis}, "
        f"so each is that of {mesh.sizes[axis]} examples"
    )
    advice = (
        f"mark the parameters as varying before jax.grad, with jax.lax.pcast(params, {axis!r}, "
        f"to='varying') or pvary; or {_disable_check_advice(answer)}"
    )
    return _finding(answer, fault, message, advice)


@described("jax-limitation", "error")
def jax_limitation(answer: StepAnswer, rejection: Rejection, mesh: Mesh) -> Diagnostic:
    """This JAX's replication check refuses a step whose outputs are in fact replicated.

    Before 0.6.1 that happens to any `cond` inside shard_map, and so to `optax.MultiSteps`.
    """
    complaint = re.split(_END_OF_SENTENCE, rejection["message"])[0][:_LONGEST_JAX_ERROR]
    message = f"jax {answer['jax']['version']} refuses the step: {complaint}"
    faults = answer["replication"]["faults"]

    if answer["jax"]["sums_gradients"] and any(fault["kind"] == "differs" for fault in faults):
        # The step relies on the check to sum its gradients, so turning it off is no fix.
        advice = (
            "mark the values that it names with jax.lax.pvary or pcast; "
            "with the check off, gradients need a pmean"
        )
    else:
        axes = ", ".join(mesh.active) or "every axis"
        message = f"the outputs are replicated over {axes} as declared, but {message}"
        advice = f"{_disable_check_advice(answer)}, and let shardctl trace do the checking"
        if answer["replication"]["averages_gradients"]:
            advice += (
                ". Leave it off when you upgrade: "
                "from 0.6.1 the check silently makes this gradient too large"
            )

    # Where JAX names a kind of control flow, the line of that is the one to show.
    for fault in faults:
        if fault["kind"] in _CONTROL_FLOW and re.search(rf"\b{fault['kind']}", complaint.lower()):
            return _finding(answer, fault, message, advice)
    every_output = tuple(entry["path"] for entry in answer["outputs"])
    return Diagnostic(message, advice, paths=every_output, origins=origins_of(rejection["at"]))


@described("not-analysed", "warning")
def not_analysed(answer: StepAnswer, fault: FaultEntry, mesh: Mesh) -> Diagnostic:
    """An output depends on an operation with no rule, such as a callback.

    So it is with a Pallas kernel that asks which device it is on, or signals another. The analysis
    goes on as if equal inputs gave equal results, which may not be so.
    """
    message = (
        f"there is no rule for {fault['operation']}, "
        "so these outputs may differ between devices unnoticed"
    )
    advice = "check that it gives equal results for equal inputs, then ignore not-analysed"
    return _finding(answer, fault, message, advice)


@described("mean-of-means", "warning")
def mean_of_means(answer: StepAnswer, fault: FaultEntry, mesh: Mesh) -> Diagnostic:
    """Each device divides by its own count of tokens, and the gradients are then summed.

    A token on a device with few of them weighs more, so the result depends on the mesh.
    """
    axis = fault["axis"]
    return Diagnostic(
        f"each device divides by its own count before the gradients are summed over {axis}, "
        "so tokens weigh more where there are fewer",
        f"divide by the count of all devices: jax.lax.pmean(count, {axis!r}) before a pmean",
        origins=origins_of(fault["at"]),
    )


_REPORTERS: dict[FaultKind, Callable[[StepAnswer, FaultEntry, Mesh], Diagnostic]] = {
    "differs": not_replicated,
    "summed twice": double_sum,
    "inflated": double_sum,
    "mixed": mixed_examples,
    "mean of means": mean_of_means,
    "no rule": not_analysed,
}


def replication_findings(answer: StepAnswer, mesh: Mesh) -> Iterator[Diagnostic]:
    rejection = answer["rejection"]
    faults = [fault for fault in answer["replication"]["faults"] if fault["kind"] in _REPORTERS]
    if rejection is not None and answer["jax"]["sums_gradients"]:
        faults = [fault for fault in faults if not _needs_check_disabled(fault)]

    shown = [fault for fault in faults if not _is_cleared_with_another(fault, faults)]
    yield from _merged(_REPORTERS[fault["kind"]](answer, fault, mesh) for fault in shown)

    # Where an output does differ, JAX was right to refuse the step.
    if rejection is not None and not any(fault["kind"] == "differs" for fault in faults):
        yield jax_limitation(answer, rejection, mesh)


def _is_cleared_with_another(fault: FaultEntry, faults: list[FaultEntry]) -> bool:
    """The pmean that makes a gradient the same on all devices also undoes its inflation."""
    if fault["kind"] != "inflated":
        return False
    averaged = set()
    for other in faults:
        is_a_gradient_that_differs = other["kind"] == "differs" and other["gradient"]
        if is_a_gradient_that_differs and other["axis"] == fault["axis"]:
            averaged.update(other["outputs"])
    return averaged.issuperset(fault["outputs"])


def _needs_check_disabled(fault: FaultEntry) -> bool:
    """With the check on, as the step is written, autodiff sums each gradient just once."""
    if fault["kind"] == "differs":
        return fault["gradient"] and _cause(fault)["kind"] == "input"
    return fault["kind"] == "inflated"


def _merged(findings: Iterable[Diagnostic]) -> Iterator[Diagnostic]:
    """Those that say the same of the same line become one, about all their outputs."""
    groups: dict[object, list[Diagnostic]] = {}
    for finding in findings:
        groups.setdefault((finding.code, finding.message, finding.origins), []).append(finding)

    for alike in groups.values():
        paths: list[str] = []
        for finding in alike:
            paths.extend(finding.paths)
        yield alike[0]._replace(paths=tuple(dict.fromkeys(paths)))
