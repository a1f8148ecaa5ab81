"""What the answers about every kind of step have in common."""

from typing import Any

import jax

from . import compat
from .backends import Target
from .protocol import JaxRelease, Replication, StepAnswer


def empty(target: Target) -> StepAnswer:
    """For a step of which nothing is known yet."""
    release = JaxRelease(
        version=jax.__version__,
        check_keyword=compat.CHECK_KEYWORD,
        sums_gradients=compat.SUMS_GRADIENTS,
        misplaces_lines=compat.MISPLACES_LINES,
    )
    return StepAnswer(
        jax=release,
        backend=target.backend,
        fallback_reason=target.fallback_reason,
        lacks_compiler=target.lacks_compiler,
        mesh=None,
        inputs=[],
        outputs=[],
        state=[],
        named_values=[],
        replication=Replication(faults=[], averages_gradients=False),
        rejection=None,
        refusals=[],
        stand_ins=[],
        donates=False,
        compilation=None,
    )


def donates(lowered: Any) -> bool:
    return any(argument.donated for argument in jax.tree_util.tree_leaves(lowered.args_info))
