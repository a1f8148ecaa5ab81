"""The user's own code, held against real runs of it."""

import functools
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import EXAMPLES, FIXTURES, cli, environment, write
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardctl

MODELS = FIXTURES / "own-code" / "models.py"
NAMES = [
    "eager_optimizer",
    "jitted_optimizer",
    "factored_optimizer",
    "derived",
    "shardings_read_from_arrays",
    "placed_under_jit",
    "from_split_keys",
    "values_that_the_code_reads",
    "loaded_shard_by_shard",
    "on_a_mesh_of_its_own",
]
TARGET = {"topology": "v5e-8", "mesh": "x=2,y=4"}
ON_THE_TARGET = ["-t", "v5e-8", "--mesh", "x=2,y=4"]

# Two lines, so that what follows them begins on line 3.
IMPORTS = """\
import jax, jax.numpy as jnp, optax
from jax.sharding import NamedSharding, PartitionSpec as P
"""
NNX = IMPORTS + "from flax import nnx\n"


def code(source, imports=IMPORTS):
    write("m.py", imports + source)
    return "m.py:build"


def shard_shapes(dump):
    return {path: array.shard_shape for path, array in dump.arrays.items()}


@functools.cache
def really(python):
    done = subprocess.run([python, MODELS], capture_output=True, text=True, check=True)
    return json.loads(done.stdout)


def assert_as_it_really_is(name, python):
    arrays = shardctl.load(f"{MODELS}:{name}", **TARGET, python=python).arrays.values()
    found = sorted([list(array.shape), list(array.shard_shape)] for array in arrays)
    assert found == really(python)[name], name


@pytest.mark.parametrize("name", NAMES)
def test_the_shards_are_those_of_a_real_run(name):
    assert_as_it_really_is(name, sys.executable)


@pytest.mark.jax_matrix
@pytest.mark.parametrize("version", os.environ.get("JAX_VERSIONS", "newest").split())
def test_the_shards_are_those_of_a_real_run_on_every_jax(version):
    for name in NAMES:
        assert_as_it_really_is(name, environment(f"jax-{version}"))


def test_moments_that_a_jitted_init_leaves_replicated_are_found():
    source = """
def build(mesh):
    params = {"w": jax.device_put(jnp.ones((2**15, 2**15)), NamedSharding(mesh, P("x", "y")))}
    return {"params": params, "opt_state": jax.jit(optax.adam(1.0).init)(params)}
"""
    findings = shardctl.check(shardctl.load(code(source), **TARGET))
    assert "optimizer-less-sharded" in [finding.code for finding in findings]


def test_the_compiler_is_asked_on_8192_devices():
    source = """
def build(mesh):
    return jax.device_put(jnp.ones((2**20, 2**20)), NamedSharding(mesh, P("x", "y"))).T
"""
    dump = shardctl.load(code(source), topology="v5p-16384", mesh="x=-1,y=16")
    assert dump.arrays["params/array"].spec == (("y",), ("x",))


def test_slots_that_are_only_shapes_are_said_to_be_assumed():
    source = """
def build(mesh):
    params = {"w": jax.device_put(jnp.ones((8, 8)), NamedSharding(mesh, P("x")))}
    return {"params": params, "opt_state": jax.eval_shape(optax.adam(1.0).init, params)}
"""
    dump = shardctl.load(code(source), **TARGET)
    assert dump.arrays["opt_state/0/mu/w"].shard_shape == (4, 8)
    assert "2 optimizer slots, so each is taken to follow" in dump.notes[0].message
    assert shardctl.load(f"{MODELS}:eager_optimizer", **TARGET).notes == ()


def test_reading_a_huge_array_is_refused():
    result = cli(
        "show", code("def build(): return jnp.ones((2**16, 2**16)).tolist()"), "--mesh", "x=1"
    )
    assert result.status == 2
    assert "too large to compute" in result.words


# The target


