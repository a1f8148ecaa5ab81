import itertools
import json
import math
from types import SimpleNamespace

import pytest
from conftest import FIXTURES, cli
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import mesh_utils

from shardctl import ShardctlError
from shardctl.core.chips import CHIPS, MACHINES
from shardctl.core.mesh import MeshPlan, divisors, parse_sizes, unplaceable_axis
from shardctl.core.topology import parse_topology, slices_of
from shardctl.core.wording import parse_size, size


def test_every_name_of_maxtext_has_its_devices_and_shape():
    recorded = json.loads((FIXTURES / "topologies.json").read_text())
    for name, facts in recorded.items():
        topology = parse_topology(name)
        assert topology.devices == facts["devices"], name
        if facts["shape"] is None:
            assert topology.shape == (), name
        else:
            assert "x".join(str(side) for side in topology.shape) == facts["shape"], name


# The plain name of one slice, the number of slices, and the ways to spell that.
SPELLINGS = [
    (
        "v5e-16",
        1,
        [
            "V5E-16",
            "v5litepod-16",
            "v5litepod-4x4",
            "tpu-v5litepod-16",
            "v5e:4x4",
            "tpu-v5e-16",
            "TPU v5 lite-16",
            "v5e 16",
            " v5e_16 ",
        ],
    ),
    ("v5p-8", 1, ["v5:2x2x1", "v5p:2x2x1", "v5p-2x2x1", "tpu-v5p-8", "ct5p-hightpu-4t:2x2x1"]),
    ("v6e-16", 1, ["trillium-16", "v6e-4x4", "v6e-16-1", "v6e:4×4"]),
    ("v3-32", 1, ["v3:4x4"]),
    ("v4-640", 1, ["v4-4x4x20"]),
    (
        "tpu7x-128",
        1,
        ["tpu7x:4x4x4", "7x-128", "tpu-7x-128", "v7x-128", "Ironwood-128", "TPU7x-128"],
    ),
    ("v5e-256", 4, ["tpu-v5litepod-256-4", "4xv5e-256", "4 × v5e-256"]),
    (
        "8xH100",
        1,
        [
            "8×H100",
            "8 x h100",
            "H100x8",
            "H100:8",
            "a3",
            "h100-80gb-8",
            "h100-mega-80gb-8",
            "a3-megagpu-8g",
            "p5.48xlarge",
        ],
    ),
    ("8xH100", 32, ["256xH100", "gpu-p5.48xlarge-256", "32xa3", "gpu-a3-highgpu-8g-256"]),
    ("8xH200", 1, ["h200-141gb-8", "a3-ultragpu-8g", "p5en.48xlarge"]),
    ("8xA100-80GB", 1, ["A100-80GB:8", "a100-80gb-8", "p4de.24xlarge"]),
    ("a2-megagpu-16g", 1, ["a2-megagpu-16g"]),
    ("4xL4", 1, ["l4-4", "g2-standard-48"]),
    ("72xGB200", 1, ["GB200-NVL72", "72xGB200"]),
    ("64xGB200", 2, ["128xGB200"]),
    ("8xMI300X", 1, ["8xMI300X", "MI300X:8", "mi300xx8", "8 x MI300X"]),
]


@pytest.mark.parametrize(("name", "slices", "spellings"), SPELLINGS)
def test_spellings(name, slices, spellings):
    for spelling in spellings:
        topology = parse_topology(spelling)
        assert topology.name == name, spelling
        assert topology.slices == slices, spelling


def test_every_name_that_we_write_reads_back():
    topologies = [parse_topology(machine) for machine in MACHINES]
    for chip in CHIPS.values():
        topologies.extend(slices_of(chip))
    for topology in topologies:
        again = parse_topology(topology.name)
        assert again.chip.name == topology.chip.name, topology.name
        assert again.devices == topology.devices, topology.name
        assert again.shape == topology.shape, topology.name
        assert again.slices == 1, topology.name


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("v5e-24", "v5e-16, v5e-32"),
        ("v5p-12", "v5p-8, v5p-16"),
        ("v5e-512", "--slices 2"),
        ("v5e:2x6", "v5e-16"),
        ("8xA100", "8xA100-40GB or 8xA100-80GB"),
        ("12xH100", "8xH100 or 16xH100"),
        ("8xH10", "8xH100"),
        ("v5f-16", "v5e-16"),
        ("Trillium", "v6e-8"),
    ],
)
def test_a_wrong_name_gets_the_nearest_right_ones(name, advice):
    result = cli("dump", "default", "-t", name)
    assert result.status == 2
    assert advice in result.err


