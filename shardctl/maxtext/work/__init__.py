"""What one of MaxText's training steps holds, multiplies and sends."""

from collections.abc import Callable, Iterator
from functools import partial

from shardctl.core.arrays import PARAMS
from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes
from shardctl.core.step_cost import Amount, Split
from shardctl.core.wording import nbytes
from shardctl.core.workload import Head, Itemsizes, Layer, Options, RematBlock, Workload
from shardctl.maxtext import fp8, jobs, keys, lora
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.blocks import LOSS_BATCH
from shardctl.maxtext.state import ACCUMULATOR
from shardctl.maxtext.step.conditions import experts, gpu_kernels
from shardctl.maxtext.step.launch import MaxTextLaunch
from shardctl.maxtext.work import policies
from shardctl.maxtext.work.arrays import LayerArrays, axes_except, sorted_axes
from shardctl.maxtext.work.layers import layer_of, weight_of

_ANY_ROWS = 2  # sizes are per sequence, and MaxText has other rules for a batch of one

# Each of these holds memory of its own, or moves the peak, once it differs from its default.
_NOT_COUNTED = (
    "use_indexer",
    "use_multimodal",
    "enable_diloco",
    "parameter_memory_host_offload",
    "use_batch_split_schedule",
    "te_moe_block",
    "pipeline_fsdp_ag_once",
    "pipeline_fsdp_ag_per_repeat",
    "prefetch_fsdp_weights",
    "save_fsdp_gathered_weights",
    "expert_replicas_per_device",
)
_NOT_COUNTED_IN_A_CUSTOM_POLICY = ("gdn", "gdn_states", "ulysses_qkv", "moe_routed_output")
_NEVER_COMPARED = (
    "dtype",
    "mtp_num_layers",
    "custom_mesh_and_rule",
    "trainable_parameters_mask",
    "shard_mode",
    "num_moe_token_chunks",
    "ragged_buffer_factor",
    "num_layers_per_pipeline_stage",
)
_COMPARED_CHIPS = (
    "v4",
    "v5e",
    "v5p",
    "v6e",
    "tpu7x",
    "H100",
    "H200",
)  # an H200 compiles as an H100


def workload_of(launch: MaxTextLaunch, teacher: Workload | None = None) -> Workload:
    settings = launch.settings
    tokens = launch.tokens._replace(
        rows=_ANY_ROWS, experts_split_batch=True, delta_net_splits_batch=True
    )
    arch = launch.arch._replace(tokens=tokens)
    options = Options(
        batch=launch.batch.per_device,
        accumulation=launch.batch.accumulation,
        policy=policies.configured(settings),
        tiles=settings.integer("num_vocab_tiling"),
    )
    itemsizes = _itemsizes(launch)
    blocks = list(_remat_blocks(launch, arch))
    head = _head(launch, itemsizes)
    can_offload = not arch.pipeline and (launch.family.offloads_scanned_inputs or not arch.scan)
    work = Workload(
        options=options,
        length=tokens.length,
        blocks=blocks,
        head=head,
        itemsizes=itemsizes,
        model_flops=_model_flops(launch, arch),
        policies=policies.candidate_policies(can_offload=can_offload),
        sparing=partial(policies.sparing, can_offload=can_offload),
        settings_for=partial(policies.settings_for, given=options, settings=settings),
        narrower_gradients={"grad_dtype": "bfloat16"} if itemsizes.gradient > 2 else {},
        sharded_attention=gpu_kernels.sharded_attention(launch),
        narrower_weights=_narrower_weights(launch, itemsizes),
        mesh_settings=_mesh_settings(launch),
        copied_if_offloaded=_copied_if_offloaded(launch),
        adapters=_adapters(launch),
        undonated=(PARAMS, jobs.TEACHER_ARRAYS) if jobs.TRAITS[launch.job].uses_tunix else (),
        forward_only=None,
        distills=teacher is not None,
        missing=(*_missing(launch), *(teacher.missing if teacher else ())),
        uncalibrated=tuple(_uncalibrated(launch)),
    )
    frozen = work if jobs.has_reference(launch.job, settings) else teacher
    if frozen is None:
        return work
    return work._replace(forward_only=frozen, model_flops=work.model_flops + frozen.model_flops / 3)


def _narrower_weights(launch: MaxTextLaunch, itemsizes: Itemsizes) -> dict[str, str]:
    if lora.is_applied(launch.settings, launch.job) and itemsizes.weight > itemsizes.activation:
        return {"weight_dtype": launch.settings.text("dtype")}
    return {}


