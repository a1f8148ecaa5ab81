"""`plan` over several topologies."""

import shlex

import pytest
from conftest import EXAMPLES, cli

import shardctl

LLAMA = ["llama3.1-70b", "max_target_length=8192"]
THREE = ["-t", "v5p-256", "-t", "v6e-256", "-t", "128xH100", "--global-batch", "1024"]
SMALL = ["qwen3-8b", "max_target_length=4096", "--global-batch", "256"]


def compared(*words):
    return cli("plan", *words, "--format", "json").json


def by_name(*words):
    return {row["name"]: row for row in compared(*words)["topologies"]}


def test_the_report(snapshot):
    prices = ["--price", "v5p=4.20", "--price", "Trillium=$2.70", "--price", "h100=3"]
    result = cli("plan", *LLAMA, *THREE, "--tokens", "1T", *prices)
    assert (result.status, result.out) == (0, snapshot)


def test_each_launch_passes_check_and_has_the_figures_of_its_own_plan():
    rows = by_name(*LLAMA, *THREE, "--tokens", "1T", "--price", "v5p=4")
    for name, row in rows.items():
        launch = [*LLAMA, "-t", name, *shlex.split(row["arguments"])]
        assert cli("check", *launch).status == 0
        speed = compared(*launch)["current"]["tokens_per_second"]
        assert row["tokens_per_second"] == pytest.approx(speed, rel=1e-4)
        assert row["step_seconds"] * speed == pytest.approx(1024 * 8192, rel=1e-4)
        assert row["days"] * 86_400 * speed == pytest.approx(1e12, rel=1e-4)
        assert row["days_range"][0] < row["days"] < row["days_range"][1]
    assert rows["v5p-256"]["cost"] == pytest.approx(
        rows["v5p-256"]["days"] * 24 * 128 * 4, rel=1e-4
    )
    assert rows["v6e-256"]["cost"] is None


def test_an_ironwood_chip_is_two_devices_and_has_one_price():
    (row,) = by_name(*SMALL, "-t", "tpu7x-16", "--tokens", "1B", "--price", "tpu7x=9").values()
    assert row["cost"] == pytest.approx(row["days"] * 24 * 8 * 9, rel=1e-4)


def test_what_the_error_cannot_tell_apart_is_not_ranked():
    near = cli("plan", *SMALL, "-t", "v5p-32", "-t", "v6e-16")
    assert "their ranges overlap" in near.words
    assert compared(*SMALL, "-t", "v5p-32", "-t", "v5p-64")["fastest"] == ["v5p-64"]


def test_a_chip_with_no_runs_borrows_and_has_a_wider_range():
    words = [*SMALL, "-t", "8xB200", "-t", "8xH100"]
    assert "the B200 borrows the H100's efficiencies" in cli("plan", *words).words
    rows = by_name(*words)
    assert rows["8xB200"]["time_error"] > rows["8xH100"]["time_error"]


def test_a_chips_name_means_its_sizes():
    result = compared(*SMALL, "-t", "v6e", "--tokens", "100B", "--days", "7")
    (chip,) = result["chips"]
    rows = result["topologies"]
    assert [row["chips"] for row in rows] == sorted(row["chips"] for row in rows)
    assert not rows[0]["fits"]
    assert rows[-1]["slices"] > 1
    fitting = [row for row in rows if row["fits"]]
    assert chip["smallest"] == fitting[0]["name"]
    assert chip["smallest_within_days"] == next(row["name"] for row in fitting if row["days"] <= 7)

    least = min(row["chip_hours"] for row in fitting)
    paying = [row["name"] for row in fitting if row["chip_hours"] <= least / 0.8]
    assert chip["largest_that_pays"] == paying[-1] != rows[-1]["name"]


def test_a_size_between_two_powers_of_two_is_found():
    words = ["qwen3-8b", "max_target_length=4096", "per_device_batch_size=2", "--tokens", "1T"]
    days = by_name(*words, "-t", "3xv6e-256")["3xv6e-256"]["days"]
    (chip,) = compared(*words, "-t", "v6e", "--days", days * 1.01)["chips"]
    assert chip["smallest_within_days"] == "3xv6e-256"


def test_a_launch_file_keeps_its_global_batch_and_loses_its_mesh():
    launch = [EXAMPLES / "jobset.yaml", "ici_fsdp_parallelism=64"]
    for targets in ("-t v5p-32 -t 16xH100", "-t v5p-32 -t v5p-64 --slices 4", "-t v4"):
        result = compared(*launch, *targets.split())
        assert result["global_batch"] == 2 * 64 * 2
        for row in [row for row in result["topologies"] if row["fits"]][:2]:
            again = compared(*launch, "-t", row["name"], *shlex.split(row["arguments"]))["current"]
            assert again["fits"]
            assert again["step_seconds"] == pytest.approx(row["step_seconds"], rel=1e-4)


