"""A launch under check, and the search for fixes that all its findings share."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from shardctl.checks.fix import (
    FixSearch,
    apply_fix,
    fix_arguments,
    guessed_moves,
    identity,
    layout_after,
    offered,
    reconfigure,
)
from shardctl.core.arrays import Array
from shardctl.core.diagnostics import Diagnostic, Fix, ShardctlError
from shardctl.core.dump import Dump, Sample
from shardctl.core.framework import Launch
from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes
from shardctl.search import verdict
from shardctl.search.meshes import is_placeable, needs_no_placing, neighbours

if TYPE_CHECKING:
    from shardctl.search.candidates import Candidate
    from shardctl.search.launches import Usage

_MOST_MESHES_TRIED = 12  # for one fault


class CheckContext:
    def __init__(self, launch: Launch, wants_advice: bool = True, must_fit: bool = False) -> None:
        """With `must_fit` the step's memory is estimated, and a fix has to fit too."""
        self.launch = launch
        self.dump = launch.dump
        self.framework = launch.framework
        self.wants_advice = wants_advice
        self.must_fit = must_fit
        self._fitting_fixes: dict[Hashable, Fix | None] = {}
        self._neighbours: dict[tuple[str, ...], list[Mesh]] = {}
        self._search = FixSearch(self._judge, self.moves)
        self._state_bytes: dict[Hashable, int] = {}

    @cached_property
    def sample(self) -> Sample:
        return Sample(self.dump)

    @cached_property
    def activations(self) -> Mapping[str, Array]:
        """Those of the dump, or those by which its step is judged where it has none to show."""
        return self.dump.activations or self.framework.activations(self.dump)

    @cached_property
    def step_faults(self) -> list[Diagnostic]:
        return list(verdict.step_faults(self.launch, self.activations))

    @cached_property
    def usage(self) -> "Usage | None":
        """None where there is only a state."""
        return self._usage(Fix())

    def _usage(self, fix: Fix) -> "Usage | None":
        program = self.dump.program
        if not self.must_fit or not self.framework.has_train_step or program is None:
            return None
        from shardctl.search.launches import usage_of  # `dump` and `show` do without it

        has_batch = program.has_batch or self.framework.batch_key in fix.settings
        try:
            return usage_of(self.launch if fix == Fix() else apply_fix(fix, self.launch), has_batch)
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
        return self.framework.doubts(self.dump)

    @cached_property
    def waste(self) -> list[Diagnostic]:
        return list(self.framework.waste(self.dump))

    def neighbours(self, givers: Sequence[str]) -> list[Mesh]:
        if not self.wants_advice:
            return []
        key = tuple(givers)
        if key not in self._neighbours:
            self._neighbours[key] = list(neighbours(self.launch, givers))
        return self._neighbours[key]

    def state_bytes(self, mesh: Mesh) -> int:
        key = tuple(mesh.sizes.items())
        if key not in self._state_bytes:
            self._state_bytes[key] = self.sample.bytes_per_device(self.sample.on(mesh))
        return self._state_bytes[key]

    def offer(self, fix: Fix) -> str:
        """The arguments to paste. Only those that launch and fit are offered with "use"."""
        arguments = fix_arguments(fix, self.launch)
        if self.framework.has_train_step and self.wants_advice:
            if self.faults(fix):
                return f"{arguments} clears this, but other errors remain"
            roomy = self.extend_to_fit(fix)
            if roomy is None:
                return f"{arguments} clears this, but then the step does not fit"
            fix = roomy
        if fix.topology and self.dump.program and self.dump.program.launcher:
            devices = fix_arguments(Fix(topology=fix.topology), self.launch)
            settings = fix_arguments(fix._replace(topology=None), self.launch)
            return f"launch with {devices}; and use {settings}"
        if fix.topology:  # a second -t is refused
            return f"replace the topology with {fix_arguments(fix, self.launch)}"
        return offered(fix_arguments(fix, self.launch), self.dump)

    def extend_to_fit(self, fix: Fix, may_grow: bool = False) -> Fix | None:
        """A fix that launches, with whatever else it takes to fit."""
        key = (identity(fix), may_grow)
        if key not in self._fitting_fixes:
            usage = self._usage(fix)
            roomy: Fix | None = fix
            if usage and _is_short_of_room(usage.candidate):
                roomy = self.shrink_to_fit(fix, usage.candidate, may_grow)
            self._fitting_fixes[key] = roomy
        return self._fitting_fixes[key]

    def candidate_after(self, fix: Fix) -> "Candidate | None":
        usage = self._usage(fix)
        return usage.candidate if usage else None

    def shrink_to_fit(self, fix: Fix, candidate: "Candidate", may_grow: bool) -> Fix | None:
        from shardctl.search.launches import launch_that_fits

        found = launch_that_fits(candidate, may_grow)
        if found is None:
            return None
        fix = fix.then(Fix(found.settings))
        if found.topology != candidate.topology:
            return fix._replace(topology=found.topology, mesh=found.mesh)
        return fix if found.mesh == candidate.mesh else fix._replace(mesh=found.mesh)

    def faults(self, fix: Fix) -> list[Diagnostic]:
        """All that would stop the launch once it is changed so."""
        return self._search.faults(fix)

    def _judge(self, fix: Fix) -> list[Diagnostic]:
        if fix.changes_specs:
            launch = apply_fix(fix, self.launch)
            sample = Sample(launch.dump._replace(mesh=self.dump.mesh))
        else:
            launch = reconfigure(fix, self.launch)
            sample = self.sample
        dump, framework = launch
        faults = verdict.state_faults(launch, sample)
        if framework.has_train_step:
            activations = framework.activations(dump)
            faults += verdict.step_faults(launch, activations)
            faults += verdict.repeated_axes(launch, [*sample.arrays, *activations.values()])
            if not faults and fix != Fix():
                added = framework.doubts(dump) - self._doubts
                faults += [
                    Diagnostic("it is unverified", code="unverified", cause=cause)
                    for cause in added
                ]
        return faults

    def move_to_mesh(self, mesh: Mesh, fix: Fix | None = None) -> Fix:
        """With physical axes split too, where JAX could not place the mesh otherwise."""
        fix = (fix or Fix())._replace(mesh=mesh)
        topology = fix.topology or self.dump.topology
        layout = layout_after(fix, self.dump.layout)
        if needs_no_placing(self.framework, layout, mesh) or is_placeable(topology, mesh):
            return fix
        return fix._replace(splits_physical_axes=True)

    def mesh_fixes(self, meshes: Iterable[Mesh]) -> list[Fix]:
        """The fixes that move to one of these meshes, and need no physical axis split for it."""
        fixes = [self.move_to_mesh(mesh) for mesh in meshes]
        return [fix for fix in fixes if not fix.splits_physical_axes]

    def first_that_launches(self, fixes: Sequence[Fix]) -> Fix | None:
        """The first that launches, or else the first that more changes can make launch."""
        for fix in fixes:
            if not self.faults(fix):
                return fix
        if not self.framework.has_train_step:
            return None
        for fix in fixes[:_MOST_MESHES_TRIED]:
            completed = self.completed(fix)
            if completed and completed.mesh == fix.mesh:
                return completed
        return None

    def first_that_clears(
        self, fixes: Iterable[Fix], is_cleared: Callable[[Dump], bool]
    ) -> Fix | None:
        """The first that launches and fits, and after which `is_cleared` holds.

        Making a step fit can change its mesh again, so that is tested last. `offer` then spells
        the fix as it is.
        """
        for fix in islice(fixes, _MOST_MESHES_TRIED):
            launching = self.completed(fix)
            fitting = None if launching is None else self.extend_to_fit(launching)
            if fitting is not None and is_cleared(apply_fix(fitting, self.launch).dump):
                return fitting
        return None

    def completed(self, fix: Fix) -> Fix | None:
        """The fix, with whatever else it takes to launch. A bare state has nothing else to try."""
        if not self.framework.has_train_step and self.faults(fix):
            return None
        return self._search.complete(fix)

    def solutions(self, fault: Diagnostic) -> Iterator[Fix]:
        """Changes that clear this fault, each with whatever else it takes to launch."""
        if not self.wants_advice:
            return
        if self.framework.has_train_step:
            yield from self._search.solutions(fault, Fix())
        else:
            yield from (move for move in self.moves(fault, Fix()) if not self.faults(move))

    def moves(self, fault: Diagnostic, fix: Fix) -> Iterator[Fix]:
        """Each single change that might clear the fault."""
        if fault.cause == verdict.UNPLACEABLE:
            yield fix._replace(splits_physical_axes=True)
            return
        yield from guessed_moves(fault, fix)
        for mesh in self._other_meshes(fault, reconfigure(fix, self.launch)):
            yield self.move_to_mesh(mesh, fix)

    def _other_meshes(self, fault: Diagnostic, launch: Launch) -> Iterator[Mesh]:
        dump = launch.dump
        meshes = []
        wanted = [axis for axis in fault.axes_to_grow if axis in dump.mesh.sizes]
        if wanted:
            givers = fault.axes_to_shrink or dump.mesh.splitting(["fsdp", "data"])
            meshes += list(neighbours(launch, givers, wanted))[:_MOST_MESHES_TRIED]
        meshes += list(neighbours(launch, fault.axes_to_shrink))[:_MOST_MESHES_TRIED]
        if not meshes or dump.topology is None:
            return
        memory = dump.topology.chip.memory
        fitted = self.state_bytes(self.dump.mesh) <= memory
        for mesh in meshes:
            if not fitted or self.state_bytes(mesh) <= memory:
                yield mesh


def _is_short_of_room(candidate: "Candidate") -> bool:
    return candidate.is_over or not (candidate.fits or candidate.is_settled)
