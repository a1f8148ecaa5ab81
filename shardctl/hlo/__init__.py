"""Reads a partitioned program in XLA's text: its collectives, and its live buffers."""
