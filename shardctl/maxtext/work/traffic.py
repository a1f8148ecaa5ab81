"""The activations that one layer sends between devices."""

from collections.abc import Iterator

from shardctl.core.workload import Exchange
from shardctl.maxtext.work.arrays import (
    LayerArrays,
    in_order,
    length_axes,
    row_axes,
    without,
)


def exchanges(layer: LayerArrays) -> Iterator[Exchange]:
    shared = in_order(layer.product_axes)
    yield Exchange("gather", layer.widened * 2, shared, ())  # the inputs of both blocks
    yield Exchange("gather", layer.widened, shared, ("out_proj",))
    yield Exchange("gather", layer.widened, shared, None)
    if layer.has_softmax and layer.trial.uses_triton:
        yield Exchange("gather", layer.gathered_for_triton(), in_order(layer.query.axes), ())
    elif layer.has_softmax:
        yield Exchange("gather", layer.whole_keys(), length_axes(layer.query), ())
    if not layer.all_named("router_logits"):
        return
    experts = layer.arch.experts
    tokens = layer.per_token(experts.input_width * layer.itemsize, layer.query)
    if layer.settings.flag("use_ring_of_experts"):
        rows = without(row_axes(layer.query), layer.expert_axes)
        whole = layer.tokens.length * experts.input_width * layer.itemsize
        gathered = layer.per_sequence(whole, rows, length_axes(layer.query))
        yield Exchange("gather", gathered * 2, layer.expert_axes, ())
    else:
        copies = experts.per_token * (layer.tokens.capacity_factor or 1)
        yield Exchange("shuffle", tokens * (2 * copies), layer.expert_axes, ())
