"""The replication analysis, compared with programs that really run on 8 CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P

from shardctl.probe.step import replication

pytestmark = pytest.mark.recent_jax

MESH = jax.sharding.Mesh(np.reshape(jax.devices(), (4, 2)), ("a", "b"))
REPLICATED = P()
CONTROL_FLOW = ("cond", "while", "scan")  # these faults only say where a construct is


def faults(function, *arguments):
    """The kind and the axis of each."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    found = replication.analyse(jaxpr, input_names=["" for _ in arguments])["faults"]
    return {(fault["kind"], fault["axis"]) for fault in found if fault["kind"] not in CONTROL_FLOW}


def manual(function, in_specs, out_specs=REPLICATED, check=False):
    return jax.shard_map(
        function, mesh=MESH, in_specs=in_specs, out_specs=out_specs, check_vma=check
    )


# Random programs. Each is a tree, whose leaves name values and whose nodes are (name, *parts).

AXES = st.sampled_from(["a", "b", ("a", "b")])
SEEDS = {"everywhere": P(), "by a": P("a"), "by b": P("b")}
SEED_SIZES = (8, 32, 16)  # so that a device has 8 values of each
RING = [(0, 1), (1, 2), (2, 3), (3, 0)]
COLLECTIVES = {
    "psum": lax.psum,
    "pmean": lax.pmean,
    "pmax": lax.pmax,
    "all_gather": lambda x, axes: lax.all_gather(x, axes).sum(0),
    "index": lambda x, axes: x + lax.axis_index(axes),
    "psum_scatter": lambda x, axes: jnp.resize(lax.psum_scatter(x, axes, tiled=True), 8),
    "all_to_all": lambda x, axes: lax.all_to_all(x, axes, 0, 0, tiled=True),
    "ppermute": lambda x, axes: lax.ppermute(x, axes, [(0, 1)]),
    "ring": lambda x, _: lax.ppermute(x, "a", RING),
    "pairs": lambda x, _: lax.psum(x, "a", axis_index_groups=[[0, 1], [2, 3]]),
}
COLLECTIVE_WEIGHT = 4  # how much likelier a collective is than another kind of node


def with_a_custom_derivative(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda values: (function(values), values), lambda values, _: (values,))
    return custom


WRAPPERS = {"jit": jax.jit, "remat": jax.checkpoint, "custom": with_a_custom_derivative}


def nodes(inner, guarded):
    """`guarded` is for the parts that not every device may run."""
    return [
        st.tuples(st.just("add"), inner, inner),
        st.tuples(st.sampled_from([*WRAPPERS, "grad"]), guarded),
        st.tuples(st.just("cond"), inner, guarded, guarded),
        st.tuples(st.just("while"), guarded, guarded),
        st.tuples(st.just("scan"), inner, inner),
    ]


def trees(grow):
    leaves = st.sampled_from([*SEEDS, "everywhere", "carry"])
    return st.recursive(leaves, grow, max_leaves=5)


def programs():
    """No collective goes under a predicate, where devices would wait for each other forever."""
    without_collectives = trees(lambda inner: st.one_of(nodes(inner, guarded=inner)))

    def grow(inner):
        options = nodes(inner, guarded=without_collectives)
        collective = st.tuples(st.sampled_from(list(COLLECTIVES)), AXES, inner)
        return st.one_of(options + [collective] * COLLECTIVE_WEIGHT)

    return trees(grow)


def evaluate(tree, values):
    match tree:
        case str():
            return values[tree]
        case ("add", left, right):
            return evaluate(left, values) + jnp.sin(evaluate(right, values))
        case ("cond", predicate, if_true, if_false):
            return lax.cond(
                evaluate(predicate, values)[0] % 2 > 1,
                lambda: evaluate(if_true, values),
                lambda: evaluate(if_false, values) + 1,
            )
        case ("while", length, body):
            return evaluate_while(length, body, values)
        case ("scan", start, body):
            return evaluate_scan(start, body, values)
        case ("grad", factor):
            gradient = jax.grad(lambda x: jnp.sum(x * x * evaluate(factor, values)))
            return gradient(values["everywhere"])
        case (wrapper, body):
            return WRAPPERS[wrapper](lambda passed: evaluate(body, passed))(values)
        case (collective, axes, operand):
            return COLLECTIVES[collective](evaluate(operand, values), axes)


