"""Records the states that the real MaxText builds.

Run it in MaxText's environment: record_maxtext.py OUT.jsonl.xz < CASES
Each line of the cases is a JSON list of arguments.
"""

import json
import lzma
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from shardctl.core.topology import parse_topology  # noqa: E402
from shardctl.probe import errors  # noqa: E402
from shardctl.probe.maxtext import state  # noqa: E402
from shardctl.probe.protocol import MaxTextQuestion  # noqa: E402


def question_for(arguments: list[str]) -> MaxTextQuestion:
    settings = dict(argument.split("=", 1) for argument in arguments)
    slices = int(settings["compile_topology_num_slices"])
    topology = parse_topology(settings["compile_topology"]).times(slices)
    return MaxTextQuestion(
        config=None,
        overrides=arguments,
        topology=topology.name,
        slices=topology.slices,
        devices=topology.devices,
    )


def record(arguments: list[str], scratch: str) -> dict[str, object]:
    question = question_for(arguments)
    try:
        answer = state.run(question, scratch)
    except (ImportError, OSError):  # the environment is at fault, not the arguments
        raise
    except Exception as error:
        if errors.is_incompatibility(error, "MaxText"):
            raise
        return {"args": arguments, "error": type(error).__name__}
    return {
        "args": arguments,
        "axes": answer["axes"],
        "ici": answer["ici"],
        "dcn": answer["dcn"],
        "rules": [[rule["name"], rule["axes"]] for rule in answer["rules"]],
        "arrays": answer["arrays"],
    }


def main() -> None:
    (output,) = sys.argv[1:]
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        for case in sys.stdin:
            arguments = json.loads(case)
            lines.append(json.dumps(record(arguments, scratch), separators=(",", ":")) + "\n")
    Path(output).write_bytes(lzma.compress("".join(lines).encode()))


if __name__ == "__main__":
    main()
