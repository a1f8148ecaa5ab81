"""MaxText's remat policies, and the settings that ask for one."""

from collections.abc import Mapping, Sequence

from shardctl.core.workload import Options, Policy
from shardctl.maxtext.keys import REMAT_PLACES, REMAT_POLICIES, REMAT_TENSORS
from shardctl.maxtext.settings import Settings

LAYER_INPUT = "decoder_layer_input"
CUSTOM = "custom"

_NOTHING: frozenset[str] = frozenset()
_INPUT = frozenset({LAYER_INPUT})
_SEPARATE_QKV = frozenset({"query_proj", "key_proj", "value_proj"})
_QKV = _SEPARATE_QKV | {"qkv_proj"}
_ATTENTION = _QKV | {"out_proj"}
_MATMULS = _ATTENTION | {"mlpwi", "mlpwi_0", "mlpwi_1", "mlpwo"}
_KEPT = {
    "full": _NOTHING,
    "save_out_proj": frozenset({"out_proj"}),
    "save_qkv_proj": _QKV,
    "save_dot_except_mlp": _ATTENTION,
    "save_dot_except_mlpwi": _ATTENTION | {"mlpwo"},
    "save_dot_with_context_except_mlp": _ATTENTION | {"context"},
    "minimal": _MATMULS,
    "minimal_with_quantization": _MATMULS,
    "minimal_with_context": _MATMULS | {"context"},
    "minimal_flash": _MATMULS | {"context"},
    "minimal_with_context_and_quantization": _MATMULS | {"context"},
}
_OFFLOADED = {"qkv_proj_offloaded": _SEPARATE_QKV, "minimal_offloaded": _MATMULS}


def _named(name: str) -> Policy:
    return Policy(name, _KEPT.get(name, _NOTHING), _OFFLOADED.get(name, _NOTHING))


def configured(settings: Settings) -> Policy:
    if not settings.text("remat_policy"):
        return Policy("none", recomputes=False)
    name = settings.choice("remat_policy", REMAT_POLICIES)
    if name != CUSTOM:
        return _named(name)
    places = {key: settings.choice(key, REMAT_PLACES) for key in REMAT_TENSORS}
    return Policy(
        CUSTOM,
        kept=frozenset(key for key, place in places.items() if place == "device"),
        offloaded=frozenset(key for key, place in places.items() if place == "offload"),
    )


def candidate_policies(can_offload: bool) -> dict[Policy, str]:
    policies = {
        _named("full"): "recompute all",
        _named("save_qkv_proj"): "keep qkv",
        _named("save_dot_with_context_except_mlp"): "keep attention",
        _named("minimal_with_context"): "keep matmuls",
    }
    if can_offload:
        policies[Policy(CUSTOM, offloaded=_INPUT)] = "offload inputs"
        policies[Policy(CUSTOM, offloaded=_INPUT | _SEPARATE_QKV)] = "offload inputs+qkv"
    return policies


def sparing(policy: Policy, names: Sequence[str], can_offload: bool) -> list[Policy]:
    """Policies like this one that do not keep the tensor of these names on the device."""
    if not policy.recomputes:
        return [_named("minimal_with_context")]
    kept = policy.kept.difference(names)
    if LAYER_INPUT not in names:
        return [Policy(CUSTOM, kept | (_INPUT - policy.offloaded), policy.offloaded)]
    if can_offload:
        return [Policy(CUSTOM, kept, policy.offloaded | _INPUT)]
    return []


def settings_for(options: Options, given: Options, settings: Settings) -> Mapping[str, str]:
    changes = {}
    if options.batch != given.batch:
        changes["per_device_batch_size"] = f"{options.batch:.12g}"
    if options.accumulation != given.accumulation:
        changes["gradient_accumulation_steps"] = str(options.accumulation)
    if options.policy.name != given.policy.name:
        changes["remat_policy"] = options.policy.name
    if options.policy.name == CUSTOM:
        for key in REMAT_TENSORS:
            place = _place(options.policy, key)
            if place != settings.text(key):
                changes[key] = place
    if options.tiles != given.tiles:
        changes["num_vocab_tiling"] = str(options.tiles)
    return changes


def _place(policy: Policy, key: str) -> str:
    if key in policy.offloaded:
        return "offload"
    if key in policy.kept or key == LAYER_INPUT:  # nothing could recompute a layer's input
        return "device"
    return "remat"
