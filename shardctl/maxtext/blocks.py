"""The parts that layers are made of. Paths are relative; `under` puts a block in its place."""

import math

from shardctl.core.arrays import Array, Arrays, Role, Shape, under
from shardctl.core.rules import Names
from shardctl.maxtext.arch import Arch, Attention, Indexer, Tokens

SHARD_MAP = "shard_map"
EXPLICIT_MODE = "explicit mode"

BATCH = "activation_batch"
LENGTH = "activation_length"
EMBED = "activation_embed"
RESIDUAL = (BATCH, "activation_norm_length", EMBED)
LOSS_BATCH = "activation_embed_and_logits_batch"
ATTENTION_INPUT = ("activation_batch_attn", "activation_input_length_attn", "activation_embed_attn")

_ATTENTION_BATCH = "activation_batch_attn"
_KV_BATCH = "activation_kv_batch"
_HEADS = ("activation_heads", "activation_kv")
_KV_HEADS = ("activation_kv_heads", "activation_kv_head_dim")


def activation(
    arch: Arch, name: str, shape: Shape, names: Names, must_divide: str = "", dtype: str = ""
) -> Arrays:
    if arch.tokens is None:
        return
    if arch.tokens.is_explicit:
        must_divide = must_divide or EXPLICIT_MODE
    dtype = dtype or arch.tokens.dtype
    yield Array(name, shape, dtype, names, role=Role.ACTIVATION, must_divide=must_divide)


def per_token(
    arch: Arch, name: str, widths: Shape, names: Names, must_divide: str = "", dtype: str = ""
) -> Arrays:
    """An activation whose first two dimensions are the batch and the sequence."""
    if arch.tokens is not None:
        shape = (arch.tokens.rows, arch.tokens.length, *widths)
        yield from activation(arch, name, shape, names, must_divide, dtype)


def residual(arch: Arch, names: Names = RESIDUAL) -> Arrays:
    return per_token(arch, "residual", (arch.embed,), names)


def residual_if_explicit(arch: Arch) -> Arrays:
    """For a layer that leaves its residual stream to the compiler in auto mode."""
    if arch.tokens and arch.tokens.is_explicit:
        yield from residual(arch)


def dense(
    name: str, inputs: Shape, outputs: Shape, names: Names, dtype: str, bias: bool = False
) -> Arrays:
    yield Array(f"{name}/kernel", inputs + outputs, dtype, names)
    if bias:
        yield Array(f"{name}/bias", outputs, dtype, names[len(inputs) :])


def rms_norm(name: str, width: int, dtype: str, names: Names = ("norm",)) -> Arrays:
    yield Array(f"{name}/scale", (width,), dtype, names)


def layer_norm(name: str, width: int, dtype: str, names: Names | None = ("norm",)) -> Arrays:
    yield Array(f"{name}/scale", (width,), dtype, names)
    yield Array(f"{name}/bias", (width,), dtype, names)


def norms(arch: Arch, *names: str) -> Arrays:
    """RMS norms over the model's width."""
    for name in names:
        yield from rms_norm(name, arch.embed, arch.dtype)


def embedding(arch: Arch, rows: int) -> Arrays:
    yield Array("embedding", (rows, arch.embed), arch.dtype, ("vocab", "embed_vocab"))


def mlp(arch: Arch) -> Arrays:
    def project(name: str, inputs: Shape, outputs: Shape, names: Names) -> Arrays:
        return dense(name, inputs, outputs, names, arch.dtype, arch.mlp_bias)

    embed = (arch.embed,)
    hidden = (arch.mlp,)
    if arch.fused_mlp:
        names = ("embed", "num_activations", "mlp")
        yield from project("wi", embed, (arch.mlp_branches, arch.mlp), names)
    elif arch.mlp_branches == 1:
        yield from project("wi", embed, hidden, ("embed", "mlp"))
    else:
        for branch in range(arch.mlp_branches):
            yield from project(f"wi_{branch}", embed, hidden, ("embed", "mlp"))
    yield from project("wo", hidden, embed, ("mlp", "embed"))

    if arch.fused_mlp:
        branches = (arch.mlp_branches, arch.mlp)
        yield from per_token(arch, "branches", branches, (BATCH, LENGTH, None, "activation_mlp"))
    yield from per_token(arch, "hidden", hidden, (BATCH, LENGTH, "activation_mlp"))


def grouped_attention(arch: Arch, sizes: Attention) -> Arrays:
    yield from _queries_keys_and_values(arch, sizes, sizes.head_dim)
    yield from _output(arch, sizes, sizes.head_dim)
    yield from _norms_and_sinks(arch, sizes)
    yield from _grouped_activations(arch, sizes)


