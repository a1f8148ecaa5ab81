"""Context parallelism: load balancing, and the strategies ring, ulysses and usp."""

from collections.abc import Iterator

from shardctl.core.arrays import BATCH
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.rules import Axes
from shardctl.maxtext.config import refusals
from shardctl.maxtext.settings import Changes
from shardctl.maxtext.step.launch import ULYSSES_AXIS, MaxTextLaunch, other_lengths

CODE = "context-parallelism"
_STRATEGY = "context_parallel_strategy"
_BALANCE = "context_parallel_load_balance"
_ALL_GATHER = {_STRATEGY: "all_gather"}
_UNBALANCED = {_BALANCE: False}


def faults(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    yield from refusals.load_balance(launch.settings, launch.mesh, launch.job)
    yield from _load_balance(launch)
    if launch.strategy != "usp" and launch.written(ULYSSES_AXIS) != 1:
        message = f"the {ULYSSES_AXIS} axis is only for {_STRATEGY}=usp"
        yield launch.fault(CODE, "usp axis", message, {_STRATEGY: "usp"}, axes=(ULYSSES_AXIS,))
    if launch.strategy == "all_gather":
        return
    if not launch.is_on_tpu:
        if launch.strategy != "ring":  # a GPU's is Transformer Engine's, with its own conditions
            yield _refusal(launch, "platform", "runs on TPUs only")
        return
    obstacle = _model_obstacle(launch)
    if obstacle:
        yield _refusal(launch, "model", f"cannot run a model with {obstacle}")
        return
    yield from _kernel(launch)
    mesh_faults = list(_mesh(launch))
    yield from mesh_faults
    if not mesh_faults:
        yield from _length(launch)
        yield from _heads(launch)
        yield from _specs(launch)


def _refusal(
    launch: MaxTextLaunch,
    cause: str,
    problem: str,
    *changes: Changes,
    axes: Axes = (),
    wanted_axes: Axes = (),
    names: tuple[str, ...] = (),
) -> Diagnostic:
    """The default strategy is always the last resort."""
    return launch.fault(
        CODE,
        f"strategy's {cause}",
        f"{launch.strategy} attention {problem}",
        *changes,
        _ALL_GATHER,
        axes=axes,
        wanted_axes=wanted_axes,
        names=names,
    )


def _load_balance(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    """Each device takes one chunk from the start of the sequence, and one from its end."""
    axes = (launch.context_axis,)
    size = launch.context_ways
    if size == 1 or not launch.settings.flag(_BALANCE):
        return
    if launch.strategy == "ulysses":
        yield _refusal(launch, "balance", f"needs {_BALANCE}=false", _UNBALANCED)
    elif launch.arch.delta_net:  # the config is refused as it is loaded, so this is another mesh
        message = "linear attention cannot balance its load under context parallelism"
        yield launch.fault(CODE, "balance", message, _UNBALANCED, axes=axes)
    elif launch.arch.predicted_tokens:
        message = "load balancing reorders the tokens, which multi-token prediction cannot follow"
        yield launch.fault(CODE, "balance", message, _UNBALANCED, keys=["mtp_num_layers"])
    elif size % 2:
        message = f"load balancing needs an even context size, not {launch.spell(axes)}"
        yield launch.fault(CODE, "balance", message, _UNBALANCED, axes=axes)
    elif launch.batch.length % (2 * size):
        message = (
            f"load balancing cuts a sequence into {2 * size} chunks for {launch.spell(axes)}, "
            f"and its length is {launch.batch.length}"
        )
        changes = [*other_lengths(launch, 2 * size), _UNBALANCED]
        yield launch.fault(CODE, "balance", message, *changes, axes=axes, paths=(BATCH,))


def _model_obstacle(launch: MaxTextLaunch) -> str:
    arch = launch.arch
    if arch.attention.sinks:
        return "attention sinks"
    if launch.window:
        return f"{launch.window} attention"
    if arch.latent and launch.strategy != "ring":
        return "latent attention"
    if launch.settings.text("attention_type") not in ("global", "mla"):
        return f"attention_type={launch.settings.text('attention_type')}"
    if arch.predicted_tokens and launch.strategy == "usp":
        return "multi-token prediction"
    return ""


def _kernel(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    settings = launch.settings
    if settings.text("attention") != "flash" or not settings.flag("use_tokamax_splash"):
        tokamax = {"attention": "flash", "use_tokamax_splash": True}
        problem = "needs attention=flash and use_tokamax_splash=true"
        yield _refusal(launch, "kernel", problem, tokamax)
    if settings.flag("enable_dropout") and settings.factor("dropout_rate"):
        yield _refusal(launch, "dropout", "cannot have dropout", {"enable_dropout": False})
    if launch.strategy == "ring" and launch.arch.latent and settings.flag("packing"):
        problem = "cannot pack sequences with latent attention"
        yield _refusal(launch, "packing", problem, {"packing": False})


def _sequence_axes(launch: MaxTextLaunch) -> Axes:
    return ("context", ULYSSES_AXIS) if launch.strategy == "usp" else ("context",)


def _mesh(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    if launch.context_axis != "context":
        problem = f"needs the context axis, and these rules split by {launch.context_axis}"
        yield _refusal(launch, "axis", problem)
        return
    for axis in _sequence_axes(launch):
        if axis not in launch.mesh.sizes:
            yield _refusal(launch, axis, f"needs a {axis} axis, which this mesh does not have")
        elif launch.written(axis) <= 1:
            problem = f"needs a {axis} size above 1, written out"
            written_out = {f"ici_{axis}_parallelism": launch.mesh.ici(axis)}
            changes = [written_out] if launch.mesh.sizes[axis] > 1 else []
            yield _refusal(launch, axis, problem, *changes, wanted_axes=(axis,))
        elif launch.strategy != "ring" and launch.mesh.dcn(axis) > 1:
            yield _refusal(launch, axis, f"cannot have the {axis} axis cross slices", axes=(axis,))


def _length(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    size = launch.mesh.ways(["context"])
    if launch.strategy != "ulysses" and launch.batch.length % size**2:
        problem = (
            f"needs a length that is a multiple of context² = {size**2}, not {launch.batch.length}"
        )
        changes = other_lengths(launch, size**2)
        yield _refusal(launch, "length", problem, *changes, axes=("context",))


def _heads(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    """Ulysses trades the split of the sequence for one of the heads that a device has."""
    query = launch.find("splash/query")
    if launch.strategy == "ring" or query is None:
        return
    axis = ULYSSES_AXIS if launch.strategy == "usp" else "context"
    size = launch.mesh.sizes[axis]
    head_axes = launch.splits(query)[1]
    ways = launch.mesh.ways(head_axes)
    attention = launch.arch.attention
    heads, odd_heads = divmod(attention.heads, ways)
    kv_heads, odd_kv_heads = divmod(attention.kv_heads, ways)
    if odd_heads or odd_kv_heads:
        return  # that they do not divide says it all
    repeats_kv_heads = launch.strategy == "ulysses" and size % kv_heads == 0
    if heads % size:
        what = f"{heads} query heads"
    elif kv_heads % size and not repeats_kv_heads:
        what = f"{kv_heads} KV heads"
    else:
        return
    problem = f"cannot split the {what} of a device over {axis}={size}"
    yield _refusal(launch, "heads", problem, axes=(axis, *head_axes))


def _specs(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    query = launch.find("splash/query")
    if query is None:
        return
    _, _, length_axes, head_dim_axes = launch.splits(query)
    names = (*launch.names(query), "activation_kv_length")
    wanted = _sequence_axes(launch)
    if length_axes != wanted:
        problem = (
            f"needs the sequence split over {launch.spell(wanted)}, "
            f"and the rules give {launch.spell(length_axes)}"
        )
        yield _refusal(launch, "rules", problem, names=names)
    elif launch.axes("activation_kv_length") not in ((), wanted):
        yield _refusal(launch, "rules", "splits the keys' length itself", names=names)
    elif head_dim_axes:
        problem = f"cannot have a head's dimension split over {launch.spell(head_dim_axes)}"
        yield _refusal(launch, "rules", problem, names=names)