def test_a_launch_for_several_nodes_can_go_on_one_slice():
    written = ["qwen3-8b", "hardware=gpu", "dcn_data_parallelism=2"]
    row = by_name(*written, "-t", "v5p-32", "-t", "16xH100")["v5p-32"]
    assert "hardware=tpu" in row["arguments"]
    assert cli("check", *written, "-t", "v5p-32", *shlex.split(row["arguments"])).status == 0


def test_a_fix_for_one_chip_stays_with_it():
    words = [*SMALL, "attention=cudnn_flash_te", "max_segments_per_seq=32"]
    rows = by_name(*words, "-t", "v5p-32", "-t", "8xH100")
    assert "attention=" in rows["v5p-32"]["arguments"]
    assert "attention=" not in rows["8xH100"]["arguments"]


def test_the_api_keeps_a_launch_files_global_batch():
    dump = shardctl.load(EXAMPLES / "jobset.yaml")
    assert shardctl.plan(dump, topologies=["v5p-64", "v6e-32"]).as_dict()["global_batch"] == 256
    assert shardctl.plan(dump, tokens="1B").topologies[0]["name"] == "2xv6e-64"


def test_a_refused_setting_is_cleared_and_said():
    result = cli(
        "plan", "qwen3-4b", "-t", "v5p-8", "-t", "v6e-8", "--job", "sft", "lora.enable_lora=1"
    )
    assert "LoRA needs a lora.lora_rank above 0; going on with lora.lora_rank=16" in result.words
    assert result.out.count("lora.lora_rank=16") == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("llama3.1-405b -t v5e-8 -t v5e-16", "No topology has a launch that fits"),
        (
            "qwen3-8b -t v5p-8 per_device_batch_size=512 --tokens 1T",
            "As configured it does not fit",
        ),
        ("qwen3-8b -t v5p-8 --tokens 1T --days 1", "No topology finishes within 1 day"),
        ("gemma3-4b -t v5p-8 -t v5p-16 use_multimodal=true", "cannot vouch for 2 launches"),
    ],
)
def test_exit_1_is_for_no_answer(words, message):
    result = cli("plan", *words.split())
    assert (result.status, message in result.words) == (1, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--tokens 1,5T", "cannot read '1,5T'"),
        ("--tokens 0", "cannot read '0'"),
        ("--days 3", "--days needs the length of the run"),
        ("--tokens 1T --days nan", "--days cannot be nan"),
        ("--tokens 1T --price v5p=4,20", "cannot read 'v5p=4,20' as a price"),
        ("--tokens 1T --price v6e=3", "--price names the v6e"),
        ("--tokens 1T --price v5p=3 --price v5p=4", "two prices"),
        ("-t v5p --slices 2", "--slices does not apply"),
        ("-t v5e --mesh fsdp=8", "give one axis the size -1"),
        ("-t v5e-8 --device-memory 90GiB", "several kinds of chip"),
        ("-t v5p-16 --ignore bogus", "no check 'bogus'"),
        ("--tokens 1B ici_fsdp_parallelism=7", "multiplies to 7"),
        ("-t v5p-16 --serve", "needs a train step"),
        ("-t v5p-16 --compile", "confirms one launch"),
        ("-t v5p-16 per_device_batch_siz=1", "per_device_batch_size"),
    ],
)
def test_bad_input(words, message):
    result = cli("plan", "qwen3-8b", "-t", "v5p-8", *words.split())
    assert (result.status, message in result.words) == (2, True), result.words


@pytest.mark.parametrize("tokens", ["300B", "0.3t", "3e11", "300,000,000,000", "300 b", 3e11])
def test_the_python_api_takes_the_same(tokens):
    dump = shardctl.load("qwen3-8b", "max_target_length=4096", topology="v5e-16", slices=2)
    asked = {"topologies": ["v5p-32", "8xH100"], "global_batch": 256, "prices": {"v5p": 4.2}}
    result = shardctl.plan(dump, tokens=tokens, **asked)
    typed = [*SMALL, "-t", "v5p-32", "-t", "8xH100", "--tokens", "300B", "--price", "v5p=4.2"]
    assert result.fits
    assert result.as_dict() == compared(*typed)


@pytest.mark.recent_jax
def test_your_own_step():
    step = EXAMPLES.parent / "fixtures/step-peaks/models.py"
    rows = by_name(
        f"{step}:lora", "-t", "v5e-8", "-t", "8xH100", "--tokens", "1B", "--mesh", "data=-1"
    )
    assert rows["8xH100"]["days"] < rows["v5e-8"]["days"]
    row = rows["8xH100"]
    assert row["tokens_per_second"] * row["step_seconds"] == pytest.approx(16 * 1024, rel=1e-4)
