"""What the user asked to load, and the options with which they can ask."""

from typing import Annotated, Literal, NamedTuple

from shardctl.core.errors import ShardctlError
from shardctl.core.origin import Origin
from shardctl.core.topology import Topology
from shardctl.core.topology_names import parse_topology
from shardctl.core.units import parse_size

Job = Literal["train", "sft", "dpo", "distill", "rl", "serve"]


class Option(NamedTuple):
    """How the command line, a [[matrix]] and the Python API take a field of `Request`."""

    kind: Literal["text", "path", "sizes", "count", "seconds", "switch"]
    help: str
    metavar: str | None = None
    example: str = ""  # of a text
    short_flag: str = ""
    is_in_matrix: bool = True  # as a key of its own name, with one value


class Argument(str):
    """A KEY=VALUE that stands in a file, and not on the command line."""

    origin: Origin

    @staticmethod
    def at(origin: Origin, text: str) -> "Argument":
        argument = Argument(text)
        argument.origin = origin
        return argument


class Command(NamedTuple):
    """What a pasted command says of the program that it runs."""

    interpreter: str
    entry_point: str  # a module, or the path of a script
    redirections: tuple[str, ...] = ()  # words before it that change its folder or its devices


class Request(NamedTuple):
    """A MODEL with its KEY=VALUE arguments and options, as they were typed."""

    model: str
    overrides: tuple[str, ...] = ()
    topology: Annotated[
        str | None,
        Option(
            "text",
            "The devices to shard on, such as v5e-16 or 8xH100.",
            "NAME",
            example="v5e-16",
            short_flag="-t",
            is_in_matrix=False,
        ),
    ] = None
    slices: Annotated[
        int | None,
        Option(
            "count",
            "Use N slices of that topology, joined by the data-center network (DCN).",
            "N",
            is_in_matrix=False,
        ),
    ] = None
    mesh: Annotated[
        str | None,
        Option(
            "sizes",
            "Mesh axis sizes, such as data=2,fsdp=-1,tensor=4. -1 takes the remaining devices.",
            "SIZES",
        ),
    ] = None
    rules: Annotated[
        str | None,
        Option(
            "path",
            "A file with sharding rules (rules or path_rules), in place of the model's.",
            "FILE",
        ),
    ] = None
    optimizer: Annotated[
        str | None,
        Option(
            "text",
            "adamw, adam_pax, sgd, muon, none, or module:NAME for any Optax optimizer.",
            "NAME",
            example="adamw",
        ),
    ] = None
    accumulate: Annotated[
        int | None,
        Option("count", "Accumulate gradients over N steps, with optax.MultiSteps.", "N"),
    ] = None
    device_memory: Annotated[
        str | None,
        Option(
            "text",
            "Usable memory (HBM) per device, such as 60GiB, in place of the chip's.",
            "SIZE",
            example="60GiB",
            is_in_matrix=False,
        ),
    ] = None
    maxtext: Annotated[
        str | None,
        Option(
            "text",
            "The MaxText version whose logical axis names to use, such as 0.2.4 or 2026-01.",
            "VERSION",
            example="0.2.4",
        ),
    ] = None
    serve: Annotated[
        bool, Option("switch", "Count the weights and the KV cache of decoding, with no optimizer.")
    ] = False
    job: Annotated[
        Job | None,
        Option(
            "text",
            "train, sft, dpo, distill, rl or serve. A pasted command says it by its entry point.",
            "KIND",
            example="sft",
        ),
    ] = None
    live: Annotated[bool, Option("switch", "Let the installed MaxText build the train state.")] = (
        False
    )
    mesh_selector: Annotated[
        str | None,
        Option(
            "text",
            "AXLearn's mesh selector, in place of the topology's.",
            "TEXT",
            example="tpu-v5litepod-256",
        ),
    ] = None
    explicit: Annotated[
        bool,
        Option(
            "switch", "Give your function a mesh with Explicit axes, as jax.make_mesh makes them."
        ),
    ] = False
    python: Annotated[
        str | None,
        Option(
            "path",
            "The Python that runs the model's code. Default: the active environment's.",
            "PATH",
        ),
    ] = None
    timeout: Annotated[
        float, Option("seconds", "How long the model's code may run. Default: 600.", "SECONDS")
    ] = 600
    verbose: Annotated[
        bool,
        Option("switch", "Show what the model's code prints.", short_flag="-v", is_in_matrix=False),
    ] = False
    restore: str | None = None
    remote: bool = False
    in_memory: object = None  # from the Python API: the model or the function that `model` names
    command: Command | None = None  # where `model` and `overrides` come from one

    def target(self, own: Topology | None = None) -> Topology:
        """The topology to shard on: `-t` and `--slices`, where given, else the source's own."""
        if self.topology is not None:
            topology = parse_topology(self.topology)
            if self.slices is None:
                return topology
            return topology.times(self.slices)
        if own is None:
            raise ShardctlError(
                f"{self.model} needs a topology to be sharded on",
                help="name one, as in -t v5e-16 or -t 8xH100",
            )
        if self.slices is None:
            return own
        return own._replace(slices=1).times(self.slices)

    def with_memory(self, topology: Topology) -> Topology:
        """Return a topology whose chips have the memory that `--device-memory` gives."""
        if self.device_memory is None:
            return topology
        return topology._replace(chip=topology.chip._replace(memory=parse_size(self.device_memory)))

    def options_given(self) -> list[str]:
        defaults = self._field_defaults
        return [name for name, default in defaults.items() if getattr(self, name) != default]

    def reject(self, kind: str, *options: str) -> None:
        """Refuse the options that mean nothing for this kind of MODEL, rather than drop them."""
        for option in options:
            if getattr(self, option):
                raise ShardctlError(f"{flag(option)} does not apply to {kind}", help="leave it out")


OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0]
    for name, hint in Request.__annotations__.items()
    if hasattr(hint, "__metadata__")
}


def flag(field: str) -> str:
    """Spell a field of `Request` as the command line does."""
    if field == "overrides":
        return "KEY=VALUE"
    return "--" + field.replace("_", "-")
