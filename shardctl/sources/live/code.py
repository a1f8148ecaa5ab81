"""How the probe is told which function of the user's to call."""

import os

from shardctl.core.request import Request
from shardctl.probe.protocol import Code


def of(request: Request) -> Code:
    code = Code(
        target=request.model,
        pickled=None,
        settings=list(request.overrides),
        explicit=request.explicit,
        step=request.step,
    )
    if request.command and request.script:
        code["target"] = request.command.entry_point
        if request.command.folder and request.script.kind == "file":
            code["target"] = os.path.abspath(code["target"])
        code["settings"] = list(request.script.arguments)
    if request.in_memory is not None:
        from shardctl.sources.live import in_memory

        code["pickled"] = in_memory.pickled(request)
    return code
