"""Records the weights and the cache that the real MaxText decodes with.

Run it in MaxText's environment: record_serving.py OUT.jsonl.xz < CASES
Each line of the cases is a JSON list of arguments.
"""

import json
import lzma
import sys
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from flax.core.spmd import logical_axis_rules
from maxtext.utils import model_creation_utils, sharding
from record_maxtext import question_for

from shardctl.probe import compat
from shardctl.probe.maxtext import make_config, mesh_for


def entries(part: str, state: Any, mesh: Any) -> list[Any]:
    placed = jax.tree.leaves(sharding.nnx_construct_named_sharding(state, mesh))
    found = []
    for (within, array), place in zip(compat.flatten(state), placed, strict=True):
        path = "/".join([part, *within[:-1]])  # the last key is `value`
        found.append(compat.describe_array(path, array, spec=compat.spec_entries(place.spec)))
    return found


def record(arguments: list[str]) -> dict[str, object]:
    question = question_for(arguments)
    config = make_config(question)
    mesh = mesh_for(config, question["devices"], question["slices"])
    create = model_creation_utils.get_nnx_create_model_fn(
        config, mesh=mesh, model_mode="autoregressive"
    )
    with logical_axis_rules(config.logical_axis_rules):
        cache, _, weights = nnx.state(nnx.eval_shape(create), nnx.Cache, nnx.RngState, ...)
        arrays = entries("params", weights, mesh) + entries("cache", cache, mesh)
    return {"args": arguments, "arrays": arrays}


if __name__ == "__main__":
    lines = [json.dumps(record(json.loads(case)), separators=(",", ":")) for case in sys.stdin]
    Path(sys.argv[1]).write_bytes(lzma.compress("\n".join(lines).encode()))
