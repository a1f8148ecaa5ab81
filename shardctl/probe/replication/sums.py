"""Follows sums over devices, to find those that add up values which are equal already."""

from collections.abc import Collection
from typing import Any

from ..protocol import SummedBy
from . import equations, primitives
from .equations import Scope
from .values import Cause, Fault, FaultLog, Value, join


class Sums:
    def __init__(self, log: FaultLog) -> None:
        self.averages_gradients = False  # the program itself reduces gradients over the devices
        self.settled = False  # every sum has been seen once; until then none is blamed
        self._log = log
        self._needed: set[object] = set()  # the sums that at some time add differing values

    def after_sum(self, equation: Any, index: int, operand: Value, scope: Scope) -> Value:
        """The result for one operand of a psum, or of the sum within a psum_scatter."""
        value = join([operand])
        if equation.params.get("axis_index_groups"):  # the groups still differ from each other
            return value

        axes = equations.axes_of(equation, scope)
        summed = dict(value.summed)
        for axis in axes:
            this_sum = (scope.calls, id(equation), index, axis)
            if axis in value.varies:
                self._needed.add(this_sum)
                summed[axis] = _summed_by(equation, value, axis, scope)
                if summed[axis] == "autodiff" and equations.is_of_each_example(
                    equation, index, scope
                ):
                    value = value._replace(of_examples={**value.of_examples, axis: equation})
                if value.gradient and not scope.backward:
                    self.averages_gradients = True
            elif self.settled and this_sum not in self._needed:
                fault = _fault_of_needless_sum(equation, index, value, axis, scope)
                if fault is not None:
                    value = self._log.blame(value, fault)
                    if fault.kind == "summed twice":
                        summed[axis] = "user"

        if not scope.backward and equations.written_as(equation, "pmean"):
            value = self._deflated(value, axes)
        return value.alike_over(axes)._replace(summed=summed)

    def used_apart(self, value: Value, axes: Collection[str]) -> Value:
        """Gradients of single examples may be mixed only if they are then added up anyway."""
        for axis, equation in value.of_examples.items():
            if axis in axes:
                value = self._log.blame(value, Fault("mixed", equation, axis, gradient=True))
        return value

    def after_scaling(
        self, equation: Any, operands: list[Value], result: Value, scope: Scope
    ) -> Value:
        """A gradient times a number: each device's own weight for it, or one that undoes a sum."""
        if self.settled:
            left, right = operands
            left_atom, right_atom = equation.invars
            if not right_atom.aval.shape:
                result = self._weighted(equation, result, gradient=left, weight=right)
            if not left_atom.aval.shape:
                result = self._weighted(equation, result, gradient=right, weight=left)

        if self._inflations(result):
            result = self._deflated(result, _axes_divided_out(equation, scope))
        return result

    def _weighted(self, equation: Any, result: Value, gradient: Value, weight: Value) -> Value:
        """A weight of each device's own comes too late for a gradient that autodiff has summed."""
        for axis, cause in weight.varies.items():
            if gradient.summed.get(axis) == "autodiff" and cause.kind == "input":
                late_weight = Cause("weight", summed_by="autodiff")
                fault = Fault("summed twice", equation, axis, cause=late_weight, gradient=True)
                result = self._log.blame(result, fault)
        return result

    def _inflations(self, value: Value) -> list[int]:
        return [number for number in value.faults if self._log.faults[number].kind == "inflated"]

    def _deflated(self, value: Value, axes: Collection[str]) -> Value:
        """A division by the size of these axes makes up for an inflation along them."""
        inflations = self._inflations(value)
        undone = {number for number in inflations if self._log.faults[number].axis in axes}
        return value._replace(faults=value.faults - undone)


def _summed_by(equation: Any, value: Value, axis: str, scope: Scope) -> SummedBy:
    if not scope.backward or equation.primitive.name != primitives.CHECKED_SUM:
        return "user"
    if equations.written_as(equation, "psum", "pmean"):
        return "user"
    if axis in value.of_a_mean:
        return "autodiff of a mean"
    return "autodiff"


def _fault_of_needless_sum(
    equation: Any, index: int, value: Value, axis: str, scope: Scope
) -> Fault | None:
    """What is wrong, if anything, with a sum of values that are equal along the axis."""
    if scope.backward:
        # The transpose of a psum is a psum, which multiplies equal cotangents. JAX makes up for
        # that only where it differentiates the whole shard_map.
        if equation.primitive.name in primitives.SELF_TRANSPOSING_SUMS and not scope.transposed:
            return Fault("inflated", equation, axis, gradient=True)
        return None

    if axis not in value.summed:
        return None
    summed_by = value.summed[axis]
    if not equations.is_mean(equation, index, scope):
        cause = Cause("sum", summed_by=summed_by)
    elif summed_by == "autodiff":
        cause = Cause("mean", summed_by=summed_by)
    else:
        # A mean of equal values changes nothing, so is wrong only if it was meant to undo a sum.
        return None
    return Fault("summed twice", equation, axis, cause=cause, gradient=value.gradient)


def _axes_divided_out(equation: Any, scope: Scope) -> list[str]:
    """The axes whose size the equation divides by: all of them together, or each on its own."""
    axes = list(scope.sizes)
    if equations.divides_by(equation, scope.devices(axes), scope):
        return axes
    return [axis for axis in axes if equations.divides_by(equation, scope.sizes[axis], scope)]
