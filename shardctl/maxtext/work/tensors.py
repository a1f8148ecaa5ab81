"""The tensors that one layer holds, and the names by which a remat policy keeps them."""

import math
from collections.abc import Iterator

from shardctl.core.step_cost import Amount, Split
from shardctl.core.workload import Tensor, Weight
from shardctl.maxtext.step.conditions import gpu_kernels
from shardctl.maxtext.step.launch import LANES
from shardctl.maxtext.work.arrays import (
    CONTEXT,
    RESULTS,
    ROUTED,
    LayerArrays,
    axes_except,
    has_length,
    leaf_of,
    length_axes,
    row_axes,
    width_axes,
)

_TOUCHED = ("attention", "hidden", "scores", "recurrent")
_REDUCTION_STEPS = 3  # in which tokamax sums the blocks, unless it is told otherwise
_TRITON_GRADIENTS = 4  # of the output, the query, the key and the value, all with the query's heads
_STREAM_STEPS = 4  # two norms and two sums


def tensors_of(layer: LayerArrays) -> list[Tensor]:
    return [*_attention(layer), *_mlp(layer), *_experts(layer)]


def _attention(layer: LayerArrays) -> Iterator[Tensor]:
    yield Tensor("gathered residual stream", "widened", layer.widened - layer.stream)
    if not layer.has_softmax:
        parts = [*layer.all_named("query"), *layer.all_named("key"), *layer.all_named("value")]
        yield Tensor("linear attention", "recurrent", Amount.sum(map(layer.size, parts)))
        return
    for leaf in ("query", "key", "value"):
        names = RESULTS[leaf]
        if layer.arch.attention.fused:
            names = (*names, "qkv_proj")
        yield Tensor(names[0], "attention", layer.size(layer.all_named(leaf)[0]), names)
    yield Tensor("context", "attention", layer.size(layer.all_named("output")[0]), CONTEXT)
    yield Tensor("out_proj", None, layer.stream, ("out_proj",))
    yield Tensor("gathered keys and values", "gathered keys", _gathered_keys(layer))
    yield from _latents(layer)
    yield from _kernel_buffers(layer)


def _latents(layer: LayerArrays) -> Iterator[Tensor]:
    latent = layer.arch.latent
    if latent is None:
        return
    ranks = {
        "query_wa_proj": latent.q_rank,
        "mla_q": latent.q_rank,
        "kv_wa_proj": latent.kv_rank + latent.rope_dim,
        "mla_kv": latent.kv_rank,
    }
    for name, rank in ranks.items():
        yield Tensor(name, None, layer.per_token(rank * layer.itemsize, layer.query), (name,))


def _kernel_buffers(layer: LayerArrays) -> Iterator[Tensor]:
    heads = (layer.query.shape or ())[2]
    head_axes = width_axes(layer.query)
    scores = layer.per_token(heads * layer.tokens.length * layer.itemsize, layer.query, head_axes)
    if not _is_fused(layer):
        yield Tensor("attention scores", "scores", scores)
    elif layer.launch.uses_cudnn_through_jax:
        yield Tensor("attention scores", "scores", scores.only_with((layer.launch.context_axis,)))
    if layer.launch.uses_triton:
        gradients = layer.unsplit(_TRITON_GRADIENTS * layer.bytes_per_sequence(layer.query))
        size = layer.gathered_for_triton() + gradients
        yield Tensor("attention kernel's gathered batch", "gathered batch", size)
    if not layer.tokens.uses_splash:
        return
    log_sums = layer.per_token(heads * LANES * 4, layer.query, head_axes)
    yield Tensor("attention kernel's sums", "log sums", log_sums)
    yield Tensor("query's gradient, by block", "partial sums", _partial_sums(layer))


def _is_fused(layer: LayerArrays) -> bool:
    if layer.launch.uses_transformer_engine:
        return not gpu_kernels.cudnn_obstacle(layer.launch, layer.query)
    return layer.launch.has_fused_attention


def _partial_sums(layer: LayerArrays) -> Amount:
    """A kernel with one backward pass writes the query's gradient once for each key block."""
    settings = layer.settings
    query = layer.size(layer.query)
    blocks = math.ceil(layer.tokens.length / settings.integer("sa_block_kv_dkv"))
    if not settings.flag("use_tokamax_splash"):
        return query * blocks if settings.flag("sa_use_fused_bwd_kernel") else Amount()
    steps = settings.integer("dq_reduction_steps", least=0)
    if (
        layer.launch.strategy in ("ring", "usp") and not steps
    ):  # in float32, for a device's own keys
        return query.split_over(length_axes(layer.query)) * (blocks * 4 / layer.itemsize)
    return query * min(blocks, steps or _REDUCTION_STEPS)


