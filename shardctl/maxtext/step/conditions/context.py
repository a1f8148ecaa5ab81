"""Context parallelism: load balancing, and the strategies ring, ulysses and usp."""

from collections.abc import Iterator

from shardctl.core.diagnostics import Diagnostic
from shardctl.core.rules import Axes
from shardctl.core.step import BATCH
from shardctl.maxtext.config import refusals
from shardctl.maxtext.step import sizes
from shardctl.maxtext.step.trial import ULYSSES_AXIS, Changes, Trial

CODE = "context-parallelism"
_STRATEGY = "context_parallel_strategy"
_BALANCE = "context_parallel_load_balance"
_ALL_GATHER = {_STRATEGY: "all_gather"}
_UNBALANCED = {_BALANCE: False}


def faults(trial: Trial) -> Iterator[Diagnostic]:
    yield from refusals.load_balance(trial.settings, trial.mesh, trial.job)
    yield from _load_balance(trial)
    if trial.strategy != "usp" and trial.written(ULYSSES_AXIS) != 1:
        message = f"the {ULYSSES_AXIS} axis is only for {_STRATEGY}=usp"
        yield trial.fault(CODE, "usp axis", message, {_STRATEGY: "usp"}, axes=(ULYSSES_AXIS,))
    if trial.strategy == "all_gather":
        return
    if not trial.is_on_tpu:
        if (
            trial.strategy != "ring"
        ):  # a GPU's ring is Transformer Engine's, with its own conditions
            yield _refusal(trial, "platform", "runs on TPUs only")
        return
    obstacle = _obstacle_in_the_model(trial)
    if obstacle:
        yield _refusal(trial, "model", f"cannot run a model with {obstacle}")
        return
    yield from _kernel(trial)
    mesh_faults = list(_mesh(trial))
    yield from mesh_faults
    if not mesh_faults:
        yield from _length(trial)
        yield from _heads(trial)
        yield from _specs(trial)


def _refusal(
    trial: Trial,
    cause: str,
    problem: str,
    *changes: Changes,
    axes: Axes = (),
    wanted_axes: Axes = (),
    names: tuple[str, ...] = (),
) -> Diagnostic:
    """The default strategy is always the last resort."""
    return trial.fault(
        CODE,
        f"strategy's {cause}",
        f"{trial.strategy} attention {problem}",
        *changes,
        _ALL_GATHER,
        axes=axes,
        wanted_axes=wanted_axes,
        names=names,
    )


def _load_balance(trial: Trial) -> Iterator[Diagnostic]:
    """Each device takes one chunk from the start of the sequence, and one from its end."""
    axes = (trial.context_axis,)
    size = trial.mesh.ways(axes)
    if size == 1 or not trial.settings.flag(_BALANCE):
        return
    if trial.strategy == "ulysses":
        yield _refusal(trial, "balance", f"needs {_BALANCE}=false", _UNBALANCED)
    elif trial.arch.delta_net:  # the config is refused as it is loaded, so this is another mesh
        message = "linear attention cannot balance its load under context parallelism"
        yield trial.fault(CODE, "balance", message, _UNBALANCED, axes=axes)
    elif trial.arch.predicted_tokens:
        message = "load balancing reorders the tokens, which multi-token prediction cannot follow"
        yield trial.fault(CODE, "balance", message, _UNBALANCED, keys=["mtp_num_layers"])
    elif size % 2:
        message = f"load balancing needs an even context size, not {trial.spell(axes)}"
        yield trial.fault(CODE, "balance", message, _UNBALANCED, axes=axes)
    elif trial.batch.length % (2 * size):
        message = (
            f"load balancing cuts a sequence into {2 * size} chunks for {trial.spell(axes)}, "
            f"and its length is {trial.batch.length}"
        )
        changes = [*sizes.lengths(trial, 2 * size), _UNBALANCED]
        yield trial.fault(CODE, "balance", message, *changes, axes=axes, paths=(BATCH,))


def _obstacle_in_the_model(trial: Trial) -> str:
    arch = trial.arch
    if arch.attention.sinks:
        return "attention sinks"
    if trial.window:
        return f"{trial.window} attention"
    if arch.latent and trial.strategy != "ring":
        return "latent attention"
    if trial.settings.text("attention_type") not in ("global", "mla"):
        return f"attention_type={trial.settings.text('attention_type')}"
    if arch.predicted_tokens and trial.strategy == "usp":
        return "multi-token prediction"
    return ""


