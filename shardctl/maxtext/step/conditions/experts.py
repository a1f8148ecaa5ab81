"""The ways through the experts, and what each needs of the mesh."""

from collections.abc import Iterator
from functools import partial

from shardctl.core.diagnostics import Diagnostic
from shardctl.core.mesh import divisors
from shardctl.maxtext.step import sizes
from shardctl.maxtext.step.trial import Trial

CODE = "experts"
_NEED_AN_EXPERT_AXIS = ("use_ring_of_experts", "use_ragged_sort", "use_random_routing")
_NOT_WITH_TP_AS_EP = (
    "shard_exp_on_fsdp",
    "use_2d_fsdp_sharding",
    "use_batch_split_schedule",
    "mlp_bias",
)
_NO_RULE_SET = "leave custom_mesh_and_rule out"
_CHUNKS = "num_moe_token_chunks"


def faults(trial: Trial) -> Iterator[Diagnostic]:
    yield from _without_an_expert_axis(trial)
    yield from _token_chunks(trial)
    yield from _capacity(trial)
    yield from _no_rows(trial)
    if trial.settings.text("custom_mesh_and_rule") == "tp-as-ep":
        yield from _tp_as_ep(trial)


def _without_an_expert_axis(trial: Trial) -> Iterator[Diagnostic]:
    settings = trial.settings
    turned_on = [key for key in _NEED_AN_EXPERT_AXIS if settings.flag(key)]
    if not turned_on or settings.flag("override_logical_axis_rules"):
        return
    axes = trial.first_rule("exp")
    if any(trial.written(axis) != 1 for axis in axes):
        return
    for key in turned_on:
        message = f"{key} needs expert parallelism, and no axis splits the experts"
        yield trial.fault(CODE, key, message, {key: False}, wanted_axes=axes[:1])


def _token_chunks(trial: Trial) -> Iterator[Diagnostic]:
    chunks = trial.settings.integer(_CHUNKS)
    axes = trial.axes("activation_norm_length_routed")
    parts = chunks * trial.mesh.ways(axes)
    if chunks == 1 or trial.batch.length % parts == 0:
        return
    message = f"a sequence of {trial.batch.length} tokens cannot be cut into {chunks} chunks"
    if axes:
        message += f" on each device of {trial.spell(axes)}"
    per_device = trial.batch.length // trial.mesh.ways(axes)
    fewer = max(count for count in divisors(max(per_device, 1)) if count <= chunks)
    changes = [{_CHUNKS: fewer}, *sizes.lengths(trial, parts)]
    yield trial.fault(CODE, "chunks", message, *changes)


def _capacity(trial: Trial) -> Iterator[Diagnostic]:
    if trial.family.capacity_factor == "taken" or not trial.tokens.capacity_factor:
        return
    if trial.family.capacity_factor == "refused if used" and trial.expert_path == "sparse":
        return
    message = f"MaxText's {trial.family.name} block cannot drop tokens by a capacity_factor"
    dropless = {"capacity_factor": -1, "sparse_matmul": True}
    yield trial.fault(CODE, "capacity", message, dropless)


def _no_rows(trial: Trial) -> Iterator[Diagnostic]:
    if trial.batch.micro == 0 and trial.arch.experts.number > 1 and trial.expert_path == "sparse":
        message = "the batch is less than one sequence, and the experts crash on no tokens"
        changes = sizes.layer_batches(trial, trial.ways("activation_batch"))
        yield trial.fault(CODE, "no rows", message, *changes)


def _tp_as_ep(trial: Trial) -> Iterator[Diagnostic]:
    settings = trial.settings
    refuse = partial(trial.fault, CODE, keys=["custom_mesh_and_rule"])
    if not settings.flag("sparse_matmul"):
        message = "the rule set tp-as-ep needs sparse_matmul"
        yield refuse("tp-as-ep path", message, {"sparse_matmul": True})
    for key in _NOT_WITH_TP_AS_EP:
        if not settings.flag(key):
            continue
        message = f"the rule set tp-as-ep cannot have {key}"
        if settings.is_changed(key):
            yield refuse(f"tp-as-ep {key}", message, {key: False})
        else:  # it is a part of the model
            yield refuse(f"tp-as-ep {key}", message, advice=_NO_RULE_SET)
    tensor = trial.written("tensor")
    ways = tensor * trial.written("expert")
    if tensor == 1 or (ways > 0 and trial.arch.experts.number % ways):
        # The config is refused when it is loaded, so only another mesh comes this far.
        message = "the rule set tp-as-ep needs a tensor × expert size that divides the experts"
        yield refuse("tp-as-ep mesh", message)
