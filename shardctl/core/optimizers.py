"""The state of optax's optimizers, relative to `opt_state`, and how a slot is sharded."""

from collections.abc import Callable, Iterable, Sequence

from shardctl.core.arrays import PARAMS, Array, Arrays, under
from shardctl.core.rules import Spec

NAMES = ("adamw", "adam_pax", "sgd", "muon")


def is_two_dimensional(param: Array) -> bool:
    return len(param.shape or ()) == 2


def state(
    name: str,
    params: Sequence[Array],
    mu_dtype: str | None = None,
    is_matrix: Callable[[Array], bool] = is_two_dimensional,
) -> Arrays:
    if name == "adamw":
        yield from _adamw(params, mu_dtype)
    elif name == "adam_pax":
        yield from _moments(params, None)
    elif name == "muon":
        yield from _muon(params, mu_dtype, is_matrix)
    else:
        yield _counter("1/count")


def masked(inner: Iterable[Array]) -> Arrays:
    return under("inner_states/trainable/inner_state", inner)


def multi_steps(inner: Iterable[Array], params: Sequence[Array]) -> Arrays:
    yield from under("inner_opt_state", inner)
    yield from _slot("acc_grads", params, "float32")
    yield _counter("mini_step")
    yield _counter("gradient_step")


def _counter(path: str) -> Array:
    return Array(path, (), "int32")


def _slot(name: str, params: Iterable[Array], dtype: str | None = None) -> Arrays:
    """One array per parameter, laid out like it."""
    for param in params:
        yield Array(
            path=f"{name}/{param.path.removeprefix(PARAMS)}",
            shape=param.shape,
            dtype=dtype or param.dtype,
            logical=param.logical,
            declared=param.given_spec,
            origin=param.origin,
        )


def _moments(params: Sequence[Array], mu_dtype: str | None, prefix: str = "") -> Arrays:
    yield _counter(f"{prefix}count")
    yield from _slot(f"{prefix}mu", params, mu_dtype)
    yield from _slot(f"{prefix}nu", params)


def _adamw(params: Sequence[Array], mu_dtype: str | None) -> Arrays:
    yield from _moments(params, mu_dtype, prefix="0/")
    yield _counter("2/count")


def _muon(
    params: Sequence[Array], mu_dtype: str | None, is_matrix: Callable[[Array], bool]
) -> Arrays:
    """Muon takes the matrices, and AdamW the rest."""
    matrices = [param for param in params if is_matrix(param)]
    others = [param for param in params if not is_matrix(param)]
    yield from under("inner_states/adam/inner_state", _adamw(others, mu_dtype))
    yield from _slot("inner_states/muon/inner_state/0/mu", matrices, mu_dtype)
    yield Array("inner_states/muon/inner_state/0/ns_coeffs", (3,), "float32")
    yield _counter("inner_states/muon/inner_state/0/count")
    yield _counter("inner_states/muon/inner_state/3/count")


def kept_dimensions(slot: Array, param: Array) -> list[int] | None:
    """The dimensions of a parameter that its slot has, or None if their shapes are unrelated.

    A slot has them all, or all but the one that a factored moment averages over.
    """
    shape = param.shape or ()
    dimensions = list(range(len(shape)))
    if slot.shape == shape:
        return dimensions

    # Adafactor's v_row lacks the largest dimension, and its v_col the second largest. Of equal
    # ones, the last counts as the larger.
    candidates = sorted(dimensions, key=lambda index: (shape[index], index), reverse=True)
    if "v_col" in slot.path.split("/"):
        candidates = candidates[1:] + candidates[:1]

    for dropped in candidates:
        kept = [index for index in dimensions if index != dropped]
        if slot.shape == tuple(shape[index] for index in kept):
            return kept
    return None


def factored_spec(spec: Spec, param: Array, slot: Array) -> Spec:
    """A parameter's spec, cut down to the dimensions that its slot has."""
    entries = dict(enumerate(spec))  # it may leave out the unsharded dimensions at its end
    return tuple(entries.get(index, ()) for index in kept_dimensions(slot, param) or ())


def following(slot: Array, param: Array) -> Array:
    """A slot laid out like its parameter, as far as it has the same dimensions."""
    declared = param.given_spec
    if slot.shape == param.shape:
        return slot._replace(logical=param.logical, declared=declared)

    kept = kept_dimensions(slot, param)
    if not kept:  # a scalar, or a placeholder: it is replicated
        return slot._replace(logical=None, declared=())
    if declared is not None:
        declared = factored_spec(declared, param, slot)
    names = dict(enumerate(param.logical or ()))
    logical = tuple(names.get(index) for index in kept)
    return slot._replace(logical=logical if any(logical) else None, declared=declared)
