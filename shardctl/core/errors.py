"""What shardctl says when something is wrong: where, what, and what to try."""

from shardctl.core.diagnostics import Fix
from shardctl.core.origin import Origin
from shardctl.core.secrets import redact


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