def _mesh_settings(launch: MaxTextLaunch) -> Callable[[Mesh], list[dict[str, str]]]:
    for_context = gpu_kernels.context_parallel_settings(launch)
    may_sort_ragged = experts.may_sort_ragged(launch)
    expert_axes = launch.first_rule("exp")

    def choices(mesh: Mesh) -> list[dict[str, str]]:
        needed = for_context if mesh.splitting(["context"]) else {}
        if not may_sort_ragged or mesh.ways(expert_axes) == 1:
            return [needed]
        if not experts.suits_ragged_sort(launch, mesh):
            return [needed]
        ragged = {"use_ragged_sort": "true"}
        return [needed | ragged, needed | {"use_ring_of_experts": "true"} | ragged]

    return choices


def _adapters(launch: MaxTextLaunch) -> int:
    if not lora.is_applied(launch.settings, launch.job):
        return 0
    return lora.adapters(launch.dump.arrays.values(), launch.settings, launch.arch.dtype).bytes


def _copied_if_offloaded(launch: MaxTextLaunch) -> tuple[str, ...]:
    if not launch.is_on_tpu or not launch.family.may_copy_offloads:
        return ()
    if launch.has_experts and launch.expert_path == "capacity":
        return ("out_proj", "mlpwi_0", "mlpwi_1")
    return ("out_proj",)


def _itemsizes(launch: MaxTextLaunch) -> Itemsizes:
    settings = launch.settings
    weight = nbytes(1, launch.arch.dtype)
    gradient = nbytes(1, settings.dtype("grad_dtype"))
    if lora.freezes_weights(settings, launch.job):  # a frozen weight has none
        gradient = 0
    activation = nbytes(1, launch.tokens.dtype)
    return Itemsizes(weight, activation, min(gradient, weight), _accumulator(launch, weight))


def _accumulator(launch: MaxTextLaunch, weight: int) -> int:
    if not jobs.TRAITS[launch.job].uses_tunix:
        return weight
    is_in_the_state = any(path.startswith(ACCUMULATOR) for path in launch.dump.arrays)
    if is_in_the_state or lora.is_applied(launch.settings, launch.job):
        return 0
    return nbytes(1, "float32")


def _census(launch: MaxTextLaunch) -> dict[str, int]:
    return {kind: count for kind, (count, _) in launch.family.layer_kinds(launch.arch).items()}


def _layers(launch: MaxTextLaunch, arch: Arch, microbatches: int) -> dict[str, Layer]:
    layers = {}
    for kind, (_, arrays) in launch.family.layer_kinds(arch).items():
        layers[kind] = layer_of(LayerArrays(launch, arch, kind, arrays, microbatches))
    return layers


