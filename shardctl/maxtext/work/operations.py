"""One layer's weights, and the products that it computes."""

import math
from collections.abc import Iterator

from shardctl.core.arrays import Array
from shardctl.core.workload import Product, Weight, Work
from shardctl.maxtext.step.trial import LANES
from shardctl.maxtext.work.arrays import (
    CONTEXT,
    RESULTS,
    ROUTED,
    LayerArrays,
    axes_named,
    in_order,
    leaf_of,
    width_axes,
    without,
)


def weight_of(layer: LayerArrays, array: Array) -> Weight:
    kept = layer.product_axes
    if leaf_of(array) in ROUTED:
        kept = {*layer.expert_axes, *layer.expert_width_axes}
    used = tuple(sorted(kept.intersection(array.axes)))
    tokens = without(axes_named(layer.query, "batch", "length"), used)
    return Weight(math.prod(array.shape or ()), in_order(array.axes), used, tokens)


def projection(layer: LayerArrays, array: Array, weight: Weight) -> Product:
    folder, _, leaf = array.path.rpartition("/")
    if leaf in ROUTED:
        return _routed_product(layer, leaf, weight)
    name = folder.rpartition("/")[2]
    names: tuple[str, ...] | None = RESULTS.get(name, ())
    if name == "wo":
        names = ("mlpwo",) if layer.arch.post_mlp_norm else None
    operations = layer.per_token(2 * weight.values, layer.query, weight.used)
    return Product("dense", operations, 2, names, layer.trial.precision)


def _routed_product(layer: LayerArrays, leaf: str, weight: Weight) -> Product:
    experts = layer.arch.experts
    path = layer.tokens.expert_path
    share = experts.per_token / experts.number
    if path == "capacity":
        share *= layer.tokens.capacity_factor
    elif path == "dense":
        share = 1
    axes = without(weight.used, layer.expert_axes)
    operations = layer.per_token(2 * weight.values * share, layer.query, axes)
    names: tuple[str, ...] | None = (f"moe_mlp{leaf}", f"mlp{leaf}")
    if leaf == "wi_1" and path == "sparse":
        names = ("moe_mlpwi_1",)
    elif leaf == "wo" and not layer.trial.family.weighs_experts_last:
        names = None
    work: Work = "routed" if path == "sparse" else "dense"
    return Product(work, operations, 2, names, layer.trial.precision)


def other_products(layer: LayerArrays) -> Iterator[Product]:
    _, _, heads, key_dim = layer.query.shape or ()
    _, _, value_heads, value_dim = layer.all_named("value")[0].shape or ()
    head_axes = width_axes(layer.query)
    if layer.has_softmax:
        operations = 2 * heads * layer.reach.keys * (key_dim + value_dim)
        padding = layer.reach.visited / layer.reach.keys
        if layer.tokens.uses_splash:
            padding *= (_in_lanes(key_dim) + _in_lanes(value_dim)) / (key_dim + value_dim)
        amount = layer.per_token(operations, layer.query, head_axes)
        if layer.trial.uses_triton:
            amount = layer.unsplit(operations * layer.tokens.length)
        backward = 2.5  # it multiplies queries and keys again
        yield Product("attention", amount, backward, CONTEXT, padding=padding)
    else:
        operations = 8 * value_heads * key_dim * value_dim
        yield Product("attention", layer.per_token(operations, layer.query, head_axes), 2, ())
    for array in layer.all_named("dispatched"):
        experts, _, slots, width = array.shape or ()
        there_and_back = 2 * 2 * experts * slots * width
        yield Product("dense", layer.per_token(there_and_back, layer.query, head_axes), 1.5, ())


def _in_lanes(width: int) -> int:
    return math.ceil(width / LANES) * LANES