@pytest.mark.parametrize(
    ("topology", "seen"),
    [
        ("v5e-16", "tpu,tpu,TPU v5 lite,16"),
        ("v5p-4096", "tpu,tpu,TPU v5,2048"),
        ("16xH100", "gpu,gpu,NVIDIA H100 80GB HBM3,16"),
    ],
)
def test_the_code_sees_the_target(topology, seen):
    source = """
BACKEND = jax.default_backend()
def build(mesh):
    facts = BACKEND, mesh.devices.flat[0].platform, jax.devices()[-1].device_kind
    return {",".join(facts) + f",{jax.device_count()}": jnp.zeros(1)}
"""
    dump = shardctl.load(code(source), topology=topology, mesh="x=-1")
    assert list(dump.arrays) == [f"params/{seen}"]


@pytest.mark.frameworks
@pytest.mark.parametrize("topology", ["v4-16", "v5e-16", "v5p-16", "v6e-8", "tpu7x-8"])
@pytest.mark.libtpu
def test_the_devices_are_as_libtpu_has_them(topology):
    source = """
def build(mesh):
    places = sorted((*device.coords, device.core_on_chip) for device in jax.devices())
    return (lambda x: x), ({f"{jax.devices()[0].device_kind} {places}": jnp.zeros(1)},)
"""
    options = {"topology": topology, "python": environment("jax-newest")}
    pretended = shardctl.trace(code(source), compile=False, **options).as_dict()
    real = shardctl.trace(code(source), **options).as_dict()
    assert real["backend"] == "tpu"
    assert list(pretended["inputs"]) == list(real["inputs"])


@pytest.mark.recent_jax
@pytest.mark.parametrize(
    ("topology", "sizes", "said"),
    [
        ("v5e-64", "16, 4", "No findings"),  # it splits a physical axis, as JAX allows there
        ("v6e-64", "16, 4", "allow_split_physical_axes"),
        ("4xv5e-16", "16, 4", "create_hybrid_device_mesh"),
        ("v5e-16", "16, 4", "Number of devices 16"),
    ],
)
def test_make_mesh_succeeds_and_fails_as_on_the_target(topology, sizes, said):
    source = f"""
def build():
    mesh = jax.make_mesh(({sizes}), ("x", "y"))
    return jax.device_put(jnp.ones((64, 64)), NamedSharding(mesh, P("x", "y")))
"""
    assert said in cli("check", code(source), "-t", topology).words


@pytest.mark.parametrize("topology", ["2xv5e-4", "2xv5p-1024"])
def test_the_axis_that_crosses_slices_is_the_codes_own(topology):
    source = """
from jax.experimental import mesh_utils
def build():
    grid = mesh_utils.create_hybrid_device_mesh((jax.device_count() // 2, 1), (1, 2))
    mesh = jax.sharding.Mesh(grid, ("x", "y"))
    return jax.device_put(jnp.ones((512, 2)), NamedSharding(mesh, P("x", "y")))
"""
    assert shardctl.load(code(source), topology=topology).mesh.across_slices == {"y": 2}


def test_a_step_takes_the_targets_branch():
    source = """
def build(mesh):
    def step(x):
        from jax._src.mesh import thread_resources
        if thread_resources.env.physical_mesh.empty or jax.devices()[0].platform == "cpu":
            return x
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("y")))
    return step, (jnp.ones((8, 8)),)
"""
    outputs = shardctl.trace(code(source), **TARGET).as_dict()["outputs"]
    assert outputs["out"]["shard_shape"] == [2, 8]


# Explicit axes

CLASHING = """
def step(a, b):
    return a + b
def build(mesh):
    with jax.set_mesh(mesh):
        arrays = jnp.ones((8, 8), out_sharding=P("x")), jnp.ones((8, 8), out_sharding=P("y"))
    return step, arrays
def state(mesh):
    jax.set_mesh(mesh)
    return step(*build(mesh)[1])
"""


@pytest.mark.recent_jax
@pytest.mark.parametrize("command", [["trace", "m.py:build"], ["check", "m.py:state"]])
def test_a_sharding_type_error_is_a_finding_with_its_line_and_both_specs(command):
    code(CLASHING)
    result = cli(*command, *ON_THE_TARGET, "--explicit", "--format", "json")
    assert result.status == 1
    (finding,) = result.json["findings"]
    assert finding["code"] == "sharding-type"
    assert finding["at"] == [{"file": "m.py", "line": 5}]
    assert "'x'" in finding["message"]
    assert "'y'" in finding["message"]


