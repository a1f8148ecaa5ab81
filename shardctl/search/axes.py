"""What a mesh axis is for, as far as its name tells."""

_DATA_AXES = {
    "data", "dp", "ddp", "batch", "replica", "replicas", "replica_dcn", "diloco", "dcn", "slice",
    "slices",
}  # fmt: skip
_STAGE_AXES = {"stage", "stages", "pipeline", "pp"}
_TENSOR_AXES = {"tensor", "model", "tp", "mp", "mdl", "autoregressive"}


def is_data_axis(axis: str) -> bool:
    return axis.lower() in _DATA_AXES


def holds_copies(axis: str) -> bool:
    """Whether weights are meant to be repeated along this axis."""
    name = axis.lower()
    return name in _DATA_AXES or name in _STAGE_AXES or name.startswith(("data_", "batch_"))


def is_tensor_axis(axis: str) -> bool:
    name = axis.lower()
    return name in _TENSOR_AXES or name.startswith(("tensor_", "model_"))
