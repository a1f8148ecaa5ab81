"""Everything that differs between releases of JAX (0.4.21 and later) and Flax."""

import contextlib
import functools
import importlib
import inspect
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .errors import Refusal
from .protocol import Sizes, Spec

VERSION = tuple(int(part) for part in re.findall(r"\d+", jax.__version__)[:3])

# From here on, with the check on, autodiff itself sums the gradient of a replicated value over
# the devices.
SUMS_GRADIENTS = VERSION >= (0, 6, 0)

# Their compiler numbers the stack frames anew, and still prints the old table of them.
MISPLACES_LINES = (0, 8, 2) <= VERSION < (0, 9, 0)

if hasattr(jax, "shard_map"):
    CHECK_KEYWORD = "check_vma"
    _SHARD_MAP_MODULE = "jax._src.shard_map"
else:
    CHECK_KEYWORD = "check_rep"
    _SHARD_MAP_MODULE = "jax.experimental.shard_map"

_PLATFORM_OPTIONS = ("jax_platforms", "jax_platform_name", "jax_num_cpu_devices")

# The metadata keys under which NNX has kept a variable's axis names, the newest first.
NAME_KEYS = ("out_sharding", "sharding_names", "sharding")


# Devices and meshes


def keep_to_the_cpu() -> None:
    """Fixes the platform and its device count before the user's code can ask for others."""
    jax.devices()
    update = jax.config.update

    def update_all_but_the_platform(name: str, value: Any) -> None:
        if name not in _PLATFORM_OPTIONS:
            update(name, value)

    def do_nothing(*arguments: Any, **options: Any) -> None:
        pass

    jax.config.update = update_all_but_the_platform
    jax.distributed.initialize = do_nothing


def cpu_devices() -> list[Any]:
    """`jax.devices` may have been made to give the target's."""
    return list(importlib.import_module("jax._src.xla_bridge").devices())


def make_mesh(sizes: Mapping[str, int], explicit: bool = False) -> Any:
    """A mesh of CPU devices.

    They are slow to make in their thousands. Tracing never tells them apart, so they are repeated.
    """
    shape = tuple(sizes.values())
    devices: Any = np.resize(np.array(cpu_devices()), math.prod(shape)).reshape(shape)
    return mesh_of(devices, sizes, explicit)


def mesh_of(devices: Any, axes: Iterable[str], explicit: bool = False) -> Any:
    if not explicit:
        return jax.sharding.Mesh(devices, tuple(axes))
    if VERSION < (0, 6, 0):
        raise Refusal(f"JAX {jax.__version__} has no Explicit axes", "leave --explicit out")
    axis_types = (jax.sharding.AxisType.Explicit,) * devices.ndim
    return jax.sharding.Mesh(devices, tuple(axes), axis_types=axis_types)


@contextlib.contextmanager
def mesh_in_force(mesh: Any) -> Iterator[None]:
    """In here a bare PartitionSpec, or a shard_map with no mesh, means this mesh.

    Much code still looks for the older `with mesh:`, and skips its constraints without it.
    """
    with contextlib.ExitStack() as stack:
        if not hasattr(jax, "set_mesh"):
            stack.enter_context(mesh)
        else:
            if hasattr(mesh, "__enter__") and mesh.are_all_axes_auto:
                stack.enter_context(mesh)
            stack.enter_context(jax.sharding.use_abstract_mesh(mesh.abstract_mesh))
        yield


def mesh_set(mesh: Any) -> Any:
    """A context as a launch has it, in which eager operations run on this mesh too."""
    if hasattr(jax, "set_mesh"):
        return jax.set_mesh(mesh)
    return mesh


def has_a_mesh_in_force() -> bool:
    return hasattr(jax, "set_mesh") and not jax.sharding.get_abstract_mesh().empty


def concrete_mesh() -> Any:
    """The one that `jax.set_mesh` has put in force, or None."""
    mesh = importlib.import_module("jax._src.mesh").get_concrete_mesh()
    return mesh if mesh is not None and mesh.axis_names else None


def with_devices(mesh: Any, devices: Any) -> Any:
    if VERSION < (0, 6, 0):
        return jax.sharding.Mesh(devices, mesh.axis_names)
    return jax.sharding.Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)


def is_all_explicit(mesh: Any) -> bool:
    return VERSION >= (0, 6, 0) and set(mesh.axis_types) == {jax.sharding.AxisType.Explicit}


def sizes_of(mesh: Any) -> Sizes:
    return {axis: int(size) for axis, size in mesh.shape.items()}


# Specs and paths


def axis_names(entry: Any) -> list[str]:
    """One dimension of a spec, however deeply it is nested, as a flat list."""
    if isinstance(entry, str):
        return [entry]
    if not isinstance(entry, tuple | list):  # None, or UNCONSTRAINED
        return []
    names = []
    for inner in entry:
        names.extend(axis_names(inner))
    return names


def spec_entries(spec: Any) -> Spec:
    """A PartitionSpec, or a tuple of names, as one flat list per dimension."""
    if isinstance(spec, str):
        return [[spec]]
    return [axis_names(entry) for entry in partitions(spec)]


