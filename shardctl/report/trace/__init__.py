"""A traced step, and the differences between two."""