@pytest.mark.recent_jax
def test_explicit_is_suggested_where_it_would_help():
    assert "add --explicit" in cli("show", code(CLASHING), *ON_THE_TARGET).words
    assert cli("show", "qwen3-0.6b", "-t", "v5e-8", "--explicit").status == 2


@pytest.mark.recent_jax
def test_a_step_under_its_own_explicit_mesh():
    source = """
def build():
    jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2))
    x = jnp.ones((8, 16), out_sharding=P("data"))
    return (lambda x: jax.sharding.reshard(x.reshape(8, 4, 4), P(None, "model"))), (x,)
"""
    trace = shardctl.trace(code(source), topology="v5e-8").as_dict()
    assert trace["mesh"] == {"data": 4, "model": 2}
    assert trace["outputs"]["out"]["shard_shape"] == [8, 2, 4]


# NNX, Keras and Haliax


@pytest.mark.recent_jax
def test_nnx_rules_are_read_as_nnx_reads_them():
    source = """
def param(*names, **options):
    return nnx.Param(jnp.ones((8, 8)), out_sharding=names, **options)
class DefaultModel(nnx.Module):
    def __init__(self):
        self.last_wins = param("a", None, sharding_rules=[("a", "x"), ("a", "y")])
        self.its_own = param("a", None, sharding_rules=[("a", "x")])
        with nnx.logical_axis_rules([("b", "y")]):
            self.in_context = param("x", "b")
def build(mesh):
    model = DefaultModel()
    return model, nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
"""
    shapes = shard_shapes(shardctl.load(code(source, NNX), **TARGET))
    assert shapes["params/last_wins"] == (2, 8)
    assert shapes["params/its_own"] == (4, 8)
    assert shapes["params/in_context"] == (4, 2)


def test_an_nnx_name_with_no_rule_is_an_error():
    source = """
def build():
    init = nnx.with_partitioning(nnx.initializers.zeros, ("merged", "embed"))
    return nnx.Linear(8, 8, kernel_init=init, rngs=nnx.Rngs(0))
"""
    rules = write("rules.yml", "rules: [[embed, x]]")
    (finding,) = shardctl.check(shardctl.load(code(source, NNX), rules=rules, **TARGET))
    assert finding.severity == "error"
    assert finding.message.startswith("merged has no rule")


@pytest.mark.recent_jax
def test_the_annotations_of_a_steps_model_count():
    source = """
def model(*names):
    init = nnx.with_partitioning(nnx.initializers.zeros, names)
    return nnx.Linear(2**16, 2**16, kernel_init=init, rngs=nnx.Rngs(0))
def build(mesh, axis: str | None = "y"):
    return (lambda model, x: model(x)), (nnx.eval_shape(lambda: model(axis, None)), jnp.ones(2**16))
"""
    split = shardctl.trace(code(source, NNX), **TARGET, compile=False)
    assert split.verdict == "lowers"
    replicated = shardctl.trace(code(source, NNX), "axis=None", **TARGET, compile=False)
    assert replicated.verdict == "over"


@pytest.mark.frameworks
def test_a_compiled_keras_model():
    source = """
import os
os.environ["KERAS_BACKEND"] = "jax"
import keras
def build():
    mesh = keras.distribution.DeviceMesh((1, 8), ["batch", "model"])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*up/kernel"] = (None, "model")
    keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layouts))
    layers = [keras.layers.Dense(64, name="up"), keras.layers.BatchNormalization(name="norm")]
    model = keras.Sequential([keras.Input((32,)), *layers])
    model.compile(optimizer="adam")
    return model
"""
    dump = shardctl.load(code(source), topology="8xH100", python=environment("jax-newest"))
    assert dump.arrays["params/up/kernel"].shard_shape == (32, 8)
    assert dump.arrays["opt_state/velocity/up/kernel"].shard_shape == (32, 8)
    assert not dump.arrays["params/norm/moving_mean"].trainable


@pytest.mark.frameworks
def test_haliax_names_are_logical_names():
    source = """
import haliax as hax
def build():
    return hax.nn.Linear.init(hax.Axis("embed", 8), hax.Axis("mlp", 16), key=jax.random.key(0))
"""
    rules = write("rules.yml", "rules: [[mlp, y]]")
    dump = shardctl.load(code(source), rules=rules, **TARGET, python=environment("jax-newest"))
    assert dump.arrays["params/weight"].logical == ("mlp", "embed")
    assert dump.arrays["params/weight"].shard_shape == (4, 8)


