import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import EXAMPLES, SHARDCTL, cli, environment, running, write

import shardctl
from shardctl.core.dumpfile import encode
from shardctl.core.topology import parse_topology
from shardctl.sources.axlearn import selectors

TARGET = {"topology": "v5e-16", "mesh": "fsdp=4,tensor=4"}
LINEN = {
    "model": f"{EXAMPLES}/linen_model.py:model",
    "rules": EXAMPLES / "rules.yml",
    "optimizer": "optax:adafactor",
    **TARGET,
}
NNX = {
    "model": f"{EXAMPLES}/nnx_model.py:train_state",
    "topology": "8xH100",
    "mesh": "data=2,model=4",
}
EQUINOX = {
    "model": f"{EXAMPLES}/equinox_model.py:model",
    "rules": EXAMPLES / "path_rules.yml",
    "optimizer": "optax:lion",
    **TARGET,
}
ARRAYS = {
    "model": f"{EXAMPLES}/sharded_arrays.py:params",
    "optimizer": f"{EXAMPLES}/sharded_arrays.py:optimizer",
    "topology": "v5p-16384",
    "mesh": "x=-1,y=16",
}

# Two lines, so that what follows them begins on line 3.
IMPORTS = """\
import jax, jax.numpy as jnp, optax
from jax.sharding import NamedSharding, PartitionSpec as P
"""


def splits(dump):
    """Each array's spec, without the axes of size 1."""
    found = {}
    for path, array in dump.arrays.items():
        found[path] = [dump.mesh.splitting(axes) for axes in array.spec]
    return found


def test_linen_with_factored_moments_and_sharded_afresh():
    dump = shardctl.load(**LINEN)
    found = splits(dump)
    assert found["params/layers_0/up/kernel"] == [("fsdp",), ("tensor",)]
    assert found["opt_state/0/v_row/layers_0/up/kernel"] == [("fsdp",)]
    assert found["opt_state/0/v_col/layers_0/up/kernel"] == [("tensor",)]

    shardctl.save(dump, "a.json")
    elsewhere = {"topology": "64xH100", "mesh": "fsdp=-1,tensor=2"}
    from_the_dump = shardctl.load("a.json", **elsewhere)
    from_the_code = shardctl.load(**LINEN | elsewhere)
    assert encode(from_the_dump) == encode(from_the_code)


@pytest.mark.recent_jax
def test_lora_under_set_mesh_trains_only_what_its_optimizer_is_given():
    source = """
from flax import nnx
def build(mesh):
    with jax.set_mesh(mesh):
        model = nnx.LoRALinear(64, 64, lora_rank=2, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.LoRAParam)
"""
    write("lora.py", IMPORTS + source)
    assert shardctl.load("lora.py:build", **TARGET).parameters == 2 * 64 * 2


def test_an_optimizer_that_takes_no_schedule():
    dump = shardctl.load(**EQUINOX | {"optimizer": "optax:sm3"})
    assert any("/nu/" in path for path in dump.arrays)


def test_nnx_with_its_optimizer():
    dump = shardctl.load(**NNX)
    assert splits(dump)["opt_state/0/nu/down/kernel"] == [("model",), ()]
    untrained = [path for path, array in dump.arrays.items() if not array.trainable]
    assert untrained == ["params/norm/mean", "params/norm/var"]
    assert "step" in dump.arrays
    assert not any("rng" in path for path in dump.arrays)


def test_equinox_with_path_rules():
    found = splits(shardctl.load(**EQUINOX))
    assert found["params/layers/0/weight"] == [("fsdp",), ()]
    assert found["opt_state/0/mu/layers/0/weight"] == [("fsdp",), ()]


def test_named_shardings_with_a_masked_optimizer_on_8192_devices():
    dump = shardctl.load(**ARRAYS)
    assert dump.arrays["opt_state/inner_opt_state/inner_state/0/mu/up"].shard_shape == (16, 2048)
    assert "opt_state/acc_grads/scale" in dump.arrays
    assert "opt_state/inner_opt_state/inner_state/0/mu/scale" not in dump.arrays


@pytest.mark.parametrize("target", ["pkg.model:state", "pkg/model.py:state"])
def test_a_train_state_in_a_package_with_its_own_mesh_allocates_nothing(target):
    source = """
from flax.training.train_state import TrainState
from .sizes import HUGE
def state():
    mesh = jax.sharding.Mesh(jax.devices(), ("x",))
    w = jax.jit(lambda: jnp.ones((HUGE, HUGE)), out_shardings=NamedSharding(mesh, P("x")))() * 0.5
    return TrainState.create(apply_fn=None, params={"params": {"w": w}}, tx=optax.adam(1.0))
"""
    write("pkg/__init__.py", "")
    write("pkg/sizes.py", "HUGE = 2**22")
    write("pkg/model.py", IMPORTS + source)
    assert splits(shardctl.load(target, topology="v5e-16")) == {
        "params/w": [("x",), ()],
        "opt_state/0/count": [],
        "opt_state/0/mu/w": [("x",), ()],
        "opt_state/0/nu/w": [("x",), ()],
        "step": [],
    }


