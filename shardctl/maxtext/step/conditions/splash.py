"""The TPU's flash attention kernel: its block sizes, and the specs of its inputs."""

from collections.abc import Iterator
from typing import NamedTuple

from shardctl.core.diagnostics import Diagnostic
from shardctl.core.mesh import divisors
from shardctl.core.wording import plural
from shardctl.maxtext.step import sizes
from shardctl.maxtext.step.stored_mask import Mask, stored_blocks
from shardctl.maxtext.step.trial import LANES, ULYSSES_AXIS, Changes, Trial

CODE = "attention-kernel"
_SUBLANES = 8


class _Pass(NamedTuple):
    """The keys of one of the kernel's passes: forward, or one of the two that go backward."""

    query: str
    key: str
    compute: str  # the part of a key block that is multiplied at once
    query_multiple: int
    compute_multiple: int


_PASSES = (
    _Pass("sa_block_q", "sa_block_kv", "sa_block_kv_compute", _SUBLANES, LANES),
    _Pass("sa_block_q_dkv", "sa_block_kv_dkv", "sa_block_kv_dkv_compute", LANES, _SUBLANES),
    _Pass("sa_block_q_dq", "sa_block_kv_dq", "sa_block_kv_dq", LANES, LANES),
)


class _Lengths(NamedTuple):
    """Of what one device's kernel works on."""

    query: int
    key: int
    shards: int


class _BadBlock(NamedTuple):
    problem: str
    changes: dict[str, int] | None  # None where no block size would do


def faults(trial: Trial) -> Iterator[Diagnostic]:
    queries = trial.paths("splash/query")
    if not queries:
        return
    mismatch = _mismatched_specs(trial, queries[0])
    if mismatch:
        yield mismatch
        return
    block_faults = list(_blocks(trial, queries))
    yield from block_faults or _stored_mask(trial, queries)


def _mismatched_specs(trial: Trial, path: str) -> Diagnostic | None:
    """Each input is split by its own names, and the kernel needs their shards to line up."""
    query = trial.activations[path]
    key = trial.activations[path.replace("/query", "/key")]
    segment_ids = trial.activations[path.replace("/query", "/segment_ids")]
    rows, heads, length, head_dim = trial.splits(query)
    key_rows, _, key_length, key_head_dim = trial.splits(key)
    segment_rows, segment_length = trial.splits(segment_ids)
    ways = trial.mesh.ways
    spell = trial.spell
    mask_heads, mask_length = trial.spec("activation_heads", "activation_length")
    head_count = trial.arch.attention.heads
    is_tokamax = trial.settings.flag("use_tokamax_splash")

    if ways(rows) != ways(segment_rows):
        problem = f"the query's batch over {spell(rows)}, and the segment ids' over "
        problem += spell(segment_rows)
    elif ways(rows) != ways(key_rows):
        problem = f"the query's batch over {spell(rows)}, and the key's over {spell(key_rows)}"
    elif ways(length) != ways(segment_length):
        problem = f"the query's length over {spell(length)}, and the segment ids' over "
        problem += spell(segment_length)
    elif ways(length) != trial.ways("activation_q_length"):
        problem = f"the query's length over {spell(length)}, and the mask's over "
        problem += spell(trial.axes("activation_q_length"))
    elif ways(head_dim) != ways(key_head_dim):
        problem = f"a query's head over {spell(head_dim)}, and a key's over {spell(key_head_dim)}"
    elif key_length and is_tokamax and not trial.tokens.splits_keys:
        problem = f"the key's length over {spell(key_length)}, but the kernel needs whole keys"
    elif not is_tokamax and mask_heads != heads and head_count % ways(mask_heads):
        problem = f"the {head_count} heads of the mask over {spell(mask_heads)}"
    elif not is_tokamax and _mask_blocks(trial) % ways(mask_length):
        problem = f"the {_mask_blocks(trial)} blocks of the mask over {spell(mask_length)}"
    else:
        return None
    names = [*trial.names(query), *trial.names(key), *trial.names(segment_ids)]
    return trial.fault(
        CODE,
        "specs",
        f"flash attention's inputs do not line up: the rules split {problem}",
        {"attention": "dot_product"},
        axes=(*length, *segment_length),
        paths=(path, key.path, segment_ids.path),
        names=names,
    )


def _mask_blocks(trial: Trial) -> int:
    """Along the queries. 0 where the blocks themselves are at fault, which is said of them."""
    length = trial.batch.length
    block = min(trial.settings.integer("sa_block_q"), length)
    if length % (block * trial.ways("activation_q_length")):
        return 0
    return length // block


def _stored_mask(trial: Trial, queries: tuple[str, ...]) -> Iterator[Diagnostic]:
    """MaxText splits all of tokamax's mask like the queries, even its list of distinct blocks."""
    settings = trial.settings
    axes = trial.axes("activation_q_length")
    ways = trial.mesh.ways(axes)
    is_stored = trial.window and settings.flag("use_tokamax_splash")
    if not is_stored or trial.tokens.splits_keys or ways == 1 or trial.batch.length % (2 * ways):
        return
    is_chunked = trial.window == "chunked"
    mask = Mask(
        length=trial.batch.length,
        window=trial.window_size,
        is_chunked=is_chunked,
        balanced_over=ways if settings.flag("context_parallel_load_balance") else 1,
    )
    for keys in _PASSES[:2]:
        if not is_chunked:
            keys = _for_sliding_layers(trial, keys)
        query_block = min(settings.integer(keys.query), mask.length)
        key_block = min(settings.integer(keys.key), mask.length)
        count = stored_blocks(mask, query_block, key_block)
        if count % ways == 0:
            continue
        message = (
            f"tokamax stores {plural(count, 'block')} of the {trial.window} attention mask, "
            f"and MaxText splits them over {trial.spell(axes)}"
        )
        without = {"use_tokamax_splash": False}
        yield trial.fault(CODE, "stored mask", message, without, axes=axes, paths=queries)
        return


