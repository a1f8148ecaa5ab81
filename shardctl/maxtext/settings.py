"""A merged MaxText config, which does not change, and the report of all that is wrong with it."""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from shardctl.core.diagnostics import Diagnostic, Fix, Origin, ShardctlError
from shardctl.core.rules import Rule
from shardctl.core.wording import did_you_mean, listed, parse_dtype
from shardctl.io import fields
from shardctl.io.documents import Table
from shardctl.maxtext import keys

LIVE = "add --live to run the real MaxText"
BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True),
    **dict.fromkeys(["false", "f", "no", "n", "off", "0"], False),
}
_LARGEST = 2**40
_LONGEST_INTERPOLATION = 8  # steps from one ${key} to the next; more must be a cycle

Changes = Mapping[str, object]  # settings to put on top of a config's
ErrorOrWarning = ShardctlError | Diagnostic
Result = TypeVar("Result")


class BadValue(ShardctlError):
    """One key's value is at fault, so the rest of the config can be read without it."""

    def __init__(self, key: str, message: str, at: Origin | None, help: str = "") -> None:
        super().__init__(message, at=at, help=help)
        self.key = key


class Settings(NamedTuple):
    """Layers of keys, weakest first. The first is the root of the `base_config` chain."""

    layers: tuple[Table, ...]
    rules: tuple[Rule, ...] = ()
    model: Table | None = None  # the layer that is a model file of MaxText's
    inherited_rules: tuple[Rule, ...] = ()  # those that the command line's are merged into
    typed_rules: tuple[Rule, ...] = ()
    files: int = 0  # how many of the layers are files; the others are arguments and variables

    def with_layer(self, layer: Table) -> "Settings":
        return self._replace(layers=(*self.layers, layer))

    def holder(self, key: str) -> Table | None:
        """The layer whose value counts."""
        for layer in reversed(self.layers):
            if key in layer:
                return layer
            if "." in key and (nested := _nested(layer, key)):
                return nested
        return None

    def origin(self, key: str) -> Origin | None:
        holder = self.holder(key)
        if holder is None:
            return None
        return holder.origin(key)

    def is_set(self, key: str) -> bool:
        return self.holder(key) is not None

    def is_overridden(self, key: str) -> bool:
        """Whether something other than the root config sets this key."""
        return any(key in layer for layer in self.layers[1:])

    def is_typed(self, key: str) -> bool:
        """Whether the command line or an `M_*` variable sets this key, and no mere file."""
        return any(key in layer for layer in self.layers[self.files :])

    def is_changed(self, key: str) -> bool:
        """Whether the user has set this key, in a config of their own or by editing the root."""
        holder = self.holder(key)
        if holder is None or holder is self.model:
            return False
        return holder is not self.layers[0] or holder[key] != keys.default(key)

    def fix(self, changes: Changes) -> Fix:
        """The arguments for these changes, with override_model_config where MaxText wants it."""
        typed = {key: _typed(value) for key, value in changes.items()}
        changes_the_model = self.model is not None and any(key in self.model for key in changes)
        if changes_the_model and not self.flag("override_model_config"):
            typed["override_model_config"] = "true"
        return Fix(typed)

    def error(self, key: str, message: str, help: str = "") -> ShardctlError:
        return ShardctlError(message, at=self.origin(key), help=help)

    def bad_value(self, key: str, message: str, help: str = "") -> BadValue:
        return BadValue(key, message, self.origin(key), help)

    def warning(self, key: str, message: str, help: str = "") -> Diagnostic:
        return Diagnostic.warning(message, self.origin(key), help)

    def written(self, key: str) -> Any:
        """The value as it stands in its layer, or else the default."""
        holder = self.holder(key)
        return keys.default(key) if holder is None else holder[key]

    def value(self, key: str) -> Any:
        value = self.written(key)
        if isinstance(value, str) and "${" in value:
            value = self._interpolated(key, value)
        if isinstance(value, str) and value.lower() == "none":
            return None
        return value

    def _interpolated(self, key: str, value: Any) -> Any:
        for _ in range(_LONGEST_INTERPOLATION):
            link = re.fullmatch(r"\$\{(\w+)\}", value)
            holder = self.holder(link[1]) if link else None
            if link is None or holder is None:
                break
            value = holder[link[1]]
            if not isinstance(value, str) or "${" not in value:
                return value
        raise self.bad_value(
            key,
            f"{key} uses an interpolation that shardctl cannot follow",
            "write the value out, or run MaxText itself with --live",
        )

    def _mistyped(self, key: str, wanted: str) -> BadValue:
        example = keys.default(key)
        if example is None:
            example = 1
        written = str(example).replace(" ", "").lower()
        message = f"{key} must be {wanted}, not {fields.shown(self.value(key))}"
        return self.bad_value(key, message, f"as in {key}={written}")

    def integer(self, key: str, least: int = 1) -> int:
        number = fields.whole_number(self.value(key))
        if number is None or not least <= number < _LARGEST:
            raise self._mistyped(key, f"a whole number, {least} or more")
        return number

    def number(self, key: str) -> float:
        value = self.value(key)
        if isinstance(value, str):  # MaxText takes a number in quotes
            with contextlib.suppress(ValueError):
                value = float(value)
        if type(value) not in (int, float) or not 0 < value < _LARGEST:
            raise self._mistyped(key, "a positive number")
        return float(value)

    def factor(self, key: str) -> float:
        """A number that is turned off by -1, for which this gives 0."""
        if fields.whole_number(self.value(key)) in (-1, 0):
            return 0
        return self.number(key)

    def flag(self, key: str) -> bool:
        value = self.value(key)
        if isinstance(value, bool):
            return value
        if isinstance(value, list | dict) or str(value).lower() not in BOOLEANS:
            raise self._mistyped(key, "true or false")
        return BOOLEANS[str(value).lower()]

    def text(self, key: str) -> str:
        value = self.value(key)
        if value is None:
            return ""
        if not isinstance(value, str) or not value.isprintable():
            raise self._mistyped(key, "text")
        return value

    def path(self, key: str) -> str:
        """As it is written, since an interpolation in a name or a path decides no array."""
        try:
            return self.text(key)
        except BadValue:
            holder = self.holder(key)
            return str(holder[key]) if holder else ""

    def dtype(self, key: str) -> str:
        return parse_dtype(self.text(key), self.origin(key))

    def choice(self, key: str, choices: Sequence[str]) -> str:
        text = self.text(key)
        if text not in choices:
            advice = did_you_mean(text, choices, f"it can be {listed(choices, 'or', 20)}")
            raise self.bad_value(key, f"{key} cannot be {text!r}", advice)
        return text

    def items(self, key: str) -> list[Any]:
        value = self.value(key)
        if value is None:
            return []
        if not isinstance(value, list):
            raise self._mistyped(key, "a list")
        return value


