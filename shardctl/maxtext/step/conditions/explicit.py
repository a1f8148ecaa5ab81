"""shard_mode=explicit, in which shardings are types, and two that meet must agree."""

from collections.abc import Iterator

from shardctl.core.diagnostics import Diagnostic
from shardctl.core.rules import Axes, Spec
from shardctl.core.step import BATCH as BATCH_PATH
from shardctl.maxtext.blocks.activations import ATTENTION_INPUT, BATCH, EMBED, LENGTH, RESIDUAL
from shardctl.maxtext.family import GROUPED_ATTENTION
from shardctl.maxtext.step.trial import ULYSSES_AXIS, Changes, Trial

CODE = "explicit-mode"
_EMBEDDED = ("activation_embed_and_logits_batch", LENGTH, EMBED)


def faults(trial: Trial) -> Iterator[Diagnostic]:
    if not trial.is_explicit:
        return
    if not trial.family.takes_explicit_mode:
        yield _refusal(trial, "family", f"is not written for the {trial.family.name} block")
        return
    yield from _carry(trial)
    yield from _reordering(trial)
    yield from _projections(trial)
    yield from _rotation(trial)
    yield from _plain_attention(trial)
    yield from _attention(trial)
    yield from _zero1(trial)
    yield from _experts(trial)


def _refusal(
    trial: Trial,
    cause: str,
    problem: str,
    *changes: Changes,
    axes: Axes = (),
    names: tuple[str, ...] = (),
) -> Diagnostic:
    """Auto mode is always a way out."""
    message = f"explicit mode {problem}"
    auto = {"shard_mode": "auto"}
    return trial.fault(CODE, f"explicit {cause}", message, *changes, auto, axes=axes, names=names)


def _differing(first: Spec, second: Spec) -> Axes:
    axes: set[str] = set()
    for one, other in zip(first, second, strict=True):
        if one != other:
            axes |= set(one) ^ set(other) or set(one)
    return tuple(sorted(axes))


def _carry(trial: Trial) -> Iterator[Diagnostic]:
    """A scan or a pipeline must give back the type that it was given."""
    if trial.arch.pipeline:
        given = (BATCH, LENGTH, EMBED)
        what = "the pipeline's buffer"
    elif trial.arch.scan:
        given = _EMBEDDED
        what = "the embedding's output"
    else:
        return
    axes = _differing(trial.spec(*given), trial.spec(*RESIDUAL))
    if axes:
        problem = (
            f"needs the residual stream split as {what} is, "
            f"and the two differ in {trial.spell(axes)}"
        )
        yield _refusal(trial, "carry", problem, axes=axes, names=(*given, *RESIDUAL))


def _reordering(trial: Trial) -> Iterator[Diagnostic]:
    """Load balancing cuts the batch's length into two halves of one chunk for each device."""
    size = trial.mesh.ways([trial.context_axis])
    key = "context_parallel_load_balance"
    if size == 1 or not trial.settings.flag(key) or not trial.activations:
        return
    batch = trial.activations[BATCH_PATH]
    length_axes = trial.splits(batch)[1]
    if size % trial.mesh.ways(length_axes):
        problem = f"cannot balance the load of a sequence that {trial.spell(length_axes)} splits"
        yield _refusal(trial, "reordering", problem, {key: False}, names=tuple(trial.names(batch)))


def _projections(trial: Trial) -> Iterator[Diagnostic]:
    """These two do not say how their output is split, which JAX asks if they sum over a split."""
    arch = trial.arch
    _, _, input_axes = trial.spec(*ATTENTION_INPUT)
    if arch.attention.fused and trial.family.reads_all(GROUPED_ATTENTION) and input_axes:
        problem = f"cannot have fused_qkv with its input split over {trial.spell(input_axes)}"
        yield _refusal(trial, "fused", problem, axes=input_axes)
    _, _, embed_axes = trial.spec(BATCH, LENGTH, EMBED)
    if arch.predicted_tokens and embed_axes:
        problem = f"cannot predict several tokens with {trial.spell(embed_axes)} on the embedding"
        yield _refusal(trial, "prediction", problem, axes=embed_axes)