def gated_attention(arch: Arch, sizes: Attention) -> Arrays:
    """The query carries an output gate, and the output projection is flat."""
    yield from _queries_keys_and_values(arch, sizes, 2 * sizes.head_dim)
    all_heads = sizes.heads * sizes.head_dim
    yield from dense("out", (all_heads,), (arch.embed,), ("mlp", "embed_attn"), arch.dtype)
    yield from _norms_and_sinks(arch, sizes)
    if not sizes.qk_norm:
        yield from rms_norm("query_norm", sizes.head_dim, arch.dtype, names=())
        yield from rms_norm("key_norm", sizes.head_dim, arch.dtype, names=())
    yield from _grouped_activations(arch, sizes)
    yield from per_token(arch, "gated", (sizes.heads, sizes.head_dim), (BATCH, LENGTH, EMBED, None))


def multi_head_attention(arch: Arch, sizes: Attention) -> Arrays:
    """GPT's: as many key and value heads as query heads, and biases throughout."""
    embed = (arch.embed,)
    heads = (sizes.heads, sizes.head_dim)
    if sizes.fused:
        names: Names = ("embed_attn", "qkv", "heads", "kv")
        yield from dense("qkv_proj", embed, (3, *heads), names, arch.dtype, bias=True)
    else:
        names = ("embed_attn", "heads", "kv")
        for name in ("query", "key", "value"):
            yield from dense(name, embed, heads, names, arch.dtype, bias=True)
    yield from dense("out", heads, embed, ("heads", "kv", "embed_attn"), arch.dtype, bias=True)

    yield from per_token(arch, "input", embed, (BATCH, LENGTH, EMBED))
    for name in ("query", "key", "value", "output"):
        yield from per_token(arch, name, heads, (BATCH, LENGTH, *_HEADS))
    yield from _splash_inputs(arch, sizes._replace(kv_heads=sizes.heads), sizes.head_dim)


def latent_attention(arch: Arch, index: int) -> Arrays:
    """Queries, keys and values each go through a narrow latent."""
    sizes = arch.attention
    latent = arch.latent
    assert latent is not None

    def down(name: str, width: int, logical: str) -> Arrays:
        names = ("embed_attn", logical)
        return dense(name, (arch.embed,), (width,), names, arch.dtype, sizes.qkv_bias)

    def up(name: str, width: int, head_dim: int, names: Names) -> Arrays:
        return dense(name, (width,), (sizes.heads, head_dim), names, arch.dtype)

    query_dim = latent.nope_dim + latent.rope_dim
    if latent.q_rank:
        yield from down("wq_a", latent.q_rank, "q_lora_up_proj")
        yield from rms_norm("q_norm", latent.q_rank, arch.dtype)
        yield from up("wq_b", latent.q_rank, query_dim, ("q_lora", "q_heads", "kv"))
    else:
        yield from up("query", arch.embed, query_dim, ("embed_attn", "q_heads", "kv"))
    yield from down("wkv_a", latent.kv_rank + latent.rope_dim, "kv_lora_up_proj")
    yield from rms_norm("kv_norm", latent.kv_rank, arch.dtype)
    key_and_value = latent.nope_dim + latent.value_dim
    yield from up("wkv_b", latent.kv_rank, key_and_value, ("kv_lora", "kv_heads", "kv_head_dim"))
    yield from _output(arch, sizes, latent.value_dim)
    yield from _norms_and_sinks(arch, sizes)
    indexer = latent.indexer
    if indexer and indexer.cycle[index % len(indexer.cycle)]:
        yield from under("indexer", _indexer(arch, indexer, latent.q_rank))

    yield from per_token(arch, "input", (arch.embed,), (_ATTENTION_BATCH, LENGTH, EMBED))
    head_dims = {
        "query_nope": latent.nope_dim,
        "query_rope": latent.rope_dim,
        "query": query_dim,
        "key": query_dim,
        "value": latent.value_dim,
    }
    for name, head_dim in head_dims.items():
        yield from per_token(arch, name, (sizes.heads, head_dim), (_KV_BATCH, LENGTH, *_KV_HEADS))
    yield from per_token(
        arch, "output", (sizes.heads, latent.value_dim), (_ATTENTION_BATCH, LENGTH, *_HEADS)
    )
    yield from _splash_inputs(arch, sizes._replace(head_dim=query_dim), latent.value_dim)


def _indexer(arch: Arch, indexer: Indexer, q_rank: int) -> Arrays:
    embed = (arch.embed,)
    heads = (indexer.heads, indexer.head_dim)
    yield from dense("wq_b", (q_rank,), heads, ("q_lora", "q_heads", "kv"), arch.dtype)
    yield from dense("wk", embed, (indexer.head_dim,), ("embed_attn", "kv"), arch.dtype)
    yield from layer_norm("k_norm", indexer.head_dim, "float32", names=None)
    yield from dense("weights_proj", embed, (indexer.heads,), ("embed_attn", "q_heads"), "float32")