def test_any_optimizer_on_a_preset():
    dump = shardctl.load("qwen3-0.6b", topology="v5e-16", optimizer="optax:adafactor")
    assert dump.arrays["opt_state/0/v_row/token_embedder/embedding"].logical == ("embed_vocab",)


def test_prints_stay_off_standard_output_and_the_child_stays_off_the_cloud():
    source = """
import os
print("noise")
os.write(1, b"more noise")
jax.config.update("jax_platforms", "tpu")
def model():
    names = "JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY", "DECOUPLE_GCLOUD", "CUDA_VISIBLE_DEVICES"
    seen = [jax.default_backend(), *map(os.environ.get, names)]
    return {",".join(seen): jnp.zeros(1)}
"""
    write("m.py", IMPORTS + source)
    result = cli("dump", "m.py:model", "--mesh", "x=1", "--verbose")
    assert list(result.json["arrays"]) == ["params/cpu,cpu,1,TRUE,"]
    assert "more noise" in result.err


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (
            "def helper(): return 1 / 0\ndef model(): return helper()",
            "ZeroDivisionError: division by zero at m.py:3",
        ),
        ("import no_such_package", "has no module no_such_package at m.py:3"),
        (
            "try: import no_such_package\nexcept ImportError: from os import older_name",
            "has no module no_such_package",
        ),
        ("raise RuntimeError('cuDNN is not detected.')", "needs a real accelerator"),
        ("def model(:", "SyntaxError"),
        ("def modle(): pass", "did you mean modle"),
        ("def model(size): pass", "takes size"),
        ("def model(): return 'text'", "returned no arrays"),
        ("raise SystemExit(0)", "called exit(0)"),
        ("import os; os.kill(os.getpid(), 9)", "killed by signal 9"),
    ],
)
def test_failures_are_exit_2_with_the_users_frames(source, said):
    write("m.py", IMPORTS + source)
    result = cli("show", "m.py:model", "--mesh", "x=8")
    assert result.status == 2, result.err
    assert result.out == ""
    assert said in result.words
    assert "probe" not in result.err


@pytest.mark.parametrize("folder", ["my-packages", "step", "state", "maxtext"])
def test_the_users_frames_are_found_whatever_their_folder_is_called(folder):
    write(f"{folder}/helpers.py", "def divide(): return 1 / 0")
    write(f"{folder}/m.py", "import helpers\ndef model(): return helpers.divide()")
    result = cli("show", f"{folder}/m.py:model", "--mesh", "x=8")
    assert f"division by zero at {folder}/helpers.py:1" in result.words


@pytest.mark.parametrize("package", ["maxtext", "axlearn", "state", "step", "jax_patches"])
def test_the_probes_packages_are_hidden_from_the_users_code(package):
    write("m.py", f"import {package}")
    assert f"has no module {package} at m.py:1" in cli("show", "m.py:model", "--mesh", "x=8").words


def test_a_folder_called_maxtext_is_no_installed_maxtext():
    write("maxtext/README.md", "")
    result = cli("show", "qwen3-0.6b", "-t", "v5e-8", "--live")
    assert result.status == 2
    assert "has no module maxtext" in result.words


def test_a_time_out_and_a_wrong_interpreter():
    write("m.py", "import time; time.sleep(100)")
    assert "did not finish in 0.5 s" in cli("show", "m.py:model", "--timeout", "0.5").err
    assert "not an interpreter" in cli("show", "m.py:model", "--python", "nowhere/python").err


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def heed_interrupts():
    """A test run that was started in the background ignores SIGINT, and its children inherit it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize(
    ("ending", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM), (signal.SIGKILL, -signal.SIGKILL)],
)
def test_no_process_is_left_behind(ending, status):
    marker = f"985.{os.getpid()}"
    write("m.py", f"import subprocess; subprocess.run(['sleep', {marker!r}])")
    parent = subprocess.Popen(
        [*SHARDCTL, "show", "m.py:model"], stderr=subprocess.PIPE, preexec_fn=heed_interrupts
    )
    wait_until(lambda: running(marker))
    parent.send_signal(ending)
    _, errors = parent.communicate()
    assert b"Traceback" not in errors
    assert parent.returncode == status
    wait_until(lambda: not running(marker))


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_code_that_holds_the_gil_is_not_left_behind(ending):
    write("m.py", "import ctypes; print('asleep'); ctypes.PyDLL(None).sleep(100)")
    Path("scratch").mkdir()
    variables = os.environ | {"TMPDIR": os.path.abspath("scratch")}
    command = [*SHARDCTL, "show", "m.py:model", "-v"]
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE) as parent:
        assert b"asleep\n" in iter(parent.stderr.readline, b"")
        (sandbox, *_) = running(variables["TMPDIR"])
        parent.send_signal(ending)
    assert parent.returncode == -ending
    wait_until(lambda: sandbox not in running(variables["TMPDIR"]))
    wait_until(lambda: not os.listdir("scratch"))


def test_flax_may_be_imported_inside_the_function():
    source = """
