"""What an array comes to in a table that has a column for each mesh axis."""

from typing import NamedTuple

from shardctl.core.arrays import Array
from shardctl.core.mesh import Mesh
from shardctl.report import notation
from shardctl.report.spans import TIE, Line, dim, joined, line

COPIED = "·"

_STACK = "layers"  # how the name of a scanned dimension ends
_SAID_BY_THE_TABLE = ("activation_", "cache_")


class Stacked(NamedTuple):
    name: str  # with the number of layers after the folder that stacks them
    shape: Line  # of one layer


def shown_axes(mesh: Mesh, size_one: bool) -> dict[str, int]:
    if size_one:
        return dict(mesh.sizes)
    return mesh.active


def heading(axis: str, mesh: Mesh) -> Line:
    return [notation.axis(axis, f"{axis}={mesh.sizes[axis]}")]


def split_by(array: Array, axis: str) -> str:
    """The dimension that this axis splits, or nothing where the array is copied along it."""
    if array.spec is None:
        return "?"
    names = []
    for index, axes in enumerate(array.spec):
        if axis in axes:
            names.append(_dimension_name(array, index))
    return "+".join(names)


def _dimension_name(array: Array, index: int) -> str:
    name = array.name_of(index)
    for prefix in _SAID_BY_THE_TABLE:
        name = name.removeprefix(prefix)
    return name or f"dim{TIE}{index}"


def cell(axis: str, dimension: str) -> Line:
    if not dimension:
        return [dim(COPIED)]
    return [notation.axis(axis, dimension)]


def shape(array: Array, mesh: Mesh, without: frozenset[int] = frozenset()) -> Line:
    """Each size has the colour of the first axis that splits it."""
    if not array.shape:
        return [dim(notation.shape(array.shape))]
    sizes = []
    for index, length in enumerate(array.shape):
        if index in without:
            continue
        axes = _splitting(array, index, mesh)
        if axes:
            sizes.append([notation.axis(axes[0], str(length))])
        else:
            sizes.append(line(str(length)))
    return joined(dim("×"), sizes) or [dim("scalar")]


def _splitting(array: Array, index: int, mesh: Mesh) -> tuple[str, ...]:
    if array.spec is None or index >= len(array.spec):
        return ()
    return mesh.splitting(array.spec[index])


def stacked(name: str, array: Array, mesh: Mesh) -> Stacked:
    """A scan's dimension moves from the shape to its folder, unless an axis splits it."""
    if len(array.logical or ()) != len(array.shape or ()):  # then names may be out of place
        return Stacked(name, shape(array, mesh))
    *folders, leaf = name.split("/")
    moved = set()
    for index, length in enumerate(array.shape or ()):
        dimension = array.name_of(index)
        is_a_stack = dimension.endswith(_STACK) and dimension in folders
        if is_a_stack and not _splitting(array, index, mesh):
            folders[folders.index(dimension)] = f"{dimension}{TIE}×{length}"
            moved.add(index)
    return Stacked("/".join([*folders, leaf]), shape(array, mesh, frozenset(moved)))
