"""What the reports on many cases share: lists of cases, and the cases that could not run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from shardctl.core.errors import ShardctlError
from shardctl.core.origin import Origin
from shardctl.report.errors import each_problem
from shardctl.report.report import Detail, Item, under_label
from shardctl.report.spans import dim, line

_ProblemKey = tuple[str, Origin | None, str, str]  # all that is shown of an error

_MOST_CASES = 2


def case_details(names: Sequence[str], most: int = _MOST_CASES) -> list[Detail]:
    if len(names) <= most + 1:  # "and 1 more" would take as much room as the name
        return under_label("cases", map(line, names))
    rows = [line(name) for name in names[:most]]
    rows.append([dim(f"and {len(names) - most:,} more")])
    return under_label("cases", rows)


def error_items(errors_by_case: Mapping[str, ShardctlError]) -> Iterator[Item]:
    """Each problem once, with all the cases that have it."""
    problems: dict[_ProblemKey, ShardctlError] = {}
    cases: dict[_ProblemKey, list[str]] = defaultdict(list)
    for case, error in errors_by_case.items():
        for problem in each_problem(error):
            key = (problem.message, problem.at, problem.help, problem.detail)
            problems.setdefault(key, problem)
            if case not in cases[key]:
                cases[key].append(case)
    for key, problem in problems.items():
        yield _error_item(problem, cases[key])


def _error_item(error: ShardctlError, cases: Sequence[str]) -> Item:
    details = case_details(cases)
    if error.at:
        details.append(("at", line(str(error.at))))
    if error.help:
        details.append(("help", line(error.help)))
    for text in error.detail.splitlines():
        details.append(("", line(text)))
    return Item(
        level="error", label="broken", title=line(error.message), details=details, at=error.at
    )
