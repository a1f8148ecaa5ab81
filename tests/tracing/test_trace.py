import os
import textwrap
from collections import Counter

import pytest
from conftest import EXAMPLES, cli, environment, write

from shardctl.core.mesh import Mesh
from shardctl.hlo import devices

# The body of `build` follows, from line 12.
HEAD = """\
import jax, jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec as P
def array(mesh, shape, *axes):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, P(*axes)))
def manual(f, mesh, check=False):
    specs = dict(mesh=mesh, in_specs=P("data"), out_specs=P())
    if hasattr(jax, "shard_map"):
        return jax.shard_map(f, check_vma=check, **specs), (array(mesh, (mesh.size,), "data"),)
    from jax.experimental.shard_map import shard_map
    return shard_map(f, check_rep=check, **specs), (array(mesh, (mesh.size,), "data"),)
def build(mesh):
"""

FLOAT32 = 4  # bytes
FSDP = [f"{EXAMPLES}/fsdp_step.py:build", "--mesh", "fsdp=-1"]
FSDP_LAYERS = 4
FSDP_WEIGHTS = FSDP_LAYERS * 512 * 512 * FLOAT32

REMATERIALIZING = """\
def f(x):
    x = jax.lax.with_sharding_constraint(x * 2, NamedSharding(mesh, P(("a", "b"))))
    return jax.lax.with_sharding_constraint(x + 1, NamedSharding(mesh, P(None, None, "c"))).sum(1)
return f, (array(mesh, (8, 8, 8), ("a", "b")),)
"""

PRINTING = """\
def f(x):
    jax.debug.print("{{}}", {printed})
    return x * 2
return f, (array(mesh, (1024, 1024), "data"),)
"""

PALLAS = """\
from jax.experimental import pallas
def double(x, out):
    out[...] = 2 * x[...]
doubled = pallas.pallas_call(double, out_shape=jax.ShapeDtypeStruct((8, 128), jnp.float32))
return doubled, (array(mesh, (8, 128)),)
"""

WITH_LIBTPU = ["--python", environment("jax-newest")]


def trace(*words):
    result = cli("trace", *words, "--format", "json")
    assert result.status in (0, 1), result.err
    return result.json


def step(body):
    """Writes a `build` with this body, and gives its name."""
    write("step.py", HEAD + textwrap.indent(body, "    "))
    return "step.py:build"


def totals(result):
    """Bytes, by the kind of collective and its axes."""
    found = Counter()
    for collective in result["collectives"]:
        found[collective["kind"], *collective["axes"]] += collective["bytes"]
    return found


def codes(result):
    return [finding["code"] for finding in result["findings"]]


def test_a_pallas_kernel_is_an_opaque_call_that_costs_what_it_says():
    result = cli("trace", step(PALLAS), "-t", "v5e-8")
    assert result.status == 0
    assert "It fits: the step peaks at an estimated 8" in result.words  # KiB, in and out
    assert "the FLOPs and the time leave out double" in result.words
    assert "jax[tpu]" in result.words

    cost = "cost_estimate=pallas.CostEstimate(flops=1000, bytes_accessed=0, transcendentals=0)"
    assert (
        trace(step(PALLAS.replace("(double,", f"(double, {cost},")), "-t", "v5e-8")["flops"] == 1000
    )


def test_the_collectives_of_an_fsdp_step_are_those_worked_out_here():
    result = trace(*FSDP, "-t", "16xH100")
    # Each layer's weight is gathered going forward and again going back. Its gradient and the
    # loss are summed once.
    assert totals(result) == {
        ("all-gather", "fsdp"): 2 * FSDP_WEIGHTS,
        ("all-reduce", "fsdp"): FSDP_WEIGHTS + FLOAT32,
    }
    for collective in result["collectives"]:
        assert collective["crosses_slices"]
        assert collective["at"]["file"].endswith("fsdp_step.py")
    assert result["backend"] == "cpu"
    assert result["memory"]["is_estimate"]
    assert codes(result) == []
    assert result["inputs"]["params/weights"]["spec"] == [[], ["fsdp"], []]
    assert result["outputs"]["out/0/weights"]["spec"] == [[], ["fsdp"], []]


