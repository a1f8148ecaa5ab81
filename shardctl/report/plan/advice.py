"""A plan's verdict and its caveats, in sentences."""

import math
import shlex
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardctl.checks.fix import fix_arguments
from shardctl.core.arguments import (
    launch_arguments,
    mesh_arguments,
    split_axes_argument,
    topology_arguments,
)
from shardctl.core.units import size
from shardctl.core.wording import listed, plural
from shardctl.cost import efficiencies, memory
from shardctl.cost.limits import LARGEST_SHARE, SHARE_VARIABLE, Limits
from shardctl.planning import Plan, largest, serving
from shardctl.report.spans import Line, line
from shardctl.search.candidates import Candidate

STYLES = {
    "fits": "good",
    "tight": "warning",
    "unknown": "warning",
    "over": "error",
    "fails": "error",
}
_NEARLY = 1.01


class Advice(NamedTuple):
    sentence: Line
    arguments: str = ""


def _spelt(settings: Mapping[str, str]) -> str:
    return " ".join(f"{key}={shlex.quote(value)}" for key, value in settings.items())


def framework_arguments(plan: Plan, candidate: Candidate) -> str:
    mesh = launch_arguments(plan.launch, candidate.mesh)
    return f"{mesh} {_spelt(candidate.settings)}".strip()


def arguments(plan: Plan, candidate: Candidate) -> str:
    """To be pasted after this command, where `--mesh` beats keys, and a dump takes none."""
    mesh = mesh_arguments(plan.launch, candidate.mesh)
    if plan.workload is None and not plan.launch.has_another_kind_of_step:
        mesh = f"--mesh {candidate.mesh}"
    return f"{mesh} {_spelt(candidate.settings)}".strip()


def caveats(plan: Plan) -> Iterator[str]:
    work = plan.workload
    if work is None and plan.current.compiled:
        yield "The meshes that hold the least state were compiled."
        return
    if serving.serves(plan.dump):
        yield "The weights and the cache are exact, and meshes are ranked by them."
        yield "A prompt's activations are not counted."
        return
    if work is None:
        yield "The step is not known, so activations and gradients are missing,"
        yield "and meshes are ranked by state."
        return
    yield "The state is exact, and the rest an estimate."
    if plan.current.estimate.peak_bytes > plan.current.estimate.needed:
        needed = size(plan.current.estimate.needed)
        yield f"It needs {needed}: the compiler does without the {memory.SLACK} where it must."
    if work.uncalibrated:
        yield f"Memory is not calibrated for {listed(work.uncalibrated, 'or')}."
    chip = plan.topology.chip
    relative = efficiencies.measured_relative(chip)
    if relative != chip.name:
        yield f"Times take the {chip.name} to be as efficient as the {relative}."
    if (plan.current.mfu or 0) > 1:
        yield "MFU is a share of the bfloat16 peak, which eight bits can pass."
    yield from on_the_share(plan.limits)


def on_the_share(limits: Limits) -> Iterator[str]:
    if limits.share:
        yield f"JAX may take {limits.share:.0%} of the card; {SHARE_VARIABLE} changes that."


def on_shrinking(plan: Plan) -> Iterator[Advice]:
    _, items = largest.items(plan.current)
    suggestion = largest.suggestion(plan.current)
    shrunk = suggestion.cause if suggestion else None
    if items and not items[0].grows_with_the_batch and shrunk != items[0].title:
        yield Advice(
            line(f"Only a mesh that splits the weights more shrinks the {items[0].title}.")
        )
    if suggestion and suggestion.fix:
        yield Advice(line(suggestion.message), _spelt(suggestion.fix.settings))


def verdicts(plan: Plan) -> Iterator[Advice]:
    for note in plan.unverified:
        yield Advice(line(("error[unverified]", "error"), f": {note.message}; {note.help}."))
    yield from _on_the_configured_launch(plan)
    if plan.is_refused_on_any_mesh:
        return
    yield from _on_the_rejected(plan)
    if plan.launches:
        yield _on_the_best_launch(plan)
        if serving.serves(plan.dump):
            yield _on_the_room_to_serve(plan)
    elif not plan.rejected or plan.smaller or plan.larger:
        yield from _when_nothing_fits(plan)


