"""What each kind of MODEL is given, and what it hands back."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from shardctl.core.arrays import Array
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump, Layout
from shardctl.core.framework import Framework, Launch, SetUpPeak
from shardctl.core.mesh import Mesh, spell_sizes
from shardctl.core.request import Request
from shardctl.io.documents import Table
from shardctl.maxtext.framework import LAYOUT, MaxText

TracedState = Callable[[list[Array]], list[Array]]  # the slots, given the trained parameters


class Given(NamedTuple):
    request: Request
    rules: Layout  # what `--rules` read
    documents: list[Table]  # the file that MODEL names, or those of its folder


class Placing(Enum):
    NEEDED = auto()
    IF_ASKED = auto()  # it has a mesh of its own, which stays unless -t or --mesh is given
    DONE = auto()  # the source has followed -t and --mesh itself


def _no_notes(dump: Dump) -> list[Diagnostic]:
    return []


class Found(NamedTuple):
    """A source's arrays, and which options are still to be applied to them."""

    dump: Dump
    placing: Placing
    framework: Framework | None = None  # by default, the one that the dump's layout names
    took_logical_rules: bool = False
    took_mesh: bool = False
    took_optimizer: bool = False
    optimizer_state: TracedState | None = None  # of `--optimizer`, if the source traced it too
    slices: int | None = None  # in place of `--slices`
    notes_once_placed: Callable[[Dump], list[Diagnostic]] = _no_notes


class OwnCode(Framework):
    """The user's function, which can be called again: to compile its step, or on another mesh."""

    def __init__(
        self, request: Request, returns_step: bool, takes_mesh: bool, set_up: Sequence[SetUpPeak]
    ) -> None:
        self.request = request
        self.set_up = set_up
        if request.script is not None:
            self.mesh_option = "the mesh"
        self.takes_mesh = takes_mesh
        # These options change the state, and the step's own code knows nothing of them.
        is_as_written = not (request.optimizer or request.accumulate)
        self.can_trace = returns_step and is_as_written and request.topology is not None

    def spell_mesh(self, mesh: Mesh) -> str:
        """The code may name any axis of the mesh that it is given."""
        return spell_sizes(mesh.sizes)


class _OtherFramework(Framework):
    """One of which only the name is known."""

    has_fixed_axes = True


def launch_of(dump: Dump) -> Launch:
    """Pair a dump that has no config with the framework that it names."""
    if dump.layout.framework == LAYOUT.framework:
        return Launch(dump, MaxText())
    if dump.layout.framework:
        return Launch(dump, _OtherFramework())
    return Launch(dump)
