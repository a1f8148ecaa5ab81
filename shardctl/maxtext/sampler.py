"""RL's sampler: vLLM, with a mesh and a copy of the weights of its own."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from shardctl.core.diagnostics import Diagnostic, Fix, distinct_origins
from shardctl.core.dump import Dump
from shardctl.core.mesh import FILL, divisors
from shardctl.core.topology import Topology
from shardctl.core.wording import nbytes, parse_dtype, plural, size
from shardctl.maxtext import jobs
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.settings import Settings

_KEYS = {axis: f"rollout_{axis}_parallelism" for axis in ("data", "tensor", "expert")}
_UTILIZATION = "hbm_utilization_vllm"
_EXPERT_TILE = 256  # MaxText's own model pads an expert's width to this, on each device


class _Mesh(NamedTuple):
    data: int
    tensor: int
    expert: int


class Sampler:
    def __init__(self, dump: Dump, settings: Settings, arch: Arch, job_topology: Topology) -> None:
        """`dump` is the trainer's, and `job_topology` has the devices of both."""
        assert dump.topology is not None
        self._settings = settings
        self._arch = arch
        self._weights = [array for array in dump.arrays.values() if array.is_parameter]
        self._memory = job_topology.chip.memory
        self._devices = jobs.sampler_devices(job_topology, settings)
        self._trainer_devices = dump.topology.devices
        self._all_devices = job_topology.devices
        self._is_shared = self._devices + self._trainer_devices > job_topology.devices
        self._trainer_bytes = (dump.bytes_per_device or 0) if self._is_shared else 0
        overrides = jobs.overrides_of(settings, "vllm_hf_overrides")
        self._is_maxtexts_model = "MaxTextForCausalLM" in str(overrides)
        self._written = _Mesh(*(settings.integer(key, least=FILL) for key in _KEYS.values()))
        if not settings.is_set(_KEYS["data"]) and not settings.is_overridden(_KEYS["tensor"]):
            self._written = self._written._replace(tensor=1)  # as in rl.yml, which a preset lacks

    def note(self) -> Diagnostic:
        share = f"has {self._trainer_devices:,} of the {plural(self._all_devices, 'device')}"
        if self._is_shared:
            share = "shares its devices with the sampler"
        message = f"RL's trainer {share}"
        if not self._refusal():
            weights = size(self._weight_bytes(self._filled()))
            message += f"; each of the sampler's {self._devices:,} holds {weights} of weights"
        return Diagnostic.note(message)

    def faults(self) -> Iterator[Diagnostic]:
        code = "refused-setting"
        message = self._refusal()
        if not message:
            code = "exceeds-memory"
            message = self._excess(self._filled())
        if not message:
            return
        fixes = tuple(self._fixes())[:1]
        advice = "" if fixes else "give the sampler more devices, or chips with more memory"
        origins = distinct_origins(*map(self._settings.origin, _KEYS.values()))
        yield Diagnostic(
            message, code=code, cause="sampler", fixes=fixes, origins=origins, help=advice
        )

    def _filled(self) -> _Mesh:
        rest = self._devices // math.prod(ways for ways in self._written if ways != FILL)
        return _Mesh(*(rest if ways == FILL else ways for ways in self._written))

    def _refusal(self) -> str:
        sizes = " × ".join(
            f"{key}={ways}" for key, ways in zip(_KEYS.values(), self._written, strict=True)
        )
        if self._written.count(FILL) > 1:
            return f"only one of the sampler's sizes can be -1: {sizes}"
        if 0 in self._written or not self._devices or math.prod(self._filled()) != self._devices:
            return f"{sizes} cannot make up the sampler's {plural(self._devices, 'device')}"
        heads = self._arch.attention.heads
        tensor = self._filled().tensor
        if heads % tensor:
            return f"{_KEYS['tensor']}={tensor} does not divide the {heads} query heads"
        return ""

    def _excess(self, mesh: _Mesh) -> str:
        weights = self._weight_bytes(mesh)
        utilization = self._settings.number(_UTILIZATION)
        budget = utilization * self._memory
        held = f"each of the sampler's devices holds {size(weights)} of weights"
        if self._trainer_bytes:
            held += f" beside the trainer's {size(self._trainer_bytes)}"
        if weights + self._trainer_bytes + self._cache_bytes(mesh) > budget:
            return (
                f"{held}, which leaves no room for a sequence in the {size(budget)} "
                f"that {_UTILIZATION}={utilization:g} gives vLLM"
            )

        # The cache has filled the budget by the time that new weights arrive.
        before = budget
        if self._settings.flag("free_kv_cache_during_weight_sync"):
            before = weights + self._trainer_bytes
        if before + weights > self._memory:
            return (
                f"{held}, and with the copy that a weight sync makes it needs "
                f"{size(before + weights)} of the {size(self._memory)} usable"
            )
        return ""

    def _fixes(self) -> Iterator[Fix]:
        """The meshes that fit, with as many replicas as possible first."""
        for devices in divisors(self._devices):
            for expert in divisors(math.gcd(devices, self._arch.experts.number)):
                mesh = _Mesh(self._devices // devices, devices // expert, expert)
                if self._arch.attention.heads % mesh.tensor or self._excess(mesh):
                    continue
                wanted = mesh._replace(data=FILL)
                changes = zip(_KEYS.values(), wanted, self._written, strict=True)
                yield Fix({key: str(new) for key, new, old in changes if new != old})

    def _weight_bytes(self, mesh: _Mesh) -> int:
        dtype = "bfloat16"  # vLLM's own models follow the Hugging Face config
        if self._is_maxtexts_model:
            dtype = parse_dtype(self._settings.text("rollout_weight_dtype") or self._arch.dtype)
        return nbytes(sum(self._shards(mesh)), dtype)

    def _shards(self, mesh: _Mesh) -> Iterator[int]:
        """The values of each weight on one device. Heads that are too few are repeated."""
        for array in self._weights:
            values = 1
            for index, length in enumerate(array.shape or ()):
                name = array.name_of(index)
                if name == "exp":
                    length = math.ceil(length / mesh.expert)
                elif name == "mlp_moe" and self._is_maxtexts_model:
                    length = math.ceil(length / mesh.tensor / _EXPERT_TILE) * _EXPERT_TILE
                elif name.endswith("heads") and self._is_maxtexts_model:
                    length = math.ceil(length / (mesh.tensor * mesh.expert))
                elif name.endswith("heads") or name in ("mlp", "mlp_moe", "vocab", "gdn_head"):
                    length = math.ceil(length / mesh.tensor)
                values *= length
            yield values

    def _cache_bytes(self, mesh: _Mesh) -> int:
        """For one sequence of the full length."""
        arch = self._arch
        tokens = self._settings.integer("max_target_length")
        tokens += self._settings.integer("kv_cache_buffer")
        width = 2 * math.ceil(arch.attention.kv_heads / mesh.tensor) * arch.attention.head_dim
        if arch.latent:
            width = arch.latent.kv_rank + arch.latent.rope_dim
        return nbytes(tokens * arch.layers * width, "bfloat16")
