"""What a checkpoint holds, and how a launch would load one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from shardctl.core.arrays import Array, Shape
from shardctl.core.diagnostics import Diagnostic, Origin, ShardctlError
from shardctl.core.rules import Spec
from shardctl.core.wording import listed, plural

if TYPE_CHECKING:
    from shardctl.core.dump import Dump

Keys = tuple[str, ...]
Format = Literal["Orbax", "safetensors", "AXLearn"]
Level = Literal["run", "root", "step", "item"]  # of the folder that was named
Stretch = Literal["right", "repeats", "refused"]

_MODEL = ("params", "model")
_OPTIMIZER = ("opt_state", "optimizer", "learner")
_NOT_TRAINED = ("batch_stats", "_overwrite_with_gradient", "nnx_aux")


class NoCheckpoint(ShardctlError):
    """The path can be read, but what is there is unfinished, damaged or something else."""


class Stored(NamedTuple):
    keys: Keys
    shape: Shape
    dtype: str
    spec: Spec | None = None


class Checkpoint(NamedTuple):
    format: Format
    level: Level
    location: str  # of the step, or of the item or file where that was named
    arrays: Sequence[Stored]  # where there are several items, the first key is the item's name
    items: Sequence[str] = ()  # the names of those that hold arrays
    mesh: Mapping[str, int] = {}
    lists: Mapping[Keys, int] = {}  # the containers that are lists, with their lengths
    empty: frozenset[Keys] = frozenset()  # the containers with nothing in them
    custom: Mapping[str, object] = {}  # what the program that saved it noted
    read_step: Callable[[], int | None] = lambda: None  # the one value that is ever read
    steps: int = 0  # how many finished ones its root has


class RestoreRequest(NamedTuple):
    """A checkpoint that a launch may load."""

    path: str
    origin: Origin | None
    is_whole_state: bool
    is_resume: bool = False  # the run saves here, so it is loaded only if there is one
    refusal: Diagnostic | None = None  # the loader's, of the path itself


def _never_stretches(wanted: Array, stored: Array) -> Stretch:
    return "refused"


class Pairing(NamedTuple):
    """The arrays that a loader asks for and those that it finds, under the paths of a dump."""

    wanted: Mapping[str, Array] = {}
    offered: Mapping[str, Array] = {}
    optional: frozenset[str] = frozenset()  # where it is absent, it keeps its initial value
    refuses_others: bool = False  # otherwise what is not asked for is dropped
    stretch: Callable[[Array, Array], Stretch] = _never_stretches  # of another shape
    problems: Sequence[Diagnostic] = ()  # the loader's own
    remarks: Sequence[str] = ()


class Cause(NamedTuple):
    """One reason for many arrays that do not pair up."""

    kind: Literal["stacked", "unstacked", "layers", "order", "size", "missing", "extra"]
    message: str
    paths: tuple[str, ...]
    name: str = ""  # of the dimension whose size differs
    stored: int = 0  # its size in the checkpoint, or where the layers stand there


def state_of(checkpoint: Checkpoint) -> list[Array]:
    """List a checkpoint's arrays under a dump's paths, without RNG streams, as in a dump."""
    stored = [each for each in checkpoint.arrays if not _is_random(each.keys)]
    if checkpoint.format == "safetensors":
        return [to_array(each, ("params", *each.keys)) for each in stored]
    if all(each.keys[-1] == "value" or len(each.keys) == 1 for each in stored):
        stored = [each._replace(keys=_strip_value_key(each.keys)) for each in stored]

    is_nnx = any(each.keys[0] == "nnx_aux" for each in checkpoint.arrays)
    found: dict[str, Array] = {}
    for array in _state_arrays(stored, is_nnx):
        found.setdefault(array.path, array)
    return list(found.values())


def to_array(stored: Stored, keys: Keys, trainable: bool = True) -> Array:
    return Array("/".join(keys), stored.shape, stored.dtype, None, stored.spec, trainable)


def _strip_value_key(keys: Keys) -> Keys:
    """NNX stores each variable's array under this key."""
    return keys[:-1] if keys[-1] == "value" and len(keys) > 1 else keys


def _is_random(keys: Keys) -> bool:
    return any(key.endswith("rngs") for key in keys) or keys[-1].endswith(("prng_key", "rng"))


def _state_arrays(stored: Sequence[Stored], is_nnx: bool) -> Iterator[Array]:
    model = next((name for name in _MODEL if any(each.keys[0] == name for each in stored)), None)
    if model is None:  # it is a model and nothing else
        yield from (to_array(each, ("params", *each.keys)) for each in stored)
        return

    has_collections = any(each.keys[:2] == (model, "params") and each.keys[2:] for each in stored)
    for each in stored:
        part, *within = each.keys
        if part == model and has_collections:
            yield to_array(each, ("params", *within[1:]), trainable=within[0] == "params")
        elif part == model:
            yield to_array(each, ("params", *(within or ["array"])))
        elif part in _NOT_TRAINED:
            within = within[1:] if part == "nnx_aux" else within
            yield to_array(each, ("params", *within), trainable=False)
        elif part in _OPTIMIZER:
            yield to_array(each, _optimizer_keys(part, within, has_collections))
        elif each.keys == ("step",) and is_nnx:  # it was cast to be stored as Linen's is
            yield to_array(each._replace(dtype="uint32"), each.keys)
        else:
            yield to_array(each, each.keys)


def _optimizer_keys(part: str, within: list[str], has_collections: bool) -> Keys:
    if has_collections and "params" in within:  # a slot's path repeats its parameter's collection
        within.remove("params")
    if part == "optimizer" and within[:1] in (["opt_state"], ["step"]):  # an nnx.Optimizer
        return tuple(within)
    return ("opt_state", *within)


def pair_exactly(dump: "Dump", checkpoint: Checkpoint) -> Pairing:
    """Pair arrays as Orbax's standard restore does, or AXLearn's, which does not even cast."""
    stored = {array.path: array for array in state_of(checkpoint)}
    asked = {_part(path) for path in dump.arrays}
    offered = {path: array for path, array in stored.items() if _part(path) in asked}

    remarks = []
    unasked = list(dict.fromkeys(_part(path) for path in stored if path not in offered))
    if unasked:
        remarks.append(
            f"The model has no {listed(unasked, 'or')}, which is not compared; "
            "Orbax leaves a part out only with partial_restore=True."
        )
    pairing = Pairing(dump.arrays, offered, refuses_others=True, remarks=remarks)
    if checkpoint.format != "AXLearn":
        return pairing

    cast = [
        path for path, array in offered.items() if array.dtype != dump.arrays.get(path, array).dtype
    ]
    if not cast:
        return pairing
    message = f"the dtypes of {plural(len(cast), 'array')} differ, and AXLearn does not cast"
    advice = f"use {offered[cast[0]].dtype}, or a state builder that converts it"
    return pairing._replace(problems=[Diagnostic(message, advice, tuple(cast))])


def _part(path: str) -> str:
    return path.partition("/")[0]
