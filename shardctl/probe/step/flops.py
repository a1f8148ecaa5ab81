"""Counts the FLOPs that a jaxpr states. XLA's own count takes a scan's body once."""

import math
from typing import Any

from ..jax_patches import jaxprs
from ..protocol import Flops


def count(jaxpr: Any) -> Flops:
    flops = Flops(total=0, in_kernels=0, unknown_kernels=[])
    _add(flops, jaxpr, runs=1)
    return flops


def _add(flops: Flops, jaxpr: Any, runs: int) -> None:
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "pallas_call":
            _add_kernel(flops, equation, runs)
        elif name.startswith(jaxprs.CUDNN_ATTENTION):
            flops["total"] += runs * _attention(equation)
            flops["in_kernels"] += runs * _attention(equation)
        elif name == "cond":
            branches = jaxprs.inner_jaxprs(equation)
            _add(flops, max(branches, key=lambda branch: count(branch)["total"]), runs)
        elif name in _FORMULAS:
            flops["total"] += runs * _FORMULAS[name](equation)
        else:
            for inner in jaxprs.inner_jaxprs(equation):
                _add(flops, inner, runs * _repeats(equation))


def _repeats(equation: Any) -> int:
    """A loop of unknown length counts once."""
    name = equation.primitive.name
    if name == "scan":
        return int(jaxprs.param(equation, "length"))
    if name == "shard_map":  # its body is that of one device
        sizes = jaxprs.param(equation, "mesh").shape
        return math.prod(sizes[axis] for axis in jaxprs.shard_map_axes(equation).manual)
    if name == "xla_pmap":
        return int(jaxprs.param(equation, "axis_size"))
    return 1


def _add_kernel(flops: Flops, equation: Any, runs: int) -> None:
    estimate = equation.params.get("cost_estimate")
    if estimate is not None:
        flops["total"] += runs * estimate.flops
        flops["in_kernels"] += runs * estimate.flops
        return
    name = jaxprs.kernel_name(equation)
    if name not in flops["unknown_kernels"]:
        flops["unknown_kernels"].append(name)


def _attention(equation: Any) -> int:
    """cuDNN's has two matmuls forward and five backward, and skips the blocks that are masked."""
    query, key = (operand.aval for operand in equation.invars[:2])
    keys = key.shape[2 if equation.params.get("layout") else 1]  # heads come first in layout 1
    seen = keys / 2 if "CAUSAL" in str(equation.params.get("mask_type")) else keys
    seen = min(seen, equation.params.get("sliding_window_length") or seen)
    matmuls = 5 if "bwd" in equation.primitive.name else 2
    return int(matmuls * 2 * query.size * seen)


def _matmul(equation: Any) -> int:
    (contracted, _), _ = jaxprs.param(equation, "dimension_numbers")
    left = equation.invars[0].aval.shape
    return 2 * _result_size(equation) * math.prod(left[index] for index in contracted)


def _ragged_matmul(equation: Any) -> int:
    """Each row meets one group's matrix, in the weights' gradient too."""
    return int(2 * equation.invars[0].aval.size * equation.outvars[0].aval.shape[-1])


def _convolution(equation: Any) -> int:
    """The zeros between the values of a dilated input cost nothing."""
    kernel = equation.invars[1].aval.shape
    output_features = kernel[jaxprs.param(equation, "dimension_numbers").rhs_spec[0]]
    taps = math.prod(kernel) // output_features
    dilation = math.prod(jaxprs.param(equation, "lhs_dilation"))
    return int(2 * _result_size(equation) * taps // dilation)


def _result_size(equation: Any) -> int:
    return int(math.prod(equation.outvars[0].aval.shape))


_FORMULAS = {
    "dot_general": _matmul,
    "ragged_dot": _ragged_matmul,
    "ragged_dot_general": _ragged_matmul,
    "conv_general_dilated": _convolution,
}
