"""Refuses `--activations` for a source that has none."""

from shardctl.core.errors import ShardctlError
from shardctl.core.framework import Launch
from shardctl.core.request import Request

_SOURCES = (
    "only these have activations: a MaxText 0.2.7 preset or config, a Hugging Face config, "
    "or a dump of one that is not moved to another mesh or topology"
)


def require_activations(launch: Launch, request: Request) -> None:
    if launch.dump.activations is None:
        message = f"there are no activations to show: {_reason(launch, request)}"
        raise ShardctlError(message, help=_SOURCES)


def _reason(launch: Launch, request: Request) -> str:
    if request.live:
        return "--live builds only the train state"
    if launch.has_another_kind_of_step:
        return "only those of a train step are modelled, and not those of serving or RL"
    if launch.framework.has_train_step:
        return "those of an older MaxText are not known"
    is_from_a_dump = any(is_dump for _, is_dump in launch.dump.inputs)
    is_given_a_target = request.topology or request.slices or request.mesh
    if is_from_a_dump and is_given_a_target:
        return "the dump records none for this mesh and topology"
    if is_from_a_dump:
        return "the dump records none"
    return "this source describes only the train state"
