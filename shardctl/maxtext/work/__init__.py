"""What one of MaxText's training steps holds, multiplies and sends."""

import math
from collections.abc import Iterator
from functools import partial

from shardctl.core.amounts import Amount, Split
from shardctl.core.arrays import Array
from shardctl.core.rules import Axes
from shardctl.core.units import nbytes, parse_dtype
from shardctl.core.workload import Head, Itemsizes, Layer, Options, Turn, Weight, Workload
from shardctl.maxtext import jobs, lora
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.state import ACCUMULATOR
from shardctl.maxtext.step.conditions import gpu_kernels
from shardctl.maxtext.step.trial import Trial
from shardctl.maxtext.work import gaps, policies
from shardctl.maxtext.work.arrays import LayerArrays, in_order, without
from shardctl.maxtext.work.layers import layer_of
from shardctl.maxtext.work.reach import reach_of

_ANY_ROWS = 2  # sizes are per sequence, and MaxText has other rules for a batch of one
_LOSS_BATCH = "activation_embed_and_logits_batch"


def workload_of(trial: Trial) -> Workload:
    settings = trial.settings
    tokens = trial.tokens._replace(
        rows=_ANY_ROWS, experts_split_batch=True, delta_net_splits_batch=True
    )
    arch = trial.arch._replace(tokens=tokens)
    options = Options(
        batch=trial.batch.per_device,
        accumulation=trial.batch.accumulation,
        policy=policies.configured(settings),
        tiles=settings.integer("num_vocab_tiling"),
    )
    itemsizes = _itemsizes(trial)
    turns = list(_turns(trial, arch))
    head = _head(trial, itemsizes)
    can_offload = not arch.pipeline and (trial.family.offloads_scanned_inputs or not arch.scan)
    return Workload(
        options=options,
        length=tokens.length,
        turns=turns,
        head=head,
        itemsizes=itemsizes,
        model_operations=_model_operations(trial, arch),
        policies=policies.worth_a_try(can_offload=can_offload),
        sparing=partial(policies.sparing, can_offload=can_offload),
        settings_for=partial(policies.settings_for, given=options, settings=settings),
        narrower_gradients={"grad_dtype": "bfloat16"} if itemsizes.gradient > 2 else {},
        better_kernel=gpu_kernels.better_kernel(trial),
        for_split_sequences=gpu_kernels.for_split_sequences(trial),
        copied_if_offloaded=_copied_if_offloaded(trial),
        adapters=_adapters(trial),
        missing=tuple(gaps.missing(trial)),
        uncalibrated=tuple(gaps.uncalibrated(trial)),
    )


def _adapters(trial: Trial) -> int:
    if not lora.is_applied(trial.settings, trial.job):
        return 0
    return lora.adapters(trial.dump.arrays.values(), trial.settings, trial.arch.dtype).bytes


def _copied_if_offloaded(trial: Trial) -> tuple[str, ...]:
    if not trial.is_on_tpu or not trial.family.may_copy_offloads:
        return ()
    if trial.arch.experts.number > 1 and trial.expert_path == "capacity":
        return ("out_proj", "mlpwi_0", "mlpwi_1")
    return ("out_proj",)


def _itemsizes(trial: Trial) -> Itemsizes:
    settings = trial.settings
    weight = nbytes(1, trial.arch.dtype)
    gradient = nbytes(1, parse_dtype(settings.text("grad_dtype"), settings.origin("grad_dtype")))
    if lora.freezes_weights(settings, trial.job):  # a frozen weight has none
        gradient = 0
    return Itemsizes(
        weight, nbytes(1, trial.tokens.dtype), min(gradient, weight), _accumulator(trial, weight)
    )


def _accumulator(trial: Trial, weight: int) -> int:
    if not jobs.TRAITS[trial.job].uses_tunix:
        return weight
    is_in_the_state = any(path.startswith(ACCUMULATOR) for path in trial.dump.arrays)
    if is_in_the_state or lora.is_applied(trial.settings, trial.job):
        return 0
    return nbytes(1, "float32")


def _layers(trial: Trial, arch: Arch, microbatches: int) -> dict[str, Layer]:
    layers = {}
    for kind, arrays in trial.family.stack.kinds(arch, trial.family.layer).items():
        layers[kind] = layer_of(
            LayerArrays(trial, arch, arrays, microbatches, reach_of(trial, kind))
        )
    return layers


