"""One layer's weights, matmuls and collectives, read off the arrays that its blocks yield."""

import math
from collections.abc import Iterator

from shardctl.core.arrays import Array
from shardctl.core.step_cost import Kernel
from shardctl.core.workload import ActivationCollective, Layer, Matmul, Tensor, Weight
from shardctl.maxtext.step.launch import LANES
from shardctl.maxtext.work import tensors
from shardctl.maxtext.work.arrays import (
    CONTEXT,
    RESULTS,
    ROUTED,
    LayerArrays,
    axes_except,
    axes_named,
    leaf_of,
    length_axes,
    row_axes,
    sorted_axes,
    width_axes,
)
from shardctl.maxtext.work.policies import LAYER_INPUT


def layer_of(arrays: LayerArrays) -> Layer:
    held = tensors.tensors_of(arrays)
    weights = []
    matmuls = []
    for array in arrays.parameters:
        weight = weight_of(arrays, array)
        weights.append(weight)
        matmuls.append(projection(arrays, array, weight))
    return Layer(
        stream=Tensor(LAYER_INPUT, "stream", arrays.stream, (LAYER_INPUT,)),
        tensors=held,
        weights=weights,
        matmuls=[*matmuls, *other_matmuls(arrays)],
        collectives=list(collectives(arrays)),
        elementwise=tensors.elementwise(arrays, held),
        routed=tensors.routed(arrays),
        update=tensors.orthogonalized(arrays, weights),
    )


def weight_of(layer: LayerArrays, array: Array) -> Weight:
    kept = layer.matmul_axes
    if leaf_of(array) in ROUTED:
        kept = {*layer.expert_axes, *layer.expert_width_axes}
    used = tuple(sorted(kept.intersection(array.axes)))
    tokens = axes_except(axes_named(layer.query, "batch", "length"), used)
    return Weight(math.prod(array.shape or ()), sorted_axes(array.axes), used, tokens)


def projection(layer: LayerArrays, array: Array, weight: Weight) -> Matmul:
    folder, _, leaf = array.path.rpartition("/")
    if leaf in ROUTED:
        return _routed_matmul(layer, leaf, weight)
    name = folder.rpartition("/")[2]
    names: tuple[str, ...] | None = RESULTS.get(name, ())
    if name == "wo":
        names = ("mlpwo",) if layer.arch.post_mlp_norm else None
    flops = layer.per_token(2 * weight.values, layer.query, weight.used)
    return Matmul("dense", flops, 2, names, layer.launch.precision)


def _routed_matmul(layer: LayerArrays, leaf: str, weight: Weight) -> Matmul:
    experts = layer.arch.experts
    path = layer.tokens.expert_path
    share = experts.per_token / experts.number
    if path == "capacity":
        share *= layer.tokens.capacity_factor
    elif path == "dense":
        share = 1
    axes = axes_except(weight.used, layer.expert_axes)
    flops = layer.per_token(2 * weight.values * share, layer.query, axes)
    names: tuple[str, ...] | None = (f"moe_mlp{leaf}", f"mlp{leaf}")
    if leaf == "wi_1" and path == "sparse":
        names = ("moe_mlpwi_1",)
    elif leaf == "wo" and not layer.launch.family.weighs_experts_last:
        names = None
    kernel: Kernel = "routed" if path == "sparse" else "dense"
    return Matmul(kernel, flops, 2, names, layer.launch.precision)


def other_matmuls(layer: LayerArrays) -> Iterator[Matmul]:
    _, _, heads, key_dim = layer.query.shape or ()
    _, _, value_heads, value_dim = layer.all_named("value")[0].shape or ()
    head_axes = width_axes(layer.query)
    if layer.has_softmax:
        flops = 2 * heads * layer.span.keys * (key_dim + value_dim)
        padding = layer.span.visited / layer.span.keys
        if layer.tokens.uses_splash:
            padding *= (_pad_to_lanes(key_dim) + _pad_to_lanes(value_dim)) / (key_dim + value_dim)
        amount = layer.per_token(flops, layer.query, head_axes)
        if layer.launch.uses_triton:
            amount = layer.unsplit(flops * layer.tokens.length)
        backward = 2.5  # it multiplies queries and keys again
        yield Matmul("attention", amount, backward, CONTEXT, padding=padding)
    else:
        flops = 8 * value_heads * key_dim * value_dim
        yield Matmul("attention", layer.per_token(flops, layer.query, head_axes), 2, ())
    for array in layer.all_named("dispatched"):
        experts, _, slots, width = array.shape or ()
        there_and_back = 2 * 2 * experts * slots * width
        yield Matmul("dense", layer.per_token(there_and_back, layer.query, head_axes), 1.5, ())


def _pad_to_lanes(width: int) -> int:
    return math.ceil(width / LANES) * LANES


def collectives(layer: LayerArrays) -> Iterator[ActivationCollective]:
    shared = sorted_axes(layer.matmul_axes)
    yield ActivationCollective(
        "all-gather", layer.widened * 2, shared, ()
    )  # the inputs of both blocks
    yield ActivationCollective("reduce-scatter", layer.widened, shared, ("out_proj",))
    yield ActivationCollective("reduce-scatter", layer.widened, shared, None)
    if layer.has_softmax and layer.launch.uses_triton:
        yield ActivationCollective(
            "all-gather", layer.gathered_for_triton(), sorted_axes(layer.query.axes), ()
        )
    elif layer.has_softmax:
        yield ActivationCollective("all-gather", layer.whole_keys(), length_axes(layer.query), ())
    if not layer.all_named("router_logits"):
        return
    experts = layer.arch.experts
    tokens = layer.per_token(experts.input_width * layer.itemsize, layer.query)
    if layer.settings.flag("use_ring_of_experts"):
        rows = axes_except(row_axes(layer.query), layer.expert_axes)
        whole = layer.tokens.length * experts.input_width * layer.itemsize
        gathered = layer.per_sequence(whole, rows, length_axes(layer.query))
        yield ActivationCollective("all-gather", gathered * 2, layer.expert_axes, ())
    else:
        copies = experts.per_token * (layer.tokens.capacity_factor or 1)
        yield ActivationCollective("all-to-all", tokens * (2 * copies), layer.expert_axes, ())
