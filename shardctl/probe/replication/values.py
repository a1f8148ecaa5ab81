"""What is known of a value inside shard_map: along which mesh axes it may differ, and why."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..protocol import FaultKind, SummedBy


class Cause(NamedTuple):
    """See `protocol.CauseEntry`."""

    kind: str
    equation: Any = None
    input_name: str = ""
    summed_by: SummedBy | None = None


class Fault(NamedTuple):
    """Something to report. See `protocol.FaultEntry`."""

    kind: FaultKind
    equation: Any
    axis: str = ""
    cause: Cause | None = None
    gradient: bool = False


class Value(NamedTuple):
    varies: Mapping[str, Cause] = {}  # the axes along which it may differ between devices
    summed: Mapping[str, SummedBy] = {}  # the axes that it has been summed over
    of_a_mean: frozenset[str] = frozenset()  # a cotangent that came back through a psum over these
    of_examples: Mapping[str, Any] = {}  # the sum that mixed each device's per-example gradients
    gradient: bool = False
    faults: frozenset[int] = frozenset()  # their numbers in the log
    name: str = ""  # of an input that it is computed from
    made_by: Any = None  # the equation

    def facts(self) -> object:
        """What must stop changing for a loop's carry to be settled."""
        return set(self.varies), set(self.summed), self.of_a_mean, self.gradient, self.faults

    def varying_over(self, axes: Iterable[str], cause: Cause) -> "Value":
        """An axis along which it differs already keeps its earlier cause."""
        varies = dict.fromkeys(axes, cause)
        varies.update(self.varies)
        return self._replace(varies=varies, summed=_still_sums(self.summed, varies))

    def alike_over(self, axes: Iterable[str]) -> "Value":
        alike = set(axes)
        varies = {axis: cause for axis, cause in self.varies.items() if axis not in alike}
        return self._replace(varies=varies)


def _still_sums(summed: Mapping[str, SummedBy], varies: Mapping[str, Cause]) -> dict[str, SummedBy]:
    """Once a value differs along an axis again, it is right to sum it again."""
    return {axis: summed_by for axis, summed_by in summed.items() if axis not in varies}


def join(values: Sequence[Value]) -> Value:
    """What is known of a result that is computed from these. The first has the say on causes."""
    varies: dict[str, Cause] = {}
    summed: dict[str, SummedBy] = {}
    of_a_mean: frozenset[str] = frozenset()
    of_examples: dict[str, Any] = {}
    faults: frozenset[int] = frozenset()
    gradient = False
    name = ""
    for value in reversed(values):
        varies.update(value.varies)
        summed.update(value.summed)
        of_a_mean |= value.of_a_mean
        of_examples.update(value.of_examples)
        faults |= value.faults
        gradient |= value.gradient
        if value.name:
            name = value.name
    return Value(
        varies=varies,
        summed=_still_sums(summed, varies),
        of_a_mean=of_a_mean,
        of_examples=of_examples,
        gradient=gradient,
        faults=faults,
        name=name,
    )


class FaultLog:
    """Numbers the faults. Values carry the numbers, which is how a fault's outputs are found."""

    def __init__(self) -> None:
        self.faults: list[Fault] = []
        self._numbers: dict[object, int] = {}

    def blame(self, value: Value, fault: Fault) -> Value:
        """The value, carrying this fault. One that is met again keeps its number."""
        cause_kind = fault.cause.kind if fault.cause else None
        identity = (fault.kind, fault.axis, id(fault.equation), cause_kind, fault.gradient)
        if identity not in self._numbers:
            self._numbers[identity] = len(self.faults)
            self.faults.append(fault)
        return value._replace(faults=value.faults | {self._numbers[identity]})