def _turns(trial: Trial, arch: Arch) -> Iterator[Turn]:
    stack = trial.family.stack
    layers = _layers(trial, arch, microbatches=1)
    counts = stack.census(arch)
    last = list(counts)[-1]
    if arch.predicted_tokens:
        yield _each_alone(layers[last], arch.predicted_tokens, is_scanned=False)
    if arch.pipeline:
        yield _pipelined(trial, arch, last)
        counts[last] = max(
            counts[last] - arch.pipeline.layers * stack.depth(arch) // arch.layers, 0
        )

    together = stack.recomputed_together(arch) if arch.scan else 1
    if together == 1:
        left_over = stack.left_over(arch)
        counts[next(iter(counts))] -= left_over
        for kind, count in counts.items():
            if count:
                yield _each_alone(layers[kind], count, arch.scan)
    else:
        turns, left_over = divmod(sum(counts.values()), together)
        if turns:
            members = [(layers[kind], count // turns) for kind, count in counts.items()]
            if len(members) == 1:
                members = [(layers[last], together)]
            inputs = together * arch.layers // stack.depth(arch)
            yield Turn(members, turns, turns, is_scanned=True, named_inputs=max(inputs, 1))
    if left_over:
        yield _each_alone(next(iter(layers.values())), left_over, is_scanned=False)


def _each_alone(layer: Layer, count: int, is_scanned: bool) -> Turn:
    return Turn([(layer, 1)], repeats=count, runs=count, is_scanned=is_scanned, named_inputs=1)


def _pipelined(trial: Trial, arch: Arch, kind: str) -> Turn:
    """Every stage works in every iteration, on nothing while the pipeline fills and drains."""
    pipeline = arch.pipeline
    assert pipeline is not None
    microbatches = trial.batch.microbatches
    delay = 2 if trial.settings.flag("pipeline_delay_activation_forwarding") else 1
    iterations = microbatches * pipeline.repeats + delay * (pipeline.stages - 1)
    stack = trial.family.stack
    cycle = stack.layers_in_unit(arch)  # MaxText builds one for each layer, and keeps every input
    layer = _layers(trial, arch, microbatches)[kind]
    stages = trial.first_rule("activation_stage")
    queued = None
    if microbatches > pipeline.stages:
        ((split, sequence),) = layer.stream.size.terms.items()
        queued = Amount.of(sequence, Split((*split.axes, *stages), rows=()))
    return Turn(
        layers=[(layer, pipeline.per_stage * (stack.depth(arch) // arch.layers))],
        repeats=pipeline.stages * pipeline.repeats * cycle,
        runs=iterations * cycle,
        is_scanned=True,
        named_inputs=pipeline.per_stage,
        stages=stages,
        queued=queued,
    )


def _head(trial: Trial, itemsizes: Itemsizes) -> Head:
    """The compiler splits the logits as the tokens are, and as the weight's vocabulary is."""
    arch = trial.arch
    embedding = trial.dump.arrays["params/token_embedder/embedding"]
    projection = trial.dump.arrays.get("params/decoder/logits_dense/kernel", embedding)
    rows = in_order(trial.first_rule(_LOSS_BATCH))
    length = without(trial.first_rule("activation_length"), rows)
    vocabulary = without(trial.first_rule("activation_vocab"), (*rows, *length))

    def per_token(whole: float, axes: Axes, row_axes: Axes = rows) -> Amount:
        split = Split(without((*length, *axes), rows), row_axes)
        return Amount.of(whole * trial.batch.length * (1 + arch.predicted_tokens), split)

    def weight(array: Array) -> Weight:
        used = tuple(sorted(set(vocabulary).intersection(array.axes)))
        stored = in_order(array.axes)
        return Weight(math.prod(array.shape or ()), stored, used, without((*rows, *length), used))

    logit_size = 4 if trial.settings.flag("logits_dot_in_fp32") else itemsizes.activation
    logits = per_token(arch.vocab * logit_size, vocabulary)
    of_the_stream = {*trial.first_rule("activation_batch"), *trial.first_rule("activation_stage")}
    as_made = per_token(arch.vocab * logit_size, vocabulary, in_order(of_the_stream & set(rows)))
    embed_axes = in_order(trial.first_rule("activation_embed"))
    sequence = trial.batch.length * arch.embed * itemsizes.activation
    return Head(
        stream=per_token(arch.embed * itemsizes.activation, embed_axes),
        logits=logits,
        regathered=Amount.of(sequence, Split(embed_axes, rows=(), needless=length)),
        copied_logits=as_made - logits,
        operations=per_token(2 * arch.embed * arch.vocab, vocabulary),
        weight=weight(projection),
        others=[] if arch.tied else [weight(embedding)],
    )


def _model_operations(trial: Trial, arch: Arch) -> float:
    """As MaxText counts them: a token's own experts, and attention under a causal mask."""
    tokens = arch.tokens
    assert tokens is not None
    ideal = arch._replace(tokens=tokens._replace(expert_path="sparse"))
    counts = trial.family.stack.census(arch)
    counts[list(counts)[-1]] += arch.predicted_tokens
    forward = 2.0 * arch.embed * arch.vocab * (1 + arch.predicted_tokens)
    layers = _layers(trial, ideal, microbatches=1)
    for kind, count in counts.items():
        for product in layers[kind].products:
            forward += count * sum(product.operations.terms.values()) / tokens.length
    return 3 * forward
