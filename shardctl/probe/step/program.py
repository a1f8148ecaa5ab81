"""Lowers any step as the one jitted function that it amounts to.

It may be a `jax.jit`, a wrapper around one (a partial, Equinox's `filter_jit`, Haliax's
`named_jit`, a pmap), or a plain function. What it closes over becomes an argument.
"""

import contextlib
from typing import Any

import jax

from ..jax_patches import jaxprs, shardings
from ..protocol import ArrayEntry
from ..state import step_arrays
from ..state.step_arrays import Traced

_LEAST_CLOSED_OVER = 2**20  # in values; a smaller array stays a constant of the program


class Program:
    def __init__(
        self,
        step: Any,
        traced: Traced,
        is_resharded: bool,
        is_rewritten: bool,
        to_donate: list[int],
    ) -> None:
        """If it `is_resharded`, the shardings that its `jax.jit` states no longer hold."""
        self._is_rewritten = is_rewritten
        self._to_donate = to_donate
        self._is_resharded = is_resharded
        self._step = step
        self._traced = traced
        self._outer = traced.program
        calls = jaxprs.jit_calls(self._outer.jaxpr)
        # A pmap or a wrapper may do a little more, before and after its one call.
        self._call: Any = max(calls, key=lambda call: len(call.invars), default=None)
        self._is_one_call = len(self._outer.jaxpr.eqns) == 1 and self._call is not None
        constants = list(self._outer.consts)
        if self._is_one_call:
            constants += jaxprs.param(self._call, "jaxpr").consts
        large = (each for each in constants if getattr(each, "size", 0) >= _LEAST_CLOSED_OVER)
        self._closed_over = list({id(each): each for each in large}.values())

    def closed_over_entries(self) -> list[ArrayEntry]:
        entries = []
        for index, array in enumerate(self._closed_over):
            path = ("closure", str(index))
            entries.append(step_arrays.describe_leaf(path, array, shardings.placed_sharding(array)))
        return entries

    def donated(self) -> list[int]:
        """The indexes of the inputs that a jitted function of the step takes over."""
        variables = set()
        for call in jaxprs.jit_calls(self._outer.jaxpr):
            flags = jaxprs.param(call, "donated_invars")
            variables |= {id(atom) for atom, flag in zip(call.invars, flags, strict=True) if flag}
        inputs = self._outer.jaxpr.invars
        own = [index for index, variable in enumerate(inputs) if id(variable) in variables]
        return sorted({*own, *self._to_donate})

    def lower(self, paths: list[str]) -> Any:
        """`paths` are those of the inputs, by which the compiler then names them."""
        inputs = step_arrays.placed_inputs(self._traced)
        mesh = None if step_arrays.is_pmap(self._step) else self._traced.mesh
        with step_arrays.mesh_context(mesh):
            if self._is_plain_jit():  # which may have compiler options and layouts of its own
                arguments = step_arrays.replace_arrays(self._traced.arguments, inputs)
                # `lower` rebuilds a state from things that are no arrays, and a jitted function
                # that was pickled has none. Any other error comes again below.
                with contextlib.suppress(Exception):
                    return self._step.lower(*arguments)
            return self._lower_wrapped(paths, inputs)

    def _is_plain_jit(self) -> bool:
        is_as_written = not (self._closed_over or self._is_resharded or self._is_rewritten)
        return is_as_written and isinstance(self._step, type(jax.jit(abs)))

    def _lower_wrapped(self, paths: list[str], inputs: list[Any]) -> Any:
        paths = [f"{index} {path}" for index, path in enumerate(paths)]  # two may be alike
        donated = {paths[index]: inputs[index] for index in self.donated()}
        kept = {path: each for path, each in zip(paths, inputs, strict=True) if path not in donated}

        def step(donated: dict[str, Any], kept: dict[str, Any], closure: list[Any]) -> Any:
            values = {**donated, **kept}
            return self._evaluate([values[path] for path in paths], closure)

        closure = list(map(self._abstract_constant, self._closed_over))
        jitted = jax.jit(step, donate_argnums=0, keep_unused=True, **self._out_shardings())
        return jitted.lower(donated, kept, closure)

    def _abstract_constant(self, array: Any) -> Any:
        mesh = self._traced.mesh
        replicated = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
        sharding = shardings.to_named(shardings.placed_sharding(array) or replicated, mesh)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    def _evaluate(self, inputs: list[Any], closure: list[Any]) -> list[Any]:
        arguments = dict(zip(map(id, self._closed_over), closure, strict=True))

        def constants(closed: Any) -> list[Any]:
            return [arguments.get(id(each), each) for each in closed.consts]

        outer = self._outer.jaxpr
        if not self._is_one_call:
            return list(jax.core.eval_jaxpr(outer, constants(self._outer), *inputs))

        variables = [*outer.constvars, *outer.invars]
        values = dict(zip(variables, [*constants(self._outer), *inputs], strict=True))

        def value(atom: Any) -> Any:
            return atom.val if jaxprs.is_literal(atom) else values[atom]

        inner = jaxprs.param(self._call, "jaxpr")
        results = jax.core.eval_jaxpr(inner.jaxpr, constants(inner), *map(value, self._call.invars))
        values.update(zip(self._call.outvars, results, strict=True))
        return list(map(value, outer.outvars))

    def _out_shardings(self) -> dict[str, Any]:
        if self._is_resharded:
            return {}
        if not self._is_one_call:  # then they stay in force, as constraints inside it
            return {}
        stated = jaxprs.param(self._call, "out_shardings")
        by_variable = dict(zip(map(id, self._call.outvars), stated, strict=True))
        found = [shardings.named(by_variable.get(id(atom))) for atom in self._outer.jaxpr.outvars]
        return {
            "out_shardings": [own and shardings.to_named(own, self._traced.mesh) for own in found]
        }
