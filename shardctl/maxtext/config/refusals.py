"""What MaxText refuses in a config on any mesh: values, data sets, schedules, and by trainer."""

import os
import re
from collections.abc import Iterator, Sequence

from shardctl.core.diagnostics import Diagnostic, distinct_origins
from shardctl.core.mesh import Mesh
from shardctl.core.request import Job
from shardctl.maxtext import jobs, keys
from shardctl.maxtext.config import schema
from shardctl.maxtext.settings import Settings

CODE = "refused-setting"

_UNSET_VARIABLE = "give it a value, or leave it out; is a shell variable unset?"


def faults(settings: Settings, changed: Sequence[str], job: Job) -> list[Diagnostic]:
    """Pairs of settings are judged only once each value is sound."""
    found = list(_values(settings, changed))
    if found:
        return found
    found += _trainer_faults(settings, changed, job)
    if jobs.TRAITS[job].has_train_step:
        found += _schedule(settings, job)
        found += _data(settings)
    found += _buckets(settings, changed)
    if job == "train":
        found += [fault._replace(outlasts_lowering=True) for fault in _train_loop(settings)]
    return found


def load_balance(settings: Settings, mesh: Mesh, job: Job) -> Iterator[Diagnostic]:
    key = "context_parallel_load_balance"
    traits = jobs.TRAITS[job]
    if traits.balances_context or not settings.flag(key):
        return
    axes = mesh.splitting([settings.text("context_sharding")])
    if axes:
        message = f"{traits.title} does not reorder the tokens, so it cannot balance a context axis"
        fault = _refusal(settings, key, message, **{key: "false"})
        yield fault._replace(code="context-parallelism", axes_to_shrink=axes)


def needs_to_be_absolute(path: str) -> bool:
    """Orbax takes no relative path. A variable that is still to be filled in may be anything."""
    return bool(path) and not (os.path.isabs(path) or "://" in path or path.startswith("$"))


def _refusal(
    settings: Settings, key: str, message: str, advice: str = "", **changes: str
) -> Diagnostic:
    fixes = (settings.fix(changes),) if changes else ()
    origins = distinct_origins(settings.origin(key))
    return Diagnostic(message, code=CODE, cause=key, fixes=fixes, origins=origins, help=advice)


def _values(settings: Settings, changed: Sequence[str]) -> Iterator[Diagnostic]:
    for key in changed:
        if not settings.is_set(key):
            continue
        value = settings.written(key)
        is_interpolated = isinstance(value, str) and "${" in value
        if is_interpolated or schema.is_accepted(key, value):
            continue
        message = schema.complaint(key, value)
        meant = schema.meant(key, value)
        if meant:
            yield _refusal(settings, key, message, **{key: meant})
        else:
            advice = _UNSET_VARIABLE if value is None else "correct it, or leave it out"
            yield _refusal(settings, key, message, advice)


def _trainer_faults(settings: Settings, changed: Sequence[str], job: Job) -> Iterator[Diagnostic]:
    traits = jobs.TRAITS[job]
    if job == "rl":
        for key in changed:
            if key.partition(".")[0] in keys.NOT_IN_RL:
                yield _refusal(settings, key, f"RL's config has no key {key}", "leave it out")

    key = "optimizer_memory_host_offload"
    if traits.offload == "refused" and settings.flag(key):
        yield _refusal(settings, key, f"{traits.title} refuses {key}", **{key: "false"})
    key = "num_vocab_tiling"
    if not traits.takes_vocab_tiles and settings.integer(key) > 1:
        yield _refusal(settings, key, f"{traits.title} refuses {key} above 1", **{key: "1"})
    if job == "distill" and settings.text("opt_type") == "muon":
        yield _refusal(settings, "opt_type", f"{traits.title} refuses muon", opt_type="adamw")
    key = "load_full_state_path"
    if job == "serve" and settings.path(key):
        advice = "convert it with generate_param_only_checkpoint, and give load_parameters_path"
        yield _refusal(settings, key, f"decoding refuses {key}", advice)
    if job != "rl":
        yield from _objective(settings)


def _objective(settings: Settings) -> Iterator[Diagnostic]:
    uses_sft = settings.flag("use_sft")
    if uses_sft and settings.flag("use_multimodal"):
        if settings.flag("packing"):
            yield _refusal(settings, "packing", "multimodal SFT cannot pack", packing="false")
        key = "sft_train_on_completion_only"
        if not settings.flag(key):
            yield _refusal(settings, key, f"multimodal SFT needs {key}", **{key: "true"})

    if not settings.flag("use_dpo"):
        return
    if uses_sft:
        message = "use_sft and use_dpo exclude each other"
        yield _refusal(settings, "use_sft", message, use_sft="false")
    if settings.flag("packing"):
        yield _refusal(settings, "packing", "DPO cannot pack sequences", packing="false")
    if settings.text("dataset_type") == "tfds":
        message = "DPO cannot read dataset_type=tfds"
        yield _refusal(settings, "dataset_type", message, "set it to grain or hf")
    key = "dpo.max_prompt_length"
    has_limit = settings.value(key) is not None
    if has_limit and _real(settings, key) >= settings.integer("max_target_length"):
        yield _refusal(settings, key, f"{key} leaves no room in max_target_length", "lower it")


