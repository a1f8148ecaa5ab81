import json
from pathlib import Path

import pytest
from conftest import cli, write

import shardctl

BASE = """\
model_name: default
decoder_block: llama2
base_emb_dim: 64
learning_rate: 1e-5
mesh_axes: [data, fsdp, tensor]
logical_axis_rules: [
  [embed_attn, fsdp],
  [vocab_fsdp, fsdp],
  [embed, [fsdp]],
  [mlp, tensor],
]
"""
WO = "params/decoder/layers/mlp/wo/kernel"


@pytest.fixture(autouse=True)
def configs():
    write("configs/base.yml", BASE)
    write(
        "configs/models/llama3-8b.yml", "base_emb_dim: 128\nlogical_axis_rules: [[embed, tensor]]"
    )
    write("configs/team/run.yml", "base_config: base.yml\nbase_emb_dim: 256\nbase_mlp_dim: 512")
    write(
        "configs/custom_mesh_and_rule/flat.yml",
        "mesh_axes: [fsdp]\nlogical_axis_rules: [[mlp, fsdp]]",
    )


def load(*words, config="configs/base.yml", **options):
    return shardctl.load(config, *words, topology="v5e-16", **options)


def rules(dump):
    return [(rule.name, *rule.axes) for rule in dump.layout.rules]


def test_precedence():
    child = "configs/team/run.yml"
    assert load(config=child).arrays[WO].shape == (512, 16, 256)
    assert load("model_name=llama3-8b", config=child).arrays[WO].shape == (512, 16, 128)
    overridden = load(
        "model_name=llama3-8b", "override_model_config=true", "base_emb_dim=1", "base_emb_dim=32"
    )
    assert overridden.arrays[WO].shape[2] == 32


def test_a_later_layers_rules_go_last_and_keep_their_line():
    dump = load("model_name=llama3-8b")
    assert rules(dump)[-2:] == [("mlp", "tensor"), ("embed", "tensor")]
    *_, from_the_base, from_the_model = dump.layout.rules
    assert str(from_the_base.origin) == "configs/base.yml:10"
    assert str(from_the_model.origin) == "configs/models/llama3-8b.yml:2"

    overridden = load("logical_axis_rules=[[mlp,[data]]]", "override_logical_axis_rules=true")
    assert rules(overridden) == [("mlp", "data")]
    assert rules(load("custom_mesh_and_rule=flat")) == [("mlp", "fsdp")]


def test_a_child_of_base_yml_needs_no_checkout():
    write(
        "mine.yml",
        "base_config: base.yml\n"
        "model_name: qwen3-4b\n"
        "compile_topology: v5e-16\n"
        "base_mlp_dim: ${head_dim}",
    )
    built_in = shardctl.load("qwen3-4b", topology="v5e-16")
    assert shardctl.diff(shardctl.load("mine.yml"), built_in) == []


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("model_name=llama3-8b base_emb_dim=1", "override_model_config=true"),
        ("ici_tensor_paralelism=2", "did you mean ici_tensor_parallelism"),
        ("lora.enable_lor=true", "lora.enable_lora"),
        ("model_name=llama3.1-7b", "llama3.1-70b"),
        ("base_emb_dim=wide", "must be a whole number"),
        ("scan_layers=maybe", "true or false"),
        ("global_parameter_scale=3", "power of two"),
        ("dcn_tensor_parallelism=2", "DCN parallelism"),
        ("shard_optimizer_over_data=true", "ZeRO-1"),
        ("ici_pipeline_parallelism=3", "pipeline stages"),
        ("base_num_decoder_layers=99999999", "limit is 10,000"),
        ("steps", "not KEY=VALUE"),
    ],
)
def test_mistakes_are_refused(words, said):
    result = cli("dump", "configs/base.yml", "-t", "v5e-16", *words.split())
    assert result.status == 2
    assert result.out == ""
    assert said in result.err


