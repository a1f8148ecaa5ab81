"""The arrays that pass through a train step."""

BATCH = "batch"  # the path of the step's input

# What a message calls an activation, by the last part of its path.
_TITLES = {
    BATCH: "the batch",
    "residual": "the residual stream",
    "input": "the attention input",
    "query": "the attention query",
    "key": "the attention key",
    "value": "the attention value",
    "output": "the attention output",
    "qkv": "the fused query, key and value",
    "query_nope": "the query's part without positions",
    "query_rope": "the query's rotary part",
    "gated": "the gated attention output",
    "segment_ids": "the array of segment ids",
    "branches": "the MLP's fused hidden layer",
    "router_logits": "the router's output",
    "gathered_wo": "the experts' gathered weight",
    "dispatched": "the buffer of dispatched tokens",
    "hidden": "the MLP's hidden layer",
    "tokens": "the experts' input",
    "logits": "the logits array",
    "loss": "the loss per token",
    "buffer": "the pipeline's buffer",
}


def title_of(path: str) -> str:
    return _TITLES.get(path.rpartition("/")[2], path)


def is_per_layer(path: str) -> bool:
    """Whether each layer of its kind has such an activation, and not the step as a whole."""
    return path.partition("/")[0].endswith("layers")
