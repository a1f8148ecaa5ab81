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
UNEVEN = r"does not divide|cannot be split"
UNFILLED_SLICE = r"needs a multiple of \d+, but one"
# For each line at which MaxText has raised, what shardctl must say.
REASONS = {
    "attention_op.py:900": "ring attention cannot run a model",
    "attention_op.py:2468": r"(does not divide the|needs a multiple of) \d+ sequences",
    "attention_op.py:2665": "flash attention's (inputs do not line up|sa_block_q)",
    "attention_op.py:2980": UNEVEN,
    "attention_op.py:3301": "cannot pack sequences",
    "attention_op.py:3324": "cannot slide a window",
    "attention_op.py:3452": "only with a max_segments_per_seq",
    "attention_op.py:3529": "cudnn_flash_jax cannot have (dtype|heads)",
    "attentions.py:538": r"kv_heads \(\d+\) cannot be split",
    "attentions.py:732": "sequences of the fused query",
    "max_utils.py:556": UNFILLED_SLICE,
    "maxtext_utils.py:2411": "JAX cannot place",
    "moe.py:6680": "sequences of the experts",
    "pyconfig.py:152": "which the model sets too",
    "record_launches.py:traced_step": UNEVEN,  # JAX, of the step's arguments
    "sharding.py:876": "of the weights are not split over every axis",
    "train.py:195": "sequences of the residual stream",
    "types.py:3804": "the ramp-up starts at",
    "types.py:3810": "the ramp-up cannot go",
    "types.py:6919": "usp attention",
    "types.py:7698": "tp-as-ep needs tensor parallelism",
    "types.py:7724": "use_ring_of_experts needs expert parallelism",
    "types.py:8317": "do not make up",
    "types.py:8378": "microbatches",
    "types.py:8948": "gpt_oss block cannot drop tokens",
    "types.py:9132": "explicit mode has no context parallelism",
    "types.py:9149": "vocabulary tiles|a whole number of tokens",
    "types.py:9286": "ulysses attention needs attention=flash",
    "types.py:9296": "context_parallel_load_balance=false",
    "types.py:9316": r"does not divide the \d+ tokens",
    "types.py:9360": "only with a max_segments_per_seq",
    "types.py:9380": "llama4 block cannot drop tokens",
    "types.py:9412": "linear attention cannot balance its load",
    "types.py:9743": "cannot be cut into 3 chunks",
}
# MaxText 0.2.7 refused each of these, which no random launch has.
PAIRS = {
    "llama4-17b-16e num_experts_per_tok=2": "to one expert only",
    "llama4-17b-128e interleave_moe_layer_step=5": "does not divide 48 layers",
    "llama2-7b ici_pipeline_parallelism=4 pipeline_fsdp_ag_per_repeat=true quantization=int8": (
        "pipeline_fsdp_ag_per_repeat cannot have quantization"
    ),
    "llama2-7b attention_type=chunk": "needs a chunk_attn_window_size",
    "llama2-7b attention_type=local_sliding": "needs a sliding_window_size",
    "llama2-7b attention_type=block_diffusion": "cannot pack",
    "llama2-7b quantization=int4": "needs Qwix",
    "gemma3-4b sliding_window_size=0": "need a sliding_window_size above 0",
    "llama2-7b remat_policy=custom context=ofload": "must be remat, device or offload",
    "qwen3-next-80b-a3b gdn_num_key_heads=12": "cannot be grouped over 12 key heads",
    "deepseek3-671b use_batch_split_schedule=true quantization=int8": "cannot have quantization",
    "mixtral-8x7b te_moe_block=true": "is for GPUs",
    "qwen3-30b-a3b quantization=int8": "need whole tiles, and wi_tile_fwd_mlp_dim",
    "mixtral-8x7b quantization=int8 wo_tile_fwd_embed_dim=768": "wo_tile_fwd_embed_dim=768 does",
}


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


def errors_of(result):
    if result.status == 2:
        return " ".join(result.err.split())
    errors = [each for each in result.json["findings"] if each["severity"] == "error"]
    return "\n".join(each["message"] for each in errors)


def assert_fails_as_maxtext_does(record, result):
    assert result.status != 0
    reason = REASONS[record["raised_at"]]
    if record["error"] == "ValidationError":  # MaxText looks at the mesh later, and shardctl first
        reason += f"|{UNFILLED_SLICE}"
    assert re.search(reason, errors_of(result)), errors_of(result)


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
    assert_fails_as_maxtext_does(record, result)
    for offer in offers_of(result):
        fixed = check(*words_of(record), *shlex.split(offer))
        assert fixed.status == 0, (offer, fixed.words)


@pytest.mark.parametrize("launch", PAIRS)
def test_settings_that_are_refused_together(launch):
    model, *settings = launch.split()
    words = [model, "-t", "v5p-256", "override_model_config=true"]
    assert check(*words).status == 0
    result = check(*words, *settings)
    assert result.status != 0
    assert PAIRS[launch] in errors_of(result)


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
