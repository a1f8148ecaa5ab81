"""A dump under check, and the search for fixes that all its findings share."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from shardctl.analysis import verdict
from shardctl.analysis.fix import Fix
from shardctl.analysis.meshes import is_placeable, needs_no_placing, neighbours
from shardctl.analysis.sample import Sample
from shardctl.core.arrays import Array
from shardctl.core.dump import Dump
from shardctl.core.errors import ShardctlError
from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes
from shardctl.core.step import Fault

if TYPE_CHECKING:
    from shardctl.analysis.search.candidates import Candidate
    from shardctl.analysis.search.room import Usage

_MOST_FAULTS_FIXED = 6  # by one fix
_MOST_MESHES_TRIED = 12  # for one fault
_MOST_VERDICTS = 250  # for one dump; each takes about a millisecond


class Subject:
    def __init__(self, dump: Dump, wants_advice: bool = True, must_fit: bool = False) -> None:
        """With `must_fit` the step's memory is estimated, and a fix has to fit too."""
        self.dump = dump
        self.wants_advice = wants_advice
        self.must_fit = must_fit
        self._with_room: dict[Hashable, Fix | None] = {}
        self._neighbours: dict[tuple[str, ...], list[Mesh]] = {}
        self._verdicts: dict[Hashable, list[Fault]] = {}
        self._state_bytes: dict[Hashable, int] = {}
        self._dead_ends: set[Hashable] = set()

    @cached_property
    def sample(self) -> Sample:
        return Sample(self.dump)

    @cached_property
    def activations(self) -> Mapping[str, Array]:
        """Those of the dump, or those by which its step is judged where it has none to show."""
        return self.dump.activations or verdict.activations_of(self.dump)

    @cached_property
    def step_faults(self) -> list[Fault]:
        return list(verdict.step_faults(self.dump, self.activations))

    @cached_property
    def usage(self) -> "Usage | None":
        """None where there is only a state."""
        return self._usage(Fix())

    def _usage(self, fix: Fix) -> "Usage | None":
        program = self.dump.program
        if not self.must_fit or self.dump.step is None or program is None:
            return None
        from shardctl.analysis.search.room import usage_of  # `dump` and `show` do without it

        has_batch = program.has_batch or self.dump.layout.habits.batch_key in (fix.settings or ())
        try:
            return usage_of(self.dump if fix == Fix() else fix.applied(self.dump), has_batch)
        except ShardctlError:
            if not self.faults(fix):
                raise
            return None  # a value is at fault, which has a finding of its own

    @cached_property
    def uneven_state(self) -> Collection[tuple[int, Axes]]:
        return self.sample.uneven(self.dump.mesh)

    @cached_property
    def _doubts(self) -> set[str]:
        """Those that the launch came with. A fix may add none."""
        return self.dump.step.doubts(self.dump) if self.dump.step else set()

    @cached_property
    def waste(self) -> list[Fault]:
        return list(self.dump.step.waste(self.dump)) if self.dump.step else []

    def neighbours(self, givers: Sequence[str]) -> list[Mesh]:
        if not self.wants_advice:
            return []
        key = tuple(givers)
        if key not in self._neighbours:
            self._neighbours[key] = list(neighbours(self.dump, givers))
        return self._neighbours[key]

    def state_bytes(self, mesh: Mesh) -> int:
        key = tuple(mesh.sizes.items())
        if key not in self._state_bytes:
            self._state_bytes[key] = self.sample.bytes_per_device(self.sample.on(mesh))
        return self._state_bytes[key]

    def offer(self, fix: Fix) -> str:
        """The arguments to paste. Only those that launch and fit are offered with "use"."""
        arguments = fix.arguments(self.dump)
        if self.dump.step and self.wants_advice:
            if self.faults(fix):
                return f"{arguments} clears this, but other errors remain"
            roomy = self.with_room(fix)
            if roomy is None:
                return f"{arguments} clears this, but then the step does not fit"
            fix = roomy
        if fix.topology:  # a second -t is refused
            return f"replace the topology with {fix.arguments(self.dump)}"
        return f"use {fix.arguments(self.dump)}"

    def with_room(self, fix: Fix, may_grow: bool = False) -> Fix | None:
        """A fix that launches, with whatever else it takes to fit."""
        key = (_identity(fix), may_grow)
        if key not in self._with_room:
            usage = self._usage(fix)
            roomy: Fix | None = fix
            if usage and _is_short_of_room(usage.launch):
                roomy = self.making_room(fix, usage.launch, may_grow)
            self._with_room[key] = roomy
        return self._with_room[key]

    def launch_after(self, fix: Fix) -> "Candidate | None":
        usage = self._usage(fix)
        return usage.launch if usage else None

    def making_room(self, fix: Fix, launch: "Candidate", may_grow: bool) -> Fix | None:
        from shardctl.analysis.search.room import launch_that_fits

        found = launch_that_fits(launch, may_grow)
        if found is None:
            return None
        fix = fix._replace(settings={**(fix.settings or {}), **found.settings})
        if found.topology != launch.topology:
            return fix._replace(topology=found.topology, mesh=found.mesh)
        return fix if found.mesh == launch.mesh else fix._replace(mesh=found.mesh)

    def faults(self, fix: Fix) -> list[Fault]:
        """All that would stop the launch once it is changed so."""
        key = _identity(fix)
        if key not in self._verdicts:
            self._verdicts[key] = self._judge(fix)
        return self._verdicts[key]

    def _judge(self, fix: Fix) -> list[Fault]:
        if fix.changes_specs(self.dump):
            dump = fix.applied(self.dump)
            sample = Sample(dump._replace(mesh=self.dump.mesh))
        else:
            dump = fix.surroundings(self.dump)
            sample = self.sample
        faults = verdict.state_faults(dump, sample)
        if dump.step:
            activations = dump.step.activations(dump)
            faults += verdict.step_faults(dump, activations)
            faults += verdict.repeated_axes(dump, [*sample.arrays, *activations.values()])
            if not faults and fix != Fix():
                added = dump.step.doubts(dump) - self._doubts
                faults += [Fault("unverified", cause, "it is unverified") for cause in added]
        return faults

    def on_mesh(self, mesh: Mesh, fix: Fix | None = None) -> Fix:
        """With physical axes split too, where JAX could not place the mesh otherwise."""
        fix = (fix or Fix())._replace(mesh=mesh)
        topology = fix.topology or self.dump.topology
        if needs_no_placing(fix.layout or self.dump.layout, mesh) or is_placeable(topology, mesh):
            return fix
        return fix.splitting_physical_axes(self.dump)

    def placeable(self, meshes: Iterable[Mesh]) -> list[Fix]:
        """The fixes that move to one of these meshes, and need no physical axis split for it."""
        fixes = [self.on_mesh(mesh) for mesh in meshes]
        return [fix for fix in fixes if fix.layout is None]

    def best_of(self, fixes: Sequence[Fix]) -> Fix | None:
        """The first that launches, or else the first that more changes can make launch."""
        for fix in fixes:
            if not self.faults(fix):
                return fix
        if self.dump.step is None:
            return None
        for fix in fixes[:_MOST_MESHES_TRIED]:
            completed = self.completed(fix)
            if completed and completed.mesh == fix.mesh:
                return completed
        return None

    def completed(self, fix: Fix, solved: frozenset[str] = frozenset()) -> Fix | None:
        """The fix, with whatever else it takes to launch. No `solved` cause may come back."""
        faults = self.faults(fix)
        if not faults:
            return fix
        if self.dump.step is None or len(solved) >= _MOST_FAULTS_FIXED:
            return None
        key = _identity(fix)
        if key in self._dead_ends:  # many orders of the same changes lead here
            return None
        solution = next(self._solutions(faults[0], fix, solved), None)
        if solution is None:
            self._dead_ends.add(key)
        return solution

    def solutions(self, fault: Fault) -> Iterator[Fix]:
        """Changes that clear this fault, each with whatever else it takes to launch."""
        if self.wants_advice:
            yield from self._solutions(fault, Fix(), frozenset())

    def _solutions(self, fault: Fault, fix: Fix, solved: frozenset[str]) -> Iterator[Fix]:
        solved |= {fault.cause}
        before = {each.cause for each in self.faults(fix)}
        with_side_effects = []
        for move in self.moves(fault, fix):
            if len(self._verdicts) > _MOST_VERDICTS and _identity(move) not in self._verdicts:
                return
            after = {each.cause for each in self.faults(move)}
            if after & solved:
                continue
            if after - before:  # it brings other faults about, so it is the last resort
                with_side_effects.append(move)
                continue
            completed = self.completed(move, solved)
            if completed:
                yield completed
        for move in with_side_effects:
            completed = self.completed(move, solved)
            if completed:
                yield completed

    def moves(self, fault: Fault, fix: Fix) -> Iterator[Fix]:
        """Each single change that might clear the fault."""
        if fault.cause == verdict.UNPLACEABLE:
            yield fix.splitting_physical_axes(self.dump)
            return
        for remedy in fault.remedies:
            yield fix.with_remedy(remedy, self.dump)
        for mesh in self._other_meshes(fault, fix.surroundings(self.dump)):
            yield self.on_mesh(mesh, fix)

    def _other_meshes(self, fault: Fault, dump: Dump) -> Iterator[Mesh]:
        meshes = []
        wanted = [axis for axis in fault.wanted_axes if axis in dump.mesh.sizes]
        if wanted:
            givers = fault.axes or dump.mesh.splitting(["fsdp", "data"])
            meshes += list(neighbours(dump, givers, wanted))[:_MOST_MESHES_TRIED]
        meshes += list(neighbours(dump, fault.axes))[:_MOST_MESHES_TRIED]
        if not meshes or dump.topology is None:
            return
        memory = dump.topology.chip.memory
        fitted = self.state_bytes(self.dump.mesh) <= memory
        for mesh in meshes:
            if not fitted or self.state_bytes(mesh) <= memory:
                yield mesh


def _is_short_of_room(launch: "Candidate") -> bool:
    return launch.is_over or not (launch.fits or launch.is_settled)


def _identity(fix: Fix) -> Hashable:
    """A fix holds dictionaries, so it cannot be a key itself."""
    mesh = None
    if fix.mesh:
        across = fix.mesh.across_slices or {}
        mesh = (tuple(fix.mesh.sizes.items()), tuple(across.items()))
    layout = fix.layout._replace(mesh_plan=None) if fix.layout else None
    return mesh, fix.topology, layout, repr(fix.arrays), repr(fix.settings)
