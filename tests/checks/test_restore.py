"""Checkpoints that the real Orbax and safetensors write here."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from bucket import Bucket
from conftest import SHARDCTL, Result, cli, write
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import save_file

import shardctl

TINY = [
    "base_emb_dim=16",
    "base_mlp_dim=32",
    "base_num_query_heads=4",
    "base_num_kv_heads=2",
    "head_dim=8",
    "vocab_size=64",
    "base_num_decoder_layers=3",
    "per_device_batch_size=1",
    "sharding_tolerance=1.0",
    "ici_fsdp_parallelism=4",
    "ici_tensor_parallelism=2",
]
OWN_CODE = """\
import jax, jax.numpy as jnp, optax
from jax.sharding import NamedSharding, PartitionSpec as P
def state(mesh, rows=16, dtype=jnp.float32, has_bias=True):
    params = {"a.b": jax.device_put(jnp.ones((rows, 8), dtype), NamedSharding(mesh, P("x", "y")))}
    if has_bias:
        params["bias"] = [jax.device_put(jnp.ones(8, "bfloat16"), NamedSharding(mesh, P()))]
    return {"params": params, "opt_state": optax.adam(1.0).init(params), "step": jnp.int32(7)}
"""
ON_THE_MESH = ["-t", "v5e-8", "--mesh", "x=2,y=4"]


def own_state():
    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"))
    names = {}
    exec(OWN_CODE, names)
    return jax.device_put(names["state"](mesh), None)


def save(path, tree, **layout):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**layout)).save(Path(path).absolute(), tree)


def as_the_trainer_saves(dump):
    """The tree of MaxText's full state, with AdamW's list of three."""
    mesh = Mesh(np.array(jax.devices()).reshape(*dump.mesh.sizes.values()), tuple(dump.mesh.sizes))
    params = {}
    for path, array in dump.arrays.items():
        if array.is_parameter:
            *parents, name = path.split("/")
            branch = params
            for parent in parents:
                branch = branch.setdefault(parent, {})
            sharding = NamedSharding(mesh, P(*[axes or None for axes in array.spec]))
            branch[name] = jax.device_put(np.zeros(array.shape, array.dtype), sharding)
    rngs = {"model": {"rngs": {"count": np.zeros(1, "uint32")}}}
    opt_state = optax.adamw(lambda step: 1.0).init(params)
    return {"params": params, "opt_state": opt_state, "step": np.int32(6), "nnx_aux": rngs}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with ocp.CheckpointManager(folder / "own") as manager:
        for step in (9, 100):
            manager.save(step, args=ocp.args.StandardSave(own_state()))
    shutil.copytree(folder / "own/100", folder / "own/200.orbax-checkpoint-tmp")

    state = as_the_trainer_saves(shardctl.load("default", *TINY, topology="v5e-8"))
    with ocp.CheckpointManager(folder / "run/checkpoints", item_names=["items"]) as manager:
        manager.save(5, args=ocp.args.Composite(items=ocp.args.PyTreeSave(state)))
    weights = {"model.layers.0.w": np.zeros((512, 512), "float16"), "head": np.zeros(3, "int8")}
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture
def here(stored):
    for entry in stored.iterdir():
        copy = shutil.copytree if entry.is_dir() else shutil.copy
        copy(entry, entry.name)
    write("m.py", OWN_CODE)


def files():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


@pytest.mark.parametrize("use_ocdbt", [True, False])
@pytest.mark.parametrize("use_zarr3", [True, False])
def test_every_layout_of_orbax_is_the_state_of_the_code(use_ocdbt, use_zarr3):
    save("item", own_state(), use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    before = files()
    dump = shardctl.load("item")
    assert files() == before
    assert dump.arrays["params/a.b"].shard_shape == (8, 2)
    assert dump.arrays["opt_state/0/mu/bias/0"].dtype == "bfloat16"

    write("m.py", OWN_CODE)
    assert shardctl.diff(dump, shardctl.load("m.py:state", mesh="x=2,y=4")) == []


def test_a_root_is_its_newest_finished_step(here):
    result = cli("show", "own")
    assert result.status == 0
    assert "own/100, the newest of 2 finished steps" in result.words


def test_a_checkpoint_of_maxtext_is_the_state_of_its_config(here):
    result = cli("diff", "run/checkpoints/5/items", f"default -t v5e-8 {' '.join(TINY)}")
    assert "No differences" in result.out


def test_safetensors_are_sharded_afresh_by_rules(here):
    write("rules.yml", "path_rules: [['layers/.*/w', [x, null]]]")
    dump = shardctl.load("model.safetensors", topology="v5e-16", mesh="x=-1", rules="rules.yml")
    assert dump.arrays["params/model/layers/0/w"].shard_shape == (32, 512)
    assert dump.arrays["params/head"].dtype == "int8"


def test_an_index_of_safetensors(here):
    save_file({"other": np.zeros(2)}, "second.safetensors")
    files = {"head": "model.safetensors", "other": "second.safetensors"}
    index = write("model.safetensors.index.json", json.dumps({"weight_map": files}))
    assert len(shardctl.load(index).arrays) == 3
    os.remove("second.safetensors")
    assert "no such file at second.safetensors" in cli("show", index).words


def test_a_model_that_is_half_downloaded():
    for part in (1, 3):
        save_file({f"w{part}": np.zeros(2)}, f"model-0000{part}-of-00003.safetensors")
    result = cli("show", ".")
    assert result.status == 2
    assert "model-00002-of-00003.safetensors" in result.words


@pytest.mark.parametrize("prefix", [None, "step", "ckpt-best"])
def test_a_root_whose_steps_have_a_prefix_and_a_backup(prefix):
    options = ocp.CheckpointManagerOptions(step_prefix=prefix)
    with ocp.CheckpointManager(Path("root").absolute(), options=options) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave({"w": np.zeros(8 * step)}))
    assert [array.shape for array in shardctl.load("root").arrays.values()] == [(16,)]

    shutil.copytree(f"root/{prefix}_1" if prefix else "root/1", "root/backup_9")
    said = f"name one: backup_9 or {prefix}_2" if prefix else "root/2, the newest of 2"
    assert said in cli("show", "root").words


@pytest.mark.recent_jax  # the Orbax of an older one marks no step on a disk as committed
def test_a_step_without_the_commit_marker_of_its_siblings_is_unfinished(here):
    for file in Path("own/100").rglob("commit_success.txt"):
        file.unlink()
    assert "own/9, the only finished step" in cli("show", "own").words


def test_an_axlearn_step_counts_once_it_has_its_index():
    entries = [["step", 3], ["model/w", {"dtype": "bfloat16", "shape": "(4, 8)"}]]
    entries.append(["learner/optimizer/0/mu/w", {"dtype": "float32", "shape": "(4, 8)"}])
    write("root/step_00000003/index", json.dumps(entries))
    write("root/step_00000003/gda/model/w/.zarray", "{}")
    write("root/step_00000004/gda/model/w/.zarray", "{}")
    assert list(shardctl.load("root").arrays) == ["params/w", "opt_state/optimizer/0/mu/w"]
    assert "unfinished" in cli("show", "root/step_00000004").words


def cut(path, length):
    os.truncate(path, length)


def damage_the_database():
    for file in Path("own/9/default").rglob("d/*"):
        cut(file, 10)


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
DAMAGES = {
    "is unfinished": ("own/200.orbax-checkpoint-tmp/default", lambda: None),
    "cut off or damaged at own/9/default/_METADATA": (
        "own/9",
        lambda: cut("own/9/default/_METADATA", 50),
    ),
    "cut off": ("own/9", damage_the_database),
    "does not hold it": ("own/9", lambda: os.remove("own/9/default/manifest.ocdbt")),
    "not laid out": ("own/9", lambda: write("own/9/default/_METADATA", '{"tree_metadata": [1]}')),
    "Git LFS pointer, not the file itself at own": (
        "own/9",
        lambda: write("own/9/default/_METADATA", LFS),
    ),
    "Git LFS pointer": ("model.safetensors", lambda: write("model.safetensors", LFS)),
    "claims a header of": (
        "model.safetensors",
        lambda: write("model.safetensors", "<!DOCTYPE html>"),
    ),
    "its header says that it has": ("model.safetensors", lambda: cut("model.safetensors", 1000)),
    "PyTorch checkpoint": ("other", lambda: write("other/pytorch_model.bin", "x")),
    "holds no Orbax": ("other", lambda: write("other/notes.txt", "x")),
    "only local paths and gs://": ("s3://bucket/run", lambda: None),
}


@pytest.mark.parametrize("said", DAMAGES)
def test_what_is_no_whole_checkpoint_is_named(here, said):
    path, damage = DAMAGES[said]
    damage()
    result = cli("show", path)
    assert result.status == 2
    assert said in result.words


# Will it restore?


def check_own(*words):
    return cli("check", "m.py:state", *ON_THE_MESH, "--restore", "own", *words, "--format", "json")


def test_own_code_restores_with_what_is_cast_and_resharded(here):
    report = check_own("dtype=bfloat16", "--mesh", "x=4,y=2").json
    assert report["findings"] == []
    assert report["restore"]["casts"] == [{"from": "float32", "to": "bfloat16", "arrays": 3}]
    assert report["restore"]["resharded"] == 3
    assert report["restore"]["most_bytes_per_host"] == report["restore"]["bytes"]


@pytest.mark.parametrize(("keyword", "value"), [("rows", 32), ("has_bias", False)])
@pytest.mark.recent_jax  # the Orbax of an older one restores another shape without a word
def test_own_code_fails_where_orbax_does(here, keyword, value):
    (finding,) = check_own(f"{keyword}={value}").json["findings"]
    assert finding["code"] == "restore-fails"

    names = {}
    exec(OWN_CODE, names)
    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"))
    target = names["state"](mesh, **{keyword: value})
    with pytest.raises(ValueError, match=r"shape|match"):
        ocp.StandardCheckpointer().restore(Path("own/100/default").absolute(), target)


def check_tiny(*words):
    words = [word.replace("HERE", os.getcwd()) for word in words]
    return cli("check", "default", "-t", "v5e-8", *TINY, *words, "--format", "json")


def restore_findings(*words):
    return [each for each in check_tiny(*words).json["findings"] if "restore" in each["code"]]


PARAMETERS = "load_parameters_path=HERE/run/checkpoints/5/items"
FULL_STATE = "load_full_state_path=HERE/run/checkpoints/5"


@pytest.mark.parametrize(
    ("words", "code", "fix"),
    [
        ([PARAMETERS, "scan_layers=false"], "restore-fails", "scan_layers=true"),
        ([FULL_STATE, "scan_layers=false"], "restore-fails", "scan_layers=true"),
        ([PARAMETERS, "param_scan_axis=0"], "restore-fails", "param_scan_axis=1"),
        ([FULL_STATE, "vocab_size=128"], "restore-fails", "vocab_size=64"),
        (
            [PARAMETERS, "logits_via_embedding=true"],
            "restore-partial",
            "logits_via_embedding=false",
        ),
        (
            [PARAMETERS, "scan_layers=false", "base_mlp_dim=64"],
            "restore-fails",
            "scan_layers=true base_mlp_dim=32",
        ),
    ],
)
def test_one_cause_is_named_once_with_a_fix_that_works(here, words, code, fix):
    (finding,) = restore_findings(*words)
    assert finding["code"] == code
    assert finding["help"] == f"set {fix}"
    keys = tuple(word.partition("=")[0] for word in fix.split())
    kept = [word for word in words if not word.startswith(keys)]
    assert restore_findings(*kept, *fix.split()) == []


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["load_parameters_path=HERE/run/checkpoints"], "does not look for the newest"),
        (["load_parameters_path=HERE/model.safetensors"], "MaxText reads Orbax"),
        ([FULL_STATE, "steps=6"], "has done 6 steps"),
        ([FULL_STATE, "opt_type=sgd"], "trained with opt_type=adamw"),
        (["base_output_directory=HERE", "run_name=run", "steps=3"], "the run resumes from"),
        (
            ["base_output_directory=HERE", "run_name=run", "load_parameters_path=HERE/own"],
            "is not read",
        ),
    ],
)
def test_the_trainers_own_rules(here, words, said):
    (finding,) = restore_findings(*words)
    assert said in finding["message"]


@pytest.mark.parametrize(
    "words",
    [
        [FULL_STATE, "steps=7"],
        [PARAMETERS, "opt_type=sgd"],
        ["base_output_directory=HERE", "run_name=new"],
    ],
)
def test_launches_that_restore(here, words):
    result = check_tiny(*words)
    assert result.json["findings"] == []
    assert result.err == ""


@pytest.mark.parametrize("word", [PARAMETERS, "enable_checkpointing=false"])
def test_what_maxtext_refuses_beside_a_full_state(word):
    assert [each["code"] for each in check_tiny(FULL_STATE, word).json["findings"]] == [
        "refused-setting"
    ]


def test_a_relative_path_is_refused_as_orbax_does_and_hides_no_other_fault(here):
    with pytest.raises(ValueError, match="absolute"):
        ocp.PyTreeCheckpointer().save(Path("relative"), {"a": np.zeros(2)})
    relative, other = restore_findings(PARAMETERS.replace("HERE/", ""), "scan_layers=false")
    assert relative["help"] == f"set {PARAMETERS.replace('HERE', os.getcwd())}"
    assert other["help"] == "set scan_layers=true"


def test_a_step_that_the_run_here_does_not_have(here):
    (finding,) = restore_findings(PARAMETERS.replace("/5/", "/6/"))
    assert "has no 6/items" in finding["message"]
    assert finding["help"].endswith("run/checkpoints/5/items")


def test_a_checkpoint_that_is_elsewhere_is_said_not_to_be_checked():
    assert "--remote reads its metadata" in check_tiny("load_parameters_path=gs://b/items").err
    assert "is not on this machine" in check_tiny("load_parameters_path=/mnt/none/items").err
    assert check_tiny("--restore", "nowhere").status == 2


# gs://


@pytest.fixture
def bucket(here):
    """Runs a command whose every address, that of the credentials too, is the stand-in's."""
    server = Bucket(Path.cwd())
    address = f"127.0.0.1:{server.server_port}"
    variables = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
    variables.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
    variables["TENSORSTORE_GCS_HTTP_URL"] = f"http://{address}"
    variables["GCE_METADATA_ROOT"] = variables["GCE_METADATA_HOST"] = address
    variables["HOME"] = variables["CLOUDSDK_CONFIG"] = str(Path.cwd())

    def run(*words, **more):
        done = subprocess.run(
            [*SHARDCTL, *words], env=variables | more, capture_output=True, text=True, timeout=25
        )
        return Result(done.returncode, done.stdout, done.stderr)

    server.run = run
    yield server
    server.shutdown()