def test_the_outer_axes_cross_slices():
    mesh = MeshPlan(parse_sizes("data=2,fsdp=-1,tensor=4")).on(parse_topology("64xH100"))
    assert mesh.sizes == {"data": 2, "fsdp": 8, "tensor": 4}
    assert mesh.across_slices == {"data": 2, "fsdp": 4}


@pytest.mark.parametrize(
    ("sizes", "said"),
    [
        ("a=-1,b=-1", "only one axis"),
        ("a=3,b=-1", "multiple of 3"),
        ("a=4", "multiplies to 4"),
        ("a=0", "cannot have size"),
        ("a=4,a=4", "twice"),
    ],
)
def test_a_mesh_that_does_not_add_up(sizes, said):
    with pytest.raises(ShardctlError, match=said):
        MeshPlan(parse_sizes(sizes)).on(parse_topology("v5e-16"))


def test_sizes():
    assert parse_size("80GiB") == 80 * 2**30
    assert parse_size("80 g") == 80 * 2**30
    assert parse_size("80GB") == 80 * 10**9
    assert parse_size("1.5MiB") == 1572864
    assert size(0) == "0 B"
    assert size(999) == "999 B"
    assert size(1536) == "1.50 KiB"
    assert size(2**30 - 1) == "1.00 GiB"


DEVICE_KINDS = {
    "v3": "TPU v3",
    "v4": "TPU v4",
    "v5e": "TPU v5 lite",
    "v5p": "TPU v5p",
    "v6e": "TPU v6 lite",
    "tpu7x": "TPU7x",
}


def small_slices():
    found = []
    for name in DEVICE_KINDS:
        found += [topology for topology in slices_of(CHIPS[name]) if topology.devices <= 768]
    return found


SLICES = small_slices()


@st.composite
def meshes(draw):
    topology = draw(st.sampled_from(SLICES))
    sizes = []
    rest = topology.devices
    for _ in range(3):
        sizes.append(draw(st.sampled_from(divisors(rest))))
        rest //= sizes[-1]
    return topology, draw(st.permutations([*sizes, rest]))


def stand_in_devices(topology):
    """Objects with all that `create_device_mesh` reads of a TPU device."""
    sides = topology.shape
    if len(sides) == 2:
        sides = (*sides, 1)
    devices = []
    for coordinates in itertools.product(*[range(side) for side in sides]):
        for core in range(topology.chip.devices_per_chip):
            device = SimpleNamespace(
                id=len(devices),
                platform="tpu",
                device_kind=DEVICE_KINDS[topology.chip.name],
                coords=coordinates,
                core_on_chip=core,
            )
            devices.append(device)
    return devices


@pytest.mark.recent_jax
@given(st.lists(meshes(), min_size=4, max_size=4))
def test_placement_agrees_with_jax(cases):
    for topology, sizes in cases:
        predicted = unplaceable_axis(topology, sizes)
        try:
            placed = mesh_utils.create_device_mesh(sizes, stand_in_devices(topology))
        except NotImplementedError as error:
            assert f"logical_axis_index {predicted} " in str(error)
        else:
            assert math.prod(placed.shape) == topology.devices
            assert predicted is None


def test_a_p6e_rack_shares_its_network_among_its_gpus():
    assert parse_topology("p6e-gb200.36xlarge").chip.network == 28_800 / 8 / 72


@pytest.mark.parametrize(
    ("name", "devices"),
    [("8xB300", 8), ("4xGH200", 4), ("8xL40S", 8), ("4xRTX4090", 4), ("a3-edgegpu-8g", 8)],
)
def test_cards_beside_the_usual_ones(name, devices):
    assert cli("dump", "qwen3-0.6b", "-t", name).json["topology"]["devices"] == devices


def test_a_second_topology_does_not_replace_the_first():
    result = cli("show", "llama3.1-8b", "-t", "v5e-16", "-t", "v5p-16")
    assert result.status == 2
    assert "more than once: v5e-16 and v5p-16" in result.words