def _rotation(trial: Trial) -> Iterator[Diagnostic]:
    """Queries are split like the attention's input, and their positions like the batch."""
    if not trial.family.reads_all(GROUPED_ATTENTION) or not trial.activations:
        return
    batch = trial.activations[BATCH_PATH]
    batch_rows, batch_length = trial.splits(batch)
    rows, length, _ = trial.spec(*ATTENTION_INPUT)
    pairs = {"length": (length, batch_length)}
    if not trial.arch.pipeline:  # which splits the positions' rows anew
        pairs["rows"] = (rows, batch_rows)
    for what, (of_queries, of_positions) in pairs.items():
        if not of_queries or not of_positions or of_queries == of_positions:
            continue
        problem = (
            f"cannot rotate queries whose {what} {trial.spell(of_queries)} splits "
            f"by positions that {trial.spell(of_positions)} splits"
        )
        names = (*ATTENTION_INPUT, *trial.names(batch))
        yield _refusal(trial, "rotation", problem, names=names)
        return


def _plain_attention(trial: Trial) -> Iterator[Diagnostic]:
    """Its scores have the sequence twice, and one axis cannot split both."""
    is_plain = trial.settings.text("attention") == "dot_product"
    if not (is_plain or (trial.is_on_tpu and not trial.uses_splash)):
        return
    for path in trial.paths("/output")[:1]:
        query = trial.activations[path.replace("/output", "/query")]
        _, length_axes, _, head_dim_axes = trial.splits(query)
        if not length_axes and trial.settings.flag("context_parallel_load_balance"):
            length_axes = trial.mesh.splitting([trial.context_axis])  # the mask's positions
        if length_axes:
            problem = "cannot run dot_product attention on a sequence split over "
            problem += trial.spell(length_axes)
        elif head_dim_axes:
            problem = (
                f"cannot run dot_product attention on heads cut by {trial.spell(head_dim_axes)}"
            )
        else:
            return
        yield _refusal(
            trial, "plain attention", problem, axes=length_axes, names=tuple(trial.names(query))
        )


def _zero1(trial: Trial) -> Iterator[Diagnostic]:
    """An update cannot be added to a weight whose dimension `data` has joined another axis in."""
    if not trial.dump.layout.zero1 or trial.mesh.ways(["data"]) == 1:
        return
    axes = trial.axes("embed")
    if trial.arch.experts.number > 1:
        axes = axes or trial.axes("exp")
    if axes:
        problem = f"cannot have ZeRO-1 on weights that {trial.spell(axes)} splits too"
        yield _refusal(trial, "zero1", problem, axes=axes)


def _attention(trial: Trial) -> Iterator[Diagnostic]:
    arch = trial.arch
    norm_axes = trial.axes("norm")
    if arch.latent and norm_axes:
        problem = f"cannot split the norms of latent attention over {trial.spell(norm_axes)}"
        yield _refusal(trial, "latent", problem, axes=norm_axes)
    sequence_axes = ("context", ULYSSES_AXIS)
    if arch.delta_net and any(trial.written(axis) > 1 for axis in sequence_axes):
        problem = "has no context parallelism for linear attention"
        yield _refusal(trial, "linear attention", problem, axes=sequence_axes)


def _experts(trial: Trial) -> Iterator[Diagnostic]:
    """Only the sparse path says how each product is split."""
    if trial.arch.experts.number == 1 or trial.expert_path == "sparse":
        return
    if trial.arch.delta_net or trial.mesh.devices > 1:
        problem = "cannot run experts with sparse_matmul=false"
        yield _refusal(trial, "experts", problem, {"sparse_matmul": True})
