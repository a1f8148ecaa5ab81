"""Gathers what is wrong with a config, so that one run names every problem."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from shardctl.core.diagnostics import Diagnostic
from shardctl.core.errors import ShardctlError
from shardctl.io.documents import Table
from shardctl.maxtext import keys
from shardctl.maxtext.settings import BadValue, Settings

ErrorOrWarning = ShardctlError | Diagnostic
Result = TypeVar("Result")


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
