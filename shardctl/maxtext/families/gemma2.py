"""Gemma 2. MaxText counts a local and a global layer as one."""

from shardctl.core.arrays import Arrays, under
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.families import gemma
from shardctl.maxtext.family import GROUPED_ATTENTION, POST_NORMS, Family
from shardctl.maxtext.stacks import Kinds, Layer, Uniform


def _half(arch: Arch, kind: str) -> Arrays:
    for array in gemma.layer(arch, 0):
        block, _, rest = array.path.partition("/")
        yield array._replace(path=f"{block}_{kind}/{rest}")


def layer(arch: Arch, index: int) -> Arrays:
    yield from _half(arch, "local")
    yield from _half(arch, "global")


class _Pairs(Uniform):
    def arrays(self, arch: Arch, layer: Layer) -> Arrays:
        yield from super().arrays(arch, layer)
        if arch.unpaired_layer:
            name = "layers_remainder" if arch.scan else f"layers_{arch.layers}"
            local_half = [array for array in layer(arch, 0) if "_local/" in array.path]
            yield from under(name, local_half)

    def kinds(self, arch: Arch, layer: Layer) -> Kinds:
        """Both halves have the same activations."""
        return {"layers": (self.depth(arch), gemma.layer(arch, 0))}

    def depth(self, arch: Arch) -> int:
        if arch.unpaired_layer:
            return 2 * arch.layers + 1
        return 2 * arch.layers

    def recomputed_together(self, arch: Arch) -> int:
        return 2


FAMILY = Family(
    name="gemma2",
    layer=layer,
    stack=_Pairs(),
    reads=GROUPED_ATTENTION | POST_NORMS,
    takes_soft_cap=True,
    is_calibrated=True,
    window="sliding",
    wide_adapters="run",
)