def _real(settings: Settings, key: str) -> float:
    return float(settings.value(key))


def _steps(settings: Settings) -> float:
    steps = _real(settings, "steps")
    return _real(settings, "learning_rate_schedule_steps") if steps == -1 else steps


def _schedule(settings: Settings, job: Job) -> Iterator[Diagnostic]:
    if job == "train" and _steps(settings) <= 0:
        yield _refusal(settings, "steps", "there are no steps to train", "set steps above 0")

    key = "wsd_decay_steps_fraction"
    if settings.text("lr_schedule_type") == "wsd":
        warmup = _real(settings, "warmup_steps_fraction")
        decay = _real(settings, key)
        if warmup + decay > 1:
            message = f"warmup_steps_fraction={warmup:g} and {key}={decay:g} are over all the steps"
            yield _refusal(settings, key, message, "lower one of the two")


def _data(settings: Settings) -> Iterator[Diagnostic]:
    kind = settings.text("dataset_type")
    evaluates = _real(settings, "eval_interval") > 0
    groups = _data_keys(settings, kind)
    for needed in groups if evaluates else groups[:1]:
        if not any(settings.path(key) for key in needed):
            message = f"dataset_type={kind} needs {needed[0]}"
            advice = f"set {needed[0]}"
            if "eval" in needed[0]:
                message += " to evaluate"
                advice += ", or eval_interval=-1"
            yield _refusal(settings, "dataset_type", message, advice)._replace(cause=needed[0])

    if kind == "hf" and _real(settings, "grain_worker_count") > 1:
        message = "dataset_type=hf takes one worker at most"
        yield _refusal(settings, "grain_worker_count", message, grain_worker_count="1")
    if kind == "c4_mlperf" and not settings.flag("packing"):
        yield _refusal(settings, "packing", "dataset_type=c4_mlperf needs packing", packing="true")
    pads_for_ever = _real(settings, "eval_steps") <= 0
    if evaluates and pads_for_ever and settings.flag("generate_padding_batch_eval"):
        message = "generate_padding_batch_eval needs eval_steps above 0"
        yield _refusal(settings, "generate_padding_batch_eval", message, "set eval_steps")


def _data_keys(settings: Settings, kind: str) -> list[tuple[str, ...]]:
    """A group of keys for training, and one for evaluation. One key of each must have a value."""
    if kind == "hf":
        return [("hf_path",), ("hf_eval_split", "hf_eval_files")]
    if kind == "tfds":
        return [("dataset_name",), ("eval_split",)]
    if kind != "grain":
        return []
    by_file_type = {"parquet": ["hf_path"], "tfrecord": ["dataset_path"]}
    others = by_file_type.get(settings.text("grain_file_type"), [])
    training = ("grain_train_files", "grain_train_mixture_config_path", *others)
    return [training, ("grain_eval_files", *others)]


def _buckets(settings: Settings, changed: Sequence[str]) -> Iterator[Diagnostic]:
    for key in changed:
        value = settings.written(key)
        if isinstance(value, str) and re.match("gs://(/|$)", value):
            yield _refusal(settings, key, f"{key} names no bucket", "is a shell variable unset?")


def _train_loop(settings: Settings) -> Iterator[Diagnostic]:
    """These are met only after the step is lowered."""
    has_its_own = settings.is_set("checkpoint_dir") and settings.path("checkpoint_dir")
    key = "checkpoint_dir" if has_its_own else "base_output_directory"
    path = settings.path(key)
    saves = settings.flag("enable_checkpointing")
    if saves and needs_to_be_absolute(path):
        message = f"Orbax needs an absolute path to save to, and {key}={path} is relative"
        whole = os.path.abspath(os.path.expanduser(path))
        yield _refusal(settings, key, message, **{key: whole})

    if saves and _real(settings, "checkpoint_period") == 0:
        message = "MaxText divides by checkpoint_period, which is 0"
        yield _refusal(settings, "checkpoint_period", message, enable_checkpointing="false")
    if _real(settings, "log_period") == 0:
        message = "MaxText divides by log_period, which is 0"
        yield _refusal(settings, "log_period", message, log_period="1")

    key = "skip_first_n_steps_for_profiler"
    first = _real(settings, key)
    steps = _steps(settings)
    if settings.text("profiler") and first >= steps > 0:
        message = f"the profiler would start at step {first:g}, after all {steps:g} steps"
        yield _refusal(settings, "profiler", message, **{key: f"{steps - 1:g}"})
