"""Holds `check` against recorded launches.

launch_agreement.py RECORDS.jsonl...          the launches on which they differ, and the count
launch_agreement.py --fixes RECORDS.jsonl...  each launch with each fix that `check` offers for it
"""

import argparse
import contextlib
import io
import json
import re
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from shardctl.cli.main import run

OFFER = re.compile(r"\buse (\w+=.*?)(?=; |$)", re.MULTILINE)


class Verdict(NamedTuple):
    launches: bool | None  # None: unverified, with no other error
    messages: list[str]
    offers: list[str]


def checked(arguments: list[str]) -> Verdict:
    """A lowered step says nothing about memory, so that check is left out."""
    model = dict(argument.split("=", 1) for argument in arguments)["model_name"]
    others = [argument for argument in arguments if not argument.startswith("model_name=")]
    out = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    err = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = run(["check", model, *others, "--ignore", "exceeds-memory", "--format", "json"])

    launches: bool | None = status == 0
    if status == 2:
        messages = [err.buffer.getvalue().decode()]
        advice = messages
    else:
        findings = json.loads(out.buffer.getvalue())["findings"]
        messages = [finding["message"] for finding in findings]
        advice = [finding["help"] for finding in findings]
        errors = {finding["code"] for finding in findings if finding["severity"] == "error"}
        if errors == {"unverified"}:
            launches = None
    offers = []
    for text in advice:
        offers += OFFER.findall(text)
    return Verdict(launches, messages, list(dict.fromkeys(offers)))


def with_offer(arguments: list[str], offer: str) -> list[str]:
    """As in MaxText, the last value of a key counts."""
    settings = dict(word.split("=", 1) for word in [*arguments, *shlex.split(offer)])
    return [f"{key}={value}" for key, value in settings.items()]


def print_fixed_launches(records: list[dict]) -> None:
    for record in records:
        for offer in checked(record["args"]).offers:
            print(shlex.join(with_offer(record["args"], offer)))


def print_agreement(records: list[dict]) -> bool:
    counts: Counter[str] = Counter()
    for record in records:
        verdict = checked(record["args"])
        if verdict.launches is None:
            counts["are unverified"] += 1
        elif verdict.launches == (record["verdict"] == "lowers"):
            counts["agree"] += 1
        else:
            counts["pass and then fail" if verdict.launches else "are refused and lower"] += 1
            print(shlex.join(record["args"]))
            print(f"  MaxText: {record.get('error', 'lowers')} {record.get('at', '')}")
            print(f"  check: {'; '.join(verdict.messages) or 'no findings'}")
    refused = sum(record["verdict"] == "refused" for record in records)
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(f"Of {len(records)} launches MaxText refuses {refused}; {outcomes}")
    return set(counts) <= {"agree", "are unverified"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--fixes", action="store_true")
    options = parser.parse_args()
    records = []
    for file in options.files:
        records += [json.loads(line) for line in file.read_text().splitlines()]
    if options.fixes:
        print_fixed_launches(records)
    elif not print_agreement(records):
        sys.exit(1)


if __name__ == "__main__":
    main()