def _gathered_keys(layer: LayerArrays) -> Amount:
    if layer.tokens.splits_keys:
        return Amount()
    return layer.whole_keys() - Amount.sum(map(layer.size, layer.keys_and_values()))


def _mlp(layer: LayerArrays) -> Iterator[Tensor]:
    arch = layer.arch
    for array in layer.dense_hidden:
        for branch in range(arch.mlp_branches):
            name = f"mlpwi_{branch}"
            if arch.fused_mlp or arch.mlp_branches == 1:
                name = "mlpwi"
            yield Tensor(name, "hidden", layer.size(array), (name,))
        if layer.launch.rounds_stochastically:
            yield Tensor("noise for rounding", "noise", layer.size(array))
        if arch.post_mlp_norm:  # only a norm needs the MLP's output
            yield Tensor("mlpwo", None, layer.stream, ("mlpwo",))


def _experts(layer: LayerArrays) -> Iterator[Tensor]:
    if not layer.all_named("router_logits"):
        return
    inputs, hidden = _routed_sizes(layer)
    second: tuple[str, ...] = ("moe_mlpwi_1",)
    if layer.tokens.expert_path != "sparse":
        second = ("moe_mlpwi_1", "mlpwi_1")
    yield Tensor("tokens for the experts", "routed", inputs, ("moe_x_sorted",))
    yield Tensor("experts' mlpwi_0", "routed hidden", hidden, ("mlpwi_0", "moe_mlpwi_0"))
    yield Tensor("experts' mlpwi_1", "routed hidden", hidden, second)
    if layer.launch.family.weighs_experts_last:  # so the router's gradient needs their output
        yield Tensor("experts' mlpwo", None, inputs, ("mlpwo", "moe_mlpwo"))
    for array in layer.all_named("dispatched"):
        experts, _, slots, _ = array.shape or ()
        mask = layer.per_token(experts * slots * layer.itemsize, layer.residual)
        yield Tensor("routing mask", "routing mask", mask)
    if layer.launch.rounds_stochastically and layer.tokens.expert_path != "sparse":
        yield Tensor("noise for rounding", "noise", hidden)


def _routed_sizes(layer: LayerArrays) -> tuple[Amount, Amount]:
    """Of the experts' inputs, and of one branch of their hidden layers."""
    experts = layer.arch.experts
    if layer.tokens.expert_path == "capacity":
        (hidden,) = [each for each in layer.all_named("hidden") if not has_length(each)]
        return layer.size(layer.all_named("dispatched")[0]), layer.size(hidden)
    (tokens,) = layer.all_named("tokens")
    rows = row_axes(tokens)
    length = length_axes(tokens)
    slots = layer.tokens.length * layer.itemsize
    if layer.tokens.expert_path == "dense":
        slots *= experts.number
    elif factor := layer.settings.factor("ragged_buffer_factor"):
        slots *= experts.per_token * factor
    else:  # there is room for all the tokens of the expert axis to choose one device
        slots *= experts.per_token
        rows = axes_except(rows, layer.expert_axes)
        length = axes_except(length, layer.expert_axes)
    split = Split(length, rows, layer.microbatches, layer.tokens.expert_path == "sparse")
    by_width = split._replace(axes=tuple(sorted({*length, *layer.expert_width_axes})))
    inputs = Amount.of(slots * experts.input_width, split)
    return inputs, Amount.of(slots * layer.expert_width, by_width)


def elementwise(layer: LayerArrays, tensors: list[Tensor]) -> Amount:
    sizes = [tensor.size for tensor in tensors if tensor.kind in _TOUCHED]
    return Amount.sum([layer.stream * _STREAM_STEPS, *sizes])


def routed(layer: LayerArrays) -> Amount:
    """Only the sparse path sorts. The others route by matmuls."""
    if not layer.all_named("gathered_wo"):
        return Amount()
    experts = layer.arch.experts
    return layer.per_token(experts.per_token * experts.input_width * layer.itemsize, layer.query)


def orthogonalized(layer: LayerArrays, weights: list[Weight]) -> Amount:
    """Muon squares each matrix. It gathers a dense one, and sums an expert's pieces."""
    if layer.settings.text("opt_type") != "muon":
        return Amount()
    choices = []
    for array, weight in zip(layer.parameters, weights, strict=True):
        if leaf_of(array) in ROUTED:
            experts, *sides = array.shape or ()
            square = experts * min(sides) ** 2 * 4
            choices.append(Amount.of(square, Split(layer.expert_axes)))
        else:
            square = min(layer.arch.embed, weight.values // layer.arch.embed) ** 2 * 2
            gathered = Amount.of(weight.values * 2, Split(weight.used))
            choices.append(gathered + Amount.of(square, Split()))
    return max(choices, key=lambda amount: sum(amount.terms.values()))