def partitions(spec: Any) -> Any:
    return getattr(spec, "partitions", spec)


def key_name(key: Any) -> str:
    """One step of a pytree path: a dictionary's key, an attribute's name or an index."""
    for attribute in ("key", "name", "idx"):
        if hasattr(key, attribute):
            return str(getattr(key, attribute))
    return str(key)


def path_of(keys: Iterable[Any]) -> tuple[str, ...]:
    return tuple(key_name(key) for key in keys)


# Flax


def flax_module(name: str) -> Any:
    """`linen` or `nnx`, if the user's code has loaded it; else None."""
    return sys.modules.get(f"flax.{name}")


def is_variable(node: Any) -> bool:
    """Whether this is an NNX variable, or the state of one."""
    nnx = flax_module("nnx")
    if nnx is None:
        return False
    # Through vars(): once VariableState became an alias, looking it up began to warn.
    variable_state = vars(nnx).get("VariableState", nnx.Variable)
    return isinstance(node, (nnx.Variable, variable_state))


def variable_kind(variable: Any) -> Any:
    """Its class, such as nnx.Param."""
    if isinstance(variable, flax_module("nnx").Variable):
        return type(variable)
    return variable.type


def is_parameter(variable: Any) -> bool:
    return issubclass(variable_kind(variable), flax_module("nnx").Param)


def variable_value(variable: Any) -> Any:
    # Asked of the class, since a variable passes unknown attributes on to its value.
    if hasattr(type(variable), "get_value"):
        return variable.get_value()
    return variable.value


@functools.cache
def name_key() -> str:
    """The one metadata key that this Flax reads a variable's axis names from."""
    metadata = flax_module("nnx").Variable(0, sharding=(None,)).get_metadata()
    return next(key for key in NAME_KEYS if key in metadata)


# Jaxprs


class ShardMapAxes(NamedTuple):
    inputs: list[set[str]]  # the axes that split each input
    outputs: list[set[str]]  # the axes that each output is declared to be split over
    manual: set[str]


class ScanCounts(NamedTuple):
    """A scan's inputs are its constants, then its carry, then what it scans over."""

    constants: int
    carry: int


def open_jaxpr(value: Any) -> Any:
    """The jaxpr in a value that is one, open or closed; else None."""
    inner = getattr(value, "jaxpr", value)
    if hasattr(inner, "eqns"):
        return inner
    return None


def is_literal(atom: Any) -> bool:
    return hasattr(atom, "val")


def shard_map_axes(equation: Any) -> ShardMapAxes:
    params = equation.params
    if "in_names" in params:  # older releases map a dimension's index to its axes
        inputs = [_all_axes(names.values()) for names in params["in_names"]]
        outputs = [_all_axes(names.values()) for names in params["out_names"]]
    else:
        inputs = [_all_axes(spec_entries(spec)) for spec in params["in_specs"]]
        outputs = [_all_axes(spec_entries(spec)) for spec in params["out_specs"]]

    if "newly_manual_axes" in params:
        manual = set(params["newly_manual_axes"])
    elif "manual_axes" in params:
        manual = set(params["manual_axes"])
    else:
        manual = set(params["mesh"].axis_names) - set(params.get("auto", ()))
    return ShardMapAxes(inputs=inputs, outputs=outputs, manual=manual)


def _all_axes(dimensions: Iterable[Iterable[str]]) -> set[str]:
    found: set[str] = set()
    for axes in dimensions:
        found.update(axes)
    return found


def scan_counts(equation: Any) -> ScanCounts:
    params = equation.params
    if "num_consts" in params:
        return ScanCounts(constants=params["num_consts"], carry=params["num_carry"])
    constants, carry, _scanned = params["ft_in"].unpack()
    return ScanCounts(constants=len(constants), carry=len(carry))


def transforms(equation: Any) -> list[str]:
    """Those that made this equation, such as vmap and transpose, the outermost first."""
    stack = equation.source_info.name_stack.stack
    return [entry.name for entry in stack if type(entry).__name__ == "Transform"]


def is_backward(equation: Any) -> bool:
    """Whether autodiff made this equation for the backward pass."""
    return "transpose" in transforms(equation)


def frames(equation: Any) -> Sequence[Any]:
    """Innermost first; each has `file_name`, `line_num` and `function_name`."""
    traceback = equation.source_info.traceback
    if not traceback:
        return ()
    stack: Sequence[Any] = traceback.frames
    return stack


@contextlib.contextmanager
def replication_check_off() -> Iterator[None]:
    """Every shard_map that is made in here has its check off. JAX has no public switch for that."""
    module: Any = importlib.import_module(_SHARD_MAP_MODULE)
    original = module._shard_map

    def unchecked(*arguments: Any, **options: Any) -> Any:
        bound = inspect.signature(original).bind(*arguments, **options)
        bound.arguments[CHECK_KEYWORD] = False
        return original(*bound.args, **bound.kwargs)

    jax.clear_caches()  # or what was traced with the check on would be used again
    module._shard_map = unchecked
    try:
        yield
    finally:
        module._shard_map = original