def build():
    from flax import nnx
    init = nnx.with_partitioning(nnx.initializers.zeros, ("fsdp", "tensor"))
    return nnx.Linear(64, 32, kernel_init=init, rngs=nnx.Rngs(0))
"""
    write("late.py", source)
    dump = shardctl.load("late.py:build", **TARGET)
    assert dump.arrays["params/kernel"].shard_shape == (16, 8)


@pytest.mark.parametrize(
    "config",
    [
        "mesh: {x: 1}\nmodel: !!python/object/apply:os.system ['touch ran']\narrays: {w: [1]}",
        "base_config: evil.py:x\nopt_type: evil.py:x",
        "base_config: base.yml\nopt_type: evil.py:x\ncompile_topology: v5e-4",
    ],
)
def test_no_file_can_run_code(config):
    write("evil.py", "print('it has run')")
    write("config.yml", config)
    result = cli("dump", "config.yml", "-v")
    assert result.status == 2 and "it has run" not in result.words
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("topology", "selector"),
    [
        ("v5e-256", "tpu-v5litepod-256"),
        ("4xv5e-256", "tpu-v5litepod-256-4"),
        ("v5p-1024", "tpu-v5p-1024"),
        ("tpu7x-128", "tpu-7x-128"),
        ("gpu-a3-highgpu-8g-256", "gpu-a3-highgpu-8g-256"),
        ("512xH100", "gpu-p5.48xlarge-512"),
    ],
)
def test_axlearn_selectors(topology, selector):
    assert selectors(parse_topology(topology))[0] == selector


@pytest.mark.jax_matrix
@pytest.mark.parametrize(
    "model", [LINEN, NNX, EQUINOX, ARRAYS], ids=["linen", "nnx", "equinox", "arrays"]
)
def test_the_same_bytes_on_every_jax(model):
    here = encode(shardctl.load(**model))
    for version in os.environ["JAX_VERSIONS"].split():
        there = encode(shardctl.load(**model, python=environment(f"jax-{version}")))
        assert there == here, version


def dump_live_maxtext(*words):
    return cli("dump", *words, "--live", "--python", environment("maxtext"))


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "launch",
    [
        "llama3.1-70b -t 64xH200 --mesh data=2,fsdp=-1,tensor=4",
        "deepseek3-671b -t v5p-4096 --slices 2 ici_expert_parallelism=8 mtp_num_layers=1",
        "qwen3-next-80b-a3b -t v5p-32 shard_optimizer_over_data=true ici_fsdp_parallelism=1 "
        "ici_data_parallelism=-1",
        "llama3.1-8b -t v5p-32 --mesh stage=2,fsdp=-1 optimizer_memory_host_offload=true "
        "trainable_parameters_mask=[mlp]",
    ],
)
def test_the_real_maxtext_gives_the_built_in_dump(launch):
    live = dump_live_maxtext(*launch.split())
    built_in = cli("dump", *launch.split())
    assert live.status == 0, live.err
    state_only = built_in.json
    del state_only["activations"]  # --live builds the state, and not the step
    assert json.dumps(live.json) == json.dumps(state_only)


@pytest.mark.frameworks
def test_the_real_maxtext_builds_what_is_not_built_in_and_keeps_a_secret():
    launch = "gemma3-4b -t v5p-16 use_multimodal=true hf_access_token=s3cr3t-value"
    result = dump_live_maxtext(*launch.split(), "--verbose")
    assert any("vision_encoder" in path for path in result.json["arrays"])
    assert "s3cr3t-value" not in result.words


@pytest.mark.frameworks
def test_the_real_axlearn():
    def dump(config, topology):
        model = f"axlearn:text.gpt.c4_trainer:{config}"
        return cli("dump", model, "-t", topology, "--python", environment("axlearn"))

    matched = dump("fuji-7B", "v4-1024")
    assert "matches the mesh rule" in matched.err
    assert matched.json["mesh"]["fsdp"] == 16
    assert matched.json["topology"]["devices"] == 512

    unmatched = dump("fuji-7B", "v6e-256")
    assert unmatched.err.startswith("warning: no mesh rule matches tpu-v6e-256")

    misspelt = dump("fuji-7b", "v4-1024")
    assert "did you mean fuji-7B" in misspelt.err


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("settings", "code"),
    [("per_device_batch_size=12", "exceeds-memory"), ("per_device_batch_size=0.5", "indivisible")],
)
def test_live_says_no_less_than_the_built_in_answer(settings, code):
    launch = ["llama3.1-70b", "-t", "v6e-256", "max_target_length=8192", settings]
    result = cli("check", *launch, "--live", "--python", environment("maxtext"), "--format", "json")
    assert code in [finding["code"] for finding in result.json["findings"]]
