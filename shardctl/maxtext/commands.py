"""A launch as it is typed, from its interpreter on. Nothing of it is run."""

import os
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from shardctl.core.diagnostics import Diagnostic, ShardctlError
from shardctl.core.request import Command, Job, Script
from shardctl.maxtext import keys, presets, program

# By the last part of a module's name, which has stayed as MaxText moved its files about.
_ENTRY_POINTS: dict[str, tuple[Job, str]] = {
    "train": ("train", "base.yml"),
    "train_compile": ("train", "base.yml"),
    "elastic_train": ("train", "base.yml"),
    "sft_trainer": ("train", "post_train/sft.yml"),
    "train_sft_native": ("train", "post_train/sft.yml"),
    "train_sft_deprecated": ("train", "post_train/sft.yml"),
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
_FLAGS_WITH_A_VALUE = ("-X", "-W")  # the interpreter's
# absl's own flags, and those that JAX registers with it. Any other ends the program.
_ABSL_FLAG = re.compile(
    r"--?((no)?(logtostderr|alsologtostderr|showprefixforinfo|jax_\w+)"
    r"|v|verbosity|log_dir|logger_levels|stderrthreshold)(=.*)?"
)
_QUOTED_COMMAND = re.compile(r"\bpython[\d.]* +\S")
# Those that count here.
_VARIABLE = re.compile(r"(M_\w+|XLA_\w+|LIBTPU_INIT_ARGS|PYTHONPATH)=(.*)", re.DOTALL)
_ANY_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
# These have the launch run in another folder, or on other devices than the topology's.
_REDIRECTS = re.compile(
    r"(cd|pushd|-C)$|--chdir|JAX_PLATFORMS?(_NAME)?=cpu$|(CUDA|HIP|ROCR|TPU)_VISIBLE_\w+(?==)"
)


class Parsed(NamedTuple):
    model: str  # its config
    settings: list[str]
    job: Job | None  # None for a script of the user's own
    variables: dict[str, str]  # those that stand before it
    runs: Command
    notes: list[Diagnostic]


def is_an_interpreter(word: str) -> bool:
    return _INTERPRETER.fullmatch(os.path.basename(word)) is not None


def is_a_command(words: Sequence[str]) -> bool:
    return any(map(is_an_interpreter, words))


def quotes_a_command(words: Sequence[str]) -> bool:
    """As `bash -c` and `xpk workload create --command` do."""
    return any(_QUOTED_COMMAND.search(word) for word in words)


def parse(words: Sequence[str]) -> Parsed:
    start = _start(words)
    options, kind, entry, arguments = _entry_point(words[start + 1 :])
    redirections = tuple(match[0] for match in map(_REDIRECTS.match, words[:start]) if match)
    runs = Command(words[start], entry, redirections)
    known = None if kind == "text" else _job_and_config(entry)
    pattern = _VARIABLE if known else _ANY_VARIABLE
    variables = {match[1]: match[2] for match in map(pattern.fullmatch, words[:start]) if match}
    if known is None:
        runs = runs._replace(script=Script(kind, tuple(arguments), tuple(options)))
        return Parsed("python -c" if kind == "text" else entry, [], None, variables, runs, notes=[])

    job, config = known
    settings = _strip_absl_flags(arguments)
    if not settings or not settings[0].lower().endswith((".yml", ".yaml")) or "=" in settings[0]:
        return Parsed(_stock(config), settings, job, variables, runs, notes=[])

    config, *settings = settings
    for path in (config, os.path.join("src", config)):  # as MaxText looks for it
        if os.path.exists(path):
            return Parsed(path, settings, job, variables, runs, notes=[])
    stock = _stock(config)
    note = Diagnostic.note(f"there is no {config} here, so MaxText {keys.RELEASE}'s is used")
    return Parsed(stock, settings, job, variables, runs, [note])


def what_counts(words: Sequence[str]) -> list[str]:
    """Less the wrappers and the variables before the interpreter, which may hold credentials."""
    start = _start(words)
    return [*filter(_VARIABLE.fullmatch, words[:start]), *words[start:]]


def _start(words: Sequence[str]) -> int:
    return next(position for position, word in enumerate(words) if is_an_interpreter(word))


def _entry_point(
    words: Sequence[str],
) -> tuple[list[str], Literal["file", "module", "text"], str, list[str]]:
    """The interpreter's own options, what it runs, and the arguments of that."""
    options = []
    remaining = iter(words)
    for word in remaining:
        if word in _FLAGS_WITH_A_VALUE:
            options += [word, next(remaining, "")]
        elif match := re.fullmatch(r"-([bBOqsu]*)([mc])(.*)", word, re.DOTALL):
            options += [f"-{match[1]}"] if match[1] else []
            if entry := match[3] or next(remaining, ""):
                return options, "module" if match[2] == "m" else "text", entry, list(remaining)
        elif word.startswith("-"):
            options.append(word)
        else:
            return options, "file", word, list(remaining)
    raise ShardctlError("the command names no module or script", help="paste all of it after --")


def _job_and_config(entry: str) -> tuple[Job, str] | None:
    """None for what is not MaxText's."""
    *folders, name = re.split(r"[./]", entry.removesuffix(".py"))
    if name == "vllm_decode":
        message = "vLLM keeps a paged cache of its own, which is not modelled"
        raise ShardctlError(message, help="--serve shows the weights, and MaxText's own cache")
    if name == "grpo_trainer":
        message = "MaxText's experimental GRPO trainer is not modelled"
        raise ShardctlError(message, help="train_rl is, or give this config alone for its weights")
    if name == "sft_trainer" and folders[-1:] == ["sft"]:  # the first name of the Tunix trainer
        name = "train_sft"
    is_maxtexts = "maxtext" in map(str.lower, folders) or program.is_in_maxtext(entry)
    if name not in _ENTRY_POINTS or not is_maxtexts:
        return None
    return _ENTRY_POINTS[name]


def _stock(config: str) -> str:
    """The launch may be meant for another machine, which has MaxText's configs."""
    name = presets.stock_config_name(os.path.normpath(config).rpartition("configs/")[2])
    if name is None:
        advice = "run this where the launch runs, or name the file by its whole path"
        raise ShardctlError(f"no such file, here or in {program.NAME}: {config}", help=advice)
    return name


def _strip_absl_flags(arguments: Sequence[str]) -> list[str]:
    """absl takes its own flags before MaxText sees the rest."""
    if not all(word.strip() for word in arguments):
        raise ShardctlError(
            "the command has an empty argument, which MaxText refuses",
            help="is a quoted shell variable unset, or is there a space after a line's backslash?",
        )
    return [word for word in arguments if not _ABSL_FLAG.fullmatch(word)]
