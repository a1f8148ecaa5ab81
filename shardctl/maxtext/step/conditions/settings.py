"""Values and combinations that MaxText refuses on any mesh."""

from collections.abc import Iterator
from functools import partial

from shardctl.core.diagnostics import Diagnostic
from shardctl.core.units import parse_dtype
from shardctl.core.wording import did_you_mean, nearest
from shardctl.maxtext import jobs, lora, presets
from shardctl.maxtext.fp8 import WITH_HISTORIES
from shardctl.maxtext.keys import RELEASE, REMAT_POLICIES
from shardctl.maxtext.step.trial import Changes, Trial

CODE = "refused-setting"
_GPU_KERNELS = ("cudnn_flash_te", "cudnn_flash_jax")
_KERNELS = ("autoselected", "dot_product", "flash", *_GPU_KERNELS)


def faults(trial: Trial) -> Iterator[Diagnostic]:
    yield from _unknown_values(trial)
    yield from _optimizer(trial)
    yield from _layers_outside_the_stack(trial)
    yield from _kernel(trial)
    yield from _checkpoints(trial)
    if lora.is_applied(trial.settings, trial.job):
        yield from _adapters(trial)


def _unknown_values(trial: Trial) -> Iterator[Diagnostic]:
    settings = trial.settings
    name = presets.plain_name(settings.text("model_name"))
    if presets.is_refused_by_name(name):
        accepted = [other for other in presets.built_in() if not presets.is_refused_by_name(other)]
        message = f"MaxText {RELEASE} has a file for {name}, but does not accept that name"
        advice = did_you_mean(name, accepted, "name another model")
        yield trial.fault(CODE, "model name", message, keys=["model_name"], advice=advice)

    # MaxText's schema takes any text for these three.
    written = settings.text("mu_dtype")
    meant = written and parse_dtype(written, settings.origin("mu_dtype"))
    if meant != written:
        message = f"MaxText does not know the spelling mu_dtype={written}"
        yield trial.fault(CODE, "mu_dtype", message, {"mu_dtype": meant})

    for key, known in (("remat_policy", REMAT_POLICIES), ("attention", _KERNELS)):
        written = settings.text(key)
        if written and written not in known:
            message = f"MaxText {RELEASE} has no {key}={written}"
            close = nearest(written, known, count=1, cutoff=0)
            yield trial.fault(CODE, key, message, {key: close[0]})


def _optimizer(trial: Trial) -> Iterator[Diagnostic]:
    settings = trial.settings
    refuse = partial(trial.fault, CODE)
    optimizer = settings.text("opt_type")
    if optimizer == "muon" and not trial.family.takes_muon:
        message = f"MaxText {RELEASE} refuses muon for the {trial.family.name} block"
        yield refuse("muon", message, {"opt_type": "adamw"})
    if optimizer == "sgd" and settings.flag("shard_optimizer_over_data"):
        message = "MaxText's trainer fails on ZeRO-1 with sgd, which has no moments to shard"
        yield refuse("sgd", message, {"shard_optimizer_over_data": False})
    quantization = settings.text("quantization")
    if quantization in WITH_HISTORIES and trial.batch.accumulation > 1:
        message = f"MaxText cannot accumulate gradients with quantization={quantization}"
        yield refuse("fp8", message, {"gradient_accumulation_steps": 1}, keys=["quantization"])


def _layers_outside_the_stack(trial: Trial) -> Iterator[Diagnostic]:
    """Multi-token prediction and pipelines build layers themselves, which some families break."""
    family = trial.family
    arch = trial.arch
    lacks_its_index = family.needs_layer_index and not arch.scan
    if arch.predicted_tokens and (lacks_its_index or not family.predicts_tokens):
        message = f"MaxText {RELEASE} crashes on mtp_num_layers with this {family.name} model"
        yield trial.fault(CODE, "prediction", message, {"mtp_num_layers": 0})
    key = "deepstack_visual_indexes_for_vit"
    if arch.scan and trial.settings.value(key):
        message = f"this model feeds its vision tower into single layers ({key}), so it cannot scan"
        yield trial.fault(CODE, "deepstack", message, {"scan_layers": False})
    if arch.pipeline and lacks_its_index:
        message = f"MaxText {RELEASE} crashes on a pipeline of unscanned {family.name} layers"
        yield trial.fault(CODE, "unscanned pipeline", message, {"scan_layers": True})


