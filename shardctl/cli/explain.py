from typing import Annotated

import typer

from shardctl.cli.options import load_interactively, takes_request
from shardctl.cli.output import write_document
from shardctl.core.diagnostics import ShardctlError
from shardctl.core.request import Request
from shardctl.inspecting import explain
from shardctl.report.explain import document

Pattern = Annotated[
    str,
    typer.Argument(
        metavar="PATTERN",
        help="Part of the path of a parameter or an activation, where * matches anything; "
        "or a logical axis name.",
    ),
]
Activations = Annotated[
    bool, typer.Option("--activations", help="Look only among the batch and the activations.")
]


@takes_request()
def command(request: Request, pattern: Pattern, activations: Activations = False) -> None:
    """Say why an array is sharded as it is, and which devices hold each shard.

    \b
    Examples:
      shardctl explain llama3.1-70b mlp/wo -t v5e-16 ici_tensor_parallelism=4
      shardctl explain deepseek3-671b 'MoeBlock_0/wi_0' -t v5p-4096 --mesh fsdp=-1,expert=8
      shardctl explain llama3.1-8b residual -t v5e-16
      shardctl explain llama3.1-8b activation_batch -t v5e-16
    """
    if "=" in pattern:
        request, pattern = _find_pattern(request, first_setting=pattern)
    launch = load_interactively(request)
    matches = explain(launch, request, pattern, only_activations=activations)
    write_document(document(launch.dump, matches), "text")


def _find_pattern(request: Request, first_setting: str) -> tuple[Request, str]:
    """Sorts out `explain MODEL KEY=VALUE PATTERN`, where the parser took a setting for PATTERN."""
    words = [first_setting, *request.overrides]
    pattern = next((word for word in words if "=" not in word), "")
    if not pattern:
        raise ShardctlError(
            "explain needs a PATTERN after the model",
            help="give part of a path, such as mlp/wo",
        )
    overrides = tuple(word for word in words if word != pattern)
    return request._replace(overrides=overrides), pattern
