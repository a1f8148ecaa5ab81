"""Data in, data out: what differs, what is wrong, why, and what would fit."""
