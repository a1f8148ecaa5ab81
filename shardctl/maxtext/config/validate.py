"""What no built-in family follows, what MaxText refuses in the state, and what it ignores."""

import math
from collections.abc import Iterator

from shardctl.core.diagnostics import ShardctlError
from shardctl.core.dump import Layout
from shardctl.core.mesh import Mesh, unplaceable_axis
from shardctl.core.topology import Topology
from shardctl.maxtext import fp8, keys
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.config.mesh import written_size
from shardctl.maxtext.family import EXPERTS, GROUPED_ATTENTION, SWITCHES, Family
from shardctl.maxtext.framework import mesh_refusal, uses_custom_mesh
from shardctl.maxtext.settings import BOOLEANS, LIVE, ErrorOrWarning, Report, Settings
from shardctl.maxtext.stacks import Uniform, WholeCycles

_QUANTIZED_IN_FLIGHT = ("", "int8", "int4", "intmp")  # these keep no scales in the state
_SCALED_UNDER_QWIX = ("fp8_gpu", "fp8_nanoo", "serve_fp8_weight")

_INDEXED_ATTENTION = ("mla", "compressed")
_MOST_MLP_BRANCHES = 9
_EXCLUSIVE = [
    ("shard_exp_on_fsdp", "use_2d_fsdp_sharding"),
    ("moe_wo_fsdp_on_mlp", "shard_exp_on_fsdp"),
    ("moe_wo_fsdp_on_mlp", "use_2d_fsdp_sharding"),
    ("moe_wo_fsdp_on_mlp", "use_batch_split_schedule"),
    ("share_kv_projections", "fused_qkv"),
]


def unmodelled_settings(settings: Settings) -> Iterator[ShardctlError]:
    for key, unmodelled in keys.NOT_MODELLED.items():
        value = settings.value(key)
        if isinstance(value, str) and unmodelled.harmless is False:
            value = BOOLEANS.get(value.lower(), value)
        if key == "mhc_expansion_rate" and value == 0:
            continue  # how base.yml said "off" until February 2026
        if value not in (None, unmodelled.harmless):
            message = f"{key} brings {unmodelled.brings}, which is not modelled"
            yield settings.error(key, message, LIVE)

    quantization = settings.text("quantization")
    if fp8.keeps_scales(settings):
        if settings.value("unquantized_modules"):
            message = "unquantized_modules takes some of fp8's scales away, which is not modelled"
            yield settings.error("unquantized_modules", message, LIVE)
    elif _may_keep_scales(quantization, settings.flag("use_qwix_quantization")):
        message = f"quantization={quantization} may add scales, which are not modelled"
        yield settings.error("quantization", message, LIVE)
    if settings.flag("te_moe_block") and settings.flag("use_random_routing"):
        message = "te_moe_block with use_random_routing adds a key, which is not modelled"
        yield settings.error("te_moe_block", message, LIVE)
    kernel = settings.text("attention")
    if kernel.startswith("vllm"):
        message = f"attention={kernel} has vLLM's paged cache, which is not modelled"
        yield settings.error("attention", message, LIVE)
    yield from fp8.problems(settings)


def _may_keep_scales(quantization: str, uses_qwix: bool) -> bool:
    if quantization in _QUANTIZED_IN_FLIGHT:
        return False
    return not uses_qwix or quantization in _SCALED_UNDER_QWIX


def validate_model(settings: Settings, family: Family, arch: Arch | None, report: Report) -> None:
    """Without an `arch`, some size was at fault, and only the switches can be judged."""
    report.gather(_ignored_switches(settings, family))
    report.gather(_clashing_switches(settings))
    if isinstance(settings.value("per_device_batch_size"), str):
        report.attempt(lambda each: each.number("per_device_batch_size"), settings)
    if arch is None:
        return
    report.gather(_attention(settings, family, arch))
    report.gather(_mlp_and_experts(settings, family, arch))
    report.gather(_rule_set(settings, arch))
    report.gather(_ignored_keys(settings))
    report.gather(family.problems(arch, settings))
    report.gather(_cycles(settings, family, arch))
    report.gather(_pipeline(settings, family, arch))


