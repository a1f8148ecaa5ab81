"""`check` against launches that MaxText 0.2.7 lowered or refused (`make record-launches`)."""

import json
import lzma
import re
import shlex

import pytest
from conftest import FIXTURES, cli, write

import shardctl

RECORDS = [
    json.loads(line)
    for line in lzma.decompress((FIXTURES / "maxtext-launches.jsonl.xz").read_bytes()).splitlines()
]
LOWERED = [record for record in RECORDS if record["verdict"] == "lowers"]
REFUSED = [record for record in RECORDS if record["verdict"] == "refused"]
OFFER = re.compile(r"\buse (\w+=.*?)(?=; |$)", re.MULTILINE)
PAIRS = [
    "llama4-17b-16e num_experts_per_tok=2",
    "llama4-17b-128e interleave_moe_layer_step=5",
    "llama2-7b ici_pipeline_parallelism=4 pipeline_fsdp_ag_per_repeat=true quantization=int8",
    "llama2-7b attention_type=chunk",
    "llama2-7b attention_type=local_sliding",
    "llama2-7b attention_type=block_diffusion",
    "llama2-7b quantization=int4",
    "gemma3-4b sliding_window_size=0",
    "llama2-7b remat_policy=custom context=ofload",
    "qwen3-next-80b-a3b gdn_num_key_heads=12",
    "deepseek3-671b use_batch_split_schedule=true quantization=int8",
    "mixtral-8x7b te_moe_block=true",
    "qwen3-30b-a3b quantization=int8",
    "mixtral-8x7b quantization=int8 wo_tile_fwd_embed_dim=768",
]


def words_of(record):
    model, *others = record["args"]
    return [model.removeprefix("model_name="), *others]


def name_of(record):
    return " ".join(words_of(record))


def check(*words):
    """A step that lowers need not fit."""
    return cli("check", *words, "--ignore", "exceeds-memory", "--format", "json")


def findings(launch):
    return check(*shlex.split(launch)).json["findings"]


def codes(launch):
    return [f"{finding['severity']} {finding['code']}" for finding in findings(launch)]


def offers_of(result):
    if result.status == 2:
        return set(OFFER.findall(result.err))
    helps = [finding["help"] for finding in result.json["findings"]]
    return set(OFFER.findall("\n".join(helps)))


@pytest.mark.parametrize("record", LOWERED, ids=name_of)
def test_what_lowers_passes_with_the_activations_that_maxtext_has(record):
    result = check(*words_of(record))
    assert result.status == 0, result.out

    dump = shardctl.load(*words_of(record))
    placed = list(record["placed"])
    if dump.mesh.sizes.get("stage", 1) > 1:  # a layer's arrays gain a dimension for the stages
        placed += [[shape[1:], spec[1:]] for shape, spec in record["placed"]]
    for path, array in dump.activations.items():
        if path in ("batch", "logits"):  # the specs of an argument and of a product's result
            continue
        spec = [list(dump.mesh.splitting(axes)) for axes in array.spec]
        assert [list(array.shape), spec] in placed, path


@pytest.mark.parametrize("record", REFUSED, ids=name_of)
def test_what_is_refused_fails_and_its_fixes_pass(record):
    result = check(*words_of(record))
    assert result.status != 0
    for offer in offers_of(result):
        fixed = check(*words_of(record), *shlex.split(offer))
        assert fixed.status == 0, (offer, fixed.words)


# MaxText 0.2.7 refused each of these, which no random launch has.
@pytest.mark.parametrize("launch", PAIRS)
def test_settings_that_are_refused_together(launch):
    model, *settings = launch.split()
    words = [model, "-t", "v5p-256", "override_model_config=true"]
    assert check(*words).status == 0
    assert check(*words, *settings).status != 0


def test_all_faults_are_reported_at_once_with_one_fix_for_all():
    launch = "mixtral-8x7b -t v5p-64 max_target_length=3000 use_ring_of_experts=true dtype=bf16"
    found = findings(launch)
    assert {finding["code"] for finding in found} == {
        "attention-kernel",
        "experts",
        "refused-setting",
    }
    for finding in found:
        offer = OFFER.search(finding["help"])[1]
        assert findings(f"{launch} {offer}") == []


@pytest.mark.parametrize(
    "settings", ["max_target_length=3000", "sa_block_kv_compute=64", "per_device_batch_size=0.5"]
)
def test_a_gpu_is_not_held_to_the_conditions_of_the_tpu_kernel(settings):
    assert check("llama3.1-8b", "-t", "v5e-16", settings).status == 1
    assert check("llama3.1-8b", "-t", "16xH100", settings).status == 0


def test_an_older_maxtext_gets_a_warning_where_it_may_differ():
    launch = "llama3.1-8b -t v5e-16 max_target_length=3000 --maxtext 2026-01"
    (finding,) = findings(f"{launch} --ignore unverified")
    assert finding["severity"] == "warning"
    assert "may not" in finding["message"]
    assert "error indivisible" in codes(
        "llama3.1-8b -t v5e-16 per_device_batch_size=0.5 --maxtext 2026-01"
    )


def test_an_uneven_constraint_is_an_error_in_explicit_mode_only():
    launch = "llama3.1-8b -t v5e-16 attention=dot_product per_device_batch_size=0.75"
    assert codes(launch) == ["warning padded-activation"]
    assert codes(f"{launch} shard_mode=explicit") == ["error indivisible"]


def test_a_copied_activation_has_its_cost():
    launch = "llama3.1-8b -t v5e-16 per_device_batch_size=4 max_target_length=2048"
    (finding,) = findings(f"{launch} logical_axis_rules=[[activation_batch,[]]]")
    assert finding["code"] == "copied-activation"
    whole_stream = 64 * 2048 * 4096 * 2
    assert finding["bytes_per_device"] >= whole_stream * 15 // 16


@pytest.mark.parametrize(
    ("rule", "meant"),
    [("[activation_batch,[data,fdsp]]", "fsdp"), ("[activation_bacth,[fsdp]]", "activation_batch")],
)
def test_a_typo_in_an_activation_rule_is_named(rule, meant):
    found = findings(f"llama3.1-8b -t v5e-16 logical_axis_rules=[{rule}]")
    assert {finding["severity"] for finding in found} == {"warning"}
    assert any(meant in finding["help"] for finding in found)


def test_a_finding_points_at_what_the_user_changed():
    write("run.yml", "base_config: base.yml\nmodel_name: llama3.1-8b\nmax_target_length: 3000\n")
    (finding,) = findings("run.yml -t v5e-16")
    assert finding["at"] == [{"file": "run.yml", "line": 3}]
    for finding in findings("llama3.1-8b -t v5e-16 logical_axis_rules=[[embed_vocab,[]]]"):
        assert [origin["file"] for origin in finding["at"]] == ["command line"]


@pytest.mark.parametrize("record", REFUSED[:30] + LOWERED[:30], ids=name_of)
def test_plan_has_the_same_verdict(record):
    result = cli("plan", *words_of(record), "--format", "json")
    launches = result.status != 2 and not result.json["current"]["errors"]
    assert launches == (record["verdict"] == "lowers")
