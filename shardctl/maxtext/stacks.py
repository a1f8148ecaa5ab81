"""Ways to repeat a layer: one by one, scanned, in cycles, or over pipeline stages."""

from collections.abc import Callable, Iterable

from shardctl.core.arrays import Array, Arrays, under
from shardctl.maxtext.arch import Arch, Pipeline

Layer = Callable[[Arch, int], Arrays]  # the arrays of the layer with this index
# For each kind of layer, whose name ends in `layers`: how many there are, and the arrays of one.
Kinds = dict[str, tuple[int, Arrays]]


class Stack:
    """How a family repeats its layer. Only the scan differs from one kind to the next."""

    def arrays(self, arch: Arch, layer: Layer) -> Arrays:
        if arch.pipeline:
            unit = list(self.unit(arch, layer))
            yield from pipelined(arch, arch.pipeline, unit)
            outside = arch.layers - arch.pipeline.layers
            yield from copies(arch, "layers_outside_pipeline", outside, unit)
        elif arch.scan:
            yield from self.scan(arch, layer)
        else:
            yield from unrolled(arch, "layers", layer, range(arch.layers))

    def scan(self, arch: Arch, layer: Layer) -> Arrays:
        raise NotImplementedError

    def unit(self, arch: Arch, layer: Layer) -> Arrays:
        """What MaxText repeats in a pipeline, and appends for multi-token prediction."""
        return layer(arch, 0)

    def kinds(self, arch: Arch, layer: Layer) -> Kinds:
        """Layers are of one kind if they have the same activations."""
        sparse = arch.experts.layers.intersection(range(arch.layers))
        dense = set(range(arch.layers)) - sparse
        if not (sparse and dense):
            return {"layers": (self.depth(arch), layer(arch, 0))}
        return {
            "dense_layers": (len(dense), layer(arch, min(dense))),
            "moe_layers": (len(sparse), layer(arch, min(sparse))),
        }

    def layers_in_unit(self, arch: Arch) -> int:
        return 1

    def is_all_global(self, arch: Arch) -> bool:
        """Whether MaxText ends up building none of the family's local layers."""
        return False

    def depth(self, arch: Arch) -> int:
        """The number of attention blocks."""
        return arch.layers

    def layers_before_pipeline(self, arch: Arch) -> int:
        return 0

    def recomputed_together(self, arch: Arch) -> int:
        return 1

    def left_over(self, arch: Arch) -> int:
        """The layers after the last whole cycle that are never recomputed."""
        return 0


