"""Recorded compiler runs and published launches, and the estimates that are held against them."""

import json
import shlex

from conftest import FIXTURES

from shardctl.core.request import Request
from shardctl.cost.limits import Limits
from shardctl.search.candidates import Variant
from shardctl.sources.load import load


def records(name):
    return [json.loads(line) for line in (FIXTURES / name).read_text().splitlines()]


def estimated(words, **target):
    """The configured launch alone, with the whole card as the compiler has it."""
    launch = load(Request("default", tuple(words), **target))
    dump = launch.dump
    model = Variant(launch, Limits(dump.topology.chip.memory, share=None, host=None))
    return model.candidate(dump.topology, dump.mesh, model.work.options)


def last_arguments(result):
    return shlex.split(result.out.splitlines()[-1])
