"""What the user asked to load."""

from typing import Literal, NamedTuple

from shardctl.core.errors import ShardctlError
from shardctl.core.origin import Origin
from shardctl.core.topology import Topology
from shardctl.core.topology_names import parse_topology
from shardctl.core.units import parse_size

Job = Literal["train", "sft", "dpo", "distill", "rl", "serve"]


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
    topology: str | None = None
    slices: int | None = None
    mesh: str | None = None
    rules: str | None = None
    optimizer: str | None = None
    accumulate: int | None = None
    device_memory: str | None = None
    maxtext: str | None = None
    live: bool = False
    python: str | None = None
    mesh_selector: str | None = None
    explicit: bool = False
    serve: bool = False
    job: Job | None = None
    restore: str | None = None
    remote: bool = False
    timeout: float = 600
    verbose: bool = False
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
        """With what `--device-memory` says of its chips."""
        if self.device_memory is None:
            return topology
        return topology._replace(chip=topology.chip._replace(memory=parse_size(self.device_memory)))

    def options_given(self) -> list[str]:
        defaults = self._field_defaults
        return [name for name, default in defaults.items() if getattr(self, name) != default]

    def reject(self, kind: str, *options: str) -> None:
        """Refuse the options that mean nothing for this kind of MODEL, rather than drop them."""
        for option in options:
            if not getattr(self, option):
                continue
            flag = "--" + option.replace("_", "-")
            if option == "overrides":
                flag = "KEY=VALUE"
            raise ShardctlError(f"{flag} does not apply to {kind}", help="leave it out")
