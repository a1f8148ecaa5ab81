"""From the keys of a checkpoint to the paths that a config or live code gives the same arrays."""

from collections.abc import Iterator, Sequence

from shardctl.core.arrays import Array
from shardctl.core.checkpoint import Checkpoint, Keys, Stored

_MODEL = ("params", "model")
_OPTIMIZER = ("opt_state", "optimizer", "learner")
_NOT_TRAINED = ("batch_stats", "_overwrite_with_gradient", "nnx_aux")


def state_of(checkpoint: Checkpoint) -> list[Array]:
    """Random streams are left out, as they are of a dump."""
    stored = [each for each in checkpoint.arrays if not _is_random(each.keys)]
    if checkpoint.format == "safetensors":
        return [as_array(each, ("params", *each.keys)) for each in stored]
    if all(each.keys[-1] == "value" or len(each.keys) == 1 for each in stored):
        stored = [each._replace(keys=without_value(each.keys)) for each in stored]

    is_of_nnx = any(each.keys[0] == "nnx_aux" for each in checkpoint.arrays)
    found: dict[str, Array] = {}
    for array in _as_a_state(stored, is_of_nnx):
        found.setdefault(array.path, array)
    return list(found.values())


def as_array(stored: Stored, keys: Keys, trainable: bool = True) -> Array:
    return Array("/".join(keys), stored.shape, stored.dtype, None, stored.spec, trainable)


def without_value(keys: Keys) -> Keys:
    """NNX stores each variable's array under this key."""
    return keys[:-1] if keys[-1] == "value" and len(keys) > 1 else keys


def _is_random(keys: Keys) -> bool:
    return any(key.endswith("rngs") for key in keys) or keys[-1].endswith(("prng_key", "rng"))


def _as_a_state(stored: Sequence[Stored], is_of_nnx: bool) -> Iterator[Array]:
    model = next((name for name in _MODEL if any(each.keys[0] == name for each in stored)), None)
    if model is None:  # it is a model and nothing else
        yield from (as_array(each, ("params", *each.keys)) for each in stored)
        return

    has_collections = any(each.keys[:2] == (model, "params") and each.keys[2:] for each in stored)
    for each in stored:
        part, *within = each.keys
        if part == model and has_collections:
            yield as_array(each, ("params", *within[1:]), trainable=within[0] == "params")
        elif part == model:
            yield as_array(each, ("params", *(within or ["array"])))
        elif part in _NOT_TRAINED:
            within = within[1:] if part == "nnx_aux" else within
            yield as_array(each, ("params", *within), trainable=False)
        elif part in _OPTIMIZER:
            yield as_array(each, _of_the_optimizer(part, within, has_collections))
        elif each.keys == ("step",) and is_of_nnx:  # it was cast to be stored as Linen's is
            yield as_array(each._replace(dtype="uint32"), each.keys)
        else:
            yield as_array(each, each.keys)


def _of_the_optimizer(part: str, within: list[str], has_collections: bool) -> Keys:
    if has_collections and "params" in within:  # a slot's path repeats its parameter's collection
        within.remove("params")
    if part == "optimizer" and within[:1] in (["opt_state"], ["step"]):  # an nnx.Optimizer
        return tuple(within)
    return ("opt_state", *within)
