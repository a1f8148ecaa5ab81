"""Thin commands: each module is named after one, and has a function `command`."""
