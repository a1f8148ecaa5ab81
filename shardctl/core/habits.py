"""How a framework differs from plain JAX. A source supplies this record, and the rest reads it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from shardctl.core.arrays import Array, Shape
from shardctl.core.errors import ShardctlError
from shardctl.core.mesh import Mesh
from shardctl.core.optimizers import is_two_dimensional
from shardctl.core.rules import Rule, Spec

if TYPE_CHECKING:
    from shardctl.core.dump import Layout


def _as_it_is(spec: Spec, shard: Shape, mesh: Mesh) -> Spec:
    return spec


def _refuses_nothing(layout: "Layout", mesh: Mesh, built_on: Mesh | None) -> None:
    return None


def _ships_nothing(model: str) -> bool:
    return False


def _never(layout: "Layout", mesh: Mesh) -> bool:
    return False


class Habits(NamedTuple):
    """The defaults are those of plain JAX."""

    name: str | None = None  # as a dump stores it
    title: str = "JAX"

    # Specs
    drops_unknown_axes: bool = False
    needs_rules: bool = False  # its specs hold for one mesh only, so another needs the rules
    zero1_spec: Callable[[Spec, Shape, Mesh], Spec] = _as_it_is  # given a slot's spec and shard
    is_muon_matrix: Callable[[Array], bool] = is_two_dimensional
    # Whether a model of this name is its own, whose logical names are not the user's to change.
    ships_model: Callable[[str], bool] = _ships_nothing
    expert_names: frozenset[str] = frozenset()  # a model with none of these needs no expert axis

    # Meshes
    sequence_axes: tuple[str, ...] = ()  # for devices that share a sequence, and split its length
    has_fixed_axes: bool = False  # its code names the mesh axes, so no other can be added
    places_mesh_itself: Callable[["Layout", Mesh], bool] = _never
    # Why it will not take a mesh, given the one that the arrays were built on.
    refusal: Callable[["Layout", Mesh, Mesh | None], ShardctlError | None] = _refuses_nothing

    # How a fix is spelt. None or empty where it has no setting for that.
    mesh_settings: Callable[["Layout", Mesh], str] | None = None
    rules_setting: Callable[[Sequence[Rule]], str] | None = None  # for a dump without its config
    split_axes_setting: str = ""
    batch_key: str = "the batch size"
    remat_key: str = "the remat policy"
