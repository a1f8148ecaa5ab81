import copy
import inspect
import threading

import numpy as np
import pytest
from conftest import write

import shardctl
from shardctl.core.request import OPTIONS, Request


@pytest.mark.parametrize(
    "options",
    [
        {"model": 7},
        {"model": None},
        {"model": b"default"},
        {"topology": 16},
        {"slices": "2"},
        {"slices": 2.5},
        {"slices": True},
        {"mesh": (4, 4)},
        {"rules": [("embed", "fsdp")]},
        {"optimizer": print},
        {"accumulate": "2"},
        {"device_memory": 2**30},
        {"maxtext": 0.2},
        {"live": "no"},
        {"mesh_selector": 1},
        {"python": 3.12},
        {"timeout": "long"},
    ],
    ids=str,
)
def test_an_option_of_the_wrong_type_is_named(options):
    (name,) = options
    arguments = {"model": "default", "topology": "v5e-16"} | options
    with pytest.raises(shardctl.ShardctlError, match=f"{name} cannot be of type"):
        shardctl.load(**arguments)


@pytest.mark.parametrize(
    "call",
    [
        lambda dump: shardctl.load("default", {"head_dim": 64}, topology="v5e-16"),
        lambda dump: shardctl.load("default", ["head_dim=64"], topology="v5e-16"),
        lambda dump: shardctl.check("default"),
        lambda dump: shardctl.check(dump, ignore=None),
        lambda dump: shardctl.check(dump, ignore=[1]),
        lambda dump: shardctl.diff(dump, "a.json"),
        lambda dump: shardctl.diff(None, dump),
        lambda dump: shardctl.save("a.json", dump),
        lambda dump: shardctl.save(dump, None),
        lambda dump: dump.copies("step"),
    ],
)
def test_an_argument_of_the_wrong_type(call):
    with pytest.raises(shardctl.ShardctlError, match="cannot be of type"):
        call(shardctl.load("default", topology="v5e-16"))


def test_numpys_integers_are_numbers():
    dump = shardctl.load("default", topology="v5e-16", slices=np.int64(2))
    assert dump.topology.devices == 32


def test_path_rules_work_and_are_limited_outside_the_main_thread():
    write("good.yml", "path_rules: [['wo/kernel$', [fsdp]]]")
    write("bad.yml", r"path_rules: [['(\w+/?)*bias$', [fsdp]]]")
    results = []

    def work():
        results.append(shardctl.load("default", topology="v5e-16", rules="good.yml"))
        try:
            shardctl.load("default", topology="v5e-16", rules="bad.yml")
        except shardctl.ShardctlError as error:
            results.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    dump, error = results
    assert dump.arrays["params/decoder/layers/mlp/wo/kernel"].spec[0] == ("fsdp",)
    assert "takes too long" in error.message


def test_an_edited_dump_is_not_passed_for_a_bare_state():
    dump = shardctl.load("llama3.1-8b", "max_target_length=3000", topology="v5e-16")
    with pytest.raises(shardctl.ShardctlError, match="has lost its config"):
        shardctl.check(dump._replace(model="other"))
    assert "attention-kernel" in [finding.code for finding in shardctl.check(copy.copy(dump))]


@pytest.mark.parametrize(
    ("function", "not_options"),
    [(shardctl.load, {"kwargs"}), (shardctl.trace, {"compile", "kwargs"})],
)
def test_the_keywords_are_the_command_lines_options(function, not_options):
    parameters = inspect.signature(function).parameters.values()
    keywords = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert keywords.keys() - OPTIONS.keys() == not_options
    for name in keywords.keys() - not_options:
        assert keywords[name] == Request._field_defaults[name]


def test_load_takes_every_option_that_does_not_print():
    assert OPTIONS.keys() - inspect.signature(shardctl.load).parameters.keys() == {"verbose"}