@pytest.mark.recent_jax  # the Orbax of an older one marks no step on a disk as committed
def test_a_bucket_gives_what_the_disk_does(bucket):
    for path in ("run/checkpoints", "own/9/default", "model.safetensors"):
        assert bucket.run("dump", f"gs://bucket/{path}").out == cli("dump", path).out
    assert bucket.bytes_sent < Path("model.safetensors").stat().st_size


@pytest.mark.recent_jax  # the Orbax of an older one marks no step on a disk as committed
def test_in_a_bucket_a_step_is_finished_once_it_is_committed(bucket):
    for file in Path("own/100").rglob("commit_success.txt"):
        file.unlink()
    assert (
        "gs://bucket/own/9, the only finished step" in bucket.run("show", "gs://bucket/own").words
    )
    assert "unfinished" in bucket.run("show", "gs://bucket/own/100/default").words


@pytest.mark.recent_jax  # the Orbax of an older one marks no step on a disk as committed
def test_a_configs_bucket_is_read_only_when_asked(bucket):
    path = "load_parameters_path=gs://bucket/run/checkpoints/5"
    launch = ["check", "default", "-t", "v5e-8", *TINY, "scan_layers=false", path]
    assert bucket.run(*launch).status == 0
    assert bucket.requests == []
    assert "set scan_layers=true" in bucket.run(*launch, "--remote").words


@pytest.mark.parametrize("kind", ["external_account", "impersonated_service_account"])
def test_credentials_that_tensorstore_cannot_use(bucket, kind):
    Path("identity.json").write_text(json.dumps({"type": kind}))
    result = bucket.run("show", "gs://bucket/own", GOOGLE_APPLICATION_CREDENTIALS="identity.json")
    assert result.status == 2
    assert "no federated or impersonated identity at identity.json" in result.words
    assert "network" not in result.words


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("gs://denied/run", "the bucket denies access"),
        ("gs://silent/run", "did not answer in 10 s"),
        ("gs://bucket/none", "there is nothing here"),
    ],
)
def test_a_bucket_that_gives_nothing(bucket, path, said):
    result = bucket.run("show", path, "--timeout", "10")
    assert result.status == 2
    assert said in result.words
    assert len(result.err.splitlines()) == 3
