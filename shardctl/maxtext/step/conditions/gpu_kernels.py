"""A GPU's attention kernels: Triton's flash, and cuDNN's through Transformer Engine or JAX."""

from collections.abc import Iterator

from shardctl.core.arrays import Array
from shardctl.core.diagnostics import Diagnostic
from shardctl.maxtext.settings import Changes
from shardctl.maxtext.step.launch import DOT_PRODUCT, MaxTextLaunch

_SETTING = "refused-setting"
_CONTEXT = "context-parallelism"
_SEGMENTS = "max_segments_per_seq"
_USUAL_SEGMENTS = 32
_LONGEST_WITHOUT_SEGMENTS = 256  # up to this length, MaxText allows a segment for each token
_CUDNN_DTYPES = ("bfloat16", "float16")
_HEAD_MULTIPLE = 8
_WIDEST_HEAD = 256
_WIDEST_HEAD_BEFORE_HOPPER = 128
_UNPACKED = {"packing": False}
_BALANCED_RING = {"context_parallel_strategy": "ring", "context_parallel_load_balance": True}


def faults(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    if launch.is_on_tpu:
        return
    kernel = launch.settings.text("attention")
    if launch.arch.attention.sinks and (launch.uses_triton or kernel == "cudnn_flash_jax"):
        message = f"on a GPU, attention={kernel} cannot have this model's attention sinks"
        yield launch.fault(_SETTING, "sinks", message, _split_kernel(launch), DOT_PRODUCT)
    if launch.uses_triton and _caps_scores(launch):
        message = f"on a GPU, attention={kernel} has no gradient for attn_logits_soft_cap"
        yield launch.fault(_SETTING, "soft cap", message, DOT_PRODUCT)
    elif launch.uses_transformer_engine:
        yield from _transformer_engine(launch)
    elif launch.uses_cudnn_through_jax and launch.context_ways == 1:
        yield from _cudnn_through_jax(launch)


def wrong_results(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    through_jax = launch.uses_cudnn_through_jax and launch.context_ways == 1
    if _caps_scores(launch) and (launch.uses_transformer_engine or through_jax):
        message = (
            f"attention={launch.settings.text('attention')} would compute wrong results in "
            "silence, because it leaves out attn_logits_soft_cap"
        )
        yield launch.fault("attention-kernel", "uncapped scores", message, DOT_PRODUCT)


def sharded_attention(launch: MaxTextLaunch) -> dict[str, str]:
    """The settings for attention that is split over the devices, where the launch's is not."""
    if not launch.uses_triton or launch.mesh.devices == 1:
        return {}
    return dict(launch.settings.fix(_split_kernel(launch)).settings)


def context_parallel_settings(launch: MaxTextLaunch) -> dict[str, str]:
    """The settings without which no mesh with a context axis launches."""
    if not launch.uses_transformer_engine or not launch.settings.flag("packing"):
        return {}
    return dict(launch.settings.fix(_balanced_ring_settings(launch)).settings)


def _split_kernel(launch: MaxTextLaunch) -> Changes:
    latent = launch.arch.latent
    if _caps_scores(launch) or (latent and latent.indexer):  # cuDNN would leave these out
        return DOT_PRODUCT
    changes: dict[str, object] = {"attention": "cudnn_flash_te"}
    if not launch.settings.flag("packing"):
        return changes
    if _lacks_segments(launch):
        changes[_SEGMENTS] = _USUAL_SEGMENTS
    if launch.context_ways > 1:
        changes |= _balanced_ring_settings(launch)
    return changes


def _caps_scores(launch: MaxTextLaunch) -> bool:
    return launch.family.takes_soft_cap and bool(launch.settings.value("attn_logits_soft_cap"))


def _lacks_segments(launch: MaxTextLaunch) -> bool:
    return launch.settings.integer(_SEGMENTS, least=-1) <= 0


def _balanced_ring_settings(launch: MaxTextLaunch) -> Changes:
    changes = {}
    for key, value in _BALANCED_RING.items():
        if launch.settings.value(key) != value:
            changes[key] = value
    return changes


def _missing_segments(launch: MaxTextLaunch) -> Diagnostic:
    kernel = launch.settings.text("attention")
    message = f"attention={kernel} can pack sequences only with a {_SEGMENTS}"
    return launch.fault(_SETTING, "segments", message, {_SEGMENTS: _USUAL_SEGMENTS}, _UNPACKED)


def _transformer_engine(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    settings = launch.settings
    # MaxText tests this for hardware=gpu, which a launch on GPUs has unless it names the other.
    is_tested = settings.text("hardware") != "gpu_multiprocess"
    if is_tested and settings.flag("packing") and _lacks_segments(launch):
        yield _missing_segments(launch)
    if launch.context_ways == 1:
        return

    axes = (launch.context_axis,)
    cannot = f"over {launch.spell(axes)}, attention=cudnn_flash_te cannot"
    if launch.arch.attention.sinks or launch.window == "chunked":
        part = "attention sinks" if launch.arch.attention.sinks else "chunked attention"
        message = f"{cannot} run a model with {part}"
        yield launch.fault(_CONTEXT, "cudnn's model", message, DOT_PRODUCT, axes=axes)
        return
    if launch.window == "sliding" and not launch.packs_real_data:
        message = f"{cannot} slide a window, unless it packs data that is not synthetic"
        yield launch.fault(_CONTEXT, "cudnn's window", message, DOT_PRODUCT, axes=axes)
        return

    ring = _balanced_ring_settings(launch)
    if settings.flag("packing") and ring:
        message = f"{cannot} pack sequences, except in a ring with load balancing"
        fault = launch.fault(_CONTEXT, "cudnn's packing", message, ring, _UNPACKED, axes=axes)
        yield fault._replace(outlasts_lowering=not launch.packs_real_data)


def _cudnn_through_jax(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    is_long = launch.batch.length > _LONGEST_WITHOUT_SEGMENTS
    if launch.packs_real_data and _lacks_segments(launch) and is_long:
        yield _missing_segments(launch)

    for path in launch.paths("/query"):
        obstacle = cudnn_obstacle(launch, launch.activations[path])
        if obstacle:
            message = f"attention=cudnn_flash_jax cannot have {obstacle}"
            changes = [DOT_PRODUCT]
            if launch.tokens.dtype not in _CUDNN_DTYPES:
                changes.insert(0, {"dtype": "bfloat16"})
            yield launch.fault(_SETTING, "cudnn's inputs", message, *changes, paths=(path,))
            return


def cudnn_obstacle(launch: MaxTextLaunch, query: Array) -> str:
    """JAX refuses such a query. Transformer Engine computes its scores whole instead."""
    if launch.tokens.dtype not in _CUDNN_DTYPES:
        return f"dtype={launch.tokens.dtype}"
    width = (query.shape or ())[-1]
    most = _WIDEST_HEAD_BEFORE_HOPPER if launch.is_before_hopper else _WIDEST_HEAD
    if width > most or width % _HEAD_MULTIPLE:
        return f"heads of width {width}: it takes multiples of {_HEAD_MULTIPLE} up to {most}"
    return ""
