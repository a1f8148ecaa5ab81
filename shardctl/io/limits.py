"""Bounds on one file, far above real use, so that a runaway one does not exhaust the machine."""

FILE_BYTES = 256 * 2**20
NESTING = 64
VALUES = 3_000_000  # in one YAML file, with aliases expanded