class WholeCycles(Stack):
    """The scan has one iteration for each inhomogeneous_layer_cycle_interval layers."""

    def scan(self, arch: Arch, layer: Layer) -> Arrays:
        return copies(arch, "layers", arch.layers // arch.cycle, self.unit(arch, layer))


class Uniform(WholeCycles):
    """Every layer is the same, and an iteration of the scan is one layer."""


class Cycles(WholeCycles):
    """An iteration of the scan is a cycle of layers, each under its own name."""

    def unit(self, arch: Arch, layer: Layer) -> Arrays:
        if arch.scan:
            return side_by_side(arch, layer, arch.cycle)
        return layer(arch, 0)

    def layers_in_unit(self, arch: Arch) -> int:
        return arch.cycle if arch.scan else 1

    def recomputed_together(self, arch: Arch) -> int:
        return arch.cycle


class FixedCycles(Stack):
    """Cycles of a length that no key changes, and then the layers that are left over."""

    def __init__(self, length: int) -> None:
        self.length = length

    def scan(self, arch: Arch, layer: Layer) -> Arrays:
        cycles, rest = divmod(arch.layers, self.length)
        yield from copies(arch, "layers", cycles, side_by_side(arch, layer, self.length))
        yield from under("layers_remainder", side_by_side(arch, layer, rest))

    def recomputed_together(self, arch: Arch) -> int:
        return self.length

    def left_over(self, arch: Arch) -> int:
        return arch.layers % self.length if arch.scan else 0


class NestedCycles(Stack):
    """Each cycle holds a scan of its own over the local layers, and ends in a global layer."""

    def __init__(self, name: str, length: int | None = None) -> None:
        """Without a `length`, it is inhomogeneous_layer_cycle_interval."""
        self.name = name
        self.length = length

    def scan(self, arch: Arch, layer: Layer) -> Arrays:
        cycles, rest = divmod(arch.layers, self.layers_in_unit(arch))
        yield from under(self.name, scanned(arch, "layers", cycles, self.unit(arch, layer)))
        yield from under("layers_remainder", copies(arch, "local_layers", rest, layer(arch, 0)))

    def unit(self, arch: Arch, layer: Layer) -> Arrays:
        if not arch.scan:
            yield from layer(arch, 0)
            return
        local_layers = self.layers_in_unit(arch) - 1
        yield from copies(arch, "local_layers", local_layers, layer(arch, 0))
        yield from under("global_layer", layer(arch, local_layers))

    def kinds(self, arch: Arch, layer: Layer) -> Kinds:
        cycle = self.length or arch.cycle
        cycles = arch.layers // cycle
        return {
            "local_layers": (arch.layers - cycles, layer(arch, 0)),
            "global_layers": (cycles, layer(arch, cycle - 1)),
        }

    def layers_in_unit(self, arch: Arch) -> int:
        if not arch.scan:
            return 1
        return self.length or arch.cycle

    def left_over(self, arch: Arch) -> int:
        if self.length is None or not arch.scan:
            return 0
        return arch.layers % self.length


def _insert_axis(array: Array, position: int, name: str, length: int) -> Array:
    shape = array.shape or ()
    names = array.logical
    if names is not None:
        names = (*names[:position], name, *names[position:])
    if position > len(shape):  # MaxText then leaves the axis in front, but not its name
        position = 0
    return array._replace(shape=(*shape[:position], length, *shape[position:]), logical=names)


def scanned(arch: Arch, name: str, length: int, arrays: Iterable[Array]) -> Arrays:
    """Parameters are stacked at the scan axis, other variables in front."""
    if length <= 0:
        return
    for array in arrays:
        position = arch.scan_axis if array.trainable else 0
        yield _insert_axis(array, position, name, length)


def unrolled(arch: Arch, name: str, layer: Layer, indices: range) -> Arrays:
    for position, index in enumerate(indices):
        yield from under(f"{name}_{position}", layer(arch, index))


def side_by_side(arch: Arch, layer: Layer, count: int) -> Arrays:
    """One cycle, each layer under its own name."""
    return unrolled(arch, "layers", layer, range(count))


def _numbered(name: str, count: int, arrays: list[Array]) -> Arrays:
    for position in range(count):
        yield from under(f"{name}_{position}", arrays)


def copies(arch: Arch, name: str, count: int, arrays: Iterable[Array], axis: str = "") -> Arrays:
    """The same layer several times, scanned if the model is. `axis` is that of the scan."""
    if arch.scan:
        return under(name, scanned(arch, axis or name, count, arrays))
    return _numbered(name, count, list(arrays))


def pipelined(arch: Arch, pipeline: Pipeline, unit: list[Array]) -> Arrays:
    stage: Iterable[Array] = unit
    if pipeline.per_stage > 1 and pipeline.scan_within_stage:
        stage = under("scanned_layers", scanned(arch, "layers_per_stage", pipeline.per_stage, unit))
    elif pipeline.per_stage > 1:
        stage = _numbered("layers", pipeline.per_stage, unit)
    for array in under("pipeline_module/layers", stage):
        # An empty tuple of names gains the scan's name, but not the pipeline's.
        array = array._replace(logical=array.logical or None)
        array = _insert_axis(array, 0, "layers", pipeline.stages)
        if pipeline.repeats > 1:
            array = _insert_axis(array, 0, "circular_repeats", pipeline.repeats)
        yield array
