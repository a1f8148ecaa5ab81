"""How many copies of each kind of buffer the compiler has alive in each phase of a step.

The counts were read from the compilers' lists of buffers. `make calibrate` picks the few that
are furthest from the compilers' peaks, and fits a correction to each of those alone.
"""

import os
import re
from collections.abc import Mapping

Copies = Mapping[tuple[str, str], float]

# A layer's own tensors: in the backward pass of its attention and of its MLP, as another layer of
# the same remat block, and under a policy that recomputes nothing.
_LAYER_PHASES = ("attention", "mlp", "other layers", "not recomputed")
_OF_A_LAYER = {
    "stream": (4, 4, 4, 12),
    "widened": (1, 4, 1, 0),
    "attention": (2, 1, 1.3, 1.4),
    "gathered keys": (2, 1, 1, 1),
    "log sums": (1, 0.5, 0.5, 0),
    "scores": (3, 1, 1, 2),
    "gathered batch": (1, 0, 0, 0),
    "partial sums": (1, 0, 0, 0),
    "recurrent": (8, 6, 6, 8),
    "hidden": (0, 2, 1.2, 3),
    "noise": (0, 8, 0, 0),
    "routed": (0, 3, 2, 2),
    "routed hidden": (0, 1.7, 1.2, 3),
    "routing mask": (0, 1, 1, 1),
    "weights": (0.5, 1, 0.3, 0),
}
_OF_THE_STEP = {
    "loss": {
        "logits": 2,
        "tile": 3,
        "head": 1,
        "tiled head": 2,
        "stream": 2,
        "cast weights": 0.5,
        "teacher's logits": 2,
    },
    "backward": {
        "gradients": 1,
        "accumulated gradients": 1,
        "cast weights": 1,
        "waiting head": 1,
        "microbatches": 4,
        "layers with inputs": 0.4,
        "staged": 1,
        "staged stream": 6,
        "pipelined weights": 0,
    },
    "update": {"gradients": 1, "offloaded state": 0.5, "matrices": 1, "gathered updates": 1},
    "slack": {
        "logits": 0.7,
        "offloaded state": 1,
        "weights": 0.7,
        "logits, past long blocks": 0.5,
        "layers with inputs": 0.3,
        "unscanned": 1,
    },
}

# With these XLA all-gathers the next layer's weights early, and reduce-scatters the last one's
# gradients late. JAX's optimization levels from O1 on set them too.
_PIPELINING = (
    r"--xla_gpu_(enable_pipelined|pipeline)_(all_gather|reduce_scatter|collectives)"
    r"(=(?i:true|1|on))?(\s|$)"
)
_PIPELINED_LAYERS = 1.5

# Each multiplies a count.
CORRECTIONS: Mapping[str, Copies] = {
    "tpu": {
        ("other layers", "widened"): 7.34,
        ("backward", "layers with inputs"): 0.14,
        ("attention", "partial sums"): 2.42,
        ("slack", "layers with inputs"): 0.32,
        ("backward", "staged stream"): 0.57,
        ("slack", "logits, past long blocks"): 1.97,
        ("loss", "cast weights"): 2.57,
        ("attention", "weights"): 2.76,
        ("mlp", "routed"): 1.79,
        ("mlp", "widened"): 1.43,
    },
    "gpu": {
        ("mlp", "hidden"): 1.59,
        ("mlp", "weights"): 1.38,
        ("backward", "gradients"): 1.37,
        ("mlp", "widened"): 1.22,
        ("loss", "logits"): 1.18,
        ("mlp", "attention"): 1.21,
        ("mlp", "stream"): 1.16,
        ("mlp", "routed hidden"): 1.13,
        ("loss", "head"): 1.15,
        ("slack", "logits"): 1.15,
    },
}


def listed() -> Copies:
    """The counts with no correction, by phase and kind."""
    copies: dict[tuple[str, str], float] = {}
    for kind, counts in _OF_A_LAYER.items():
        for phase, count in zip(_LAYER_PHASES, counts, strict=True):
            copies[phase, kind] = count
    for phase, kinds in _OF_THE_STEP.items():
        for kind, count in kinds.items():
            copies[phase, kind] = count
    return copies


def for_platform(platform: str) -> Copies:
    copies = dict(listed())
    for key, correction in CORRECTIONS[platform].items():
        copies[key] *= correction
    is_optimized = os.environ.get("JAX_OPTIMIZATION_LEVEL") in ("O1", "O2", "O3")
    is_pipelined = is_optimized or re.search(_PIPELINING, os.environ.get("XLA_FLAGS", ""))
    if platform == "gpu" and is_pipelined:
        copies["backward", "pipelined weights"] = _PIPELINED_LAYERS
    return copies
