"""What shardctl says about a launch or its input: where, what, and the change that fixes it."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from shardctl.core.secrets import redact

if TYPE_CHECKING:
    from shardctl.core.mesh import Mesh
    from shardctl.core.rules import Axes, PathRule, Rule
    from shardctl.core.topology import Topology


class Origin(NamedTuple):
    file: str
    line: int | None = None

    @staticmethod
    def in_source(file: str, line: int | None) -> "Origin":
        """Relative, if the file is under the working folder."""
        try:
            relative = os.path.relpath(file)
        except OSError:  # the working folder has been deleted
            return Origin(file, line)
        if relative.startswith(".."):
            return Origin(file, line)
        return Origin(relative, line)

    def __str__(self) -> str:
        if self.line:
            return f"{self.file}:{self.line}"
        return self.file


COMMAND_LINE = Origin("command line")


Severity = Literal["error", "warning", "note"]


class Fix(NamedTuple):
    """A change to a launch. What is left at its default stays as it is."""

    settings: Mapping[str, str] = {}  # the framework's, as they are typed
    mesh: "Mesh | None" = None
    topology: "Topology | None" = None
    rules: "tuple[Rule, ...] | None" = None  # all of them, also where `settings` change them
    path_rules: "tuple[PathRule, ...] | None" = None
    splits_physical_axes: bool = False
    arrays: Mapping[str, Mapping[str, Any]] = {}  # for a path, its new fields

    def then(self, later: "Fix") -> "Fix":
        """Return both changes in one. Where they overlap, the later one counts."""
        return Fix(
            settings={**self.settings, **later.settings},
            mesh=later.mesh or self.mesh,
            topology=later.topology or self.topology,
            rules=self.rules if later.rules is None else later.rules,
            path_rules=self.path_rules if later.path_rules is None else later.path_rules,
            splits_physical_axes=self.splits_physical_axes or later.splits_physical_axes,
            arrays={**self.arrays, **later.arrays},
        )

    @property
    def changes_specs(self) -> bool:
        """Whether the state's specs or shapes change, and not only the sizes of mesh axes."""
        return bool(self.arrays) or self.rules is not None or self.path_rules is not None


class Diagnostic(NamedTuple):
    """An error, a warning or a note. One that has the `code` of a check is a finding."""

    message: str
    help: str = ""
    paths: tuple[str, ...] = ()  # of the arrays that it is about
    origins: tuple[Origin, ...] = ()
    bytes_per_device: int = 0  # what it costs
    code: str = ""
    severity: Severity = "error"
    # Best first. A source only guesses them; those of a finding have been tried.
    fixes: tuple[Fix, ...] = ()
    follows_from: str = ""  # the code of the finding whose fix clears this one too
    outlasts_lowering: bool = False  # only the trainer meets it, so lowering disproves nothing

    # For the search for a fix
    cause: str = ""  # the same for the same fault, whatever its numbers
    axes_to_shrink: "Axes" = ()
    axes_to_grow: "Axes" = ()

    @staticmethod
    def note(message: str, at: Origin | None = None, help: str = "") -> "Diagnostic":
        return Diagnostic(message, help, origins=distinct_origins(at), severity="note")

    @staticmethod
    def warning(message: str, at: Origin | None = None, help: str = "") -> "Diagnostic":
        return Diagnostic(message, help, origins=distinct_origins(at), severity="warning")

    @property
    def at(self) -> Origin | None:
        return self.origins[0] if self.origins else None

    @property
    def fix(self) -> Fix | None:
        return self.fixes[0] if self.fixes else None

    def __repr__(self) -> str:
        label = f"{self.severity} {self.code}".strip()
        return f"<{label}: {self.message}>"


def distinct_origins(*origins: Origin | None) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for origin in origins if origin))


class ShardctlError(Exception):
    """Input that shardctl cannot answer for. The command line prints it and exits 2."""

    def __init__(
        self, message: str, *, at: Origin | None = None, help: str = "", detail: str = ""
    ) -> None:
        # Redacted here as well as at the terminal, since the Python API prints nothing itself.
        super().__init__(redact(message))
        self.message = redact(message)
        self.at = at._replace(file=redact(at.file)) if at else None
        self.help = redact(help)
        self.detail = redact(detail)
        self.others: tuple[ShardctlError, ...] = ()  # more problems, found in the same run
        self.guess: Fix | None = None  # it may get past the error; `check` tries it
        self.resized: dict[str, str] = {}  # the mesh sizes with which it would load here

    def guessing(self, **settings: object) -> "ShardctlError":
        self.guess = Fix({key: str(value) for key, value in settings.items()})
        return self

    def __str__(self) -> str:
        lines = [self.message]
        if self.at:
            lines.append(f"at: {self.at}")
        if self.help:
            lines.append(f"help: {self.help}")
        if self.detail:
            lines.append(self.detail)
        for other in self.others:
            lines.append(f"also: {other}")
        return "\n".join(lines)


class ShardingTypeError(ShardctlError):
    """JAX refuses the user's code. There is no state to show, but `check` has a finding."""

    ADVICE = "reshard an operand with jax.sharding.reshard, or give the operation out_sharding"