def evaluate_while(length, body, values):
    turns = evaluate(length, values)[0] % 3

    def goes_on(state):
        count, _carry = state
        return count < turns

    def turn(state):
        count, carry = state
        return count + 1, evaluate(body, values | {"carry": carry}) + carry

    _count, result = lax.while_loop(goes_on, turn, (0, values["carry"]))
    return result


def evaluate_scan(start, body, values):
    """What the second carry learns reaches the first only a turn later."""

    def turn(carries, _):
        first, second = carries
        return (second, evaluate(body, values | {"carry": first})), None

    carries = (values["everywhere"], evaluate(start, values))
    (result, _second), _ = lax.scan(turn, carries, length=3)
    return result


def axes_that_differ(body, seeds):
    """Found by running it, and keeping each device's own result."""

    def own_result(*arguments):
        return body(*arguments)[None, None]

    run = jax.jit(manual(own_result, tuple(SEEDS.values()), out_specs=P("a", "b")))
    results = np.asarray(run(*seeds))
    differing = set()
    if not np.allclose(results, results[:1], rtol=1e-3):
        differing.add("a")
    if not np.allclose(results, results[:, :1], rtol=1e-3):
        differing.add("b")
    return differing


@given(programs())
def test_whenever_the_replicas_differ_we_said_so(tree):
    def body(*seeds):
        values = dict(zip(SEEDS, seeds, strict=True))
        values["carry"] = values["everywhere"]
        return evaluate(tree, values)

    seeds = []
    for size in SEED_SIZES:
        seeds.append(np.random.default_rng(size).uniform(0, 9, size).astype("float32"))

    said = faults(manual(body, tuple(SEEDS.values())), *seeds)
    said_to_differ = {axis for kind, axis in said if kind == "differs"}
    assert axes_that_differ(body, seeds) <= said_to_differ
    assert "no rule" not in {kind for kind, _axis in said}


# Gradients of a loss, with the weights replicated and the batch split over "a".

WEIGHTS = np.ones(4, "float32")
BATCH = np.arange(32, dtype="float32").reshape(8, 4)
DATA_PARALLEL = (P(), P("a"))


def loss(w, x):
    return jnp.mean((x @ w) ** 2)


def mean_loss(w, x):
    return lax.pmean(loss(w, x), "a")


def scattered_mean(gradient):
    mine = lax.psum_scatter(gradient, "a", tiled=True) / 4
    return lax.pmax(lax.all_gather(mine, "a", tiled=True), "a")


def weighted_mean(gradient, x):
    tokens = jnp.sum(x >= 0)
    return lax.psum(gradient * tokens, "a") / lax.psum(tokens, "a")


def accumulated_gradient(w, x):
    def add_half(total, _):
        return total + jax.grad(loss)(w, x) / 2, None

    total, _ = lax.scan(add_half, 0 * w, length=2)
    return total


def gives_the_right_gradient(step):
    return np.allclose(jax.jit(step)(WEIGHTS, BATCH), jax.grad(loss)(WEIGHTS, BATCH))


@pytest.mark.parametrize(
    ("gradient", "check"),
    [
        (lambda w, x: lax.pmean(jax.grad(loss)(w, x), "a"), True),
        (lambda w, x: lax.pmean(jax.grad(loss)(w, x), "a"), False),
        (lambda w, x: lax.psum(jax.grad(loss)(w, x), "a") / 4, True),
        (lambda w, x: lax.psum(jax.grad(loss)(w, x), "a") / 4, False),
        (lambda w, x: lax.pmean(lax.pmean(jax.grad(loss)(w, x), "a"), "a"), False),
        (lambda w, x: lax.psum(lax.pmean(jax.grad(loss)(w, x), "a"), "a"), False),
        (lambda w, x: jax.grad(mean_loss)(w, x), True),
        (lambda w, x: scattered_mean(jax.grad(loss)(w, x)), True),
        (lambda w, x: scattered_mean(jax.grad(loss)(w, x)), False),
        (lambda w, x: scattered_mean(jax.grad(mean_loss)(w, x)), True),
        (lambda w, x: weighted_mean(jax.grad(loss)(w, x), x), True),
        (lambda w, x: weighted_mean(jax.grad(loss)(w, x), x), False),
        (lambda w, x: lax.pmean(jax.grad(mean_loss)(w, x), "a"), True),
        (lambda w, x: lax.psum(jax.grad(mean_loss)(w, x), "a"), True),
        (lambda w, x: lax.pmean(jax.grad(jax.checkpoint(jax.jit(loss)))(w, x), "a"), True),
        (lambda w, x: lax.pmean(accumulated_gradient(w, x), "a"), True),
    ],
)
def test_a_double_sum_is_reported_exactly_when_the_gradient_is_wrong(gradient, check):
    step = manual(gradient, DATA_PARALLEL, check=check)
    if gives_the_right_gradient(step):
        assert faults(step, WEIGHTS, BATCH) == set()
    else:
        assert faults(step, WEIGHTS, BATCH) == {("summed twice", "a")}