@pytest.mark.parametrize(
    "word",
    [
        "use_audio=true",
        "quantization=te_mxfp8",
        "weight_dtype=float8_e4m3fn",
        "decoder_block=of_a_fork",
        "model_name=kimi-k3",
    ],
)
def test_what_is_not_modelled_names_the_key_and_live(word):
    result = cli("dump", "default", "-t", "v5e-16", word)
    assert result.status == 2
    assert word.partition("=")[0] in result.err
    assert "--live" in result.err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("custom_mesh_and_rule=flat logical_axis_rules=[[embed,[]]]", "throws away"),
        ("override_logical_axis_rules=true", "everything is replicated"),
        (
            "model_name=llama3-8b override_model_config=true logical_axis_rules=[[mlp,[]]]",
            "drops the model's rules",
        ),
        ("ici_expert_parallelism=2", "ignores ici_expert_parallelism"),
        ("ici_parallelism=[1,4,4]", "ignores ici_parallelism"),
        ("emb_dim=8", "set base_emb_dim"),
        ("attention_bias=true", "ignores attention_bias"),
        ("inhomogeneous_layer_cycle_interval=2", "builds 8 of 16 layers"),
        ("logical_axis_rules=[[mlp,[tensr]]]", "drops it in silence"),
        ("model_name=qwen3.5-35b-fp8", "default model"),
        ("opt_type=adam_pax mu_dtype=bfloat16", "ignores mu_dtype"),
    ],
)
def test_maxtexts_surprises_get_its_answer_and_a_warning(words, said):
    result = cli("dump", "configs/base.yml", "-t", "v5e-16", *words.split())
    assert result.status == 0
    assert said in result.err


def test_a_config_value_that_the_model_beats_is_pointed_out():
    (note,) = load("model_name=llama3-8b", config="configs/team/run.yml").notes
    assert str(note.at) == "configs/team/run.yml:2"
    assert "has no effect" in note.message


def test_a_forks_own_key_is_a_warning_and_can_be_set():
    write("configs/fork.yml", "base_config: base.yml\nour_knob: 1")
    (note,) = load("our_knob=2", "model_name=llama3-8b", config="configs/fork.yml").notes
    assert "our_knob" in note.message
    assert note.at.line == 2


def test_environment_variables(monkeypatch):
    monkeypatch.setenv("M_BASE_EMB_DIM", "32")
    dump = load()
    assert dump.arrays[WO].shape[2] == 32
    assert "M_BASE_EMB_DIM=32" in dump.notes[0].message
    assert shardctl.load("default", topology="v5e-16").arrays[WO].shape[2] == 32
    for words in (["base_emb_dim=32"], ["model_name=llama3-8b"]):
        with pytest.raises(shardctl.ShardctlError, match="M_BASE_EMB_DIM"):
            load(*words)


@pytest.mark.parametrize(
    ("version", "experts", "router", "table"),
    [
        ("2026-01", ("embed_no_exp", "mlp"), "embed", "embed"),
        ("2026-03", ("embed_no_exp_moe", "mlp"), "embed_moe", "embed"),
        ("0.2.4", ("embed_moe", "mlp_moe"), "embed_moe", "embed_vocab"),
        ("0.2.7", ("embed_moe", "mlp_moe"), "embed_router", "embed_vocab"),
    ],
)
def test_each_date_has_its_own_names(version, experts, router, table):
    arrays = shardctl.load("deepseek2-16b", topology="v5e-16", maxtext=version).arrays
    block = "params/decoder/moe_layers/DeepSeekMoeBlock_0/MoeBlock_0"
    assert arrays[f"{block}/wi_0"].logical[2:] == experts
    assert arrays[f"{block}/gate/kernel"].logical[0] == router
    assert arrays["params/token_embedder/embedding"].logical[1] == table


def test_the_date_is_the_root_configs_and_never_a_childs():
    query = "params/decoder/layers/self_attention/query/kernel"
    write("configs/stale.yml", "base_config: base.yml\nlogical_axis_rules: [[embed, fsdp]]")
    assert load(config="configs/stale.yml").arrays[query].logical[0] == "embed_attn"

    old_base = BASE.replace("embed_attn", "q_lora_up_proj").replace("vocab_fsdp", "norm")
    old = load(config=write("old/base.yml", old_base))
    assert old.arrays[query].logical[0] == "embed"
    assert "before 2026-03-24" in old.notes[0].message


