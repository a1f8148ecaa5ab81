"""Records whether the real MaxText gets from a launch to a lowered train step.

Run it in MaxText's environment: record_launches.py OUT.jsonl [gpu] [verdicts] < CASES
Each line of the cases is the KEY=VALUE arguments of one launch. Nothing is compiled, so libtpu is
not needed.
With `gpu` the launches are for H100s, and the environment needs JAX's CUDA plugin.
With `verdicts` the shardings of the activations are left out.
"""

import json
import shlex
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from flax.core.spmd import logical_axis_rules
from jax.extend.core import jaxprs_in_params
from maxtext.configs import pyconfig
from maxtext.trainers.pre_train import train, train_compile
from maxtext.utils import max_utils, maxtext_utils, sharding
from pydantic import ValidationError
from stand_in_tpus import do_without_libtpu

BASE_CONFIG = Path(pyconfig.__file__).parent / "base.yml"


def traced_step(config: Any, mesh: Any) -> Any:
    """As train_compile does it, but with the two tests that only the trainer makes."""
    arguments, _, state_shardings, _, model = train_compile.get_shaped_inputs(mesh, config)
    state, batch = arguments
    if not (config.using_pipeline_parallelism or config.use_multimodal):
        parameters = nnx.state(state.model, nnx.Param)
        sharding.assert_params_sufficiently_sharded(parameters, mesh, config.sharding_tolerance)

    parameter_shardings, state_shardings = sharding.maybe_update_params_sharding_with_opt(
        config, state_shardings
    )
    state_shardings = sharding.build_zero1_input_state_mesh_shardings(
        config, state_shardings, parameter_shardings
    )
    batch_sharding = sharding.get_input_data_sharding(config, mesh)
    step, inputs, outputs, static, donated = maxtext_utils.get_functional_train_with_signature(
        train.train_step, batch_sharding, state_shardings, model, config, parameter_shardings
    )
    jitted = jax.jit(
        step,
        in_shardings=inputs,
        out_shardings=outputs,
        static_argnums=static,
        donate_argnums=donated,
    )
    with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
        context = max_utils.reordered_cp_size(config, mesh)
        if context > 1 and config.hardware == "tpu":  # on a GPU, Transformer Engine does it
            order = max_utils.resolve_reorder_strategy(config)
            max_utils.reorder_causal_load_balanced.eval_shape(
                batch, context, order, config.hardware
            )
        traced = jitted.trace(state, batch)
        traced.lower(lowering_platforms=("tpu",) if config.hardware == "tpu" else None)
    return traced


def placed_arrays(jaxpr: Any) -> Iterator[tuple[Any, Any]]:
    """Each array of the step that is given a spec, with that spec."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "shard_map":
            yield from zip(equation.invars, equation.params["in_specs"], strict=True)
            continue  # inside it, shapes are those of a shard
        if name == "sharding_constraint":
            yield equation.invars[0], equation.params["sharding"].spec
        if name == "reshard":
            yield equation.invars[0], equation.params["dst_sharding"].spec
        for inner in jaxprs_in_params(equation.params):
            yield from placed_arrays(inner)


def splitting_axes(entry: Any, mesh: Any) -> list[str]:
    axes = entry if isinstance(entry, tuple) else (entry,)
    return [axis for axis in axes if mesh.shape.get(axis, 1) > 1]


def placements(traced: Any, mesh: Any) -> list[Any]:
    """The distinct pairs of a shape and the mesh axes that split each dimension."""
    found = set()
    for variable, spec in placed_arrays(traced.jaxpr.jaxpr):
        shape = variable.aval.shape
        entries = [*spec.partitions, *[None] * len(shape)][: len(shape)]
        found.add(json.dumps([shape, [splitting_axes(entry, mesh) for entry in entries]]))
    return [json.loads(text) for text in sorted(found)]


def raised_at(error: BaseException) -> str:
    """MaxText's innermost line, as in `types.py:3120`. Pydantic's own refusals name the key."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        if "error" not in first.get("ctx", {}):
            return str(first["loc"][0])
        error = first["ctx"]["error"]
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).is_relative_to(BASE_CONFIG.parents[1])]
    frame = (own or frames)[-1]
    return f"{Path(frame.filename).name}:{frame.lineno if own else frame.name}"


def record(arguments: list[str]) -> dict[str, Any]:
    try:
        # pyconfig.initialize() would turn a refusal into a bare exit.
        command_line = ["", str(BASE_CONFIG), "log_config=false", *arguments]
        config = pyconfig.HyperParameters(pyconfig._initialize_pydantic(command_line))
        jax.config.update("jax_default_prng_impl", config.prng_impl)
        train_compile.validate_config(config)
        mesh = train_compile.get_topology_mesh(config)
        traced = traced_step(config, mesh)
    except (ImportError, OSError):  # the environment is at fault, not the arguments
        raise
    except (Exception, SystemExit) as error:
        print(f"{shlex.join(arguments)}\n  refused: {str(error)[:300]}", file=sys.stderr)
        refusal = {"error": type(error).__name__, "raised_at": raised_at(error)}
        return {"args": arguments, "verdict": "refused", **refusal}
    return {"args": arguments, "verdict": "lowers", "placed": placements(traced, mesh)}


def main() -> None:
    output, *options = sys.argv[1:]
    if "gpu" in options:
        from compile_for_gpu import do_without_a_gpu

        do_without_a_gpu()
    else:
        do_without_libtpu()
    with open(output, "w") as file:
        for line in sys.stdin:
            result = record(shlex.split(line))
            if "verdicts" in options:
                result.pop("placed", None)
            jax.clear_caches()
            print(json.dumps(result, separators=(",", ":")), file=file, flush=True)


if __name__ == "__main__":
    main()
