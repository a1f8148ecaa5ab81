"""Between a mesh and the arguments that ask for it."""

from shardctl.core.dump import Layout
from shardctl.core.errors import ShardctlError
from shardctl.core.framework import Framework, Launch
from shardctl.core.mesh import Mesh, MeshPlan, Sizes
from shardctl.core.topology import Topology
from shardctl.core.wording import did_you_mean, listed, nearest


def mesh_arguments(launch: Launch, mesh: Mesh) -> str:
    """The arguments that turn this launch's mesh into `mesh`, in the form that the user chose."""
    plan = launch.dump.layout.mesh_plan
    if plan and plan.dcn is None and (plan.is_requested or not plan.ignores_slices):
        return f"--mesh {mesh}"
    return launch_arguments(launch, mesh)


def launch_arguments(launch: Launch, mesh: Mesh) -> str:
    """The arguments for `mesh`, as the framework itself takes them."""
    if launch.dump.layout.mesh_plan is None:
        return f"--mesh {mesh}"
    return launch.framework.mesh_settings(launch.dump.layout, mesh)


def split_axes_argument(framework: Framework) -> str:
    """What to write after a mesh's arguments, where JAX must split physical axes for it."""
    return framework.split_axes_setting or "with allow_split_physical_axes"


def topology_arguments(topology: Topology, before: Topology | None) -> str:
    if topology.chip.platform == "gpu":
        return f"-t {topology.devices}x{topology.chip.name}"
    if topology.slices > 1 or (before and before.slices > 1):
        return f"-t {topology.name} --slices {topology.slices}"
    return f"-t {topology.name}"


def plan_with(layout: Layout, sizes: Sizes, has_fixed_axes: bool) -> MeshPlan:
    """The plan that `--mesh` asks for: in the source's own order, with its other axes at size 1."""
    own: Sizes = {}
    if layout.mesh_plan:
        own = layout.mesh_plan.sizes
    added = [axis for axis in sizes if axis not in own]
    for axis in added:
        if own and _is_typo(axis, layout, own, has_fixed_axes):
            advice = did_you_mean(axis, own, f"its axes are {listed(own, most=20)}")
            raise ShardctlError(f"the model's mesh has no axis {axis!r}", help=advice)
    order = list(own)
    if added:
        order = [*sizes, *own]
    return MeshPlan({axis: sizes.get(axis, 1) for axis in order})


def _is_typo(axis: str, layout: Layout, own: Sizes, has_fixed_axes: bool) -> bool:
    """Whether an axis that the source's mesh lacks is likelier a mistake than a new axis."""
    if any(axis in rule.axes for rule in layout.rules or ()):
        return False
    for path_rule in layout.path_rules:
        if any(axis in axes for axes in path_rule.spec):
            return False
    return has_fixed_axes or bool(nearest(axis, own, cutoff=0.8))
