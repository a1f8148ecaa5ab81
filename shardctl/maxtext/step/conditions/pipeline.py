"""Microbatches, and what else a pipeline needs."""

from collections.abc import Iterator
from functools import partial

from shardctl.core.diagnostics import Diagnostic
from shardctl.core.wording import plural
from shardctl.maxtext.arch import Pipeline
from shardctl.maxtext.step import sizes
from shardctl.maxtext.step.trial import Trial

CODE = "pipeline"
_COUNT = "num_pipeline_microbatches"
_DELAY = "pipeline_delay_activation_forwarding"
_PREFETCH = "pipeline_fsdp_ag_per_repeat"


def faults(trial: Trial) -> Iterator[Diagnostic]:
    pipeline = trial.arch.pipeline
    if pipeline is None:
        return
    if "stage" not in trial.mesh.sizes:
        message = "a pipeline needs a stage axis, which this mesh does not have"
        without = {"ici_pipeline_parallelism": 1, "dcn_pipeline_parallelism": 1}
        changes = {key: size for key, size in without.items() if trial.settings.is_changed(key)}
        yield trial.fault(CODE, "stage axis", message, changes, keys=["custom_mesh_and_rule"])
        return
    yield from _microbatches(trial, pipeline)
    yield from _prefetch(trial, pipeline)
    yield from _remat(trial)


def _microbatches(trial: Trial, pipeline: Pipeline) -> Iterator[Diagnostic]:
    refuse = partial(trial.fault, CODE)
    count = trial.batch.microbatches
    stages = pipeline.stages
    least = 2 * stages if trial.settings.flag(_DELAY) else stages
    if count % stages:
        message = (
            f"{plural(count, 'microbatch', 'microbatches')} cannot be shared by {stages} stages"
        )
        more = max(sizes.rounded_up(count, stages), least)
        yield refuse("microbatches by stages", message, {_COUNT: more}, {_COUNT: least})
    elif count < least:
        message = f"{_DELAY} needs {least} microbatches for {stages} stages, and there are {count}"
        yield refuse("delay", message, {_COUNT: least}, {_DELAY: False})
    elif trial.batch.micro % count:
        sequences = plural(trial.batch.micro, "sequence")
        message = f"a batch of {sequences} cannot be cut into {count} microbatches"
        changes = sizes.layer_batches(trial, trial.ways("activation_batch"))
        yield refuse("batch by microbatches", message, *changes, keys=[_COUNT])


def _prefetch(trial: Trial, pipeline: Pipeline) -> Iterator[Diagnostic]:
    settings = trial.settings
    if not settings.flag(_PREFETCH):
        return
    if pipeline.repeats == 1:
        obstacle = "a pipeline that is run through only once"
    elif pipeline.per_stage > 1:
        obstacle = f"{pipeline.per_stage} layers per stage"
    elif settings.flag(_DELAY):
        obstacle = _DELAY
    elif pipeline.scan_within_stage:
        obstacle = "scan_layers_per_stage"
    else:
        return
    message = f"MaxText refuses {_PREFETCH} with {obstacle}"
    yield trial.fault(CODE, "prefetch", message, {_PREFETCH: False})


def _remat(trial: Trial) -> Iterator[Diagnostic]:
    settings = trial.settings
    policy = settings.text("remat_policy")
    full = {"remat_policy": "full"}
    if not policy:
        yield trial.fault(CODE, "remat", "a pipeline cannot have remat_policy=none", full)
    elif policy.endswith("_offloaded") and settings.flag("set_remat_policy_on_pipeline_iterations"):
        message = f"MaxText crashes on a pipeline with remat_policy={policy}, since it offloads"
        yield trial.fault(CODE, "remat", message, full)