def validate_mesh(
    settings: Settings, layout: Layout, topology: Topology, mesh: Mesh
) -> Iterator[ErrorOrWarning]:
    refusal = mesh_refusal(layout, mesh, None)
    if refusal:
        yield refusal
    if not layout.custom_mesh:
        return
    if not uses_custom_mesh(layout, mesh):
        message = "MaxText ignores custom_mesh on one slice, unless physical axes may be split"
        yield settings.warning("custom_mesh", message, "add allow_split_physical_axes=true")
    elif unplaceable_axis(topology, [16, 16]) is not None:
        message = (
            f"custom_mesh={layout.custom_mesh} needs slices of 16x16 chips, "
            f"which a {topology.name} is not"
        )
        yield settings.error("custom_mesh", message, "leave custom_mesh out")


def _ignored_switches(settings: Settings, family: Family) -> Iterator[ErrorOrWarning]:
    for key in SWITCHES:
        if settings.flag(key) and key not in family.reads:
            yield settings.warning(key, f"MaxText's {family.name} block ignores {key}")


def _clashing_switches(settings: Settings) -> Iterator[ErrorOrWarning]:
    for first, second in _EXCLUSIVE:
        if settings.flag(first) and settings.flag(second):
            message = f"MaxText refuses {first} together with {second}"
            error = settings.error(first, message, "turn one of them off")
            yield error.guessing(**{first: "false"})
    if settings.flag("moe_wo_fsdp_on_mlp"):
        ruled = {rule.name for rule in settings.rules}
        if not {"mlp_moe_out", "embed_moe_out"} <= ruled:
            message = "moe_wo_fsdp_on_mlp needs rules for mlp_moe_out and embed_moe_out"
            yield settings.error("moe_wo_fsdp_on_mlp", message, "add custom_mesh_and_rule=cp-as-ep")
    if settings.flag("use_indexer") and settings.text("attention_type") not in _INDEXED_ATTENTION:
        message = "MaxText has an indexer only for attention_type=mla"
        yield settings.error("use_indexer", message, "turn use_indexer off")
    if settings.flag("parameter_memory_host_offload") and settings.integer("param_scan_axis", 0):
        message = "MaxText offloads parameters only when layers are stacked in front"
        yield settings.error("parameter_memory_host_offload", message, "add param_scan_axis=0")


def _attention(settings: Settings, family: Family, arch: Arch) -> Iterator[ErrorOrWarning]:
    sizes = arch.attention
    if family.reads_all(GROUPED_ATTENTION) and sizes.heads % sizes.kv_heads:
        message = f"{sizes.heads} query heads cannot be grouped over {sizes.kv_heads} KV heads"
        advice = "make base_num_kv_heads divide base_num_query_heads"
        yield settings.error("base_num_kv_heads", message, advice)
    if arch.latent:
        yield from _latent_attention(settings, family, arch)
    is_balanced = settings.flag("context_parallel_load_balance")
    context_size = written_size(settings, "context") * written_size(settings, "context_usp_ulysses")
    if arch.delta_net and is_balanced and context_size > 1:
        message = "linear attention cannot balance its load under context parallelism"
        advice = "add context_parallel_load_balance=false"
        error = settings.error("ici_context_parallelism", message, advice)
        yield error.guessing(context_parallel_load_balance="false")


def _latent_attention(settings: Settings, family: Family, arch: Arch) -> Iterator[ErrorOrWarning]:
    kind = settings.text("attention_type")
    if kind != "mla":
        message = f"MaxText's {family.name} block cannot have attention_type={kind}"
        yield settings.error("attention_type", message, "set attention_type=mla")
    for key in ("fused_qkv", "share_kv_projections"):
        if settings.flag(key):
            yield settings.error(key, f"MaxText refuses {key} with latent attention", "turn it off")
    if arch.attention.heads != arch.attention.kv_heads:
        message = "latent attention needs base_num_kv_heads = base_num_query_heads"
        yield settings.error("base_num_kv_heads", message)