def test_shardings_may_be_given_to_jit_alone():
    body = """\
double = jax.jit(lambda w: 2 * w, in_shardings=NamedSharding(mesh, P("data")))
return double, (jax.ShapeDtypeStruct((64, 4), jnp.float32),)
"""
    result = trace(step(body), "-t", "8xH100")
    assert result["inputs"]["w"]["shard_shape"] == [8, 4]
    assert result["outputs"]["out"]["shard_shape"] == [8, 4]


def test_the_report(snapshot):
    body = """\
def f(x):
    y = jax.lax.psum(x, "data")
    return {"sum": y, "peak": jnp.max(x)}
return manual(f, mesh)
"""
    result = cli("trace", step(body), "-t", "8xH100")
    assert result.status == 1
    # The peak of so small a step differs with the version of JAX.
    header, _, rest = result.out.partition("jax  ")
    assert (header + rest[rest.index("traffic over") :]).splitlines() == snapshot


def test_a_predicate_that_differs_is_found_with_the_check_on_at_any_size():
    body = """\
def f(x):
    return jax.lax.cond(x[0] > 0, lambda: 1.0, lambda: 2.0)
return manual(f, mesh, check=True)
"""
    (finding,) = trace(step(body), "-t", "v5p-16384", "--no-compile")["findings"]
    assert finding["code"] == "not-replicated"
    assert finding["paths"] == ["out"]
    assert finding["at"] == [{"file": "step.py", "line": 13}]


def test_state_that_comes_out_otherwise():
    body = """\
def f(state):
    otherwise = NamedSharding(mesh, P(None, ("b", "a")))
    return {"w": jax.lax.with_sharding_constraint(state["w"] + 1, otherwise)}, 0.0
return f, ({"w": array(mesh, (8, 8), "a")},)
"""
    result = trace(step(body), "-t", "v5e-8", "--mesh", "a=2,b=4")
    assert codes(result) == ["resharded-state"]
    assert result["outputs"]["out/0/w"]["spec"] == [[], ["b", "a"]]


def test_involuntary_rematerialization():
    result = trace(step(REMATERIALIZING), "-t", "v5e-8", "--mesh", "a=2,b=2,c=2")
    assert codes(result) == ["rematerialization"]


def test_a_callback_that_gathers_an_array_is_named_as_the_cause():
    (finding,) = trace(step(PRINTING.format(printed="x")), "-t", "v5e-8")["findings"]
    assert finding["message"].endswith("to go from 1024/data × 1024 to a single device")
    assert "jax.debug.print" in finding["help"]
    assert codes(trace(step(PRINTING.format(printed="x.sum()")), "-t", "v5e-8")) == []


def test_a_loop_of_unknown_length_is_marked():
    body = """\
def f(x):
    def turn(total):
        return jax.lax.psum(total + x, "data")
    return jax.lax.while_loop(lambda total: total[0] < 9, turn, jnp.zeros(1))
return manual(f, mesh)
"""
    (collective,) = trace(step(body), "-t", "v5e-8")["collectives"]
    assert collective["exact"] is False
    assert collective["calls"] == 1


def test_a_crash_is_the_users_and_no_limitation():
    body = "return manual(lambda x: x @ jnp.ones(3), mesh, check=True)"
    result = cli("trace", step(body), "-t", "v5e-8")
    assert result.status == 2
    assert "step.py:12" in result.err


