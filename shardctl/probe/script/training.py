"""A script's dry run, from its import of JAX to the analysis of its step."""

import os
import re
import sys
import threading
from typing import Any, NoReturn

import numpy as np

from .. import compat, dataflow, errors, jax_patches, serve
from ..errors import ProbeError
from ..jax_patches import ahead_of_time, dry_run, fake_devices, jaxprs, lowering, values
from ..protocol import LIBRARIES, Called, OtherCall, ScriptQuestion, StepAnswer, Trial
from ..state import nnx_rules, step_arrays, user_function
from ..state.watcher import Seen, Watcher
from ..step import analysis, answers, backends, report_stage
from . import inputs

_VARIABLES = ("XLA_", "LIBTPU_INIT_ARGS")
_THIS_MACHINE = (None, "localhost", "127.0.0.1", "::1")
_WANTS_WEIGHTS = r"load_parameters_path|[Tt]okenizer|hf_access_token|[Dd]ataset"
_MOST_OTHERS = 4  # each takes as long to compile as the step


class Run:
    def __init__(self, question: ScriptQuestion, scratch: str, variables: dict[str, str]) -> None:
        """`variables` are those that the script was started with."""
        fake_devices.restrict_to_cpu()
        self._question = question
        self._scratch = scratch
        self._variables = variables
        compiling = question["compiling"]
        self._target = backends.Target(mesh=None, backend=None)
        if compiling["depth"] != "lowered":
            self._target = backends.choose(compiling)
        topology = user_function.prepare(compiling["hardware"], None, self._target.devices)
        assert topology is not None
        self._topology = topology
        jax_patches.self_test(jax_patches.COMPILING, jax_patches.REPLICATION)
        lowering.stand_in_for_accelerator([])

        self._watcher = Watcher(question["code"]["step"], self._stop, inputs.describe, _give_up)
        self._watcher.install(is_strict=True)
        self._undo_ahead_of_time = ahead_of_time.install(self._watcher.on_compile)
        if question["framework"] and not question["has_network"]:
            sys.addaudithook(_end_at_network)
        report_stage("running the script")

    def call_function(self) -> None:
        code = self._question["code"]
        function = user_function.find(code)
        if user_function.is_function(function):
            mesh = self._question["mesh"]
            user_function.call(function, code, mesh and self._given_mesh(mesh))

    def _given_mesh(self, sizes: dict[str, int]) -> Any:
        grid = np.array(self._topology.devices).reshape(list(sizes.values()))
        return compat.make_mesh(grid, sizes, self._question["code"]["explicit"])

    def after_end(self) -> StepAnswer:
        step = self._watcher.best_so_far()
        if step is None:
            raise self._watcher.no_step_error()
        self._stop(step)

    def after_crash(self, error: BaseException) -> StepAnswer:
        """A crash after the first update may well come from a value that was made up."""
        if isinstance(error, SystemExit) and error.__context__ is not None:
            error = error.__context__  # Hydra and MaxText print an error, and then exit
        answer = answers.empty(self._target._replace(fallback_reason=""))
        crash = errors.describe_crash(error, errors.user_frames(error))
        if errors.is_uneven_shard_map(error):
            answer["uneven"] = crash
            return answer
        if errors.is_sharding_type_error(error) or errors.is_refused_placement(error):
            answer["refusals"].append(crash)
            return answer
        step = self._watcher.best_so_far()
        if step is not None and self._watcher.has_updated(step):
            self._stop(step)
        framework = self._question["framework"]
        if framework is None or isinstance(error, ProbeError | errors.Unsupported):
            raise error
        return self._stopped_short(error, framework)

    def _stopped_short(self, error: BaseException, framework: str) -> StepAnswer:
        answer = answers.empty(self._target._replace(fallback_reason=""))
        answer["dry_run"] = user_function.describe_dry_run()
        crash = errors.describe_crash(error, errors.framework_frames(error, framework))
        lacks_input = crash["needs_network"] or re.search(_WANTS_WEIGHTS, crash["message"])
        if errors.is_refusal(error, framework) and not lacks_input:
            answer["refusals"] += answers.describe_refusals(error, framework)
        else:
            answer["stopped"] = crash
        return answer

    def _stop(self, step: Seen) -> NoReturn:
        with values.LOCK:  # the script's other threads get no further
            serve.conclude(lambda: self._answer(step))

    def _answer(self, step: Seen) -> StepAnswer:
        set_up = user_function.describe_dry_run()
        dry_run.watch(None)
        self._undo_ahead_of_time()
        values.drop_stubbed_executables()
        jaxprs.skip_frames_of(LIBRARIES)
        report_stage("tracing")
        answer = self._analyse(step, self._question["trial"], self._scratch)
        answer["dry_run"] = set_up
        answer["stand_ins"] += self._topology.stand_ins
        answer["unruled_constraints"] = nnx_rules.unruled_constraints()
        for name, value in os.environ.items():
            if name.startswith(_VARIABLES) and value != self._variables.get(name):
                answer["variables"][name] = value

        called = answer["called"]
        assert called is not None
        called["lacks_update"] = step.is_only_a_gradient and not self._watcher.has_updated(step)
        for number, other in enumerate(self._others(step) if answer["compilation"] else ()):
            folder = os.path.join(self._scratch, f"other-{number}")
            os.mkdir(folder)
            found = self._analyse(other, None, folder)
            called["others"].append(OtherCall(answer=found, is_update=other.updates(step)))
        return answer

    def _others(self, step: Seen) -> list[Seen]:
        """Those that use the gradient, and any other that might need more than a device has."""
        bounds: dict[tuple[int, int], Seen] = {}
        for other in self._watcher.seen.values():
            jaxpr = jaxprs.open_jaxpr(other.params["jaxpr"])
            arguments = sum(map(jaxprs.nbytes, jaxpr.invars))
            # An initialiser's random bits are fused away, which only the vendor's compiler shows.
            is_initialiser = sum(map(jaxprs.nbytes, jaxpr.outvars)) > 16 * arguments
            if other is step or not other.calls or is_initialiser or inputs.is_on_host(other):
                continue
            bound = other.beside + arguments + dataflow.most_alive(jaxpr)
            if other.updates(step) or bound > self._question["limit"]:
                bounds[bound, len(bounds)] = other
        return [bounds[key] for key in sorted(bounds, reverse=True)[:_MOST_OTHERS]]

    def _analyse(self, seen: Seen, trial: Trial | None, scratch: str) -> StepAnswer:
        mesh = inputs.mesh_of(seen, self._topology.devices[0])

        def call(*arguments: Any) -> Any:
            return inputs.name_outputs(seen, jaxprs.bind_jit(arguments, seen.params))

        traced = step_arrays.trace(call, inputs.on_mesh(seen, mesh), mesh)
        options = dict(seen.params.get("compiler_options_kvs", ()))
        named: inputs.Named = seen.paths
        step = analysis.Step(seen.name, call, traced, named.paths, named.state, {}, options)
        target = self._target
        if target.devices is not None and mesh.devices.flat[0] not in target.devices:
            reason = "a pmap takes the devices of the machine that it runs on"
            target = backends.Target(None, "cpu", reason)
        answer = analysis.analyse(step, trial, target, self._question["compiling"], scratch)
        answer["called"] = Called(
            at=seen.at,
            beside=seen.beside,
            across_slices=self._topology.across_slices(mesh),
            is_pmap=seen.is_pmap,
            lacks_update=False,
            others=[],
        )
        return answer


def _give_up(error: ProbeError) -> NoReturn:
    def fail() -> NoReturn:
        raise error

    serve.conclude(fail)


class _NoNetwork(BaseException):
    """It is no Exception, since a cloud's client would retry for minutes."""


def _end_at_network(event: str, arguments: tuple[Any, ...]) -> None:
    is_look_up = event == "socket.getaddrinfo" and arguments[0] not in _THIS_MACHINE
    if is_look_up and threading.current_thread() is threading.main_thread():
        raise _NoNetwork(f"Network is unreachable, for {arguments[0]}")
