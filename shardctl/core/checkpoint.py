"""What a checkpoint holds, and how a launch would load one."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from shardctl.core.arrays import Array, Shape
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.errors import ShardctlError
from shardctl.core.origin import Origin
from shardctl.core.rules import Spec

if TYPE_CHECKING:
    from shardctl.core.dump import Dump

Keys = tuple[str, ...]
Format = Literal["Orbax", "safetensors", "AXLearn"]
Level = Literal["run", "root", "step", "item"]  # of the folder that was named


class NoCheckpoint(ShardctlError):
    """The path can be read, but what is there is unfinished, damaged or something else."""


class Stored(NamedTuple):
    keys: Keys
    shape: Shape
    dtype: str
    spec: Spec | None = None


class Checkpoint(NamedTuple):
    format: Format
    level: Level
    location: str  # of the step, or of the item or file where that was named
    arrays: Sequence[Stored]  # where there are several items, the first key is the item's name
    items: Sequence[str] = ()  # the names of those that hold arrays
    mesh: Mapping[str, int] = {}
    lists: Mapping[Keys, int] = {}  # the containers that are lists, with their lengths
    empty: frozenset[Keys] = frozenset()  # the containers with nothing in them
    custom: Mapping[str, object] = {}  # what the program that saved it noted
    read_step: Callable[[], int | None] = lambda: None  # the one value that is ever read
    steps: int = 0  # how many finished ones its root has


class Wish(NamedTuple):
    """A checkpoint that a launch may load."""

    path: str
    origin: Origin | None
    is_whole_state: bool
    is_its_own: bool = False  # the run saves here, so it is loaded only if there is one
    refusal: Diagnostic | None = None  # the loader's, of the path itself


Stretch = Literal["right", "repeats", "refused"]


def _never_stretches(wanted: Array, stored: Array) -> Stretch:
    return "refused"


class Pairing(NamedTuple):
    """The arrays that a loader asks for and those that it finds, under the paths of a dump."""

    wanted: Mapping[str, Array] = {}
    offered: Mapping[str, Array] = {}
    optional: frozenset[str] = frozenset()  # where it is absent, it keeps its initial value
    refuses_others: bool = False  # otherwise what is not asked for is dropped
    stretch: Callable[[Array, Array], Stretch] = _never_stretches  # of another shape
    problems: Sequence[Diagnostic] = ()  # the loader's own
    remarks: Sequence[str] = ()


class Cause(NamedTuple):
    """One reason for many arrays that do not pair up."""

    kind: Literal["stacked", "unstacked", "layers", "order", "size", "missing", "extra"]
    message: str
    paths: tuple[str, ...]
    name: str = ""  # of the dimension whose size differs
    stored: int = 0  # its size in the checkpoint, or where the layers stand there


class Loader(Protocol):
    """A framework's way to restore."""

    def wishes(self, given: str | None) -> list[Wish]:
        """In its order of precedence. `given` is the path of `--restore`."""

    def pair(self, dump: "Dump", wish: Wish, checkpoint: Checkpoint) -> Pairing:
        """What it would make of this checkpoint."""

    def guess(self, cause: Cause) -> Mapping[str, str]:
        """Settings that may make the launch agree with the checkpoint in this."""

    def models_like(self, pairing: Pairing) -> list[Mapping[str, str]]:
        """Settings that name another model, whose checkpoint this may be."""

    def changed(self, settings: Mapping[str, str]) -> "Dump | None":
        """The same launch with other settings, if it can be built."""
