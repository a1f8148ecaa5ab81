"""One layer's matmuls, collectives and live tensors, read off the arrays that its blocks yield."""

import math
from collections.abc import Iterable, Iterator

from shardctl.core.arrays import Array
from shardctl.core.step_cost import Amount, Split
from shardctl.core.workload import ActivationCollective, Layer, Matmul, Tensor, Weight
from shardctl.maxtext import lora
from shardctl.maxtext.step.conditions import gpu_kernels
from shardctl.maxtext.step.conditions.experts import experts_kernel
from shardctl.maxtext.step.launch import LANES, round_up
from shardctl.maxtext.work.arrays import (
    LayerArrays,
    axes_except,
    axes_named,
    has_length,
    leaf_of,
    length_axes,
    row_axes,
    sorted_axes,
    width_axes,
)
from shardctl.maxtext.work.policies import LAYER_INPUT

# The name by which a policy keeps the result of a projection.
_RESULTS = {
    "query": ("query_proj",),
    "key": ("key_proj",),
    "value": ("value_proj",),
    "qkv_proj": ("qkv_proj", "query_proj"),
    "wq_a": ("query_wa_proj",),
    "wq_b": ("query_proj",),
    "wkv_a": ("kv_wa_proj",),
    "wkv_b": ("key_proj",),
    "out": ("out_proj",),
    "wi": ("mlpwi",),
    "wi_0": ("mlpwi_0",),
    "wi_1": ("mlpwi_1",),
}
_CONTEXT = ("context", "attention_out")
_ROUTED = ("wi", "wi_0", "wi_1", "wo")  # a dense layer's weights end in `kernel`
_TOUCHED = ("attention", "hidden", "scores", "recurrent")
_REDUCTION_STEPS = 3  # in which tokamax sums the blocks, unless it is told otherwise
_TRITON_GRADIENTS = 4  # of the output, the query, the key and the value, all with the query's heads
_STREAM_STEPS = 4  # two norms and two sums


def layer_of(layer: LayerArrays) -> Layer:
    tensors = [*_attention(layer), *_mlp(layer), *_experts(layer)]
    touched = [tensor.size for tensor in tensors if tensor.kind in _TOUCHED]
    token_axes = axes_named(layer.query, "batch", "length")
    weights = []
    matmuls = []
    for array in layer.parameters:
        if leaf_of(array) in _ROUTED:
            weight = weight_of(array, (*layer.expert_axes, *layer.expert_width_axes), token_axes)
            matmuls.append(_routed_matmul(layer, leaf_of(array), weight))
        else:
            weight = weight_of(array, layer.matmul_axes, token_axes)
            matmuls.append(_dense_matmul(layer, array, weight))
        weights.append(weight)
    return Layer(
        stream=Tensor(LAYER_INPUT, "stream", layer.stream, (LAYER_INPUT,)),
        tensors=tensors,
        weights=weights,
        matmuls=[*matmuls, *_weightless_matmuls(layer)],
        collectives=list(_collectives(layer)),
        elementwise=Amount.sum([layer.stream * _STREAM_STEPS, *touched]),
        routed=_sorted_tokens(layer),
        update=_orthogonalized(layer, weights),
    )


def weight_of(array: Array, result_axes: Iterable[str], token_axes: Iterable[str]) -> Weight:
    """A weight, given the axes that split the result of its matmul, and those of the tokens."""
    used = sorted_axes(set(result_axes).intersection(array.axes))
    values = math.prod(array.shape or ())
    return Weight(values, sorted_axes(array.axes), used, axes_except(token_axes, used))


def _backward(layer: LayerArrays) -> int:
    """One matmul for the gradient of the input, and one for that of a weight that is trained."""
    return 1 if lora.freezes_weights(layer.settings, layer.launch.job) else 2


def _dense_matmul(layer: LayerArrays, array: Array, weight: Weight) -> Matmul:
    folder = array.path.rpartition("/")[0]
    name = folder.rpartition("/")[2]
    names: tuple[str, ...] | None = _RESULTS.get(name, ())
    if name == "wo":
        names = ("mlpwo",) if layer.arch.post_mlp_norm else None
    flops = layer.per_token(2 * weight.values, layer.query, weight.used)
    return Matmul("dense", flops, _backward(layer), names, layer.launch.precision)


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
    if path != "sparse":
        return Matmul("dense", flops, _backward(layer), names, layer.launch.precision)
    padding = Amount()
    if experts_kernel(layer.launch) == "megablox":  # it visits a tile once for each expert in it
        tile = layer.settings.integer("wi_tile_fwd_batch_seq")
        padding = Amount.of(2 * weight.values * tile, Split(weight.used))
    return Matmul(
        "routed", flops, _backward(layer), names, layer.launch.precision, tile_padding=padding
    )


