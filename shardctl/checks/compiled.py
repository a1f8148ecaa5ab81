"""The findings of `trace` on what the framework and the compiler make of a step."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from shardctl.checks.finding import described
from shardctl.checks.steps import origins_of
from shardctl.core import secrets
from shardctl.core.arrays import Array, Shape
from shardctl.core.diagnostics import Diagnostic, Origin, ShardingTypeError
from shardctl.core.dump import Dump
from shardctl.core.rules import Spec, spell_spec
from shardctl.core.wording import size

if TYPE_CHECKING:  # only `trace` needs the probe
    from shardctl.probe.protocol import Backend, Crash

_LONGEST_QUOTATION = 500


def _quoted(message: str) -> str:
    """On one line. It is redacted before it is cut, since half a secret would not be recognised."""
    words = " ".join(secrets.redact(message).split())
    if len(words) > _LONGEST_QUOTATION:
        return words[:_LONGEST_QUOTATION] + "…"
    return words


@described("refused", "error")
def refused(refusal: Crash, framework: str) -> Diagnostic:
    """The framework raises before its first step, or JAX does on the framework's step.

    The message and the line are its own. Where shardctl models the launch, the findings of `check`
    follow with their fixes.
    """
    return Diagnostic(
        f"{framework} refuses the launch: {_quoted(refusal['message'])}",
        "--verbose shows all that it printed",
        origins=origins_of(refusal["at"]),
    )


@described("sharding-type", "error")
def sharding_type(error: str, at: Origin | None) -> Diagnostic:
    """On Explicit axes, JAX refuses an operation whose operands are split in ways that clash.

    It is also raised where they leave the result's sharding open, as in a matmul over a dimension
    that both have split.
    """
    message = _quoted(error.partition(": ")[2])
    return Diagnostic(message, ShardingTypeError.ADVICE, origins=(at,) if at else ())


@described("resharded-state", "warning")
def resharded_state(dump: Dump, resharded: Mapping[str, str]) -> Diagnostic:
    """State comes out of the step with another sharding than it went in with.

    The next call then compiles again or reshards it, and its buffer cannot be donated.
    """
    pairs = [(dump.arrays[old], dump.arrays[new]) for new, old in resharded.items()]
    growth = sum(new.device_bytes - old.device_bytes for old, new in pairs)
    old, new = pairs[0]
    return Diagnostic(
        f"{old.path} goes in as {_spelled(old, dump)} and comes out as {_spelled(new, dump)}",
        "give jax.jit the state's shardings as out_shardings",
        paths=tuple(resharded),
        bytes_per_device=max(growth, 0),
    )


def _spelled(array: Array, dump: Dump) -> str:
    """Its spec, without the axes of size 1."""
    return spell_spec(tuple(dump.mesh.splitting(axes) for axes in array.spec or ()))


class Gathering(NamedTuple):
    """An array that is replicated on its way from one sharding to another."""

    before: Spec | None  # None where no spec on this mesh describes it
    after: Spec | None
    for_one_device: bool = False  # as for a callback, which runs on the first
    name: str = ""  # of the operation that makes it
    dtype: str | None = None
    shape: Shape | None = None
    origins: tuple[Origin, ...] = ()


@described("rematerialization", "warning")
def rematerialization(gathering: Gathering) -> Diagnostic:
    """XLA cannot go from one sharding to the next without copying the array to every device.

    This is its "involuntary full rematerialization" warning, which is easily lost in a job's log.
    """
    whole = Array("", gathering.shape, gathering.dtype).nbytes or 0
    message = "XLA all-gathers an array onto every device"
    if whole:
        array = f"the result of {gathering.name}" if gathering.name else "an array"
        message = f"XLA all-gathers {array}, {size(whole)} of {gathering.dtype}, onto every device"
    before = _split(gathering.shape, gathering.before)
    after = _split(gathering.shape, gathering.after)
    advice = "add a with_sharding_constraint in between, so that only one axis moves at a time"
    if gathering.for_one_device:
        after = "a single device"
        advice = (
            "a callback such as jax.debug.print takes its arguments whole:"
            " pass it a sum or a slice, or call it within a shard_map"
        )
    return Diagnostic(
        f"{message}, to go from {before} to {after}",
        advice,
        origins=gathering.origins,
        bytes_per_device=whole,
    )


def _split(shape: Shape | None, spec: Spec | None) -> str:
    """As `show` writes it: `8/data × 128`."""
    if spec is None:
        return "a split of its own choosing"
    if not shape:
        return spell_spec(spec)
    dimensions = []
    for length, axes in zip(shape, [*spec, *[()] * len(shape)], strict=False):
        dimensions.append(f"{length}/{','.join(axes)}" if axes else str(length))
    return " × ".join(dimensions)


@described("does-not-compile", "error or warning")
def does_not_compile(error: str, backend: Backend) -> Diagnostic:
    """The compiler fails on the step.

    Where the CPU's compiler stands in for the real one, this is a warning.
    """
    complaint = _quoted(error.strip().partition("\n")[0])
    advice = "--no-compile stops before the compiler"
    if re.search("compile option|flag", complaint):
        advice = "this compiler does not take that flag; leave it out, or install one that does"
    elif "vmem" in complaint.lower():
        advice = "use smaller kernel blocks, or raise --xla_tpu_scoped_vmem_limit_kib"
    return Diagnostic(
        f"the {backend.upper()} compiler fails: {complaint}",
        advice,
        severity="warning" if backend == "cpu" else "error",
    )


def exceeds_memory(what: str, needed: int, limit: int, advice: str) -> Diagnostic:
    """Its code is that of the check of a dump's state, which also documents it."""
    excess = needed - limit
    message = f"{what} {size(needed)} per device, {size(excess)} more than the {size(limit)} usable"
    return Diagnostic(message, advice, bytes_per_device=excess, code="exceeds-memory")
