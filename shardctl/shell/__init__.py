"""Reads a shell script as bash would run it, and runs nothing."""