def _weightless_matmuls(layer: LayerArrays) -> Iterator[Matmul]:
    _, _, heads, key_dim = layer.query.shape or ()
    _, _, value_heads, value_dim = layer.all_named("value")[0].shape or ()
    head_axes = width_axes(layer.query)
    if layer.has_softmax:
        flops = 2 * heads * layer.span.keys * (key_dim + value_dim)
        padding = layer.span.visited / layer.span.keys
        if layer.tokens.uses_splash:
            padded = round_up(key_dim, LANES) + round_up(value_dim, LANES)
            padding *= padded / (key_dim + value_dim)
        amount = layer.per_token(flops, layer.query, head_axes)
        if layer.launch.uses_triton:
            amount = layer.unsplit(flops * layer.tokens.length)
        backward = 2.5  # it multiplies queries and keys again
        yield Matmul("attention", amount, backward, _CONTEXT, padding=padding)
    else:
        flops = 8 * value_heads * key_dim * value_dim
        yield Matmul("recurrent", layer.per_token(flops, layer.query, head_axes), 2, ())
    for array in layer.all_named("dispatched"):
        experts, _, slots, width = array.shape or ()
        there_and_back = 2 * 2 * experts * slots * width
        yield Matmul("dense", layer.per_token(there_and_back, layer.query, head_axes), 1.5, ())


def _collectives(layer: LayerArrays) -> Iterator[ActivationCollective]:
    shared = sorted_axes(layer.matmul_axes)
    yield ActivationCollective("all-gather", layer.widened * 2, shared, ())  # both blocks' inputs
    yield ActivationCollective("reduce-scatter", layer.widened, shared, ("out_proj",))
    yield ActivationCollective("reduce-scatter", layer.widened, shared, None)
    if layer.has_softmax and layer.launch.uses_triton:
        axes = sorted_axes(layer.query.axes)
        yield ActivationCollective("all-gather", layer.gathered_for_triton(), axes, ())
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


def _attention(layer: LayerArrays) -> Iterator[Tensor]:
    yield Tensor("gathered residual stream", "widened", layer.widened - layer.stream)
    if not layer.has_softmax:
        parts = [*layer.all_named("query"), *layer.all_named("key"), *layer.all_named("value")]
        yield Tensor("linear attention", "recurrent", Amount.sum(map(layer.size, parts)))
        return
    for leaf in ("query", "key", "value"):
        names = _RESULTS[leaf]
        if layer.arch.attention.fused:
            names = (*names, "qkv_proj")
        yield Tensor(names[0], "attention", layer.size(layer.all_named(leaf)[0]), names)
    yield Tensor("context", "attention", layer.size(layer.all_named("output")[0]), _CONTEXT)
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
    if layer.launch.strategy in ("ring", "usp") and not steps:  # in float32, for its own keys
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
    slots = layer.launch.example_tokens * layer.itemsize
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


def _sorted_tokens(layer: LayerArrays) -> Amount:
    """Only sparse MoE dispatch sorts. The others route by matmuls."""
    if not layer.all_named("gathered_wo"):
        return Amount()
    if not layer.settings.flag("use_ragged_sort"):  # the whole buffer is sorted, filled or not
        return _routed_sizes(layer)[0]
    experts = layer.arch.experts
    return layer.per_token(experts.per_token * experts.input_width * layer.itemsize, layer.query)


def _orthogonalized(layer: LayerArrays, weights: list[Weight]) -> Amount:
    """Muon squares each matrix. It all-gathers a dense one, and sums an expert's pieces."""
    if layer.settings.text("opt_type") != "muon":
        return Amount()
    choices = []
    for array, weight in zip(layer.parameters, weights, strict=True):
        if leaf_of(array) in _ROUTED:
            experts, *sides = array.shape or ()
            square = experts * min(sides) ** 2 * 4
            choices.append(Amount.of(square, Split(layer.expert_axes)))
        else:
            square = min(layer.arch.embed, weight.values // layer.arch.embed) ** 2 * 2
            gathered = Amount.of(weight.values * 2, Split(weight.used))
            choices.append(gathered + Amount.of(square, Split()))
    return max(choices, key=lambda amount: sum(amount.terms.values()))
