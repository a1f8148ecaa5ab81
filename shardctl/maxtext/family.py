"""A family of models, the groups of keys that one can read, and a whole model built from one."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from shardctl.core.arrays import Arrays, under
from shardctl.core.request import Job
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.blocks import dense, embedding, norms, rms_norm
from shardctl.maxtext.settings import ErrorOrWarning, Settings
from shardctl.maxtext.stacks import Kinds, Layer, Stack

# A family that reads one of these groups gets that part of the `Arch` filled in and validated.
GROUPED_ATTENTION = frozenset({"base_num_kv_heads", "attention_sink"})
LATENT_ATTENTION = frozenset(
    {
        "attention_sink",
        "q_lora_rank",
        "kv_lora_rank",
        "qk_nope_head_dim",
        "qk_rope_head_dim",
        "v_head_dim",
        "use_indexer",
        "indexer_n_heads",
        "indexer_head_dim",
    }
)
LINEAR_ATTENTION = frozenset(
    {
        "gdn_conv_kernel_dim",
        "gdn_key_head_dim",
        "gdn_value_head_dim",
        "gdn_num_key_heads",
        "gdn_num_value_heads",
    }
)
EXPERTS = frozenset(
    {
        "num_experts",
        "num_experts_per_tok",
        "base_moe_mlp_dim",
        "padded_base_moe_mlp_dim",
        "moe_expert_input_dim",
        "moe_router_input_dim",
        "shared_experts",
        "routed_bias",
        "float32_gate_logits",
        "mlp_bias",
        "prefuse_moe_weights",
        "shard_exp_on_fsdp",
        "use_2d_fsdp_sharding",
        "use_batch_split_schedule",
        "moe_wo_fsdp_on_mlp",
        "first_num_dense_layers",
    }
)
POST_NORMS = frozenset({"use_post_attn_norm", "use_post_ffw_norm"})

# Every family accepts these switches, and only one that reads them acts on them.
SWITCHES = (
    "attention_bias",
    "use_qk_norm",
    "share_kv_projections",
    "attention_sink",
    "mlp_bias",
    "use_post_attn_norm",
    "use_post_ffw_norm",
)


class Family(NamedTuple):
    """All that sets one value of `decoder_block` apart from the others."""

    name: str
    layer: Layer
    stack: Stack
    reads: frozenset[str]  # besides the keys that every family reads
    since: str = ""  # the step in history.py from which MaxText builds these arrays

    window: Literal["", "sliding", "chunked"] = ""  # of the layers that do not attend globally

    # Where it reads a key in its own way, and what it then refuses.
    adjust: Callable[[Arch, Settings], Arch] = lambda arch, settings: arch
    problems: Callable[[Arch, Settings], Iterable[ErrorOrWarning]] = lambda arch, settings: ()
    final_norm: Callable[[str, int, str], Arrays] = rms_norm

    has_rope: bool = True

    # What MaxText allows it
    takes_muon: bool = False
    takes_explicit_mode: bool = True
    takes_cache_order: bool = False  # the others ignore the *_cache_axis_order keys
    takes_soft_cap: bool = False  # the others ignore attn_logits_soft_cap
    capacity_factor: Literal["taken", "refused if used", "refused"] = "taken"
    # Adapters wider than the activations widen a scanned layer's output, unless it casts that.
    wide_adapters: Literal["run", "crash", "untried"] = "untried"
    predicts_tokens: bool = True  # mtp_num_layers works
    needs_layer_index: bool = False  # an unscanned layer cannot be built outside the stack
    needs_expert_width: bool = False  # base_moe_mlp_dim is used even with one expert
    has_two_mlp_widths: bool = False  # base_mlp_dim may differ from base_moe_mlp_dim

    router_bias_is_a_buffer: bool = False  # whatever the model is called
    weighs_experts_last: bool = True  # and not the tokens on their way to the experts
    may_copy_offloads: bool = True  # no compile has shown that it does not: see docs/plan.md
    offloads_scanned_inputs: bool = True
    is_calibrated: bool = False  # the memory factors of `plan` were fitted on it

    def reads_all(self, group: frozenset[str]) -> bool:
        return group <= self.reads

    def layer_kinds(self, arch: Arch) -> Kinds:
        """The kinds of layer that this model has."""
        kinds = self.stack.kinds(arch, self.layer)
        return {kind: (count, arrays) for kind, (count, arrays) in kinds.items() if count}


class Model(NamedTuple):
    settings: Settings
    family: Family
    arch: Arch
    job: Job = "train"
    changed: tuple[str, ...] = ()  # the keys that differ from the release's own files
    adjust: Callable[[Arch], Arch] | None = None  # what a foreign model has, and no key can say
    teacher: "Model | None" = None


def model_variables(family: Family, arch: Arch) -> Arrays:
    """Every array of the model, with its full path."""
    yield from under("params/token_embedder", embedding(arch, arch.vocab))
    if arch.positions > 0:
        yield from under("params/decoder/position_embedder", embedding(arch, arch.positions))
    for array in family.stack.arrays(arch, family.layer):
        yield array._replace(path=f"params/decoder/{array.path}", logical=array.logical or None)
    yield from family.final_norm("params/decoder/decoder_norm", arch.embed, arch.dtype)
    if not arch.tied:
        head = "params/decoder/logits_dense"
        yield from dense(head, (arch.embed,), (arch.vocab,), arch.head_names, arch.dtype)
    for number in range(1, arch.predicted_tokens + 1):
        predictor = _token_predictor(family, arch, f"mtp_{number}")
        yield from under(f"params/mtp_block/mtp_layer_{number}", predictor)


def _token_predictor(family: Family, arch: Arch, name: str) -> Arrays:
    for norm in ("embedding_norm", "hidden_state_norm", "final_norm"):
        yield from norms(arch, f"{name}_{norm}")
    both = (2 * arch.embed,)
    yield from dense(f"{name}_projection", both, (arch.embed,), ("embed", None), arch.dtype)
    yield from under(f"{name}_transformer_layer", family.stack.unit(arch, family.layer))