def _nested(layer: Table, key: str) -> Table | None:
    """A key such as `lora.enable_lora` may also be written inside a mapping."""
    outer, _, inner = key.partition(".")
    mapping = layer.get(outer)
    if not isinstance(mapping, Table) or inner not in mapping:
        return None
    holder = Table(layer.file, {key: mapping[inner]})
    holder.lines = {key: mapping.lines.get(inner) or layer.lines.get(outer) or 0}
    return holder


def _typed(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


class Report:
    def __init__(self) -> None:
        self.notes: list[Diagnostic] = []
        self.errors: list[ShardctlError] = []

    def add(self, problem: ErrorOrWarning) -> None:
        if isinstance(problem, Diagnostic):
            if problem not in self.notes:
                self.notes.append(problem)
        elif all(problem.message != earlier.message for earlier in self.errors):
            self.errors.append(problem)

    def warn(self, message: str, at: Origin | None, help: str = "") -> None:
        self.add(Diagnostic.warning(message, at, help))

    def gather(self, problems: Iterable[ErrorOrWarning]) -> None:
        """A generator that meets a bad value ends there, with that as its last problem."""
        try:
            for problem in problems:
                self.add(problem)
        except ShardctlError as error:
            self.add(error)

    def attempt(self, derive: Callable[[Settings], Result], settings: Settings) -> Result | None:
        """What `derive` makes of the settings, or None if they are at fault."""
        try:
            return derive(settings)
        except ShardctlError as error:
            self.add(error)
            if isinstance(error, BadValue):
                self._find_more_bad_values(derive, settings, error.key)
        return None

    def _find_more_bad_values(
        self, derive: Callable[[Settings], object], settings: Settings, key: str
    ) -> None:
        """Each bad value in turn is put back to its default, to get as far as the next."""
        defaults = Table("the defaults")
        while key not in defaults:
            defaults[key] = keys.default(key)
            try:
                derive(settings.with_layer(defaults))
            except BadValue as error:
                key = error.key
                if key not in defaults:
                    self.add(error)
            except ShardctlError:
                return  # a default may have brought this about

    def raise_errors(self) -> None:
        if self.errors:
            raise self.failure()

    def failure(self) -> ShardctlError:
        """The first error, carrying the others."""
        first, *others = self.errors
        first.others = tuple(others)
        return first
