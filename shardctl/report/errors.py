"""What every format that shows an error has in common."""

from collections.abc import Iterator

from shardctl.core.errors import ShardctlError


def each_problem(error: ShardctlError) -> Iterator[ShardctlError]:
    """The error, then the others that were found in the same run."""
    yield error
    for other in error.others:
        yield from each_problem(other)
