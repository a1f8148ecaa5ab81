"""A GPU's attention kernels: Triton's flash, and cuDNN's through Transformer Engine or JAX."""

from collections.abc import Iterator

from shardctl.core.arrays import Array
from shardctl.core.diagnostics import Diagnostic
from shardctl.maxtext.step.trial import Changes, Trial

_SETTING = "refused-setting"
_CONTEXT = "context-parallelism"
_SEGMENTS = "max_segments_per_seq"
_USUAL_SEGMENTS = 32
_LONGEST_WITHOUT_SEGMENTS = 256  # up to this length, MaxText allows a segment for each token
_CUDNN_DTYPES = ("bfloat16", "float16")
_HEAD_MULTIPLE = 8
_WIDEST_HEAD = 256
_WIDEST_HEAD_BEFORE_HOPPER = 128
_PLAIN = {"attention": "dot_product"}
_UNPACKED = {"packing": False}
_BALANCED_RING = {"context_parallel_strategy": "ring", "context_parallel_load_balance": True}


def faults(trial: Trial) -> Iterator[Diagnostic]:
    if trial.is_on_tpu:
        return
    yield from _sinks(trial)
    if trial.uses_triton:
        yield from _triton(trial)
    elif trial.uses_transformer_engine:
        yield from _transformer_engine(trial)
    elif trial.uses_cudnn_through_jax and _context_ways(trial) == 1:
        yield from _cudnn_through_jax(trial)


def wrong_results(trial: Trial) -> Iterator[Diagnostic]:
    through_jax = trial.uses_cudnn_through_jax and _context_ways(trial) == 1
    if _caps_scores(trial) and (trial.uses_transformer_engine or through_jax):
        message = (
            f"attention={trial.settings.text('attention')} would compute wrong results in "
            "silence, because it leaves out attn_logits_soft_cap"
        )
        yield trial.fault("attention-kernel", "uncapped scores", message, _PLAIN)


def better_kernel(trial: Trial) -> dict[str, str]:
    """The settings for attention that is split over the devices, where the launch's is not."""
    if not trial.uses_triton or trial.mesh.devices == 1:
        return {}
    return dict(trial.remedy(_split_kernel(trial)).settings)


def for_split_sequences(trial: Trial) -> dict[str, str]:
    """The settings without which no mesh with a context axis launches."""
    if not trial.uses_transformer_engine or not trial.settings.flag("packing"):
        return {}
    return dict(trial.remedy(_to_a_balanced_ring(trial)).settings)


def _split_kernel(trial: Trial) -> Changes:
    latent = trial.arch.latent
    if _caps_scores(trial) or (latent and latent.indexer):  # cuDNN would leave these out
        return _PLAIN
    changes: dict[str, object] = {"attention": "cudnn_flash_te"}
    if not trial.settings.flag("packing"):
        return changes
    if _lacks_segments(trial):
        changes[_SEGMENTS] = _USUAL_SEGMENTS
    if _context_ways(trial) > 1:
        changes |= _to_a_balanced_ring(trial)
    return changes


def _context_ways(trial: Trial) -> int:
    return trial.mesh.ways((trial.context_axis,))


def _caps_scores(trial: Trial) -> bool:
    return trial.family.takes_soft_cap and bool(trial.settings.value("attn_logits_soft_cap"))


def _lacks_segments(trial: Trial) -> bool:
    return trial.settings.integer(_SEGMENTS, least=-1) <= 0


def _to_a_balanced_ring(trial: Trial) -> Changes:
    changes = {}
    for key, value in _BALANCED_RING.items():
        if trial.settings.value(key) != value:
            changes[key] = value
    return changes


def _sinks(trial: Trial) -> Iterator[Diagnostic]:
    kernel = trial.settings.text("attention")
    if trial.arch.attention.sinks and (trial.uses_triton or kernel == "cudnn_flash_jax"):
        message = f"on a GPU, attention={kernel} cannot have this model's attention sinks"
        yield trial.fault(_SETTING, "sinks", message, _split_kernel(trial), _PLAIN)


def _triton(trial: Trial) -> Iterator[Diagnostic]:
    if _caps_scores(trial):
        kernel = trial.settings.text("attention")
        message = f"on a GPU, attention={kernel} has no gradient for attn_logits_soft_cap"
        yield trial.fault(_SETTING, "soft cap", message, _PLAIN)


def _missing_segments(trial: Trial) -> Diagnostic:
    kernel = trial.settings.text("attention")
    message = f"attention={kernel} can pack sequences only with a {_SEGMENTS}"
    return trial.fault(_SETTING, "segments", message, {_SEGMENTS: _USUAL_SEGMENTS}, _UNPACKED)


def _transformer_engine(trial: Trial) -> Iterator[Diagnostic]:
    settings = trial.settings
    # MaxText tests this for hardware=gpu, which a launch on GPUs has unless it names the other.
    is_tested = settings.text("hardware") != "gpu_multiprocess"
    if is_tested and settings.flag("packing") and _lacks_segments(trial):
        yield _missing_segments(trial)
    if _context_ways(trial) == 1:
        return

    axes = (trial.context_axis,)
    cannot = f"over {trial.spell(axes)}, attention=cudnn_flash_te cannot"
    if trial.arch.attention.sinks or trial.window == "chunked":
        part = "attention sinks" if trial.arch.attention.sinks else "chunked attention"
        message = f"{cannot} run a model with {part}"
        yield trial.fault(_CONTEXT, "cudnn's model", message, _PLAIN, axes=axes)
        return
    if trial.window == "sliding" and not trial.packs_real_data:
        message = f"{cannot} slide a window, unless it packs data that is not synthetic"
        yield trial.fault(_CONTEXT, "cudnn's window", message, _PLAIN, axes=axes)
        return

    ring = _to_a_balanced_ring(trial)
    if settings.flag("packing") and ring:
        message = f"{cannot} pack sequences, except in a ring with load balancing"
        fault = trial.fault(_CONTEXT, "cudnn's packing", message, ring, _UNPACKED, axes=axes)
        yield fault._replace(outlasts_lowering=not trial.packs_real_data)


def _cudnn_through_jax(trial: Trial) -> Iterator[Diagnostic]:
    is_long = trial.batch.length > _LONGEST_WITHOUT_SEGMENTS
    if trial.packs_real_data and _lacks_segments(trial) and is_long:
        yield _missing_segments(trial)

    for path in trial.paths("/query"):
        obstacle = cudnn_obstacle(trial, trial.activations[path])
        if obstacle:
            message = f"attention=cudnn_flash_jax cannot have {obstacle}"
            changes = [_PLAIN]
            if trial.tokens.dtype not in _CUDNN_DTYPES:
                changes.insert(0, {"dtype": "bfloat16"})
            yield trial.fault(_SETTING, "cudnn's inputs", message, *changes, paths=(path,))
            return


def cudnn_obstacle(trial: Trial, query: Array) -> str:
    """JAX refuses such a query. Transformer Engine computes its scores whole instead."""
    if trial.tokens.dtype not in _CUDNN_DTYPES:
        return f"dtype={trial.tokens.dtype}"
    width = (query.shape or ())[-1]
    most = _WIDEST_HEAD_BEFORE_HOPPER if trial.is_before_hopper else _WIDEST_HEAD
    if width > most or width % _HEAD_MULTIPLE:
        return f"heads of width {width}: it takes multiples of {_HEAD_MULTIPLE} up to {most}"
    return ""
