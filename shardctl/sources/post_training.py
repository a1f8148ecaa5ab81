"""MaxText's post-trainers under `--live`, which are run as scripts until they need their data."""

from typing import Literal

from shardctl.core.request import Command, Job, Request, Script
from shardctl.io.reading import is_remote
from shardctl.maxtext import presets
from shardctl.maxtext.framework import MaxText
from shardctl.probe.protocol import Depth
from shardctl.sources import config, load
from shardctl.sources.live import script
from shardctl.sources.live.answers import RealStep
from shardctl.sources.live.child import Progress

MODULES: dict[Job, str] = {
    "sft": "maxtext.trainers.post_train.sft.train_sft",
    "dpo": "maxtext.trainers.post_train.dpo.train_dpo",
    "distill": "maxtext.trainers.post_train.distillation.train_distill",
    "rl": "maxtext.trainers.post_train.rl.train_rl",
}
# These would reach for other hosts or for the Hub, and change no array.
_FORCED = {
    "skip_jax_distributed_system": "true",
    "convert_checkpoint_if_possible": "false",
    "base_output_directory": "/tmp/shardctl",  # in the sandbox
}


def step(request: Request, depth: Depth, progress: Progress) -> RealStep:
    request = load.checked(request)
    request.reject("a post-trainer under --live, which has its own settings", "mesh")
    source, _documents = load.identify(request)
    if source is load.PRESET:
        request = config.expand_preset(request)
    # With no file, the trainer takes its own config.
    is_a_file = source is load.CONFIG and not presets.is_stock_config(request.model)
    settings = dict(word.partition("=")[::2] for word in request.overrides) | _FORCED
    if is_remote(settings.get("load_parameters_path", "")) and not request.remote:
        del settings["load_parameters_path"]
    arguments = [request.model] * is_a_file + [f"{key}={value}" for key, value in settings.items()]

    command = request.command or Command("python3", MODULES[request.job or "sft"])
    kind: Literal["file", "module"] = "file" if command.entry_point.endswith(".py") else "module"
    command = command._replace(script=Script(kind, tuple(arguments)))
    as_script = request._replace(model=command.entry_point, overrides=(), job=None, command=command)
    return script.step(as_script, depth, progress, framework=MaxText.title)