@pytest.mark.parametrize(
    ("attribute", "axes", "crosses_slices"),
    [
        ("replica_groups={{0,1},{2,3},{4,5},{6,7}}", ("b",), False),
        ("replica_groups=[2,4]<=[4,2]T(1,0)", ("a",), True),
        ("replica_groups=[4,2]<=[2,2,2]T(0,2,1)", ("a",), False),
        ("replica_groups=mesh['axis_0'=2,'axis_1'=4] {'axis_1'}", ("a", "b"), False),
        ("replica_groups=mesh['a'=4,'b'=2] {'a':(1)2}", ("a",), True),
        ("replica_groups=mesh['x'=2,'y'=4], device_ids=([4,2]T(1,0)) {'x'}", ("b",), False),
        ("replica_groups={}", ("a", "b"), True),
        ("source_target_pairs={{0,2},{2,4},{4,6},{6,0}}", ("a",), True),
    ],
)
def test_xlas_notations_for_groups(attribute, axes, crosses_slices):
    mesh = Mesh({"a": 4, "b": 2}, across_slices={"a": 2})
    reach = devices.axes_of_groups(devices.groups(attribute, mesh.devices), mesh)
    assert reach.axes == axes
    assert reach.crosses_slices == crosses_slices


def trace_multisteps(name, *options):
    return trace(f"{EXAMPLES}/multisteps.py:{name}", "-t", "8xH100", *options)


@pytest.mark.recent_jax
def test_multisteps_from_symptom_to_fix():
    broken = trace_multisteps("broken", "--no-compile")
    assert codes(broken) == ["double-sum"]
    assert "8 times too large" in broken["findings"][0]["message"]
    assert codes(trace_multisteps("fixed", "--no-compile")) == []


@pytest.mark.jax_matrix
@pytest.mark.parametrize("version", os.environ.get("JAX_VERSIONS", "newest").split())
def test_on_every_jax(version):
    python = ["--python", environment(f"jax-{version}")]

    broken = trace_multisteps("broken", *python)
    if version < "0.6.1":  # as text, which puts "newest" last
        assert codes(broken) == ["jax-limitation"]
    else:
        assert codes(broken) == ["double-sum"]
    if version < "0.6":
        assert "Leave it off when you upgrade" in broken["findings"][0]["help"]
    assert codes(trace_multisteps("fixed", *python)) == []

    fsdp = trace(*FSDP, "-t", "8xH100", *python)
    assert totals(fsdp)["all-gather", "fsdp"] == 2 * FSDP_WEIGHTS

    body = """\
def f(x):
    def turn(carry, _):
        return jax.checkpoint(jax.nn.relu)(carry + x), None
    return jax.lax.scan(turn, jnp.ones(1), length=2)[0]
return manual(f, mesh)
"""
    assert codes(trace(step(body), "-t", "8xH100", *python)) == ["not-replicated"]


@pytest.mark.frameworks
def test_transfers_between_tpu_slices():
    body = """\
def f(x):
    return (
        jax.lax.psum(x, "a"),
        jax.lax.ppermute(x[:, :128], "b", [(0, 1), (1, 0)]),
        jax.lax.psum(x[:, :512], "c"),
    )
spec = P(("a", "b", "c"))
x = array(mesh, (256, 1024), *spec)
return jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False), (x,)
"""
    result = trace(step(body), "-t", "4xv5e-4", "--mesh", "a=2,b=2,c=4", *WITH_LIBTPU)
    found = result["collectives"]
    assert [entry["kind"] for entry in found] == ["all-reduce", "all-reduce", "collective-permute"]
    assert [entry["axes"] for entry in found] == [["a"], ["c"], ["b"]]
    assert [entry["crosses_slices"] for entry in found] == [True, False, True]
    column = 16 * FLOAT32  # of the rows that one device has
    assert [entry["bytes"] for entry in found] == [1024 * column, 512 * column, 128 * column]


def assert_a_plausible_peak(result):
    memory = result["memory"]
    assert memory["peak_bytes"] > memory["argument_bytes"]
    assert memory["peak_bytes"] < 2**28


@pytest.mark.frameworks
@pytest.mark.parametrize("topology", ["v5e-8", "v4-16", "v5p-16", "v6e-8", "tpu7x-8", "2xv5e-4"])
@pytest.mark.libtpu
def test_the_real_tpu_compiler(topology):
    result = trace(*FSDP, "-t", topology, *WITH_LIBTPU)
    assert result["backend"] == "tpu"
    assert codes(result) == []
    assert_a_plausible_peak(result)

    crosses_slices = any(collective["crosses_slices"] for collective in result["collectives"])
    assert crosses_slices == topology.startswith("2x")

    if topology == "v5e-8":  # a TPU multiplies in bfloat16, so that is what it gathers
        assert totals(result) == {
            ("all-gather", "fsdp"): FSDP_WEIGHTS,
            ("reduce-scatter", "fsdp"): FSDP_WEIGHTS // 8,
            ("all-reduce", "fsdp"): FLOAT32,
        }


