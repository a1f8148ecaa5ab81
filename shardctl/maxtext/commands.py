"""A launch as it is typed, from its interpreter on. Nothing of it is run."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from shardctl.core import secrets
from shardctl.core.errors import ShardctlError
from shardctl.core.request import Job
from shardctl.maxtext.config import keys, presets

# By the last part of a module's name, which has stayed as MaxText moved its files about.
_ENTRY_POINTS: dict[str, tuple[Job | None, str]] = {
    "train": (None, "base.yml"),
    "train_compile": (None, "base.yml"),
    "elastic_train": (None, "base.yml"),
    "sft_trainer": (None, "post_train/sft.yml"),
    "train_sft_native": (None, "post_train/sft.yml"),
    "train_sft_deprecated": (None, "post_train/sft.yml"),
    "train_sft": ("sft", "post_train/sft.yml"),
    "train_dpo": ("dpo", "post_train/dpo.yml"),
    "train_distill": ("distill", "post_train/distillation.yml"),
    "train_rl": ("rl", "post_train/rl.yml"),
    "decode": ("serve", "base.yml"),
    "decode_multi": ("serve", "base.yml"),
    "inference_microbenchmark": ("serve", "base.yml"),
    "inference_microbenchmark_sweep": ("serve", "base.yml"),
    "maxengine_server": ("serve", "base.yml"),
    "benchmark_chunked_prefill": ("serve", "base.yml"),
}
_INTERPRETER = re.compile(r"python[\d.]*")
_VARIABLE = re.compile(r"(M_\w+|XLA_\w+|LIBTPU_INIT_ARGS)=(.*)", re.DOTALL)  # those that count here


class Command(NamedTuple):
    model: str  # its config
    settings: list[str]
    job: Job | None  # None for the trainer that does whatever its config says
    variables: dict[str, str]  # those that stand before it


def is_a_command(words: Sequence[str]) -> bool:
    return any(_INTERPRETER.fullmatch(os.path.basename(word)) for word in words)


def parse(words: Sequence[str]) -> Command:
    start = next(
        n for n, word in enumerate(words) if _INTERPRETER.fullmatch(os.path.basename(word))
    )
    variables = {match[1]: match[2] for match in map(_VARIABLE.fullmatch, words[:start]) if match}
    entry, arguments = _entry_point(words[start + 1 :])
    job, config = _job_and_config(entry)
    if arguments and arguments[0].lower().endswith((".yml", ".yaml")):
        config, *arguments = arguments
        if os.path.exists(config):
            return Command(config, _settings(arguments), job, variables)
    return Command(_stock(config), _settings(arguments), job, variables)


def _entry_point(words: Sequence[str]) -> tuple[str, list[str]]:
    for position, word in enumerate(words):
        if word.startswith("-m") and len(word) > 2:
            return word[2:], list(words[position + 1 :])
        if not word.startswith("-"):
            return word, list(words[position + 1 :])
    raise ShardctlError("the command names no module or script", help="paste all of it after --")


def _job_and_config(entry: str) -> tuple[Job | None, str]:
    *folders, name = re.split(r"[./]", entry.removesuffix(".py"))
    if name == "vllm_decode":
        message = "vLLM keeps a paged cache of its own, which is not modelled"
        raise ShardctlError(message, help="--serve shows the weights, and MaxText's own cache")
    if name == "grpo_trainer":
        message = "MaxText's experimental GRPO trainer is not modelled"
        raise ShardctlError(message, help="train_rl is, or give this config alone for its weights")
    if name == "sft_trainer" and folders[-1:] == ["sft"]:  # the first name of the Tunix trainer
        name = "train_sft"
    if name not in _ENTRY_POINTS:
        raise ShardctlError(
            f"{secrets.redact(entry)} is none of MaxText's trainers or decoders",
            help="if it wraps one, give its config and KEY=VALUE arguments alone",
        )
    return _ENTRY_POINTS[name]


def _stock(config: str) -> str:
    """MaxText looks in its own package for a config that is not where the command says."""
    name = presets.stock_config_name(os.path.normpath(config).rpartition("configs/")[2])
    if name is None:
        advice = "run this where the launch runs, or name the file by its whole path"
        raise ShardctlError(
            f"no such file, here or in MaxText {keys.RELEASE}: {config}", help=advice
        )
    return name


def _settings(arguments: Sequence[str]) -> list[str]:
    """Flags are for absl, which takes them before MaxText sees the rest."""
    return [word for word in arguments if word.strip() and not word.startswith("--")]