def delta_net(arch: Arch) -> Arrays:
    net = arch.delta_net
    assert net is not None
    keys = net.key_heads * net.key_dim
    values = net.value_heads * net.value_dim
    embed = (arch.embed,)
    inward = (net.embed_name, "gdn_head")
    yield from dense("in_proj_qkvz", embed, (2 * keys + 2 * values,), inward, arch.dtype)
    yield from dense("in_proj_ba", embed, (2 * net.value_heads,), inward, arch.dtype)
    yield Array("conv1d/kernel", (net.conv_width, 1, 2 * keys + values), arch.dtype)
    yield Array("A_log", (net.value_heads,), arch.dtype)
    yield Array("dt_bias", (net.value_heads,), arch.dtype)
    yield from rms_norm("norm/rms_norm", net.value_dim, arch.dtype, names=())
    yield from dense("out_proj", (values,), embed, ("gdn_head", net.embed_name), arch.dtype)

    batch = _KV_BATCH if arch.tokens and arch.tokens.delta_net_splits_batch else None
    names = (batch, LENGTH, "activation_kv_heads", None)
    yield from per_token(arch, "query", (net.key_heads, net.key_dim), names, SHARD_MAP)
    yield from per_token(arch, "key", (net.key_heads, net.key_dim), names, SHARD_MAP)
    yield from per_token(arch, "value", (net.value_heads, net.value_dim), names, SHARD_MAP)


def _grouped_activations(arch: Arch, sizes: Attention) -> Arrays:
    yield from per_token(arch, "input", (arch.embed,), ATTENTION_INPUT)
    length = "activation_length_attn"
    names = (_KV_BATCH, length, *_KV_HEADS)
    must_divide = SHARD_MAP if sizes.fused else ""  # it takes the fused projection apart
    if sizes.fused:
        all_heads = (sizes.heads + 2 * sizes.kv_heads, sizes.head_dim)
        yield from per_token(arch, "qkv", all_heads, names, SHARD_MAP)
    for name, heads in (("query", sizes.heads), ("key", sizes.kv_heads), ("value", sizes.kv_heads)):
        yield from per_token(arch, name, (heads, sizes.head_dim), names, must_divide)
    yield from per_token(
        arch, "output", (sizes.heads, sizes.head_dim), (_ATTENTION_BATCH, length, *_HEADS)
    )
    yield from _splash_inputs(arch, sizes, sizes.head_dim)


def _splash_inputs(arch: Arch, sizes: Attention, value_dim: int) -> Arrays:
    """The kernel splits keys and values by the queries' heads, whatever their own rule says."""
    tokens = arch.tokens
    if tokens is None or not tokens.uses_splash:
        return

    def head_activation(name: str, heads: int, length_name: str, head_dim: int) -> Arrays:
        shape = (tokens.rows, heads, tokens.length, head_dim)
        names = (_ATTENTION_BATCH, "activation_heads", length_name, "activation_kv")
        return activation(arch, f"splash/{name}", shape, names, SHARD_MAP)

    key_length = LENGTH if tokens.splits_keys else "activation_kv_length"
    yield from head_activation("query", sizes.heads, LENGTH, sizes.head_dim)
    yield from head_activation("key", sizes.kv_heads, key_length, sizes.head_dim)
    yield from head_activation("value", sizes.kv_heads, key_length, value_dim)
    names = (_ATTENTION_BATCH, "activation_q_length")
    yield from per_token(arch, "splash/segment_ids", (), names, SHARD_MAP, "int32")


def _kernel_names(sizes: Attention, *names: str) -> Names:
    if sizes.unnamed:
        return tuple(None for _ in names)
    return names


def _queries_keys_and_values(arch: Arch, sizes: Attention, query_dim: int) -> Arrays:
    def project(name: str, outputs: Shape, names: Names) -> Arrays:
        return dense(name, (arch.embed,), outputs, names, arch.dtype, sizes.qkv_bias)

    if sizes.fused:
        all_heads = sizes.heads + 2 * sizes.kv_heads
        yield from project("qkv_proj", (all_heads, sizes.head_dim), ("embed_attn", "heads", "kv"))
        return
    query_names = _kernel_names(sizes, "embed_attn", "q_heads", "kv")
    yield from project("query", (sizes.heads, query_dim), query_names)
    kv_names = _kernel_names(sizes, "embed_attn", "kv_heads", "kv_head_dim")
    yield from project("key", (sizes.kv_heads, sizes.head_dim), kv_names)
    if not sizes.key_is_value:
        yield from project("value", (sizes.kv_heads, sizes.head_dim), kv_names)


def _output(arch: Arch, sizes: Attention, value_dim: int) -> Arrays:
    names = _kernel_names(sizes, "heads", "kv", "embed_attn")
    return dense("out", (sizes.heads, value_dim), (arch.embed,), names, arch.dtype, sizes.out_bias)


