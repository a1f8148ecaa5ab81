"""The outcomes of `verify` as JUnit XML."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from shardctl.diffing.outcomes import FailOn, Outcome
from shardctl.report import cases, text

_ILLEGAL_IN_XML = r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]"


def junit(outcomes: Sequence[Outcome], fail_on: FailOn) -> bytes:
    failures = [outcome for outcome in outcomes if outcome.fails(fail_on)]
    errors = [outcome for outcome in outcomes if outcome.error]
    counts = {
        "tests": str(len(outcomes)),
        "failures": str(len(failures)),
        "errors": str(len(errors)),
    }
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="shardctl verify")
    for outcome in outcomes:
        suite.append(_test_case(outcome, fail_on))
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document + b"\n"


def _test_case(outcome: Outcome, fail_on: FailOn) -> ElementTree.Element:
    case = ElementTree.Element("testcase", classname="shardctl.verify", name=_legal(outcome.case))
    if outcome.error:
        problem = ElementTree.SubElement(case, "error", message=_legal(outcome.error.message))
    elif outcome.fails(fail_on):
        problem = ElementTree.SubElement(case, "failure", message=outcome.status)
    else:
        return case
    problem.text = _legal(text.write(cases.document("verify", [outcome], fail_on)).rstrip())
    return case


def _legal(words: str) -> str:
    return re.sub(_ILLEGAL_IN_XML, "?", words)
