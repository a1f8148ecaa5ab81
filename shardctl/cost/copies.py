"""How many buffers of each kind the compiler has alive at each moment. `make calibrate` fits them.

Which kinds are alive when was read from the compiler's lists of buffers.
"""

from collections.abc import Mapping

Copies = Mapping[tuple[str, str], float]

# For each moment and kind: the copies that those lists usually show, from which the fit starts;
# then those fitted for TPUs, and for GPUs.
_TABLE = {
    "loss": {
        "logits": (2.0, 1.99, 2.35),
        "tile": (3.0, 2.37, 3.0),
        "head": (1.0, 1.14, 1.15),
        "tiled head": (2.0, 1.89, 2.0),
        "stream": (2.0, 1.59, 1.96),
        "cast weights": (0.5, 1.0, 0.53),
    },
    "backward": {
        "gradients": (1.0, 1.01, 1.34),
        "accumulated gradients": (1.0, 0.9, 1.1),
        "cast weights": (1.0, 1.07, 1.09),
        "waiting head": (1.0, 0.96, 1.01),
        "microbatches": (4.0, 5.02, 4.0),
        "layers with inputs": (0.4, 0.07, 0.4),
        "staged": (1.0, 0.69, 1.02),
        "staged stream": (6.0, 3.28, 6.27),
    },
    "attention": {
        "stream": (4.0, 4.7, 4.0),
        "widened": (1.0, 1.0, 1.0),
        "attention": (2.0, 2.71, 2.0),
        "gathered keys": (2.0, 1.83, 2.0),
        "log sums": (1.0, 1.09, 1.0),
        "scores": (3.0, 3.37, 3.0),
        "gathered batch": (1.0, 1.0, 1.0),
        "partial sums": (1.0, 2.32, 1.0),
        "recurrent": (8.0, 8.0, 8.0),
        "weights": (0.5, 1.08, 0.5),
    },
    "mlp": {
        "stream": (4.0, 3.5, 4.59),
        "widened": (4.0, 5.29, 4.88),
        "attention": (1.0, 1.34, 1.18),
        "gathered keys": (1.0, 0.79, 1.0),
        "log sums": (0.5, 0.64, 0.5),
        "scores": (1.0, 0.87, 1.0),
        "recurrent": (6.0, 6.62, 6.0),
        "hidden": (2.0, 1.96, 3.17),
        "noise": (8.0, 8.5, 8.0),
        "routed": (3.0, 4.66, 2.98),
        "routed hidden": (1.7, 1.55, 1.94),
        "routing mask": (1.0, 0.85, 1.05),
        "weights": (1.0, 1.12, 1.36),
    },
    "other layers": {
        "stream": (4.0, 3.72, 4.04),
        "widened": (1.0, 7.02, 1.0),
        "attention": (1.3, 2.29, 1.32),
        "gathered keys": (1.0, 0.91, 1.0),
        "log sums": (0.5, 0.45, 0.5),
        "scores": (1.0, 1.0, 1.0),
        "recurrent": (6.0, 6.0, 6.0),
        "hidden": (1.2, 0.85, 1.23),
        "routed": (2.0, 1.48, 2.0),
        "routed hidden": (1.2, 1.63, 1.2),
        "routing mask": (1.0, 1.0, 1.0),
        "weights": (0.3, 0.23, 0.31),
    },
    "not recomputed": {
        "stream": (12.0, 11.84, 12.0),
        "attention": (1.4, 1.39, 1.4),
        "gathered keys": (1.0, 1.0, 1.0),
        "scores": (2.0, 2.0, 2.0),
        "recurrent": (8.0, 8.0, 8.0),
        "hidden": (3.0, 2.92, 3.0),
        "routed": (2.0, 2.0, 2.0),
        "routed hidden": (3.0, 3.0, 3.0),
        "routing mask": (1.0, 1.0, 1.0),
    },
    "update": {
        "gradients": (1.0, 1.52, 1.0),
        "offloaded state": (0.5, 0.5, 0.5),
        "matrices": (1.0, 1.01, 1.0),
        "gathered updates": (1.0, 1.06, 1.0),
    },
    "slack": {
        "logits": (0.7, 1.0, 0.8),
        "offloaded state": (1.0, 0.68, 1.0),
        "weights": (0.7, 0.74, 0.72),
        "logits, past long turns": (0.5, 1.0, 0.5),
        "layers with inputs": (0.3, 0.06, 0.3),
        "unscanned": (1.0, 1.0, 1.0),
    },
}


def _column(index: int) -> Copies:
    copies = {}
    for moment, kinds in _TABLE.items():
        for kind, counts in kinds.items():
            copies[moment, kind] = counts[index]
    return copies


def as_listed() -> Copies:
    return _column(0)


def for_platform(platform: str) -> Copies:
    return _column(2 if platform == "gpu" else 1)