def test_maxtexts_own_files_are_written_and_read_back():
    result = cli("dump", "configs/base.yml", "-t", "v5e-16", "--format", "maxtext", "-o", "golden")
    assert result.status == 0
    named = json.loads(Path("golden/named_shardings.json").read_text())
    first, second, *_, last = named
    assert first == ".step"
    assert second == ".params/['params']/['decoder']/['decoder_norm']/['scale']"
    assert last == ".opt_state/[2]/.count"
    moment = ".opt_state/[0]/.mu/['params']/['decoder']/['layers']/['mlp']/['wo']/['kernel']"
    assert named[moment] == {
        "mesh": {
            "axis_names": ["data", "fsdp", "tensor"],
            "shape": {"data": 1, "fsdp": 16, "tensor": 1},
        },
        "partition_spec": ["tensor", None, "fsdp"],
        "shape": [7168, 16, 64],
    }
    assert shardctl.diff(shardctl.load("golden"), load()) == []
    assert "--rules" in cli("show", "golden", "-t", "v5e-16").err
    again = shardctl.load(
        "golden", topology="v5e-16", mesh="fsdp=4,tensor=4", rules="configs/base.yml"
    )
    assert again.arrays[WO].shard_shape == (1792, 16, 16)


@pytest.mark.parametrize(("streams", "status"), [(0, 0), (1, 0), (4, 2)])
def test_hyper_connections_are_off_at_zero_and_one(streams, status):
    write("configs/base.yml", f"{BASE}mhc_expansion_rate: {streams}\n")
    assert cli("dump", "configs/base.yml", "-t", "v5e-16").status == status


@pytest.mark.parametrize("between", [" ", ",", "\n", "\u00a0"])
def test_a_setting_inside_anothers_value_is_named(between):
    (note,) = load(f"run_name=x{between}ici_tensor_parallelism=4", "model_name=llama3-8b").notes
    expected = "ici_tensor_parallelism has no effect: it is inside the value of run_name"
    assert note.message == expected


def test_a_number_may_be_in_quotes():
    write("run.yml", 'base_config: base.yml\nper_device_batch_size: "2.0"')
    assert "2 × 2,048 tokens" in cli("plan", "run.yml", "-t", "v5e-16").out


@pytest.mark.parametrize(
    "target",
    ["-t 64xH100", "-t 8xH100 --slices 8", "compile_topology=a3 compile_topology_num_slices=8"],
)
def test_with_one_slice_the_ici_sizes_span_all_gpu_nodes(target):
    words = ["llama3.1-70b", "num_slices=1", "hardware=gpu", *target.split()]
    dump = cli("dump", *words).json
    assert dump["mesh"]["fsdp"] == 64
    assert dump["across_slices"] == {"fsdp": 8}
    assert cli("check", *words, "--ignore", "slow-axis").status == 0


def test_with_one_slice_a_fix_is_spelt_in_ici_sizes():
    words = ["llama3.1-70b", "-t", "64xH100", "num_slices=1", "per_device_batch_size=1"]
    best = cli("plan", *words, "--format", "json").json["candidates"][0]
    assert "dcn_" not in best["arguments"]
    assert cli("dump", *words, *best["arguments"].split()).json["mesh"] == best["mesh"]


def test_a_number_of_slices_that_the_hardware_does_not_have():
    assert "64×H100 is 8 nodes" in cli("check", "default", "-t", "64xH100", "num_slices=2").err


@pytest.mark.parametrize(("kind", "status"), [("fp8_gpu", 2), ("fp8_nanoo", 2), ("fp8_full", 0)])
def test_qwix_adds_scales_for_gpus(kind, status):
    words = [f"quantization={kind}", "use_qwix_quantization=true"]
    assert cli("dump", "default", "-t", "v5e-16", *words).status == status


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("-t v6e-256 --slices 2 ici_tensor_parallelism=4", 0),
        ("-t v6e-256 --slices 2 ici_tensor_parallelism=8", 2),
        ("-t v6e-256 ici_tensor_parallelism=4 allow_split_physical_axes=true", 0),
        ("-t v6e-256 ici_tensor_parallelism=4", 1),
        ("-t v5p-512 --slices 2 ici_tensor_parallelism=4", 2),
        ("-t v6e-256 --slices 2 ici_tensor_parallelism=4 custom_mesh=ring", 2),
    ],
)
def test_a_custom_mesh(words, status):
    assert cli("check", "default", "custom_mesh=hybrid_ring_64x4", *words.split()).status == status