def _norms_and_sinks(arch: Arch, sizes: Attention) -> Arrays:
    if sizes.qk_scale and sizes.qk_norm == "head":
        yield from rms_norm("query_norm", sizes.head_dim, arch.dtype)
        yield from rms_norm("key_norm", sizes.head_dim, arch.dtype)
    if sizes.qk_scale and sizes.qk_norm == "all heads":
        yield from rms_norm("query_norm", sizes.heads * sizes.head_dim, arch.dtype)
        yield from rms_norm("key_norm", sizes.kv_heads * sizes.head_dim, arch.dtype)
    if sizes.value_norm:
        yield from rms_norm("value_norm", sizes.head_dim, arch.dtype)
    if sizes.sinks:
        yield Array("sinks", (sizes.heads,), arch.dtype, (None,))


def routed_experts(arch: Arch, width: int, router_name: str = "embed") -> Arrays:
    yield from _router(arch, router_name)
    experts = arch.experts
    count = experts.number
    inputs = experts.input_width
    padded = experts.padded_width or width
    if experts.fused:
        yield Array("wi", (count, inputs, 2 * padded), arch.dtype, experts.wi_names)
    else:
        yield Array("wi_0", (count, inputs, padded), arch.dtype, experts.wi_names)
        yield Array("wi_1", (count, inputs, padded), arch.dtype, experts.wi_names)
    yield Array("wo", (count, padded, inputs), arch.dtype, experts.wo_names)
    if experts.bias:
        yield Array("wi_0_bias", (count, width), arch.dtype, ("exp", "activation_mlp"))
        yield Array("wi_1_bias", (count, width), arch.dtype, ("exp", "activation_mlp"))
        yield Array("wo_bias", (count, inputs), arch.dtype, ("exp", "activation_embed"))

    if arch.tokens and arch.tokens.expert_path == "sparse":
        yield from _sorted_by_expert(arch, arch.tokens, padded)
    elif arch.tokens:
        yield from _multiplied_densely(arch, arch.tokens, padded)


def routed_and_shared_experts(arch: Arch, shared_width: int) -> Arrays:
    experts = arch.experts
    yield from under("MoeBlock_0", routed_experts(arch, experts.width, "embed_router"))
    shared = arch._replace(embed=experts.input_width, mlp=experts.shared * shared_width)
    yield from under("shared_experts", mlp(shared))


def _router(arch: Arch, name: str) -> Arrays:
    experts = arch.experts
    scores = (experts.number,)
    is_biased = experts.router_bias == "trained"
    yield from dense("gate", (experts.router_width,), scores, (name, None), arch.dtype, is_biased)
    if experts.router_bias == "buffer":
        yield Array("gate/bias", scores, experts.router_buffer_dtype, (None,), trainable=False)


def _sorted_by_expert(arch: Arch, tokens: Tokens, width: int) -> Arrays:
    """The tokens and the all-gathered weights enter one shard_map."""
    experts = arch.experts
    batch = None
    if tokens.rows <= 1:
        batch = "decode_batch_moe"
    elif tokens.experts_split_batch:
        batch = BATCH
    names = (batch, "activation_norm_length_routed", None)
    yield from per_token(arch, "tokens", (experts.input_width,), names, SHARD_MAP)
    yield from per_token(arch, "router_logits", (experts.number,), names, SHARD_MAP)
    # Weights that FSDP splits by expert are all-gathered.
    expert = "exp" if experts.wi_names[0] in ("exp", "expert_only") else None
    shape = (experts.number, width, experts.input_width)
    for array in activation(arch, "gathered_wo", shape, (expert, "mlp_no_fsdp", None), SHARD_MAP):
        yield array._replace(declared=tokens.gathered_experts if expert else None)


def _multiplied_densely(arch: Arch, tokens: Tokens, width: int) -> Arrays:
    experts = arch.experts
    batch = "activation_batch_moe"
    score_names = (batch, "activation_length_moe", None)
    yield from per_token(arch, "router_logits", (experts.number,), score_names)
    if tokens.expert_path == "dense":
        names = (batch, "activation_norm_length_moe", "activation_embed_moe")
        yield from per_token(arch, "tokens", (experts.input_width,), names)
        return
    per_expert = math.ceil(tokens.length * experts.per_token / experts.number)
    slots = (experts.number, tokens.rows, int(per_expert * tokens.capacity_factor))
    slot_names = ("activation_exp", batch, None)
    dispatched = (*slots, experts.input_width)
    yield from activation(arch, "dispatched", dispatched, (*slot_names, "activation_embed_moe"))
    yield from activation(arch, "hidden", (*slots, width), (*slot_names, "activation_mlp"))
