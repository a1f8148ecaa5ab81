"""Formatting only. A report is built once, as lines of styled spans, which each format draws."""
