"""Every private name of JAX that the probe uses, and every patch of JAX.

A release may rename any of them. They are reached only through the lookups here, so that a missing
one is reported as a JAX that shardctl does not support, and never as a crash of the user's code.
"""

import operator
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from ..errors import Unsupported

SHARD_MAP = "jax._src.shard_map" if hasattr(jax, "shard_map") else "jax.experimental.shard_map"

# What each kind of work needs, by module. A name that only some releases have is not listed.
DRY_RUN = {
    "jax._src.array": (
        "ArrayImpl._committed",
        "make_array_from_callback",
        "make_array_from_single_device_arrays",
    ),
    "jax._src.dispatch": ("_batched_device_put_impl", "device_put_p"),
    "jax._src.interpreters.mlir": (
        "_constant_handlers",
        "_platform_specific_lowerings",
        "lower_fun",
        "register_constant_handler",
        "register_lowering",
    ),
    "jax._src.interpreters.pxla": (
        "MeshComputation.compile",
        "MeshExecutable._in_shardings",
        "MeshExecutable._out_shardings",
        "_cached_lowering_to_hlo",
    ),
    "jax._src.lax.lax": ("full",),
    "jax._src.numpy.array_methods": ("_set_array_base_attributes",),
    "jax._src.pjit": ("_pjit_call_impl_python",),
    "jax._src.sharding_impls": (
        "GSPMDSharding._device_assignment",
        "GSPMDSharding._hlo_sharding",
        "parse_flatten_op_sharding",
    ),
    "jax._src.xla_bridge": ("devices",),
    "jax.interpreters.partial_eval": ("dce_jaxpr",),
}
COMPILING = {
    "jax._src.interpreters.mlir": (
        "_lowerings",
        "aval_to_ir_type",
        "custom_call",
        "lower_jaxpr_to_module",
    ),
    "jax._src.core": ("Jaxpr.replace", "JaxprEqn.replace", "JaxprEqn.source_info"),
    "jax._src.source_info_util": ("SourceInfo.traceback", "register_exclusion"),
    "jax._src.stages": ("Lowered._lowering",),
}
REPLICATION = {
    "jax._src.lax.parallel": ("__file__",),
    "jax._src.source_info_util": ("SourceInfo.name_stack", "Transform", "current_name_stack"),
    SHARD_MAP: ("_shard_map",),
}


class UnsupportedJax(Unsupported):
    def __init__(self, missing: str) -> None:
        super().__init__(
            f"shardctl does not support JAX {jax.__version__}, which has no {missing}",
            "upgrade shardctl, or name an environment with another JAX with --python",
        )


def self_test(*needs: Mapping[str, Sequence[str]]) -> None:
    """Looks up these names, so that a job fails before it runs any of the user's code."""
    for names_by_module in needs:
        for module, names in names_by_module.items():
            for name in names:
                private(module, name)


def private(module: str, name: str) -> Any:
    """Looks up a name, which may be dotted, in a module of JAX."""
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError):
        raise UnsupportedJax(f"{module}.{name}") from None


def patch(module: str, name: str, replacement: Any) -> None:
    """Replaces a name in a module of JAX. A patch of one that is gone would have no effect."""
    private(module, name)
    setattr(sys.modules[module], name, replacement)


def private_attribute(owner: Any, name: str) -> Any:
    """Looks up an attribute, which may be dotted, of one of JAX's objects."""
    try:
        return operator.attrgetter(name)(owner)
    except AttributeError:
        raise UnsupportedJax(f"{type(owner).__name__}.{name}") from None
