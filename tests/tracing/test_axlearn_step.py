"""`trace` of the real AXLearn. The JAX of its release is too old for either real compiler."""

import textwrap

import pytest
from conftest import cli, environment, write

pytestmark = pytest.mark.frameworks

AXLEARN = ["--mesh", "data=1,fsdp=-1", "--python", environment("axlearn")]

HEAD = """\
import jax
from axlearn.common.config import config_for_function
from axlearn.experiments.text.gpt import c4_trainer
def named_trainer_configs():
    return {"changed": changed}
def changed():
    config = c4_trainer.named_trainer_configs()["fuji-test"]()
"""

FOR_GPUS_ONLY = """\
class Model(config.model.klass):
    def __init__(self, *arguments, **options):
        if jax.default_backend() != "gpu":
            raise NotImplementedError("only on GPUs")
        super().__init__(*arguments, **options)
config.model.klass = Model
"""

PALLAS = """\
class Model(config.model.klass):
    def forward(self, input_batch, return_aux=False):
        from jax.experimental import pallas
        def double(x, out):
            out[...] = 2 * x[...]
        ids = input_batch["input_ids"]
        ids = pallas.pallas_call(double, out_shape=ids)(ids)
        return super().forward({**input_batch, "input_ids": ids}, return_aux)
config.model.klass = Model
"""

UNKNOWN_DATASET = """\
import tensorflow_datasets
def source(is_training: bool):
    return lambda: tensorflow_datasets.builder("only_on_the_cluster").as_dataset()
config.input.source = config_for_function(source)
"""

MISSING_FILE = """\
import tensorflow
def source(is_training: bool):
    return lambda: tensorflow.io.gfile.GFile("only_on_the_cluster").read()
config.input.source = config_for_function(source)
"""


def changed(lines):
    """Writes a config that is fuji-test but for these lines, and gives its name."""
    write("configs.py", HEAD + textwrap.indent(lines + "return config\n", "    "))
    return "axlearn:configs:changed"


def test_with_no_compiler_a_steps_peak_is_estimated():
    model = "axlearn:text.gpt.c4_trainer:fuji-test"
    result = cli("trace", model, "-t", "v4-16", *AXLEARN, "--format", "json")
    assert result.json["backend"] == "cpu"
    assert any(collective["axes"] == ["fsdp"] for collective in result.json["collectives"])
    checked = cli("check", model, "-t", "v4-16", *AXLEARN, "--live", "--format", "json").json
    assert checked["checked"]["needed_bytes"] == result.json["memory"]["peak_bytes"]


def test_a_config_sees_every_device_of_a_large_topology():
    model = changed("config.input.batcher.global_batch_size = jax.device_count()\n")
    options = ["--mesh", "data=-1", "--python", environment("axlearn"), "--no-compile"]
    result = cli("trace", model, "-t", "v4-2048", *options, "--format", "json").json
    assert result["verdict"] == "lowers"
    assert result["inputs"]["batch/input_ids"]["shape"][0] == 1024


def test_a_layer_that_is_only_for_gpus_is_not_refused_where_the_cpu_stands_in():
    result = cli("trace", changed(FOR_GPUS_ONLY), "-t", "8xH100", *AXLEARN, "--no-compile")
    assert result.status == 0
    assert "jax[cuda13-local]>=0.8.2" in result.words


def test_a_kernel_has_a_stand_in():
    result = cli("trace", changed(PALLAS), "-t", "v4-16", *AXLEARN)
    assert result.status == 0
    assert "a Pallas kernel needs a device, so a call with the same buffers" in result.words


@pytest.mark.parametrize("source", [UNKNOWN_DATASET, MISSING_FILE], ids=["dataset", "file"])
def test_data_that_is_not_at_hand_is_no_verdict(source):
    result = cli("trace", changed(source), "-t", "v4-16", *AXLEARN)
    assert result.status == 2
    assert "opens data that is not at hand" in result.words
    assert "only_on_the_cluster" in result.words
