"""The TPU's flash attention kernel: its block sizes, and the specs of its inputs."""

from collections.abc import Hashable, Iterator
from functools import cache
from typing import NamedTuple

from shardctl.core.diagnostics import Diagnostic
from shardctl.core.mesh import divisors
from shardctl.core.wording import plural
from shardctl.maxtext.settings import Changes
from shardctl.maxtext.step.launch import (
    DOT_PRODUCT,
    LANES,
    ULYSSES_AXIS,
    MaxTextLaunch,
    other_lengths,
)

CODE = "attention-kernel"
_SUBLANES = 8

_CLOSED = "closed"
_OPEN = "open"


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


class _Mask(NamedTuple):
    length: int
    window: int
    is_chunked: bool  # the window starts at a multiple of its size, and does not slide
    balanced_over: int  # the devices among which load balancing deals the queries; else 1


def faults(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    queries = launch.paths("splash/query")
    if not queries:
        return
    mismatch = _mismatched_specs(launch, queries[0])
    if mismatch:
        yield mismatch
        return
    block_faults = list(_blocks(launch, queries))
    yield from block_faults or _stored_mask(launch, queries)


def wrong_results(launch: MaxTextLaunch) -> Iterator[Diagnostic]:
    """Under shard_map a device sees only its shard, and the kernel takes that for the whole."""
    key = launch.find("splash/key")
    if key is None:
        return
    _, _, length, head_dim = launch.splits(key)
    if head_dim:
        problem = f"each head is split over {launch.spell(head_dim)}"
    elif length and not launch.tokens.splits_keys:
        problem = f"the keys' length is split over {launch.spell(length)}"
    else:
        return
    message = f"flash attention would compute wrong results in silence, because {problem}"
    names = launch.names(key)
    yield launch.fault(CODE, "split keys", message, DOT_PRODUCT, paths=(key.path,), names=names)


def _mismatched_specs(launch: MaxTextLaunch, path: str) -> Diagnostic | None:
    """Each input is split by its own names, and the kernel needs their shards to line up."""
    query = launch.activations[path]
    key = launch.activations[path.replace("/query", "/key")]
    segment_ids = launch.activations[path.replace("/query", "/segment_ids")]
    rows, heads, length, head_dim = launch.splits(query)
    key_rows, _, key_length, key_head_dim = launch.splits(key)
    segment_rows, segment_length = launch.splits(segment_ids)
    ways = launch.mesh.ways
    spell = launch.spell
    mask_heads, mask_length = launch.spec("activation_heads", "activation_length")
    head_count = launch.arch.attention.heads
    is_tokamax = launch.settings.flag("use_tokamax_splash")

    if ways(rows) != ways(segment_rows):
        problem = f"the query's batch over {spell(rows)}, and the segment ids' over "
        problem += spell(segment_rows)
    elif ways(rows) != ways(key_rows):
        problem = f"the query's batch over {spell(rows)}, and the key's over {spell(key_rows)}"
    elif ways(length) != ways(segment_length):
        problem = f"the query's length over {spell(length)}, and the segment ids' over "
        problem += spell(segment_length)
    elif ways(length) != launch.ways("activation_q_length"):
        problem = f"the query's length over {spell(length)}, and the mask's over "
        problem += spell(launch.axes("activation_q_length"))
    elif ways(head_dim) != ways(key_head_dim):
        problem = f"a query's head over {spell(head_dim)}, and a key's over {spell(key_head_dim)}"
    elif key_length and is_tokamax and not launch.tokens.splits_keys:
        problem = f"the key's length over {spell(key_length)}, but the kernel needs whole keys"
    elif not is_tokamax and mask_heads != heads and head_count % ways(mask_heads):
        problem = f"the {head_count} heads of the mask over {spell(mask_heads)}"
    elif not is_tokamax and _mask_blocks(launch) % ways(mask_length):
        problem = f"the {_mask_blocks(launch)} blocks of the mask over {spell(mask_length)}"
    else:
        return None
    names = [*launch.names(query), *launch.names(key), *launch.names(segment_ids)]
    return launch.fault(
        CODE,
        "specs",
        f"flash attention's inputs do not line up: the rules split {problem}",
        DOT_PRODUCT,
        axes=(*length, *segment_length),
        paths=(path, key.path, segment_ids.path),
        names=names,
    )


def _mask_blocks(launch: MaxTextLaunch) -> int:
    """Along the queries. 0 where the blocks themselves are at fault, which is said of them."""
    length = launch.batch.length
    block = min(launch.settings.integer("sa_block_q"), length)
    if length % (block * launch.ways("activation_q_length")):
        return 0
    return length // block


def _lengths(launch: MaxTextLaunch) -> _Lengths:
    length = launch.batch.length
    axes = [axis for axis in launch.axes("activation_q_length") if axis != ULYSSES_AXIS]
    shards = launch.mesh.ways(axes)
    if launch.strategy == "ulysses":  # it has traded the split of the sequence for one of the heads
        return _Lengths(query=length, key=length, shards=1)
    if launch.tokens.splits_keys:
        return _Lengths(query=length // shards, key=length // shards, shards=shards)
    return _Lengths(query=length // shards, key=length, shards=shards)


def _blocks(launch: MaxTextLaunch, queries: tuple[str, ...]) -> Iterator[Diagnostic]:
    settings = launch.settings
    lengths = _lengths(launch)
    if launch.batch.length % lengths.shards:
        return  # that the query does not divide says it all
    is_fused = settings.flag("use_tokamax_splash") or settings.flag("sa_use_fused_bwd_kernel")
    passes = list(_PASSES[:2] if is_fused or launch.tokens.splits_keys else _PASSES)
    if launch.window == "sliding":
        passes += [_sliding_window_pass(launch, each) for each in passes]
    bad: list[_BadBlock] = []
    for each in dict.fromkeys(passes):
        bad += _bad_blocks(launch, each, lengths)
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
        changes = [*other_lengths(launch, LANES), *changes]
    changes.append(DOT_PRODUCT)
    axes = launch.axes("activation_q_length")
    keys = ["max_target_length", *blocks]
    yield launch.fault(
        CODE, "blocks", bad[0].problem, *changes, keys=keys, axes=axes, paths=queries
    )


def _sliding_window_pass(launch: MaxTextLaunch, keys: _Pass) -> _Pass:
    """They have keys of their own, which follow the others unless they are set."""

    def local(key: str) -> str:
        return key if launch.settings.value(f"local_{key}") is None else f"local_{key}"

    return keys._replace(query=local(keys.query), key=local(keys.key), compute=local(keys.compute))


def _bad_blocks(launch: MaxTextLaunch, keys: _Pass, lengths: _Lengths) -> Iterator[_BadBlock]:
    def block(key: str) -> int:
        # MaxText cuts a block down to the keys' length, even a block of queries.
        return min(launch.settings.integer(key), lengths.key)

    def bad(key: str, problem: str, within: int) -> _BadBlock:
        written = launch.settings.integer(key)
        size = f"{key}={written}"
        if block(key) < written:
            size = f"{key}, cut down to {block(key)},"
        better = _largest_block(within, most=written)
        return _BadBlock(f"flash attention's {size} {problem}", {key: better} if better else None)

    query = block(keys.query)
    if lengths.query % query:
        yield bad(keys.query, _does_not_divide(launch, lengths.query), lengths.query)
    elif query % keys.query_multiple:
        yield bad(keys.query, f"is no multiple of {keys.query_multiple}", lengths.query)

    key = block(keys.key)
    if lengths.key % key:
        yield bad(keys.key, _does_not_divide(launch, lengths.key), lengths.key)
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


def _does_not_divide(launch: MaxTextLaunch, length: int) -> str:
    if length == launch.batch.length:
        return f"does not divide a sequence of {length} tokens"
    split = launch.spell(launch.axes("activation_q_length"))
    whole = launch.batch.length
    return f"does not divide the {length} tokens that {split} leaves a device of {whole}"


def _largest_block(length: int, most: int) -> int | None:
    """A multiple of 128 that divides the length, and is no larger than it has to be."""
    if length % LANES:
        return None
    blocks = [LANES * count for count in divisors(length // LANES)]
    return max(block for block in blocks if block <= max(most, LANES))


def _stored_mask(launch: MaxTextLaunch, queries: tuple[str, ...]) -> Iterator[Diagnostic]:
    """MaxText splits all of tokamax's mask like the queries, even its list of distinct blocks."""
    settings = launch.settings
    axes = launch.axes("activation_q_length")
    ways = launch.mesh.ways(axes)
    is_stored = launch.window and settings.flag("use_tokamax_splash")
    if not is_stored or launch.tokens.splits_keys or ways == 1 or launch.batch.length % (2 * ways):
        return
    is_chunked = launch.window == "chunked"
    mask = _Mask(
        length=launch.batch.length,
        window=launch.window_size,
        is_chunked=is_chunked,
        balanced_over=ways if settings.flag("context_parallel_load_balance") else 1,
    )
    for keys in _PASSES[:2]:
        if not is_chunked:
            keys = _sliding_window_pass(launch, keys)
        query_block = min(settings.integer(keys.query), mask.length)
        key_block = min(settings.integer(keys.key), mask.length)
        count = _stored_blocks(mask, query_block, key_block)
        if count % ways == 0:
            continue
        message = (
            f"tokamax stores {plural(count, 'block')} of the {launch.window} attention mask, "
            f"and MaxText splits them over {launch.spell(axes)}"
        )
        without = {"use_tokamax_splash": False}
        yield launch.fault(CODE, "stored mask", message, without, axes=axes, paths=queries)
        return


@cache
def _stored_blocks(mask: _Mask, query_block: int, key_block: int) -> int:
    patterns = set()
    for runs in _query_blocks(mask, query_block):
        for start in range(0, mask.length, key_block):
            keys = range(start, start + key_block)
            pattern = tuple(_pattern(mask, queries, keys) for queries in runs)
            if set(pattern) not in ({_CLOSED}, {_OPEN}):
                patterns.add(pattern)
    return len(patterns)


def _query_blocks(mask: _Mask, size: int) -> Iterator[list[range]]:
    """Each block's positions. Under load balancing they can be from two places."""
    chunk = mask.length // (2 * mask.balanced_over)
    for device in range(mask.balanced_over):
        early = range(device * chunk, (device + 1) * chunk)
        late = range(mask.length - early.stop, mask.length - early.start)
        if mask.balanced_over == 1:
            early, late = range(mask.length), range(0)
        for start in range(0, 2 * chunk, size):
            rest = start - len(early)
            runs = [early[start : start + size], late[max(rest, 0) : max(rest + size, 0)]]
            yield [run for run in runs if run]


def _first_key(mask: _Mask, query: int) -> int:
    if mask.is_chunked:
        return query - query % mask.window
    return query - mask.window + 1


def _pattern(mask: _Mask, queries: range, keys: range) -> Hashable:
    """The same value for two pieces of the mask that look alike."""
    if keys[0] > queries[-1] or keys[-1] < _first_key(mask, queries[0]):
        return _CLOSED
    is_cut_by_the_future = keys[-1] > queries[0]
    is_cut_by_the_window = keys[0] < _first_key(mask, queries[-1])
    if not is_cut_by_the_future and not is_cut_by_the_window:
        return _OPEN
    return len(queries), queries[0] - keys[0], is_cut_by_the_window
