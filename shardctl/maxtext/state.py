"""The train state that MaxText keeps around a model's variables."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from shardctl.core import optimizers, patterns
from shardctl.core.arrays import PARAMS, Array, Arrays, under
from shardctl.core.request import Request
from shardctl.files import fields
from shardctl.maxtext.config.derive import weight_dtype
from shardctl.maxtext.config.report import Report
from shardctl.maxtext.config.settings import Settings
from shardctl.maxtext.habits import is_muon_matrix
from shardctl.maxtext.history import Vintage

_MASK = "trainable_parameters_mask"
_PIPELINE_NAMES = ("circular_repeats", "layers", "layers_per_stage")


def train_state(
    variables: list[Array], settings: Settings, vintage: Vintage, request: Request, report: Report
) -> Arrays:
    params = [array for array in variables if array.trainable]
    unmasked = _unmasked_paths(settings, params)
    if settings.flag("lora.enable_lora"):  # every weight is frozen, and no slot is left
        params = []
    offloads_params = settings.flag("parameter_memory_host_offload")
    for array in variables:
        if array.trainable and offloads_params:
            array = array._replace(host=True)
        if not params or (unmasked is not None and array.path not in unmasked):
            array = array._replace(trainable=False)
        yield array

    is_nnx = vintage.uses_nnx or str(settings.value("pure_nnx")).lower() == "true"
    step = Array("step", (), "uint32" if is_nnx else "int32")
    slots = under("opt_state", _optimizer_state(settings, params, unmasked, request, report))
    offloads_optimizer = settings.flag("optimizer_memory_host_offload")
    for array in (step, *slots):
        if offloads_optimizer:
            array = array._replace(host=True)
        yield array


def _mask_patterns(settings: Settings) -> list[Any]:
    """MaxText reads text in brackets as a Python list or tuple, and any other as one pattern."""
    value = settings.value(_MASK)
    if not value:
        return []
    if not isinstance(value, str):
        return settings.items(_MASK)
    text = value.strip()
    if text[:1] + text[-1:] not in ("[]", "()"):
        return [value]
    import ast

    try:
        parsed = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return [value]
    if isinstance(parsed, list | tuple):
        return list(parsed)
    return [str(parsed)]


def _unmasked_paths(settings: Settings, params: list[Array]) -> set[str] | None:
    """The parameters that are trained, or None where there is no mask."""
    written = _mask_patterns(settings)
    if not written:
        return None
    at = settings.origin(_MASK)
    paths = [param.path.removeprefix(PARAMS) for param in params]
    matched = set()
    for pattern in written:
        regex = fields.regex(fields.name(pattern, at), at)
        matched.update(patterns.matching(regex.pattern, paths, at))
    return {PARAMS + path for path in matched}


def _optimizer_state(
    settings: Settings,
    params: list[Array],
    unmasked: set[str] | None,
    request: Request,
    report: Report,
) -> Iterable[Array]:
    name = request.optimizer or settings.choice("opt_type", optimizers.NAMES)
    if name not in optimizers.NAMES:
        return []  # the source puts the user's own optimizer here
    has_mu_dtype = bool(settings.text("mu_dtype"))
    mu_dtype = weight_dtype(settings, "mu_dtype" if has_mu_dtype else "weight_dtype")
    if name == "adam_pax" and has_mu_dtype:
        report.add(settings.warning("mu_dtype", "MaxText's adam_pax ignores mu_dtype"))

    trained = params
    if unmasked is not None:
        trained = [param for param in params if param.path in unmasked]
    if not trained and unmasked is not None:
        report.add(settings.warning(_MASK, f"{_MASK} matches no parameter, so nothing is trained"))
    if any(_loses_pipeline_names(param) for param in trained):
        message = (
            "MaxText leaves the pipeline's names off the moments of local_layers, "
            "so it splits other dimensions"
        )
        advice = "`shardctl check` shows the effect"
        report.add(settings.warning("ici_pipeline_parallelism", message, advice))
        trained = [_as_its_moments_are_named(param) for param in trained]

    is_matrix = partial(is_muon_matrix, includes_routers=settings.flag("muon_include_routers"))
    state = optimizers.state(name, trained, mu_dtype, is_matrix)
    if unmasked is not None:
        state = optimizers.masked(state)
    if settings.flag("skip_step_on_spikes"):
        state = _skipping_spikes(state, settings.integer("skip_step_interval"))
    if request.accumulate:
        state = optimizers.multi_steps(state, params)
    return state


def _loses_pipeline_names(param: Array) -> bool:
    return "/pipeline_module/" in param.path and "local_layers" in (param.logical or ())


def _as_its_moments_are_named(param: Array) -> Array:
    if not _loses_pipeline_names(param):
        return param
    names = tuple(name for name in param.logical or () if name not in _PIPELINE_NAMES)
    return param._replace(logical=names)


def _skipping_spikes(inner: Iterable[Array], window: int) -> Arrays:
    yield from under("inner_state", inner)
    yield Array("count", (), "int32")
    yield Array("is_skipped", (), "bool")
    yield Array("losses", (window,), "float32")
    yield Array("grad_norms", (window,), "float32")
