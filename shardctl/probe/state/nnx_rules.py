"""NNX's way from a variable's axis names to mesh axes, which is not Linen's.

The last rule for a name wins, and a name with no rule is taken for a mesh axis.
"""

import contextlib
import functools
import traceback
from collections.abc import Sequence
from typing import Any

from .. import compat, imports
from ..protocol import Place, RuleEntry, Spec

Rules = dict[str, list[str]]

_LINEN = "flax.linen.spmd"
_MODULE = "flax.core.spmd"


class _Seen:
    unruled: list[Place] = []  # noqa: RUF012
    given: Rules | None = None  # by --rules, in place of the model's
    contexts: dict[frozenset[str], Any] = {}  # noqa: RUF012 - the rules in force, by a variable's names


def watch(given: Sequence[RuleEntry] | None) -> None:
    """Records the rules of each variable that NNX places as it is made, and applies given ones."""
    if given is not None:
        _Seen.given = {rule["name"]: rule["axes"] for rule in given}
    imports.once_imported(_MODULE, _replace_shard_value)
    imports.once_imported(_LINEN, _replace_constraint)


def unruled_constraints() -> list[Place]:
    """Where Linen's `with_logical_constraint` has run with no rules, and so has done nothing."""
    return list(_Seen.unruled)


def _replace_constraint(spmd: Any) -> None:
    original = spmd.with_logical_constraint

    @functools.wraps(original)
    def with_logical_constraint(
        x: Any, logical_axis_resources: Any, rules: Any = None, *others: Any, **options: Any
    ) -> Any:
        names = logical_axis_resources
        if _Seen.given is not None:
            rules = [(name, tuple(axes) or None) for name, axes in _Seen.given.items()]
        if not rules and not spmd.get_logical_axis_rules() and names is not None:
            caller, _ = traceback.extract_stack(limit=2)
            place = Place(file=caller.filename, line=caller.lineno)
            if place not in _Seen.unruled:
                _Seen.unruled.append(place)
        return original(x, names, rules, *others, **options)

    spmd.with_logical_constraint = with_logical_constraint


def rules_for(names: Spec, own: Any) -> Rules:
    if _Seen.given is not None:
        return _Seen.given
    context = _Seen.contexts.get(_key(names), ())
    return {str(name): compat.axis_names(axes) for name, axes in [*context, *(own or ())]}


def resolve(names: Spec, rules: Rules) -> Spec:
    """Maps logical names to mesh axes. A dimension with several names stays as it is."""
    return [rules.get(entry[0], entry) if len(entry) == 1 else entry for entry in names]


def _key(names: Spec) -> frozenset[str]:
    """A key for a variable's names that stays the same when nnx.vmap adds an unnamed dimension."""
    return frozenset(name for entry in names for name in entry)


def _replace_shard_value(spmd: Any) -> None:
    original = getattr(spmd, "shard_value", None)
    if original is None:
        return

    def shard_value(value: Any, names: Any, own_rules: Any, mesh: Any) -> Any:
        if not names or not hasattr(names, "__iter__"):  # it is a whole sharding
            return original(value, names, own_rules, mesh)
        context = spmd.get_logical_axis_rules()
        _Seen.contexts[_key(compat.spec_entries(names))] = context
        if _Seen.given is None:
            spmd.composite_rules(context, own_rules)  # it raises where the two disagree
        else:
            context = ()
            own_rules = [(name, tuple(axes) or None) for name, axes in _Seen.given.items()]

        # With no mesh in force, or a spec that `check` will find fault with, it stays unplaced.
        with contextlib.suppress(Exception), spmd.logical_axis_rules(context):
            return original(value, names, own_rules, mesh)
        return value

    spmd.shard_value = shard_value
