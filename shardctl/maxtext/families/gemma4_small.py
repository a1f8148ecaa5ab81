"""Gemma 4 E2B and E4B: an embedding for each layer, and late layers that borrow keys and values."""

from collections.abc import Iterator

from shardctl.core.arrays import Array, Arrays, under
from shardctl.core.diagnostics import ShardctlError
from shardctl.maxtext.arch import Arch, SmallGemma
from shardctl.maxtext.blocks import dense, mlp, norms, rms_norm
from shardctl.maxtext.families import gemma, gemma4
from shardctl.maxtext.family import GROUPED_ATTENTION, POST_NORMS, Family
from shardctl.maxtext.settings import LIVE, Settings
from shardctl.maxtext.stacks import Kinds, Layer, Stack, unrolled

_OWN_KEYS = {
    "use_qk_norm",
    "v_norm_with_scale",
    "global_head_dim",
    "global_num_kv_heads",
    "hidden_size_per_layer_input",
    "vocab_size_per_layer_input",
    "num_kv_shared_layers",
    "use_double_wide_mlp",
}
_BORROWED = tuple(f"self_attention/{name}/" for name in ("key", "value", "key_norm", "value_norm"))


def _small(arch: Arch) -> SmallGemma:
    assert arch.small_gemma is not None
    return arch.small_gemma


def layer(arch: Arch, index: int) -> Arrays:
    small = _small(arch)
    sizes = arch.attention
    if arch.global_attention and index in small.global_layers:
        sizes = arch.global_attention
    borrows = index >= small.first_borrower
    for array in gemma.attention_half(arch, sizes):
        if not (borrows and array.path.startswith(_BORROWED)):
            yield array
    widening = 2 if borrows and small.doubles_the_mlp else 1
    yield from under("mlp", mlp(arch._replace(mlp=widening * arch.mlp)))
    yield Array("layer_scalar", (1,), arch.dtype, (None,), trainable=arch.trains_layer_scalar)
    if small.input_width:
        embed = (arch.embed,)
        narrow = (small.input_width,)
        yield from dense("per_layer_input_gate", embed, narrow, ("embed", "mlp"), arch.dtype)
        yield from dense("per_layer_projection", narrow, embed, ("mlp", "embed"), arch.dtype)
        yield from norms(arch, "post_per_layer_input_norm")


def _embedder(arch: Arch) -> Arrays:
    small = _small(arch)
    width = arch.layers * small.input_width
    names = ("vocab", "embed_vocab")
    yield Array("embed_tokens_per_layer", (small.input_vocab, width), arch.dtype, names)
    projection = "per_layer_model_projection"
    yield from dense(projection, (arch.embed,), (width,), ("embed", "mlp"), arch.dtype)
    yield from rms_norm("per_layer_projection_norm", small.input_width, arch.dtype)


class _Unscanned(Stack):
    def arrays(self, arch: Arch, layer: Layer) -> Arrays:
        yield from unrolled(arch, "layers", layer, range(arch.layers))
        if _small(arch).input_width and _small(arch).input_vocab:
            yield from under("per_layer_embedder", _embedder(arch))

    def kinds(self, arch: Arch, layer: Layer) -> Kinds:
        """The last of each kind stands for it, since it is the widest."""
        indices: dict[str, list[int]] = {}
        for index in range(arch.layers):
            kind = "global_layers" if index in _small(arch).global_layers else "local_layers"
            indices.setdefault(kind, []).append(index)
        return {kind: (len(found), layer(arch, found[-1])) for kind, found in indices.items()}


def _adjust(arch: Arch, settings: Settings) -> Arch:
    cycle = 5 if settings.text("model_name") == "gemma4-e2b" else 6
    borrowers = settings.integer("num_kv_shared_layers", least=0)
    small = SmallGemma(
        global_layers=frozenset(range(cycle - 1, arch.layers, cycle)),
        first_borrower=arch.layers - borrowers if borrowers < arch.layers else arch.layers,
        doubles_the_mlp=settings.flag("use_double_wide_mlp"),
        input_width=settings.integer("hidden_size_per_layer_input", least=0),
        input_vocab=settings.integer("vocab_size_per_layer_input", least=0),
    )
    return gemma4.FAMILY.adjust(arch, settings)._replace(small_gemma=small)


def _problems(arch: Arch, settings: Settings) -> Iterator[ShardctlError]:
    if arch.scan:
        message = "MaxText cannot scan layers that borrow keys and values"
        error = settings.error("scan_layers", message, "add scan_layers=false")
        yield error.guessing(scan_layers="false")
    if arch.pipeline:
        message = "MaxText has no pipeline for the gemma4_small block"
        yield settings.error("ici_pipeline_parallelism", message, "use no pipeline stages")
    if arch.attention.fused or arch.predicted_tokens:
        key = "fused_qkv" if arch.attention.fused else "mtp_num_layers"
        yield settings.error(key, f"{key} is not modelled for the gemma4_small block", LIVE)


FAMILY = Family(
    name="gemma4_small",
    layer=layer,
    stack=_Unscanned(),
    reads=GROUPED_ATTENTION | POST_NORMS | _OWN_KEYS,
    takes_soft_cap=True,
    since="release 0.2.5",
    adjust=_adjust,
    problems=_problems,
    window="sliding",
)