def _remat_blocks(launch: MaxTextLaunch, arch: Arch) -> Iterator[RematBlock]:
    stack = launch.family.stack
    layers = _layers(launch, arch, microbatches=1)
    counts = _census(launch)
    last = list(counts)[-1]
    if arch.predicted_tokens:
        yield _each_alone(layers[last], arch.predicted_tokens, is_scanned=False)
    if arch.pipeline:
        yield _pipelined(launch, arch, last)
        in_pipeline = arch.pipeline.layers * stack.depth(arch) // arch.layers
        counts[last] = max(counts[last] - in_pipeline, 0)

    together = stack.recomputed_together(arch) if arch.scan else 1
    if together == 1:
        left_over = stack.left_over(arch)
        counts[next(iter(counts))] -= left_over
        for kind, count in counts.items():
            if count:
                yield _each_alone(layers[kind], count, arch.scan)
    else:
        blocks, left_over = divmod(sum(counts.values()), together)
        if blocks:
            members = [(layers[kind], count // blocks) for kind, count in counts.items()]
            if len(members) == 1:
                members = [(layers[last], together)]
            inputs = together * arch.layers // stack.depth(arch)
            yield RematBlock(members, blocks, blocks, is_scanned=True, named_inputs=max(inputs, 1))
    if left_over:
        yield _each_alone(next(iter(layers.values())), left_over, is_scanned=False)


def _each_alone(layer: Layer, count: int, is_scanned: bool) -> RematBlock:
    return RematBlock(
        [(layer, 1)], repeats=count, runs=count, is_scanned=is_scanned, named_inputs=1
    )


def _pipelined(launch: MaxTextLaunch, arch: Arch, kind: str) -> RematBlock:
    """Every stage works in every iteration, on nothing while the pipeline fills and drains."""
    pipeline = arch.pipeline
    assert pipeline is not None
    microbatches = launch.batch.microbatches
    delay = 2 if launch.settings.flag("pipeline_delay_activation_forwarding") else 1
    iterations = microbatches * pipeline.repeats + delay * (pipeline.stages - 1)
    stack = launch.family.stack
    cycle = stack.layers_in_unit(arch)  # MaxText builds one for each layer, and keeps every input
    layer = _layers(launch, arch, microbatches)[kind]
    stages = launch.first_rule("activation_stage")
    queued = None
    if microbatches > pipeline.stages:
        ((split, sequence),) = layer.stream.size.terms.items()
        queued = Amount.of(sequence, Split((*split.axes, *stages), rows=()))
    return RematBlock(
        layers=[(layer, pipeline.per_stage * (stack.depth(arch) // arch.layers))],
        repeats=pipeline.stages * pipeline.repeats * cycle,
        runs=iterations * cycle,
        is_scanned=True,
        named_inputs=pipeline.per_stage,
        stages=stages,
        queued=queued,
    )


def _head(launch: MaxTextLaunch, itemsizes: Itemsizes) -> Head:
    """The compiler splits the logits as the tokens are, and as the weight's vocabulary is."""
    arch = launch.arch
    embedding = launch.dump.arrays["params/token_embedder/embedding"]
    projection = launch.dump.arrays.get("params/decoder/logits_dense/kernel", embedding)
    rows = sorted_axes(launch.first_rule(LOSS_BATCH))
    length = axes_except(launch.first_rule("activation_length"), rows)
    vocabulary = axes_except(launch.first_rule("activation_vocab"), (*rows, *length))

    def per_token(whole: float, axes: Axes, row_axes: Axes = rows) -> Amount:
        split = Split(axes_except((*length, *axes), rows), row_axes)
        return Amount.of(whole * launch.example_tokens * (1 + arch.predicted_tokens), split)

    logit_size = 4 if launch.settings.flag("logits_dot_in_fp32") else itemsizes.activation
    logits = per_token(arch.vocab * logit_size, vocabulary)
    of_the_stream = {*launch.first_rule("activation_batch"), *launch.first_rule("activation_stage")}
    as_made = per_token(arch.vocab * logit_size, vocabulary, sorted_axes(of_the_stream & set(rows)))
    embed_axes = sorted_axes(launch.first_rule("activation_embed"))
    sequence = launch.example_tokens * arch.embed * itemsizes.activation
    return Head(
        stream=per_token(arch.embed * itemsizes.activation, embed_axes),
        logits=logits,
        regathered=Amount.of(sequence, Split(embed_axes, rows=(), needless=length)),
        copied_logits=as_made - logits,
        flops=per_token(2 * arch.embed * arch.vocab, vocabulary),
        weight=weight_of(projection, vocabulary, (*rows, *length)),
        others=[] if arch.tied else [weight_of(embedding, vocabulary, (*rows, *length))],
    )


def _model_flops(launch: MaxTextLaunch, arch: Arch) -> float:
    """As MaxText counts them: a token's own experts, and attention under a causal mask."""
    tokens = arch.tokens
    assert tokens is not None
    ideal = arch._replace(tokens=tokens._replace(expert_path="sparse"))
    counts = _census(launch)
    counts[list(counts)[-1]] += arch.predicted_tokens
    forward = 2.0 * arch.embed * arch.vocab * (1 + arch.predicted_tokens)
    forward *= jobs.TRAITS[launch.job].sequences
    layers = _layers(launch, ideal, microbatches=1)
    for kind, count in counts.items():
        for matmul in layers[kind].matmuls:
            forward += count * sum(matmul.flops.terms.values()) / tokens.length
    return (2 if lora.freezes_weights(launch.settings, launch.job) else 3) * forward


def _changed(launch: MaxTextLaunch, names: tuple[str, ...]) -> Iterator[str]:
    for key in names:
        value = launch.settings.value(key)
        if value and str(value).lower() != str(keys.default(key)).lower():
            yield f"{key}={str(value).lower()}"


def _missing(launch: MaxTextLaunch) -> Iterator[str]:
    yield from _changed(launch, _NOT_COUNTED)
    if launch.job == "distill" and launch.settings.value("distill_beta"):
        yield "the features that distill_beta compares"
    if launch.job == "distill" and launch.batch.accumulation > 1:
        yield "the copies that MultiSteps makes when it accumulates"
    if launch.splits_length_twice:
        yield "context together with tensor_sequence"
    if launch.settings.text("remat_policy") == "custom":
        yield from _changed(launch, _NOT_COUNTED_IN_A_CUSTOM_POLICY)


def _uncalibrated(launch: MaxTextLaunch) -> Iterator[str]:
    if launch.topology.chip.name not in _COMPARED_CHIPS:
        yield launch.topology.chip.name
    if not launch.family.is_calibrated:
        yield f"the {launch.family.name} family"
    if lora.freezes_weights(launch.settings, launch.job):
        yield "LoRA"
    if fp8.has_fp8_weights(launch.settings):
        yield "fp8 weights"
    if jobs.TRAITS[launch.job].uses_tunix:  # compared on a few GPU launches, and not fitted
        yield jobs.TRAITS[launch.job].title
    yield from _changed(launch, _NEVER_COMPARED)