def _kernel(trial: Trial) -> Iterator[Diagnostic]:
    settings = trial.settings
    refuse = partial(trial.fault, CODE)
    kernel = settings.text("attention")
    plain = {"attention": "dot_product"}
    # JAX's cuDNN kernel gives way to dot_product where it cannot serve.
    gives_way = trial.arch.latent is not None or trial.ways("activation_q_length") > 1
    needs_cudnn = kernel == "cudnn_flash_te" or (kernel == "cudnn_flash_jax" and not gives_way)
    if trial.is_on_tpu and needs_cudnn:
        message = f"attention={kernel} is a GPU kernel, and this is a TPU"
        yield refuse("gpu kernel", message, {"attention": "flash"}, plain)

    latent = trial.arch.latent
    is_tokamax = kernel == "flash" and settings.flag("use_tokamax_splash")
    if latent and latent.indexer and kernel != "dot_product" and not is_tokamax:
        message = f"sparse attention (use_indexer) cannot run with attention={kernel} alone"
        tokamax = {"attention": "flash", "use_tokamax_splash": True}
        choices = [tokamax, plain] if trial.is_on_tpu else [plain]
        yield refuse("indexer", message, *choices)


def _checkpoints(trial: Trial) -> Iterator[Diagnostic]:
    settings = trial.settings
    needs_a_teacher = trial.job == "distill" and not settings.path("offline_data_dir")
    if needs_a_teacher and not jobs.overrides_of(settings, jobs.TEACHER).get(
        "load_parameters_path"
    ):
        advice = f"set {jobs.TEACHER}.load_parameters_path"
        yield trial.fault(CODE, "no teacher", "the teacher has no checkpoint", advice=advice)
    if not settings.path("load_full_state_path"):
        return
    if settings.path("load_parameters_path"):
        message = "MaxText refuses load_parameters_path together with load_full_state_path"
        yield trial.fault(CODE, "two checkpoints", message, {"load_parameters_path": ""})
    if not settings.flag("enable_checkpointing"):
        message = "MaxText loads a full state only with enable_checkpointing"
        yield trial.fault(CODE, "no checkpointing", message, {"enable_checkpointing": True})


def _adapters(trial: Trial) -> Iterator[Diagnostic]:
    settings = trial.settings
    if not settings.integer("lora.lora_rank", least=0):
        message = "LoRA needs a lora.lora_rank above 0"
        yield trial.fault(
            CODE, "rank", message, keys=["lora.enable_lora"], advice="set it, as to 16"
        )
    elif not lora.adapts_any(trial.dump.arrays.values(), settings):
        key = "lora.lora_module_path"
        message = f"{key} matches no module of this model, which MaxText refuses"
        advice = "write a pattern such as decoder/layers/self_attention/(query|key|value|out)"
        yield trial.fault(CODE, "adapters", message, keys=[key], advice=advice)
    if trial.family.wide_adapters == "crash" and lora.widens_a_scan(settings):
        dtype = settings.text("dtype")
        message = (
            f"MaxText crashes on LoRA with weight_dtype={settings.text('weight_dtype')} and "
            f"dtype={dtype}: the adapters change the dtype of the scan's carry"
        )
        changes: list[Changes] = [{"weight_dtype": dtype}, {"scan_layers": False}]
        yield trial.fault(CODE, "carry", message, *changes, keys=["lora.enable_lora"])
