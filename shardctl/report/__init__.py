"""Results as documents, and documents as text, Markdown, annotations and HTML.

`document` has the tree. `text`, `markdown`, `github` and `html` write it, and each command has a
module that builds it. Nothing here loads a model, runs a check or searches for a launch.
"""

from collections.abc import Iterator

from shardctl.core.diagnostics import ShardctlError


def each_problem(error: ShardctlError) -> Iterator[ShardctlError]:
    """Yield an error, and then the others that were found in the same run."""
    yield error
    for other in error.others:
        yield from each_problem(other)
