"""Records the arrays that MaxText's post-trainers hold once Tunix has set them up.

Run it in the environment with Tunix: record_post_training.py OUT.jsonl < CASES
Each line of the cases is a job, then KEY=VALUE arguments. The models are small and really built, on
eight CPU devices. Data, tokenizers and the teacher's checkpoint are left out. RL's trainer imports
vLLM, which needs a TPU, so its models and its optimizer are made by the functions that it calls.
"""

import json
import multiprocessing.pool  # noqa: F401 (MaxText's RL code uses it without importing it)
import os
import shlex
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"

import jax
from flax import nnx
from maxtext.configs import pyconfig, types
from maxtext.trainers.post_train.distillation import train_distill
from maxtext.trainers.post_train.dpo import train_dpo
from maxtext.trainers.post_train.rl import utils_rl
from maxtext.trainers.post_train.sft import train_sft
from maxtext.utils import model_creation_utils
from tunix.sft import peft_trainer

CONFIGS = Path(pyconfig.__file__).parent / "post_train"
TOKENIZER = mock.patch(
    "maxtext.input_pipeline.tokenizer.build_tokenizer", return_value=mock.Mock(pad_id=0)
)


def command_line(config: str, arguments: list[str]) -> list[str]:
    output = f"base_output_directory={tempfile.mkdtemp(dir='.')}"
    quiet = ["log_config=false", "skip_jax_distributed_system=true", output]
    return ["", str(CONFIGS / config), *quiet, *arguments]


def held_by(trainer: Any, mesh: Any) -> list[Any]:
    with jax.set_mesh(mesh):
        trainer.jit_train_and_eval_step()  # before the first step it may place the state anew
    reference = getattr(trainer, "ref_model", None)
    return [trainer.model, trainer.optimizer, trainer.grad_accumulator, reference]


def sft(arguments: list[str]) -> list[Any]:
    config = pyconfig.initialize_pydantic(command_line("sft.yml", arguments))
    with mock.patch.object(train_sft, "hooks"):
        return held_by(*train_sft.setup_trainer_state(config))


def dpo(arguments: list[str]) -> list[Any]:
    config = pyconfig.initialize_pydantic(command_line("dpo.yml", arguments))
    train_dpo.validate_config(config)
    with mock.patch.object(train_dpo, "hooks"), TOKENIZER:
        return held_by(*train_dpo.setup_trainer_state(config))


class SetUp(Exception):
    """Distillation's trainer is ready, and would now read its data."""


def distill(arguments: list[str]) -> list[Any]:
    """The teacher sees no command line, so the settings go into a config that both share."""
    settings = {"base_config": str(CONFIGS / "distillation.yml")}
    settings |= dict(word.split("=", 1) for word in command_line("", arguments)[2:])
    lines = [f"{key}: {value}" for key, value in settings.items()]
    Path("distill.yml").write_text("\n".join(lines))
    trainers = []
    own_class = train_distill.MaxTextDistillationTrainer

    def with_no_checkpoint(config: Any, mesh: Any) -> Any:
        return model_creation_utils.from_pretrained(
            config.replace(load_parameters_path=""), mesh=mesh
        )

    def trainer(**options: Any) -> Any:
        mesh = options["model"].student_model.mesh
        trainers.extend(held_by(own_class(**options), mesh))
        raise SetUp

    with (
        mock.patch.object(train_distill, "get_maxtext_model", with_no_checkpoint),
        mock.patch.object(train_distill, "MaxTextDistillationTrainer", trainer),
        TOKENIZER,
    ):
        try:
            train_distill.main(["", os.path.abspath("distill.yml")])
        except SetUp:
            return trainers
    raise AssertionError("no trainer was made")


def rl(arguments: list[str]) -> list[Any]:
    words = command_line("rl.yml", ["convert_checkpoint_if_possible=false", *arguments])
    setup = model_creation_utils.setup_configs_and_devices(words, config_class=types.RLConfig)
    config, sampler_config, _, sampler_devices = setup
    model_creation_utils.get_rollout_kwargs_for_parallelism(sampler_config, len(sampler_devices))
    reference, _, actor, mesh, _ = model_creation_utils.create_models_and_meshes(*setup)
    training = peft_trainer.TrainingConfig(eval_every_n_steps=1)
    with jax.set_mesh(mesh), nnx.logical_axis_rules(config.logical_axis_rules):
        trainer = peft_trainer.PeftTrainer(actor, utils_rl.get_optimizer(config), training)
        return [*held_by(trainer, mesh), reference]


def arrays_of(modules: list[Any]) -> list[Any]:
    """Each distinct shape, dtype and shard, with how many there are. Counters are left out."""
    counts: Counter[tuple[Any, ...]] = Counter()
    for module in filter(None, modules):
        for array in jax.tree.leaves(nnx.state(module, nnx.Not(nnx.RngState))):
            if getattr(array, "shape", ()):
                shard = array.sharding.shard_shape(array.shape)
                counts[array.shape, str(array.dtype), shard] += 1
    return [[*kind, count] for kind, count in sorted(counts.items())]


def record(job: str, arguments: list[str]) -> dict[str, Any]:
    set_up = {"sft": sft, "dpo": dpo, "distill": distill, "rl": rl}[job]
    try:
        modules = set_up(arguments)
    except (ImportError, OSError, AttributeError):  # this script is at fault, not the arguments
        raise
    except (Exception, SystemExit) as error:  # MaxText exits on a bad config
        reason = str(error.__context__ if isinstance(error, SystemExit) else error)
        return {"job": job, "args": arguments, "error": " ".join(reason.split())[:160]}
    return {"job": job, "args": arguments, "arrays": arrays_of(modules)}


def main() -> None:
    with open(sys.argv[1], "w") as file, tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for line in sys.stdin:
            job, *arguments = shlex.split(line)
            print(json.dumps(record(job, arguments), separators=(",", ":")), file=file, flush=True)


if __name__ == "__main__":
    main()