def _mlp_and_experts(settings: Settings, family: Family, arch: Arch) -> Iterator[ErrorOrWarning]:
    if not 0 < arch.mlp_branches <= _MOST_MLP_BRANCHES:
        message = "mlp_activations must name one or a few activations"
        yield settings.error("mlp_activations", message)
    dense_layers = family.stack.layers_before_pipeline(arch)
    if dense_layers > arch.layers:
        message = f"{dense_layers} dense layers are more than all {arch.layers} layers"
        yield settings.error("first_num_dense_layers", message)
    if settings.integer("num_experts") == 1:
        return
    if not family.reads_all(EXPERTS):
        settings.integer("base_moe_mlp_dim")  # MaxText wants it all the same
        message = f"MaxText's {family.name} block has no experts, and ignores num_experts"
        yield settings.warning("num_experts", message)
        return
    experts = arch.experts
    alternates = arch.cycle > 1 or settings.integer("interleave_moe_layer_step") > 1
    has_dense_layers = alternates or experts.first_dense > 0
    if arch.mlp != experts.width and not has_dense_layers and not family.has_two_mlp_widths:
        message = (
            f"every layer has experts, so base_mlp_dim ({arch.mlp}) "
            f"must equal base_moe_mlp_dim ({experts.width})"
        )
        yield settings.error("base_mlp_dim", message, "set both")


def _rule_set(settings: Settings, arch: Arch) -> Iterator[ErrorOrWarning]:
    key = "custom_mesh_and_rule"
    name = settings.text(key)
    experts = arch.experts
    if name == "tp-as-ep":
        tensor = written_size(settings, "tensor")
        ways = tensor * written_size(settings, "expert")
        if tensor == 1 or (ways > 0 and experts.number % ways):
            message = (
                "tp-as-ep needs tensor parallelism, "
                f"and expert × tensor ({ways}) must divide the experts"
            )
            advice = "change ici_tensor_parallelism or ici_expert_parallelism"
            error = settings.error(key, message, advice)
            yield error.guessing(**_tp_as_ep(settings, experts.number))
    if name == "expert-on-fsdp-ep" and experts.number > 1 and experts.wi_names[0] != "exp":
        message = "expert-on-fsdp-ep needs the experts' standard layout"
        yield settings.error(key, message, "turn off shard_exp_on_fsdp and the like")


def _tp_as_ep(settings: Settings, experts: int) -> dict[str, object]:
    """The nearest sizes that the rule set takes, or no rule set where there are none."""
    tensor = math.gcd(max(written_size(settings, "tensor"), 2), experts)
    if tensor == 1:
        return {"custom_mesh_and_rule": '""'}
    expert = math.gcd(max(written_size(settings, "expert"), 1), experts // tensor)
    return {"ici_tensor_parallelism": tensor, "ici_expert_parallelism": expert}


def _ignored_keys(settings: Settings) -> Iterator[ErrorOrWarning]:
    for key in keys.OVERWRITTEN:
        if settings.is_set(key):
            yield settings.warning(key, f"MaxText overwrites {key}", f"set base_{key}")
    if settings.flag("enable_diloco"):
        message = "DiLoCo's outer parameters and optimizer come on top of this, and are not counted"
        yield settings.warning("enable_diloco", message)


def _cycles(settings: Settings, family: Family, arch: Arch) -> Iterator[ErrorOrWarning]:
    if not arch.scan or arch.pipeline or not isinstance(family.stack, WholeCycles):
        return
    key = "inhomogeneous_layer_cycle_interval"
    cycles, rest = divmod(arch.layers, arch.cycle)
    if rest:
        message = f"{arch.layers} layers are not whole cycles of {arch.cycle} ({key})"
        advice = "change one of the two, or set scan_layers=false"
        yield settings.error("base_num_decoder_layers", message, advice)
    elif arch.cycle > 1 and isinstance(family.stack, Uniform):
        message = (
            f"the {family.name} block has no cycles, "
            f"so MaxText builds {cycles} of {arch.layers} layers"
        )
        yield settings.warning(key, message, f"set {key}=1")


def _pipeline(settings: Settings, family: Family, arch: Arch) -> Iterator[ErrorOrWarning]:
    if arch.pipeline is None:
        return
    if settings.flag("use_index_share"):
        message = "MaxText refuses use_index_share in a pipeline"
        yield settings.error("use_index_share", message, "use no pipeline stages")
    if family.stack.layers_in_unit(arch) > 1:
        message = (
            f"in a pipeline MaxText builds a whole cycle of {family.name} layers "
            "for each layer asked for"
        )
        advice = "the parameter count shows what it builds"
        yield settings.warning("ici_pipeline_parallelism", message, advice)
    if arch.pipeline.layers > arch.layers - family.stack.layers_before_pipeline(arch):
        message = "MaxText builds all of pipeline_parallel_layers, more than the model has"
        yield settings.warning("pipeline_parallel_layers", message)
