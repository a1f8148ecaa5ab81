"""A plan as JSON."""

from typing import Any

from shardctl.planning import Assessment, Plan
from shardctl.planning.meshes import Search
from shardctl.planning.peak import LiveBuffer
from shardctl.report.plan.advice import arguments, framework_arguments
from shardctl.search.candidates import Candidate


def to_json(plan: Plan) -> dict[str, Any]:
    search = plan.search
    survey = plan.survey
    assert survey is not None, "JSON needs the detail `survey`"
    work = search.workload
    return {
        "usable_bytes": search.topology.chip.memory,
        "allowed_bytes": search.limits.device,
        "usable_host_bytes": search.limits.host,
        "activations": work is not None,
        "uncalibrated": work.uncalibrated if work else [],
        "missing": work.missing if work else [],
        "unverified": [note.message for note in search.unverified],
        "current": _configured(plan),
        "tensors": list(map(_buffer, plan.configured.peak.buffers)),
        "launches": [_launch_and_batch(search, each) for each in survey.launches],
        "rejected": [_launch_and_batch(search, each) for each in survey.rejected],
        "candidates": [_launch_and_batch(search, each) for each in survey.meshes],
        "serving": {"mesh": search.launches[0].mesh.sizes, **plan.room._asdict()}
        if plan.room
        else None,
        "smallest_topology": _larger(search, survey.larger) if survey.larger else None,
    }


def _configured(plan: Plan) -> dict[str, Any]:
    verdict = plan.configured.verdict
    errors = [error.code for error in plan.search.errors]
    if plan.search.unverified:
        errors.append("unverified")
    described = _launch_and_batch(plan.search, plan.configured)
    return described | {"fits": verdict in ("fits", "tight"), "verdict": verdict, "errors": errors}


def _buffer(buffer: LiveBuffer) -> dict[str, Any]:
    return {"name": buffer.title, "part": _key(buffer.part), "bytes": buffer.size}


def _key(part: str) -> str:
    return part.replace(" ", "_")


def _larger(search: Search, launch: Assessment) -> dict[str, Any]:
    topology = launch.candidate.topology
    described = {"name": topology.name, "slices": topology.slices, "devices": topology.devices}
    return {"topology": described, **_launch(search, launch)}


def _launch_and_batch(search: Search, launch: Assessment) -> dict[str, Any]:
    return _launch(search, launch) | {"largest_batch": launch.largest_batch}


def _launch(search: Search, launch: Assessment) -> dict[str, Any]:
    candidate = launch.candidate
    return {
        "mesh": candidate.mesh.sizes,
        "across_slices": candidate.mesh.across_slices,
        "peak_bytes": _peak(candidate),
        "estimated_peak_bytes": candidate.estimate.peak_bytes,
        "compiled": candidate.compiled is not None,
        "host_bytes": candidate.host_bytes,
        "fits": candidate.fits,
        "verdict": candidate.verdict,
        "breakdown": {_key(part): count for part, count in launch.peak.parts.items()},
        **_times(candidate),
        "arguments": _arguments(search, candidate),
        "framework_arguments": framework_arguments(search, candidate),
    }


def _arguments(search: Search, candidate: Candidate) -> str:
    """Spell a launch in the framework's keys, unless a `--mesh` would override those."""
    mesh_plan = search.dump.layout.mesh_plan
    if mesh_plan and mesh_plan.is_requested:
        return arguments(search, candidate)
    return framework_arguments(search, candidate)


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
