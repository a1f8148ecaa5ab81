"""Pieces of sentences: lists, plurals and suggestions."""

from collections.abc import Iterable

_LONGEST_WORD = 200  # difflib takes quadratic time


def nearest(word: str, choices: Iterable[str], count: int = 3, cutoff: float = 0.6) -> list[str]:
    import difflib  # only a message needs it

    return difflib.get_close_matches(word[:_LONGEST_WORD], list(choices), count, cutoff)


def did_you_mean(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    close = nearest(word, choices)
    if not close:
        return otherwise
    return f"did you mean {listed(close, 'or')}?"


def listed(items: Iterable[object], conjunction: str = "and", most: int = 8) -> str:
    """`a, b and c`, cut off after `most` items if that hides two or more."""
    words = [str(item) for item in items]
    if len(words) > most + 1:
        return f"{', '.join(words[:most])} {conjunction} {len(words) - most:,} more"
    if len(words) <= 1:
        return "".join(words)
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}"


def plural(count: int, noun: str, many: str = "") -> str:
    """`1 array` or `1,024 arrays`. `many` is for a noun that does not just take an s."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {many or noun + 's'}"
