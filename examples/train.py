"""An ordinary training script, which knows nothing of shardctl. It has one mistake."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

parser = argparse.ArgumentParser()
parser.add_argument("--layers", type=int, default=24)
parser.add_argument("--batch", type=int, default=64)
args = parser.parse_args()

jax.distributed.initialize()
mesh = Mesh(np.array(jax.devices()), ("fsdp",))
SHAPES = {
    "embed": (32768, 4096),
    "up": (args.layers, 4096, 16384),
    "down": (args.layers, 16384, 4096),
}
SPECS = {"embed": P("fsdp"), "up": P(None, "fsdp"), "down": P(None, "fsdp")}
rows = NamedSharding(mesh, P("fsdp"))


def init(key):
    return {name: 0.02 * jax.random.normal(key, shape) for name, shape in SHAPES.items()}


def loss(params, tokens):
    @jax.checkpoint
    def layer(x, weights):
        up, down = (each.astype(x.dtype) for each in weights)
        return jax.lax.with_sharding_constraint(x + jax.nn.gelu(x @ up) @ down, rows), None

    embed = params["embed"].astype(jnp.bfloat16)
    x = jax.lax.with_sharding_constraint(embed[tokens[:, :-1]], rows)
    x, _ = jax.lax.scan(layer, x, (params["up"], params["down"]))
    return optax.softmax_cross_entropy_with_integer_labels(x @ embed.T, tokens[:, 1:]).mean()


def train_step(params, opt_state, tokens):
    value, grads = jax.value_and_grad(loss)(params, tokens)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, value


shardings = {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}
params = jax.jit(init, out_shardings=shardings)(jax.random.key(0))
optimizer = optax.adamw(3e-4)
opt_state = jax.jit(optimizer.init)(params)
step = jax.jit(train_step, donate_argnums=(0, 1))

for number in range(100_000):
    local = np.random.randint(32768, size=(args.batch // jax.process_count(), 2049), dtype=np.int32)
    tokens = jax.make_array_from_process_local_data(rows, local)
    params, opt_state, value = step(params, opt_state, tokens)
    print(number, value)
