"""The launches that MaxText's benchmark runner has by name. Its files are parsed, and never run."""

import ast
import re
from pathlib import Path

from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.core.request import Argument
from shardctl.core.wording import did_you_mean
from shardctl.io.reading import read_text

TRAINER = "maxtext.trainers.pre_train.train"

_FILES = "benchmarks/maxtext_*_model_configs.py"
_BY_HAND = "give its tuning_params as KEY=VALUE"


def is_runner(entry: str) -> bool:
    return re.search(r"benchmarks[./]benchmark_runner(\.py)?$", entry) is not None


def settings_of(name: str, folder: str) -> list[Argument]:
    names = []
    for file in sorted(Path(folder).glob(_FILES)):
        try:
            tree = ast.parse(read_text(str(file)))
        except SyntaxError as error:
            at = Origin(str(file), error.lineno)
            raise ShardctlError(f"cannot parse it: {error.msg}", at=at, help=_BY_HAND) from None
        for call in ast.walk(tree):
            fields = {each.arg: each.value for each in getattr(call, "keywords", ())}
            own = getattr(fields.get("model_name"), "value", None)
            if isinstance(own, str) and fields.keys() >= {"model_type", "tuning_params"}:
                names.append(own.replace("-", "_"))
                if names[-1] == name:
                    return _settings(fields["tuning_params"], fields["model_type"], str(file))
    if not names:
        raise ShardctlError(
            f"the benchmark {name} has its settings in MaxText's {_FILES}, which are not here",
            help="run shardctl in MaxText's checkout, as the runner is run",
        )
    message = f"this MaxText has no benchmark {name}"
    raise ShardctlError(message, help=did_you_mean(name, names, "check out the recipe's commit"))


def _settings(params: ast.expr, model: ast.expr, file: str) -> list[Argument]:
    pairs = [(ast.Constant("model_name"), model)]
    try:
        pairs[:0] = zip(params.keys, params.values, strict=True)  # type: ignore[attr-defined]
        return [
            Argument.at(Origin(file, value.lineno), f"{key.value!s}={_value(key, value)}")
            for key, value in pairs
        ]
    except (ValueError, AttributeError):
        at = Origin(file, params.lineno)
        raise ShardctlError("this benchmark computes its settings", at=at, help=_BY_HAND) from None


def _value(key: ast.Constant, value: ast.expr) -> object:
    """A path is often joined from the checkout's folder, and changes nothing."""
    if str(key.value).endswith("_path") and not isinstance(value, ast.Constant):
        return "unknown"
    return ast.literal_eval(value)