def wrong_results(trial: Trial) -> Iterator[Diagnostic]:
    """Under shard_map a device sees only its shard, and the kernel takes that for the whole."""
    for path in trial.paths("splash/key")[:1]:
        key = trial.activations[path]
        _, _, length, head_dim = trial.splits(key)
        if head_dim:
            problem = f"each head is split over {trial.spell(head_dim)}"
        elif length and not trial.tokens.splits_keys:
            problem = f"the keys' length is split over {trial.spell(length)}"
        else:
            return
        message = f"flash attention would compute wrong results in silence, because {problem}"
        plain = {"attention": "dot_product"}
        yield trial.fault(CODE, "split keys", message, plain, paths=(path,), names=trial.names(key))


def _lengths(trial: Trial) -> _Lengths:
    length = trial.batch.length
    axes = [axis for axis in trial.axes("activation_q_length") if axis != ULYSSES_AXIS]
    shards = trial.mesh.ways(axes)
    if trial.strategy == "ulysses":  # it has traded the split of the sequence for one of the heads
        return _Lengths(query=length, key=length, shards=1)
    if trial.tokens.splits_keys:
        return _Lengths(query=length // shards, key=length // shards, shards=shards)
    return _Lengths(query=length // shards, key=length, shards=shards)


def _blocks(trial: Trial, queries: tuple[str, ...]) -> Iterator[Diagnostic]:
    settings = trial.settings
    lengths = _lengths(trial)
    if trial.batch.length % lengths.shards:
        return  # that the query does not divide says it all
    is_fused = settings.flag("use_tokamax_splash") or settings.flag("sa_use_fused_bwd_kernel")
    passes = list(_PASSES[:2] if is_fused or trial.tokens.splits_keys else _PASSES)
    if trial.window == "sliding":
        passes += [_for_sliding_layers(trial, each) for each in passes]
    bad: list[_BadBlock] = []
    for each in dict.fromkeys(passes):
        bad += _bad_blocks(trial, each, lengths)
    if not bad:
        return

    changes: list[Changes] = []
    blocks: dict[str, int] = {}
    for block in bad:
        blocks |= block.changes or {}
    if all(block.changes for block in bad):
        changes.append(blocks)
    if not any(settings.is_changed(key) for key in blocks):
        # A few more tokens are a smaller change than three or more block sizes.
        changes = [*sizes.lengths(trial, LANES), *changes]
    changes.append({"attention": "dot_product"})
    axes = trial.axes("activation_q_length")
    keys = ["max_target_length", *blocks]
    yield trial.fault(CODE, "blocks", bad[0].problem, *changes, keys=keys, axes=axes, paths=queries)


def _for_sliding_layers(trial: Trial, keys: _Pass) -> _Pass:
    """They have keys of their own, which follow the others unless they are set."""

    def local(key: str) -> str:
        return key if trial.settings.value(f"local_{key}") is None else f"local_{key}"

    return keys._replace(query=local(keys.query), key=local(keys.key), compute=local(keys.compute))


def _bad_blocks(trial: Trial, keys: _Pass, lengths: _Lengths) -> Iterator[_BadBlock]:
    def block(key: str) -> int:
        # MaxText cuts a block down to the keys' length, even a block of queries.
        return min(trial.settings.integer(key), lengths.key)

    def bad(key: str, problem: str, within: int) -> _BadBlock:
        written = trial.settings.integer(key)
        size = f"{key}={written}"
        if block(key) < written:
            size = f"{key}, cut down to {block(key)},"
        better = _largest_block(within, most=written)
        return _BadBlock(f"flash attention's {size} {problem}", {key: better} if better else None)

    query = block(keys.query)
    if lengths.query % query:
        yield bad(keys.query, _does_not_divide(trial, lengths.query), lengths.query)
    elif query % keys.query_multiple:
        yield bad(keys.query, f"is no multiple of {keys.query_multiple}", lengths.query)

    key = block(keys.key)
    if lengths.key % key:
        yield bad(keys.key, _does_not_divide(trial, lengths.key), lengths.key)
        key = _largest_block(lengths.key, most=key) or key
    elif key % LANES:
        yield bad(keys.key, f"is no multiple of {LANES}", lengths.key)
        key = _largest_block(lengths.key, most=key) or key

    compute = block(keys.compute)
    if keys.compute == keys.key:
        return
    if key % compute:
        yield bad(keys.compute, f"does not divide {keys.key}={key}", key)
    elif compute % keys.compute_multiple:
        yield bad(keys.compute, f"is no multiple of {keys.compute_multiple}", key)


def _does_not_divide(trial: Trial, length: int) -> str:
    if length == trial.batch.length:
        return f"does not divide a sequence of {length} tokens"
    split = trial.spell(trial.axes("activation_q_length"))
    whole = trial.batch.length
    return f"does not divide the {length} tokens that {split} leaves a device of {whole}"


def _largest_block(length: int, most: int) -> int | None:
    """A multiple of 128 that divides the length, and is no larger than it has to be."""
    if length % LANES:
        return None
    blocks = [LANES * count for count in divisors(length // LANES)]
    return max(block for block in blocks if block <= max(most, LANES))