@pytest.mark.parametrize(
    "reduce",
    [
        lambda gradient: lax.psum(gradient, "a"),
        lambda gradient: lax.psum(gradient, "a") / 4,
        lambda gradient: lax.pmean(gradient, "a"),
    ],
)
def test_without_the_check_a_gradient_through_a_sum_needs_a_mean(reduce):
    step = manual(lambda w, x: reduce(jax.grad(mean_loss)(w, x)), DATA_PARALLEL, check=False)
    if gives_the_right_gradient(step):
        assert faults(step, WEIGHTS, BATCH) == set()
    else:
        assert faults(step, WEIGHTS, BATCH) == {("inflated", "a")}


@pytest.mark.parametrize("check", [True, False])
def test_a_gradient_taken_outside_is_clean(check):
    step = jax.grad(manual(mean_loss, DATA_PARALLEL, check=check))
    assert faults(step, WEIGHTS, BATCH) == set()


def test_a_function_of_the_users_is_not_taken_for_the_pmean_of_jax():
    source = "def pmean(x): return lax.psum(x, 'a')"
    namespace = {"lax": lax}
    exec(compile(source, "tensor_parallel.py", "exec"), namespace)
    step = manual(lambda w, x: namespace["pmean"](jax.grad(mean_loss)(w, x)), DATA_PARALLEL)
    assert not gives_the_right_gradient(step)
    assert faults(step, WEIGHTS, BATCH) == {("inflated", "a")}


def test_a_sum_in_a_loop_that_differs_only_from_the_second_turn_is_no_double_sum():
    def body(w, x):
        def turn(_, carry):
            return lax.psum(carry, "a") + x[0]

        start = lax.psum(x[0], "a")
        return lax.psum(lax.fori_loop(0, 2, turn, start), "a")

    assert faults(manual(body, DATA_PARALLEL), WEIGHTS, BATCH) == set()


def test_a_shard_map_is_found_wherever_it_sits():
    unreduced = manual(lambda x: x.sum(0), (P("a"),))

    def step(x):
        def turn(total, _):
            return total + jax.checkpoint(jax.jit(unreduced))(x), None

        total, _ = lax.scan(turn, WEIGHTS, length=2)
        return total

    assert faults(step, BATCH) == {("differs", "a")}


def test_nested_shard_maps():
    def body(x):
        inner = jax.shard_map(
            lambda y: y, in_specs=P(None, "b"), out_specs=P(), axis_names={"b"}, check_vma=False
        )
        return lax.psum(inner(x), "a")

    outer = jax.shard_map(
        body, mesh=MESH, in_specs=P("a"), out_specs=P(), axis_names={"a"}, check_vma=False
    )
    assert faults(outer, BATCH) == {("differs", "b")}


def test_an_operation_with_no_rule_is_reported():
    step = manual(lambda w: jax.pure_callback(np.sin, w, w), (REPLICATED,))
    assert faults(step, WEIGHTS) == {("no rule", "")}


def test_everyday_operations_have_rules():
    def body(w, x):
        key = jax.random.fold_in(jax.random.key(0), 1)
        noise = jax.random.normal(key, (4, 4))
        solution = jnp.linalg.solve(noise, jnp.sort(w).at[1].add(1))
        largest, _indexes = lax.top_k(jax.nn.softmax(w), 4)
        y = solution + jnp.cumsum(largest)
        jax.debug.print("{}", y)

        def objective(v):
            return jnp.convolve(jax.nn.gelu(lax.stop_gradient(y) * v), w).sum()

        return jax.grad(objective)(w)

    assert faults(manual(body, DATA_PARALLEL), WEIGHTS, BATCH) == set()