def _excess(plan: Plan, candidate: Candidate) -> str:
    if candidate.needed <= plan.limits.device and plan.limits.host:
        return f"{size(candidate.host_bytes - plan.limits.host)} a device over on the host"
    return f"{size(candidate.needed - plan.limits.device)} over"


def _on_the_rejected(plan: Plan) -> Iterator[Advice]:
    others = [each for each in plan.rejected if not each.is_same_launch(plan.current)]
    for candidate in others:
        assert candidate.compiled is not None
        if candidate.compiled.errors:
            reason = candidate.compiled.errors[0].message
            yield Advice(line(f"{candidate.mesh} would not launch: {reason}."))
    if others and not plan.launches:
        yield Advice(line("No other launch that was compiled fits."))


def _on_the_configured_launch(plan: Plan) -> Iterator[Advice]:
    current = plan.current
    if plan.errors:
        verdict = ("The configured mesh would not launch", "error")
        if plan.is_refused_on_any_mesh:
            verdict = ("No mesh can launch this", "error")
        yield Advice(line(verdict, f": {plan.errors[0].message}.", _other_errors(plan)))
        fix = plan.errors[0].fix
        if not plan.launches and not plan.split:
            words = fix_arguments(fix, plan.launch) if fix else ""
            sentence = "To clear that:" if words else f"`{_command(plan)}` has the fix."
            yield Advice(line(sentence), words)
    # Of a step that is refused, only the state is real.
    is_real = not plan.errors or current.estimate.state > plan.limits.device
    if current.is_over and is_real:
        verdict = ("The configured mesh does not fit", "error")
        doubt = ", which is within the estimate's error" if current.may_yet_fit else ""
        when = "compiled, " if current.compiled else ""
        yield Advice(line(verdict, f": {when}it is {_excess(plan, current)}{doubt}."))
        yield from _with_more_of_the_gpu(plan, current)
    elif not plan.errors:
        yield _it_may_fit(plan)
    if plan.waste and not serving.serves(plan.dump):  # a cache is split by the choice of mesh
        advice = f": {plan.waste.message}. `shardctl check` has the fix."
        yield Advice(line(("Fix the sharding rules first", "warning"), advice))


def _with_more_of_the_gpu(plan: Plan, candidate: Candidate) -> Iterator[Advice]:
    share = candidate.needed / plan.topology.chip.memory
    if plan.limits.share and plan.limits.share < share < LARGEST_SHARE:
        sentence = f"It needs {math.ceil(share * 100)}% of the card, so let JAX take more:"
        yield Advice(line(sentence), f"export {SHARE_VARIABLE}={LARGEST_SHARE}")


def _other_errors(plan: Plan) -> str:
    if len(plan.errors) == 1:
        return ""
    return f" `{_command(plan)}` shows {plural(len(plan.errors) - 1, 'more error')}."


def _command(plan: Plan) -> str:
    """The one that shows the plan's errors in full."""
    return "shardctl trace" if plan.current.compiled else "shardctl check"


def _it_may_fit(plan: Plan) -> Advice:
    current = plan.current
    style = STYLES[current.verdict]
    if current.compiled:
        peak = f": compiled, it peaks at {size(current.needed)} of {size(plan.limits.device)}."
        return Advice(line(("The configured mesh fits", style), peak))
    if plan.workload is None:
        what = "the weights and the cache" if serving.serves(plan.dump) else "the state"
        return Advice(line((f"The configured mesh holds {what}", style), "."))
    if current.estimate.verdict == "unknown":
        reason = f": {current.doubt}. --compile asks the compiler."
        return Advice(line(("shardctl cannot tell whether it fits", style), reason))
    verdict = "The configured mesh fits"
    if plan.unverified:
        verdict = "As far as the built-in model goes, the configured mesh has room"
        style = STYLES["unknown"]
    if current.estimate.verdict == "tight":
        verdict = "The configured mesh is tight: it is within the estimate's error of the limit"
    key = plan.launch.framework.batch_key
    batch = current.model.largest_batch(current)
    room = f". The largest {key} with room to spare is {batch:g}." if batch else "."
    if current.estimate.verdict == "tight":
        room += " --compile asks the compiler."
    return Advice(line((verdict, style), room))