# KEY=VALUE

WITH_KEYWORDS = """
from typing import Literal
def build(rows: int, name: "str" = "w", scale=1.0, tied=False, dtype=jnp.float32,
          rest: tuple[int, ...] = (), kind: Literal["a", "b"] = "a", cap: int | None = 1):
    return {repr((name, scale, tied, kind, cap)): jnp.zeros((rows, *rest), dtype)}
"""


def test_keywords_have_the_types_of_their_annotations_and_defaults():
    words = ["rows=1e3", "name=7", "scale=2", "tied=True", "dtype=bfloat16", "rest=[2,3]"]
    dump = shardctl.load(code(WITH_KEYWORDS), *words, "kind=b", "cap=None", mesh="x=1")
    (array,) = dump.arrays.values()
    assert array.path == "params/('7', 2.0, True, 'b', None)"
    assert array.shape == (1000, 2, 3)
    assert array.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "add rows=VALUE"),
        (["rows=1.5"], "give a whole number"),
        (["rows=1", "kind=c"], "one of a, b"),
        (["row=1"], "did you mean rows"),
    ],
)
def test_wrong_keywords(words, said):
    result = cli("show", code(WITH_KEYWORDS), *words, "--mesh", "x=1")
    assert result.status == 2
    assert said in result.words


def test_a_matrix_sweeps_a_keyword():
    code(WITH_KEYWORDS)
    models = '["m.py:build rows=8", "m.py:build rows=16"]'
    write("shardctl.toml", f'[[matrix]]\nmodels = {models}\nmesh = "x=1"')
    assert "2 cases" in cli("check").words


def test_the_state_of_a_step_can_be_shown():
    dump = shardctl.load(f"{EXAMPLES}/remat_step.py:build", topology="v5e-8", mesh="fsdp=8")
    assert shard_shapes(dump) == {"params/down": (6, 4096, 128), "params/up": (6, 128, 4096)}


# From Python


def test_a_pytree_in_memory():
    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"))
    tree = {"w": jax.device_put(jnp.ones((8, 8)), NamedSharding(mesh, P("y")))}
    assert shard_shapes(shardctl.load(tree)) == {"params/w": (2, 8)}
    larger = shardctl.load(tree, topology="v5e-16", mesh={"x": 2, "y": 8}, optimizer="adamw")
    assert larger.arrays["opt_state/0/mu/w"].shard_shape == (1, 8)


def test_a_function_in_memory_leaves_jax_as_it_was():
    width = 48

    def build(mesh, rows=1):
        spec = P(None, "x") if jax.default_backend() == "tpu" else P()
        return {"w": jax.device_put(jnp.ones((rows, width)), NamedSharding(mesh, spec))}

    before = dict(jax.config.values), dict(os.environ), jax.devices(), jax.device_put
    dump = shardctl.load(build, "rows=3", topology="v5e-16", mesh="x=16")
    assert shard_shapes(dump) == {"params/w": (3, 3)}
    assert before == (dict(jax.config.values), dict(os.environ), jax.devices(), jax.device_put)
    assert jax.default_backend() == "cpu"


def test_a_function_that_holds_a_mesh_of_this_process_is_refused():
    mesh = Mesh(np.array(jax.devices()), ("x",))
    with pytest.raises(shardctl.ShardctlError, match="let it take `mesh`"):
        shardctl.load(lambda: jnp.ones(8, device=NamedSharding(mesh, P("x"))), topology="v5e-8")


def test_show_plan_and_a_notebooks_table(capsys):
    launch = ["qwen3-0.6b", "-t", "v5e-8"]
    dump = shardctl.load("qwen3-0.6b", topology="v5e-8")
    shardctl.show(dump)
    assert capsys.readouterr().out == cli("show", *launch).out
    assert shardctl.plan(dump).as_dict() == cli("plan", *launch, "--format", "json").json

    drawn = shardctl.load({"<b>": jnp.ones(2)}, mesh="x=1")._repr_html_()
    assert "&lt;b&gt;" in drawn
    assert "<b>" not in drawn
