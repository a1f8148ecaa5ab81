"""JAX's private names are in one folder, and a JAX that lacks one is said to be unsupported."""

import ast
import re
import sys
from pathlib import Path

import jax
import pytest
from conftest import ROOT, cli, write
from forks import use_fork

from shardctl.probe import jax_patches

PACKAGE = ROOT / "shardctl"
PATCHES = PACKAGE / "probe" / "jax_patches"
TARGET = ["-t", "v5e-8", "--mesh", "x=8"]

MODEL = """\
import jax, jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec as P
open("ran", "w").close()
def build(mesh):
    w = jax.device_put(jnp.ones((8, 8)), NamedSharding(mesh, P("x"))).T
    return (lambda params: params * 2), (w,)
"""

CATCHING = """\
import jax, jax.numpy as jnp
def build(mesh):
    try:
        w = jax.device_put(jnp.ones((8, 8)), jax.NamedSharding(mesh, jax.P("x"))).T
    except Exception:
        w = jnp.ones(1)
    return w
"""

LOOP = """\
import jax, jax.numpy as jnp
def build(mesh):
    return (lambda x: jax.lax.while_loop(lambda x: x < 3, lambda x: x + 1, x)), (jnp.ones(()),)
"""


def rename_in_jax(monkeypatch, name):
    use_fork(monkeypatch, sys.executable, "jax", rf"\b{name}\b", f"{name}_renamed")


def assert_unsupported(result, missing):
    assert result.status == 2
    assert f"error: shardctl does not support JAX {jax.__version__}, which has no" in result.words
    assert missing in result.words
    assert "another JAX with --python" in result.words
    assert "m.py" not in result.words
    assert "Error" not in result.words


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("show", "_pjit_call_impl_python"),
        ("show", "_platform_specific_lowerings"),
        ("show", "_out_shardings"),
        ("show", "_base_array"),
        ("trace", "_batched_device_put_impl"),
        ("trace", "_shard_map"),
    ],
)
def test_a_renamed_name_is_reported_before_the_users_code_runs(monkeypatch, command, name):
    rename_in_jax(monkeypatch, name)
    write("m.py", MODEL)
    assert_unsupported(cli(command, "m.py:build", *TARGET), f".{name}")
    assert not Path("ran").exists()


def test_a_job_does_not_mind_a_name_that_only_another_needs(monkeypatch):
    rename_in_jax(monkeypatch, "_shard_map")
    write("m.py", MODEL)
    assert cli("show", "m.py:build", *TARGET).status == 0


@pytest.mark.recent_jax
def test_the_users_code_cannot_catch_a_lookup_that_fails_while_it_runs(monkeypatch):
    rename_in_jax(monkeypatch, "erf_inv_p")
    write("m.py", CATCHING)
    assert_unsupported(cli("show", "m.py:build", *TARGET), "primitives.erf_inv_p")


def test_a_renamed_parameter_of_a_primitive_is_reported(monkeypatch):
    rename_in_jax(monkeypatch, "body_nconsts")
    write("m.py", LOOP)
    result = cli("trace", "m.py:build", *TARGET, "--no-compile")
    assert_unsupported(result, "parameter body_nconsts of the primitive while")


# Where the private names are

PATCHING_CALL = r"(setattr|mock\.patch[.\w]*)\('?jax\b"

# The named tuples', the standard library's, MaxText's and AXLearn's.
NOT_JAXS = {
    "_asdict",
    "_replace",
    "_exit",
    "_initialize_pydantic",
    "_logical_to_mesh_axes",
    "_train_step_input_partition_specs",
}


def private_modules(source):
    return re.findall(r"\b_src\b|(?:import|from) jaxlib|jaxlib\.\w", source)


def private_attributes_and_patches(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            is_private = re.match("_[a-z]", node.attr) and node.attr not in NOT_JAXS
            is_patched = isinstance(node.ctx, ast.Store) and re.match(r"jax\b", owner)
            if is_patched or (is_private and owner != "self"):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and re.match(PATCHING_CALL, ast.unparse(node)):
            yield ast.unparse(node)


def outside_the_patches(folder):
    files = [file for file in folder.rglob("*.py") if PATCHES not in file.parents]
    assert files
    return files


@pytest.mark.parametrize(
    "source", ["import jax._src.pjit", "from jax import _src", "from jaxlib import xla_client"]
)
def test_a_private_module_would_be_found(source):
    assert private_modules(source)


@pytest.mark.parametrize(
    "source", ["array._committed", "jax.devices = list", "mock.patch.object(jax, 'devices')"]
)
def test_a_private_attribute_or_a_patch_would_be_found(source):
    assert list(private_attributes_and_patches(source))


def test_no_module_outside_the_patches_names_a_private_module_of_jax():
    files = outside_the_patches(PACKAGE)
    assert [file for file in files if private_modules(file.read_text())] == []


def test_the_rest_of_the_probe_reads_no_private_attribute_and_patches_nothing_of_jax():
    found = []
    for file in outside_the_patches(PATCHES.parent):
        found += private_attributes_and_patches(file.read_text())
    assert found == []


def test_the_self_test_has_every_name_that_is_looked_up_on_every_release():
    tested = set()
    for needs in (jax_patches.DRY_RUN, jax_patches.COMPILING, jax_patches.REPLICATION):
        for module, names in needs.items():
            tested |= {(module, name.partition(".")[0]) for name in names}

    source = "".join(file.read_text() for file in PATCHES.glob("*.py"))
    looked_up = set(re.findall(r'(?:private|patch)\(\s*"(jax\._src[\w.]+)", "(\w+)"', source))
    assert looked_up - tested == {
        ("jax._src.mesh", "get_concrete_mesh"),  # of a JAX that has set_mesh
        ("jax._src.layout", "Format"),  # of a JAX whose arrays have one
        ("jax._src.pjit", "pjit_p"),  # a newer JAX calls it jit_p
        ("jax._src.lib", "gpu_triton"),  # these two only for CUDA's compiler
        ("jax._src.xla_bridge", "canonicalize_platform"),
    }