def _kernel(trial: Trial) -> Iterator[Diagnostic]:
    settings = trial.settings
    if settings.text("attention") != "flash" or not settings.flag("use_tokamax_splash"):
        tokamax = {"attention": "flash", "use_tokamax_splash": True}
        problem = "needs attention=flash and use_tokamax_splash=true"
        yield _refusal(trial, "kernel", problem, tokamax)
    if settings.flag("enable_dropout") and settings.factor("dropout_rate"):
        yield _refusal(trial, "dropout", "cannot have dropout", {"enable_dropout": False})
    if trial.strategy != "ring":
        return
    if trial.arch.latent and settings.flag("packing"):
        problem = "cannot pack sequences with latent attention"
        yield _refusal(trial, "packing", problem, {"packing": False})


def _sequence_axes(trial: Trial) -> Axes:
    return ("context", ULYSSES_AXIS) if trial.strategy == "usp" else ("context",)


def _mesh(trial: Trial) -> Iterator[Diagnostic]:
    if trial.context_axis != "context":
        problem = f"needs the context axis, and these rules split by {trial.context_axis}"
        yield _refusal(trial, "axis", problem)
        return
    for axis in _sequence_axes(trial):
        if axis not in trial.mesh.sizes:
            yield _refusal(trial, axis, f"needs a {axis} axis, which this mesh does not have")
        elif trial.written(axis) <= 1:
            problem = f"needs a {axis} size above 1, written out"
            written_out = {f"ici_{axis}_parallelism": trial.mesh.ici(axis)}
            changes = [written_out] if trial.mesh.sizes[axis] > 1 else []
            yield _refusal(trial, axis, problem, *changes, wanted_axes=(axis,))
        elif trial.strategy != "ring" and trial.mesh.dcn(axis) > 1:
            yield _refusal(trial, axis, f"cannot have the {axis} axis cross slices", axes=(axis,))


def _length(trial: Trial) -> Iterator[Diagnostic]:
    size = trial.mesh.ways(["context"])
    if trial.strategy != "ulysses" and trial.batch.length % size**2:
        problem = (
            f"needs a length that is a multiple of context² = {size**2}, not {trial.batch.length}"
        )
        changes = sizes.lengths(trial, size**2)
        yield _refusal(trial, "length", problem, *changes, axes=("context",))


def _heads(trial: Trial) -> Iterator[Diagnostic]:
    """Ulysses trades the split of the sequence for one of the heads that a device has."""
    queries = trial.paths("splash/query")
    if trial.strategy == "ring" or not queries:
        return
    axis = ULYSSES_AXIS if trial.strategy == "usp" else "context"
    size = trial.mesh.sizes[axis]
    head_axes = trial.splits(trial.activations[queries[0]])[1]
    ways = trial.mesh.ways(head_axes)
    attention = trial.arch.attention
    heads, odd_heads = divmod(attention.heads, ways)
    kv_heads, odd_kv_heads = divmod(attention.kv_heads, ways)
    if odd_heads or odd_kv_heads:
        return  # that they do not divide says it all
    repeats_kv_heads = trial.strategy == "ulysses" and size % kv_heads == 0
    if heads % size:
        what = f"{heads} query heads"
    elif kv_heads % size and not repeats_kv_heads:
        what = f"{kv_heads} KV heads"
    else:
        return
    problem = f"cannot split the {what} of a device over {axis}={size}"
    yield _refusal(trial, "heads", problem, axes=(axis, *head_axes))


def _specs(trial: Trial) -> Iterator[Diagnostic]:
    queries = trial.paths("splash/query")
    if not queries:
        return
    query = trial.activations[queries[0]]
    _, _, length_axes, head_dim_axes = trial.splits(query)
    names = (*trial.names(query), "activation_kv_length")
    wanted = _sequence_axes(trial)
    if length_axes != wanted:
        problem = (
            f"needs the sequence split over {trial.spell(wanted)}, "
            f"and the rules give {trial.spell(length_axes)}"
        )
        yield _refusal(trial, "rules", problem, names=names)
    elif trial.axes("activation_kv_length") not in ((), wanted):
        yield _refusal(trial, "rules", "splits the keys' length itself", names=names)
    elif head_dim_axes:
        problem = f"cannot have a head's dimension split over {trial.spell(head_dim_axes)}"
        yield _refusal(trial, "rules", problem, names=names)
