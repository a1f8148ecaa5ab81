"""`--optimizer module:NAME`."""

from collections.abc import Iterable, Sequence

from shardctl.core.arrays import OPT_STATE, PARAMS, Array, owners
from shardctl.core.diagnostics import ShardctlError
from shardctl.core.optimizers import following
from shardctl.core.request import Request
from shardctl.probe.protocol import OPTIMIZER, ArrayEntry, OptimizerQuestion, Parameter
from shardctl.sources.live import answers, child


def optimizer_state(request: Request, params: Sequence[Array]) -> list[Array]:
    """The state of `--optimizer` for these parameters, with paths relative to `opt_state`."""
    assert request.optimizer is not None
    question = OptimizerQuestion(
        optimizer=request.optimizer, params=[_parameter(param) for param in params]
    )
    answer = child.ask(request, OPTIMIZER, question)
    return laid_out(answer["arrays"], params)


def _parameter(param: Array) -> Parameter:
    if param.shape is None or param.dtype is None:
        raise ShardctlError(
            "an optimizer needs the parameters' shapes and dtypes, and this source lacks them"
        )
    return Parameter(
        path=param.path.removeprefix(PARAMS), shape=list(param.shape), dtype=param.dtype
    )


def laid_out(entries: Iterable[ArrayEntry], params: Sequence[Array]) -> list[Array]:
    """The slots that the probe found, each like its parameter."""
    param_at = {param.path: param for param in params}
    slots = [answers.array(entry) for entry in entries]
    full_paths = [OPT_STATE + slot.path for slot in slots]
    owner_of = owners([*param_at, *full_paths])

    state = []
    for slot, path in zip(slots, full_paths, strict=True):
        if path in owner_of:
            slot = following(slot, param_at[owner_of[path]])
        state.append(slot)
    return state
