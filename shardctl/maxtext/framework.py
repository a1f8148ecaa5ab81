"""How MaxText differs from plain JAX."""

from collections.abc import Sequence

from shardctl.core.arrays import Array
from shardctl.core.diagnostics import ShardctlError
from shardctl.core.dump import Layout
from shardctl.core.framework import Framework
from shardctl.core.mesh import FILL, Mesh, MeshPlan
from shardctl.core.rules import Rule
from shardctl.core.wording import listed
from shardctl.maxtext import presets
from shardctl.maxtext.keys import parallelism_key

LAYOUT = Layout(framework="maxtext", drops_unknown_axes=True)  # what all of its layouts start from

# MaxText builds other arrays when one of these changes, so no dump can follow it there.
_STRUCTURAL_AXES = ("stage", "context_autoregressive")
_RINGS = {"hybrid_ring_64x4": [4, 64], "hybrid_ring_32x8": [8, 32]}
_VECTORS = ("scale", "embedding", "logits_dense", "sinks", "A_log", "conv1d", "shared_expert_gate")


def is_muon_matrix(param: Array, includes_routers: bool = True) -> bool:
    """MaxText goes by the path, since scanning gives even a norm two dimensions."""
    parts = param.path.split("/")
    if any(word in param.path for word in _VECTORS):
        return False
    if any(part.endswith("bias") for part in parts):
        return False
    if "gate" in parts and not includes_routers:
        return False
    return len(param.shape or ()) >= 2


def uses_custom_mesh(layout: Layout, mesh: Mesh) -> bool:
    """On one slice MaxText looks at custom_mesh only if physical axes may be split."""
    if not layout.custom_mesh:
        return False
    return bool(mesh.across_slices) or layout.allow_split_physical_axes


def mesh_refusal(layout: Layout, mesh: Mesh, built_on: Mesh | None) -> ShardctlError | None:
    fsdp = mesh.ways(["fsdp", "fsdp_transpose"])
    if layout.zero1 and fsdp > 1:
        return ShardctlError(
            "MaxText refuses ZeRO-1 (shard_optimizer_over_data) together with FSDP, "
            f"which is {fsdp}-way here",
            at=layout.mesh_origin,
            help="set ici_fsdp_parallelism=1 ici_data_parallelism=-1",
        ).guessing(**_data_parallel_sizes(mesh))
    if uses_custom_mesh(layout, mesh):
        error = _custom_mesh_refusal(layout, mesh)
        if error:
            return error
    if built_on is None or not built_on.sizes:
        return None
    for axis in _STRUCTURAL_AXES:
        before = built_on.ways([axis])
        after = mesh.ways([axis])
        if before != after:
            return ShardctlError(
                f"MaxText builds other arrays when {axis} goes from {before} to {after}",
                help="start from the config or preset, not from its dump",
            )
    return None


def _custom_mesh_refusal(layout: Layout, mesh: Mesh) -> ShardctlError | None:
    name = layout.custom_mesh
    if name not in _RINGS:
        advice = f"it can be {listed(_RINGS, 'or')}"
        return ShardctlError(f"MaxText has no custom_mesh={name}", help=advice)
    within = {axis: mesh.ici(axis) for axis in mesh.sizes if mesh.ici(axis) > 1}
    if sorted(within.values()) == _RINGS[name]:
        return None
    small, large = _RINGS[name]
    return ShardctlError(
        f"custom_mesh={name} needs one axis of {large} and one of {small} within a slice, "
        f"not {Mesh(within)}",
        at=layout.mesh_origin,
        help="change the ICI sizes, or leave custom_mesh out",
    )


def _data_parallel_sizes(mesh: Mesh) -> dict[str, int]:
    sizes = {"ici_data_parallelism": FILL}
    for axis in mesh.splitting(["fsdp", "fsdp_transpose"]):
        sizes[parallelism_key("ici", axis)] = 1
        if mesh.dcn(axis) > 1:
            sizes[parallelism_key("dcn", axis)] = 1
            sizes["dcn_data_parallelism"] = FILL
    return sizes | {"ici_fsdp_parallelism": 1}


class MaxText(Framework):
    """What holds with or without a config, and so for a stored dump too."""

    title = "MaxText"
    needs_rules = True
    expert_names = frozenset({"exp", "expert_only", "mlp_moe"})
    sequence_axes = ("context",)
    has_fixed_axes = True
    has_mesh_settings = True
    split_axes_setting = "allow_split_physical_axes=true"
    batch_key = "per_device_batch_size"
    remat_key = "remat_policy"
    weight_dtype_key = "weight_dtype"

    def is_muon_matrix(self, param: Array) -> bool:
        return is_muon_matrix(param)

    def ships_model(self, name: str) -> bool:
        return presets.is_built_in(name)

    def places_mesh_itself(self, layout: Layout, mesh: Mesh) -> bool:
        return uses_custom_mesh(layout, mesh)

    def mesh_refusal(
        self, layout: Layout, mesh: Mesh, built_on: Mesh | None
    ) -> ShardctlError | None:
        return mesh_refusal(layout, mesh, built_on)

    def mesh_settings(self, layout: Layout, mesh: Mesh) -> str:
        """Each size that is above 1, or that must be written to undo what the config has."""
        plan = layout.mesh_plan or MeshPlan({})
        if plan.ignores_slices:
            mesh = Mesh(mesh.sizes)
        ici = dict(plan.sizes)
        dcn = dict(plan.dcn or {})
        if plan.dcn is None:  # the sizes came from --mesh, so the config still has its defaults
            ici["fsdp"] = FILL
            dcn["data"] = FILL
        words = []
        for axis in mesh.sizes:
            if mesh.ici(axis) > 1 or ici.get(axis, 1) != 1:
                words.append(f"{parallelism_key('ici', axis)}={mesh.ici(axis)}")
        for axis in mesh.sizes:
            before = dcn.get(axis, 1)
            would_fill = before == FILL and bool(mesh.across_slices)
            if mesh.dcn(axis) > 1 or before > 1 or would_fill:
                words.append(f"{parallelism_key('dcn', axis)}={mesh.dcn(axis)}")
        return " ".join(words)

    def rules_setting(self, rules: Sequence[Rule]) -> str:
        """These replace all rules of the names that they mention."""
        written = ",".join(str(rule).replace(", ", ",") for rule in rules)
        return f"logical_axis_rules='[{written}]'"