def _on_the_best_launch(plan: Plan) -> Advice:
    best, *others = plan.launches
    current = plan.current
    if plan.workload is None and best.compiled:
        sentence = "Of the meshes that fit when compiled, the one with the least traffic:"
        return Advice(line(sentence), arguments(plan, best))
    if plan.workload is None:
        holds_as_little = current.estimate.state <= _NEARLY * best.estimate.state
        is_configured = holds_as_little and current.fits and not plan.errors
        sentence = (
            "No mesh holds clearly less:" if is_configured else "The mesh that holds the least:"
        )
        return Advice(line(sentence), arguments(plan, current if is_configured else best))

    is_as_safe = current.verdict in (best.verdict, "fits") and not plan.errors
    if is_as_safe and not best.is_clearly_faster_than(current):
        return Advice(line("No launch is clearly faster, so keep it:"), arguments(plan, current))
    if current.compiled:
        return _on_the_best_compiled_launch(plan)
    ties = [each for each in others if each.verdict == best.verdict]
    ties = [each for each in ties if not best.is_clearly_faster_than(each)]
    sentence = "The fastest launch"
    if ties:
        sentence = f"{len(ties) + 1} launches tie for the fastest. The simplest"
    if is_as_safe:
        sentence += f" takes {1 - best.seconds / current.seconds:.0%} less time"
    if best.estimate.verdict == "tight":
        sentence += ", which is tight"
    elif best.estimate.verdict == "unknown":
        sentence += ", if it fits"
    return Advice(line(sentence, ":"), arguments(plan, best))


def _on_the_room_to_serve(plan: Plan) -> Advice:
    room = serving.room_of(plan.launches[0])
    free = f"With {serving.KEPT_FREE:.0%} of each device kept free, that mesh"
    if not room.largest_batch:
        return Advice(line(f"{free} has no room for one sequence."))
    sentence = f"{free} holds {plural(room.largest_batch, 'sequence')}"
    if room.context and room.largest_context:
        longest = f"{room.batch:,} of {room.largest_context:,}"
        sentence += f" of {room.context:,} tokens, or {longest}"
    return Advice(line(sentence, "."))


def _on_the_best_compiled_launch(plan: Plan) -> Advice:
    best = plan.launches[0]
    current = plan.current
    if not best.compiled and current.fits:
        sentence = "No faster launch that was compiled fits, so keep it:"
        return Advice(line(sentence), arguments(plan, current))
    if not best.compiled:
        sentence = "No launch that was compiled fits. The next, which was not:"
        return Advice(line(sentence), arguments(plan, best))
    sentence = f"The fastest launch that fits when compiled peaks at {size(best.needed)}"
    if current.fits:
        sentence += f", and takes {1 - best.seconds / current.seconds:.0%} less time"
    return Advice(line(sentence, ":"), arguments(plan, best))


def _when_nothing_fits(plan: Plan) -> Iterator[Advice]:
    """The changes that would fit, the cheapest first."""
    closest = plan.closest
    if closest is None:
        what = "suits the step and divides" if plan.workload else "divides"
        reason = f"because none that JAX can place {what} every array"
        yield Advice(line(f"No mesh can launch this on {plan.topology}, {reason}."))
    else:
        excess = _excess(plan, closest)
        which = f"the closest mesh, {closest.mesh}," if closest.mesh.active else "one device"
        yield Advice(line(f"Nothing fits; {which} is {excess}."))
    if plan.split:
        words = f"{arguments(plan, plan.split)} {split_axes_argument(plan.launch.framework)}"
        yield Advice(line("A launch fits if physical axes may be split:"), words)
        return
    if plan.smaller:
        sentence = "The cheapest change that fits is a smaller batch:"
        yield Advice(line(sentence), arguments(plan, plan.smaller))
    if plan.larger:
        topology = plan.larger.topology
        words = f"{topology_arguments(topology, plan.topology)} {arguments(plan, plan.larger)}"
        yield Advice(
            line(f"The smallest topology that fits is {topology}; in place of yours:"), words
        )
    elif serving.serves(plan.dump) and plan.launch.has_another_kind_of_step:
        advice = "Try a smaller batch or context, narrower weights or cache, or a larger topology."
        yield Advice(line(advice))
    elif plan.launch.has_another_kind_of_step:
        yield Advice(line("Try a larger topology."))
    elif not plan.waste and not plan.smaller and closest:
        advice = "; lower the batch or the sequence length" if plan.workload else ""
        yield Advice(line(f"No larger {plan.topology.chip.name} topology fits either{advice}."))
