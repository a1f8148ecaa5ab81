"""A plan as JSON."""

from collections.abc import Iterator
from typing import Any

from shardctl.planning import Plan, largest, serving
from shardctl.report.plan.advice import arguments, framework_arguments
from shardctl.search.candidates import Candidate
from shardctl.search.launches import launching


def as_json(plan: Plan, top: int) -> dict[str, Any]:
    usable = plan.topology.chip.memory
    holding_the_state = [each for each in plan.ranked if each.estimate.state <= usable]
    work = plan.workload
    return {
        "usable_bytes": usable,
        "allowed_bytes": plan.limits.device,
        "usable_host_bytes": plan.limits.host,
        "activations": work is not None,
        "uncalibrated": work.uncalibrated if work else [],
        "missing": work.missing if work else [],
        "unverified": [note.message for note in plan.unverified],
        "current": _current(plan),
        "tensors": _tensors(plan),
        "launches": [_here(plan, candidate) for candidate in plan.launches[:top]],
        "rejected": [_here(plan, candidate) for candidate in plan.rejected],
        "candidates": [_here(plan, each) for each in _as_compiled(plan, holding_the_state)],
        "serving": _serving(plan),
        "smallest_topology": _smallest_topology(plan),
    }


def _as_compiled(plan: Plan, candidates: list[Candidate]) -> Iterator[Candidate]:
    """Those that launch. No launch is listed with two verdicts."""
    compiled = [each for each in (plan.current, *plan.launches, *plan.rejected) if each.compiled]
    for candidate in launching(candidates):
        yield next((each for each in compiled if each.is_same_launch(candidate)), candidate)


def _serving(plan: Plan) -> dict[str, Any] | None:
    if not plan.launches or not serving.serves(plan.dump):
        return None
    return {"mesh": plan.launches[0].mesh.sizes, **serving.room_of(plan.launches[0])._asdict()}


def _current(plan: Plan) -> dict[str, Any]:
    described = _here(plan, plan.current)
    errors = [error.code for error in plan.errors]
    if plan.unverified:
        errors.append("unverified")
        if plan.current.fits:
            described |= {"fits": False, "verdict": "unknown"}
    if plan.errors:
        described |= {"fits": False, "verdict": "fails"}
    return described | {"errors": errors}


def _tensors(plan: Plan) -> list[dict[str, Any]]:
    if plan.workload is None:
        return []
    _, items = largest.items(plan.current)
    return [{"name": item.title, "part": _key(item.part), "bytes": item.size} for item in items]


def _key(part: str) -> str:
    return part.replace(" ", "_")


def _smallest_topology(plan: Plan) -> dict[str, Any] | None:
    if plan.larger is None:
        return None
    topology = plan.larger.topology
    described = {"name": topology.name, "slices": topology.slices, "devices": topology.devices}
    return {"topology": described, **_candidate(plan, plan.larger)}


def _here(plan: Plan, candidate: Candidate) -> dict[str, Any]:
    largest_batch = candidate.model.largest_batch(candidate)
    return _candidate(plan, candidate) | {"largest_batch": largest_batch}


def _candidate(plan: Plan, candidate: Candidate) -> dict[str, Any]:
    estimate = candidate.estimate
    breakdown = candidate.model.estimator.breakdown(estimate)
    return {
        "mesh": candidate.mesh.sizes,
        "across_slices": candidate.mesh.across_slices,
        "peak_bytes": _peak(candidate),
        "estimated_peak_bytes": estimate.peak_bytes,
        "compiled": candidate.compiled is not None,
        "host_bytes": candidate.host_bytes,
        "fits": candidate.fits,
        "verdict": candidate.verdict,
        "breakdown": {_key(part): count for part, count in breakdown.items()},
        **_times(candidate),
        "arguments": _arguments(plan, candidate),
        "framework_arguments": framework_arguments(plan, candidate),
    }


def _arguments(plan: Plan, candidate: Candidate) -> str:
    """After `--mesh` a framework's own keys for the mesh would have no effect."""
    mesh_plan = plan.dump.layout.mesh_plan
    if mesh_plan and mesh_plan.is_requested:
        return arguments(plan, candidate)
    return framework_arguments(plan, candidate)


def _peak(candidate: Candidate) -> int:
    if candidate.compiled and candidate.compiled.peak is not None:
        return candidate.compiled.peak
    return candidate.estimate.peak_bytes


def _times(candidate: Candidate) -> dict[str, Any]:
    timing = candidate.timing
    if timing is None:
        return dict.fromkeys(["step_seconds", "tokens_per_second", "mfu", "limited_by", "seconds"])
    return {
        "step_seconds": round(timing.step, 6),
        "tokens_per_second": round(candidate.tokens_per_second or 0, 1),
        "mfu": round(candidate.mfu or 0, 4),
        "limited_by": "memory" if candidate.is_over else timing.limit,
        "seconds": {
            "compute": round(timing.compute, 6),
            "traffic": {axis: round(count, 6) for axis, count in timing.traffic.items()},
            "waiting": {axis: round(count, 6) for axis, count in timing.waiting.items()},
        },
    }
