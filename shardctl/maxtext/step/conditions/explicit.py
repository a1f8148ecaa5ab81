"""shard_mode=explicit, in which shardings are types, and two that meet must agree."""

from collections.abc import Iterable, Iterator

from shardctl.core.arrays import BATCH as BATCH_PATH
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.rules import Axes, Spec
from shardctl.maxtext.blocks import ATTENTION_INPUT, BATCH, EMBED, LENGTH, LOSS_BATCH, RESIDUAL
from shardctl.maxtext.family import GROUPED_ATTENTION
from shardctl.maxtext.settings import Changes
from shardctl.maxtext.step.launch import ULYSSES_AXIS, MaxTextLaunch

CODE = "explicit-mode"
_EMBEDDED = (LOSS_BATCH, LENGTH, EMBED)


def faults(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    if not launch.is_explicit:
        return
    if not launch.family.takes_explicit_mode:
        yield _refusal(launch, "family", f"is not written for the {launch.family.name} block")
        return
    yield from _carry(launch)
    yield from _reordering(launch)
    yield from _projections(launch)
    yield from _rope(launch)
    yield from _dot_product_attention(launch)
    yield from _attention(launch)
    yield from _zero1(launch)
    yield from _experts(launch)


def _refusal(
    launch: MaxTextLaunch,
    cause: str,
    problem: str,
    *changes: Changes,
    axes: Axes = (),
    names: Iterable[str] = (),
) -> Diagnostic:
    """Auto mode is always a way out."""
    message = f"explicit mode {problem}"
    auto = {"shard_mode": "auto"}
    return launch.fault(CODE, f"explicit {cause}", message, *changes, auto, axes=axes, names=names)


def _differing(first: Spec, second: Spec) -> Axes:
    axes: set[str] = set()
    for one, other in zip(first, second, strict=True):
        if one != other:
            axes |= set(one) ^ set(other) or set(one)
    return tuple(sorted(axes))


def _carry(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    """A scan or a pipeline must give back the type that it was given."""
    if launch.arch.pipeline:
        given = (BATCH, LENGTH, EMBED)
        what = "the pipeline's buffer"
    elif launch.arch.scan:
        given = _EMBEDDED
        what = "the embedding's output"
    else:
        return
    axes = _differing(launch.spec(*given), launch.spec(*RESIDUAL))
    if axes:
        problem = (
            f"needs the residual stream split as {what} is, "
            f"and the two differ in {launch.spell(axes)}"
        )
        yield _refusal(launch, "carry", problem, axes=axes, names=(*given, *RESIDUAL))


def _reordering(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    """Load balancing cuts the batch's length into two halves of one chunk for each device."""
    size = launch.context_ways
    key = "context_parallel_load_balance"
    if size == 1 or not launch.settings.flag(key) or not launch.activations:
        return
    batch = launch.activations[BATCH_PATH]
    length_axes = launch.splits(batch)[1]
    if size % launch.mesh.ways(length_axes):
        problem = f"cannot balance the load of a sequence that {launch.spell(length_axes)} splits"
        yield _refusal(launch, "reordering", problem, {key: False}, names=launch.names(batch))


def _projections(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    """These two do not say how their output is split, which JAX asks if they sum over a split."""
    arch = launch.arch
    _, _, input_axes = launch.spec(*ATTENTION_INPUT)
    if arch.attention.fused and launch.family.reads_all(GROUPED_ATTENTION) and input_axes:
        problem = f"cannot have fused_qkv with its input split over {launch.spell(input_axes)}"
        yield _refusal(launch, "fused", problem, axes=input_axes)
    _, _, embed_axes = launch.spec(BATCH, LENGTH, EMBED)
    if arch.predicted_tokens and embed_axes:
        problem = f"cannot predict several tokens with {launch.spell(embed_axes)} on the embedding"
        yield _refusal(launch, "prediction", problem, axes=embed_axes)


def _rope(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    """Queries are split like the attention's input, and their positions like the batch."""
    if not launch.family.reads_all(GROUPED_ATTENTION) or not launch.activations:
        return
    batch = launch.activations[BATCH_PATH]
    batch_rows, batch_length = launch.splits(batch)
    rows, length, _ = launch.spec(*ATTENTION_INPUT)
    pairs = {"length": (length, batch_length)}
    if not launch.arch.pipeline:  # which splits the positions' rows anew
        pairs["rows"] = (rows, batch_rows)
    for what, (of_queries, of_positions) in pairs.items():
        if not of_queries or not of_positions or of_queries == of_positions:
            continue
        problem = (
            f"cannot apply RoPE to queries whose {what} {launch.spell(of_queries)} splits "
            f"with positions that {launch.spell(of_positions)} splits"
        )
        names = (*ATTENTION_INPUT, *launch.names(batch))
        yield _refusal(launch, "rotation", problem, names=names)
        return


def _dot_product_attention(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    """Its scores have the sequence twice, and one axis cannot split both."""
    is_dot_product = launch.settings.text("attention") == "dot_product"
    if not (is_dot_product or (launch.is_on_tpu and not launch.uses_splash)):
        return
    output = launch.find("/output")
    if output is None:
        return
    query = launch.activations[output.path.replace("/output", "/query")]
    _, length_axes, _, head_dim_axes = launch.splits(query)
    if not length_axes and launch.settings.flag("context_parallel_load_balance"):
        length_axes = launch.mesh.splitting([launch.context_axis])  # the mask's positions
    if length_axes:
        operand = f"a sequence split over {launch.spell(length_axes)}"
    elif head_dim_axes:
        operand = f"heads cut by {launch.spell(head_dim_axes)}"
    else:
        return
    problem = f"cannot run dot_product attention on {operand}"
    yield _refusal(launch, "plain attention", problem, axes=length_axes, names=launch.names(query))


def _attention(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    arch = launch.arch
    norm_axes = launch.axes("norm")
    if arch.latent and norm_axes:
        problem = f"cannot split the norms of latent attention over {launch.spell(norm_axes)}"
        yield _refusal(launch, "latent", problem, axes=norm_axes)
    sequence_axes = ("context", ULYSSES_AXIS)
    if arch.delta_net and any(launch.written(axis) > 1 for axis in sequence_axes):
        problem = "has no context parallelism for linear attention"
        yield _refusal(launch, "linear attention", problem, axes=sequence_axes)


def _zero1(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    """An update cannot be added to a weight whose dimension `data` has joined another axis in."""
    if not launch.dump.layout.zero1 or launch.mesh.ways(["data"]) == 1:
        return
    axes = launch.axes("embed")
    if launch.has_experts:
        axes = axes or launch.axes("exp")
    if axes:
        problem = f"cannot have ZeRO-1 on weights that {launch.spell(axes)} splits too"
        yield _refusal(launch, "zero1", problem, axes=axes)


def _experts(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    """Only sparse MoE dispatch says how each matmul is split."""
    if not launch.has_experts or launch.expert_path == "sparse":
        return
    if launch.arch.delta_net or launch.mesh.devices > 1:
        problem = "cannot run experts with sparse_matmul=false"
        yield _refusal(launch, "experts", problem, {"sparse_matmul": True})
