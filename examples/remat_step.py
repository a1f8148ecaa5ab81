"""An FSDP step that keeps one activation of each layer on the device, and offloads another."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

LAYERS = 6
WIDTH = 1024
HIDDEN = 4096
TOKENS_PER_DEVICE = 8192

POLICY = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=["hidden"],
    names_which_can_be_offloaded=["layer_input"],
    offload_src="device",
    offload_dst="pinned_host",
)


def build(mesh):
    def split(*spec):
        return NamedSharding(mesh, P(*spec))

    def layer(x, weights):
        x = checkpoint_name(x, "layer_input")
        hidden = checkpoint_name(x @ weights["up"], "hidden")
        hidden = jax.lax.with_sharding_constraint(hidden, split("fsdp"))
        x = x + jax.nn.gelu(hidden) @ weights["down"]
        return jax.lax.with_sharding_constraint(x, split("fsdp")), None

    def loss(params, batch):
        x, _ = jax.lax.scan(jax.checkpoint(layer, policy=POLICY), batch, params)
        return jnp.mean(jnp.square(x.astype(jnp.float32)))

    def step(params, batch):
        gradients = jax.grad(loss)(params, batch)
        return jax.tree.map(lambda weight, gradient: weight - gradient / 100, params, gradients)

    def array(shape, sharding):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)

    params = {
        "up": array((LAYERS, WIDTH, HIDDEN), split(None, "fsdp")),
        "down": array((LAYERS, HIDDEN, WIDTH), split(None, None, "fsdp")),
    }
    batch = array((mesh.size * TOKENS_PER_DEVICE, WIDTH), split("fsdp"))
    return jax.jit(step, donate_argnums=0), (params, batch)
