"""The memory and the time of one step, on any mesh."""