def test_a_dump_remembers_its_custom_mesh():
    words = ["-t", "2xv6e-256", "ici_tensor_parallelism=4", "custom_mesh=hybrid_ring_64x4"]
    cli("dump", "default", *words, "-o", "a.json")
    assert cli("check", "a.json").status == 0


@pytest.mark.parametrize("mask", ["('mlp','norm')", "\"['mlp', 'norm']\"", "(mlp|norm)"])
def test_a_mask_is_read_as_maxtext_reads_it(mask):
    listed = load("trainable_parameters_mask=[mlp,norm]")
    assert load(f"trainable_parameters_mask={mask}").parameters == listed.parameters


@pytest.mark.parametrize("word", ["attention_type=global", "kv_lora_rank=0", "v_head_dim=0"])
def test_latent_attention_has_maxtexts_conditions(word):
    result = cli("check", "deepseek2-16b", "-t", "v5p-64", "override_model_config=true", word)
    assert result.status == 2
    assert word.partition("=")[0] in result.err


def test_a_stand_alone_config_with_all_the_rules_is_dated():
    current = shardctl.load("default", topology="v5e-16").layout.rules
    newer = ("embed_attn", "embed_router", "vocab_fsdp")
    older = [[rule.name, rule.axes] for rule in current if rule.name not in newer]
    write("rl.yml", f"weight_dtype: bfloat16\nlogical_axis_rules: {json.dumps(older)}")
    result = cli("check", "rl.yml", "model_name=llama3.1-8b", "-t", "v5p-64", "--format", "json")
    (finding,) = result.json["findings"]
    assert finding["code"] == "unverified"
    assert "from before release 0.2.5" in finding["message"]


@pytest.mark.parametrize("version", ["2024-06", "2025-06-30", "2026-02-39", "2027-01"])
def test_a_date_that_is_not_modelled_is_refused(version):
    with pytest.raises(shardctl.ShardctlError, match="not modelled"):
        load(maxtext=version)


def test_reordered_axes_are_refused_where_sizes_went_by_position():
    assert load(maxtext="2025-10").mesh.sizes["fsdp"] == 16
    with pytest.raises(shardctl.ShardctlError, match="by position"):
        load("mesh_axes=[fsdp,data,tensor]", maxtext="2025-10")


SEVERAL_PROBLEMS = [
    "llama3.1-8b",
    "no_such_key=1",
    "scan_layers=perhaps",
    "fused_mlp=often",
    "ici_tensor_parallelism=3",
    "fused_qkv=true",
    "share_kv_projections=true",
]


@pytest.mark.parametrize(
    "problem",
    [
        "unknown key no_such_key",
        "scan_layers must be true or false",
        "fused_mlp must be true or false",
        "needs a multiple of 3",
        "refuses share_kv_projections together with fused_qkv",
    ],
)
def test_one_run_names_every_problem(problem):
    result = cli("show", *SEVERAL_PROBLEMS, "-t", "v5e-16")
    assert result.status == 2
    assert result.words.count(problem) == 1


@pytest.mark.parametrize("format", ["text", "markdown", "github"])
def test_verify_names_every_problem_of_a_case(format):
    model = " ".join(SEVERAL_PROBLEMS)
    write("shardctl.toml", f'[[matrix]]\nmodels = ["{model}"]\ntopologies = ["v5e-16"]')
    result = cli("verify", "--format", format)
    assert "perhaps" in result.words
    assert "needs a multiple of 3" in result.words


def test_a_bad_size_brings_no_problems_of_its_own_making():
    sizes = ["base_num_query_heads=many", "base_num_kv_heads=64", "override_model_config=true"]
    result = cli("show", "llama3.1-8b", "-t", "v5e-16", *sizes)
    assert result.err.count("error:") == 1


def test_a_preset_guards_every_key_of_its_file():
    result = cli("show", "llama3.1-8b", "-t", "v5e-16", "rope_max_timescale=1")
    assert result.status == 2
    assert "add override_model_config=true" in result.err
