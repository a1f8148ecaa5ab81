"""MaxText configs and presets, and the files of its own dump script."""