@pytest.mark.frameworks
@pytest.mark.libtpu
def test_the_real_tpu_compiler_on_steps_that_go_wrong():
    huge = "return (lambda x: x * 2), (array(mesh, (2**18, 2**17), 'data'),)"
    result = trace(step(huge), "-t", "v5e-8", *WITH_LIBTPU)
    assert codes(result) == ["exceeds-memory"]

    result = trace(step(REMATERIALIZING), "-t", "v5e-8", "--mesh", "a=2,b=2,c=2", *WITH_LIBTPU)
    assert codes(result) == ["rematerialization"]


@pytest.mark.frameworks
@pytest.mark.parametrize("topology", ["8xH100", "8xA100-80GB", "8xB200"])
def test_the_real_gpu_compiler(topology):
    result = trace(*FSDP, "-t", topology, "--python", environment("gpu"))
    assert result["backend"] == "gpu"
    assert totals(result)["reduce-scatter", "fsdp"] == FSDP_WEIGHTS // 8
    assert_a_plausible_peak(result)


@pytest.mark.recent_jax
@pytest.mark.parametrize(
    ("use", "prepare", "found"),
    [
        ("jax.lax.psum(jnp.clip(rows, -1, 1).sum(0), 'data')", "w", ["mixed-examples"]),
        ("jax.lax.psum(jnp.clip(rows, -1, 1).sum(0), 'data')", "w + 0 * x[0]", []),
        ("rows.mean(0)", "w", []),  # they are only added up, as microbatches are
    ],
)
def test_per_example_gradients(use, prepare, found):
    body = f"""\
def f(w, x):
    own = {prepare}
    rows = jax.vmap(lambda row: jax.grad(lambda w: w @ row)(own))(x)
    return {use}
step = jax.shard_map(f, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
return step, (array(mesh, (4,)), array(mesh, (16, 4), "data"))
"""
    reported = codes(trace(step(body), "-t", "8xH100", "--no-compile"))
    assert [code for code in reported if code == "mixed-examples"] == found


def test_a_gradient_through_a_psum_gets_one_fix():
    body = """\
def f(x):
    return jax.grad(lambda w: jax.lax.psum(jnp.sum(w * w * x), "data"))(1.0)
return manual(f, mesh)
"""
    (finding,) = trace(step(body), "-t", "8xH100", "--no-compile")["findings"]
    assert "pmean" in finding["help"]


def test_a_batch_that_does_not_divide_is_a_finding():
    body = "return (lambda x: x.sum()), (array(mesh, (19, 4), 'data'),)"
    (finding,) = trace(step(body), "-t", "8xH100")["findings"]
    assert finding["code"] == "indivisible"
    assert finding["help"].startswith("pad the batch to a multiple of 8")


def test_a_step_that_only_gathers_has_no_state_to_reshard():
    body = """\
whole = NamedSharding(mesh, P())
return (lambda x: jax.lax.with_sharding_constraint(x, whole)), (array(mesh, (8,), "data"),)
"""
    assert codes(trace(step(body), "-t", "8xH100")) == []


def test_a_loop_is_counted_from_its_start_in_its_steps():
    body = """\
def f(x):
    def turn(carry):
        return carry[0] + 2, jax.lax.psum(carry[1] + x, "data")
    return jax.lax.while_loop(lambda carry: carry[0] < 10, turn, (4, jnp.zeros(1)))[1]
return manual(f, mesh)
"""
    (collective,) = trace(step(body), "-t", "v5e-8")["collectives"]
    assert collective["calls"] == 3
    assert collective["exact"]


def test_a_trace_on_standard_output_is_json_alone():
    result = cli("trace", *FSDP, "-t", "v5e-8", "--no-compile", "-o", "-")
    assert result.json["verdict"] == "lowers"
