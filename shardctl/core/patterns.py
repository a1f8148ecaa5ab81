"""Runs the user's regular expressions under a time limit.

They stay Python's own, so that a rule matches here exactly what it matches in the user's code.
"""

import re
import signal
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from shardctl.core.diagnostics import Origin, ShardctlError

# Seconds of processor time for one pattern. A sound one takes about a microsecond for a path.
_SECONDS = 1.0
_SECONDS_PER_TEXT = 50e-6

_CHILD = """
import json, re, sys
pattern, texts = json.load(sys.stdin)
search = re.compile(pattern).search
print(json.dumps([text for text in texts if search(text)]))
"""
_CHILD_START_SECONDS = 4
_LONGEST_SHOWN = 200


def matching(pattern: str, texts: Sequence[str], at: Origin | None) -> list[str]:
    """The texts in which the pattern is found."""
    start = _literal_start(pattern)
    if start:  # with thousands of rules, most of the time would go to texts that cannot match
        texts = [text for text in texts if start in text]
    seconds = _SECONDS + _SECONDS_PER_TEXT * len(texts)
    # Only a signal can stop a search, and only the main thread gets signals.
    has_signals = threading.current_thread() is threading.main_thread()
    try:
        if has_signals and hasattr(signal, "setitimer"):
            return _search_until_signalled(pattern, texts, seconds)
        return _search_in_subprocess(pattern, texts, seconds)
    except TimeoutError:
        raise ShardctlError(
            f"the pattern '{pattern[:_LONGEST_SHOWN]}' takes too long to match",
            at=at,
            help=(
                r"avoid a repeat inside a repeat, such as (\w+/?)*; "
                "a pattern is found anywhere in a path"
            ),
        ) from None


def _literal_start(pattern: str) -> str:
    """Text that every match holds, or nothing."""
    match = re.match(r"(?:\^|\.\*)*((?:[\w/](?![*?{]))*)", pattern)
    return match[1] if match and "|" not in pattern else ""


def _time_is_up(*_: object) -> NoReturn:
    raise TimeoutError


def _search_until_signalled(pattern: str, texts: Sequence[str], seconds: float) -> list[str]:
    search = re.compile(pattern).search
    earlier_handler = signal.signal(signal.SIGVTALRM, _time_is_up)
    earlier_timer = signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        return [text for text in texts if search(text)]
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *earlier_timer)
        signal.signal(signal.SIGVTALRM, earlier_handler or signal.SIG_DFL)


def _search_in_subprocess(pattern: str, texts: Sequence[str], seconds: float) -> list[str]:
    import json
    import subprocess

    try:
        child = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _CHILD],
            input=json.dumps([pattern, list(texts)]).encode(),
            capture_output=True,
            timeout=seconds + _CHILD_START_SECONDS,
            check=True,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    return list(json.loads(child.stdout))
