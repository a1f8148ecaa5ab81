"""Bounds on input, far above real use, so that a runaway one does not exhaust the machine."""

from shardctl.core.diagnostics import Origin, ShardctlError

LAYERS = 10_000
ARRAYS = 500_000
RANK = 32
ELEMENTS = 2**50  # in one array
RULES = 10_000
DEVICES = 2**22
CASES = 10_000

# Of one file
FILE_BYTES = 256 * 2**20
NESTING = 64
VALUES = 3_000_000  # in one YAML file, with aliases expanded


def require_within(count: int, limit: int, what: str, at: Origin | None = None) -> None:
    if count > limit:
        raise ShardctlError(
            f"too many {what}: the limit is {limit:,}", at=at, help="check the input for a typo"
        )
