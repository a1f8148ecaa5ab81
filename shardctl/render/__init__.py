"""Formatting only. Reports are built once, as lines of styled spans, and each format draws those."""
