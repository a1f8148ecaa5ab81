"""What `--rules`, `--optimizer`, `--accumulate`, `-t` and `--mesh` do to a source's state."""

from collections.abc import Iterable, Sequence

from shardctl.core import optimizers
from shardctl.core.arrays import OPT_STATE, Array, owners, under
from shardctl.core.diagnostics import ShardctlError
from shardctl.core.dump import Dump, Layout, build, place
from shardctl.core.framework import Framework, Launch, plan_with
from shardctl.core.mesh import MeshPlan, parse_sizes
from shardctl.core.optimizers import factored_spec
from shardctl.core.request import Request
from shardctl.core.rules import PathRule, first_matches
from shardctl.sources.source import Found, Placing, TracedState, launch_of


def finish(found: Found, request: Request, rules: Layout) -> Launch:
    """Applies each option that the source has left."""
    if found.took_logical_rules:
        rules = rules._replace(rules=None)
    if found.took_mesh:
        request = request._replace(mesh=None)
    if found.slices is not None:
        request = request._replace(slices=found.slices)
    framework = found.framework or launch_of(found.dump).framework
    dump = apply_rules(found.dump, rules)
    if dump is not found.dump:
        dump = Launch(dump, framework).place_activations().dump
    if not found.took_optimizer:
        dump = apply_optimizer(Launch(dump, framework), request, found.optimizer_state)
    is_asked = (request.topology, request.slices, request.mesh) != (None, None, None)
    if found.placing is Placing.NEEDED or (found.placing is Placing.IF_ASKED and is_asked):
        dump = reshard(Launch(dump, framework), request)
    if request.device_memory is not None:
        topology = request._replace(topology=None, slices=None).target(dump.topology)
        dump = dump._replace(topology=request.with_memory(topology))
    return Launch(dump.noting(*found.notes_once_placed(dump)), framework)


def _rebuilt(dump: Dump, arrays: Iterable[Array], layout: Layout) -> Dump:
    placed = build(dump.model, arrays, layout, dump.topology, dump.mesh).arrays
    return dump._replace(arrays=placed, layout=layout)


def apply_rules(dump: Dump, given: Layout) -> Dump:
    """The given rules beat what the arrays declare, and a slot follows its parameter."""
    if given.rules is None and not given.path_rules:
        return dump
    if not given.path_rules and not any(array.logical for array in dump.arrays.values()):
        message = "these arrays have no logical names for the rules to act on"
        raise ShardctlError(message, help="use path_rules")
    owner = owners(dump.arrays)
    matches = first_matches(dump.arrays, given.path_rules)
    arrays = []
    for path, array in dump.arrays.items():
        own = matches.get(path)
        inherited = matches.get(owner.get(path, ""))
        if inherited and dump.arrays[owner[path]].shape != array.shape:
            param = dump.arrays[owner[path]]
            array = array._replace(declared=factored_spec(inherited.spec, param, array))
        elif inherited and _comes_first(inherited, own, given.path_rules):
            array = array._replace(declared=inherited.spec)
        elif own and array.shape == () and not array.is_parameter:
            array = array._replace(declared=())  # a catch-all is not meant for counters
        elif own or (given.rules is not None and array.logical):
            array = array._replace(declared=None)
        arrays.append(array)
    layout = dump.layout._replace(path_rules=given.path_rules)
    if given.rules is not None:
        layout = layout._replace(rules=given.rules)
    return _rebuilt(dump, arrays, layout)


def _comes_first(rule: PathRule, other: PathRule | None, rules: Sequence[PathRule]) -> bool:
    return other is None or rules.index(rule) < rules.index(other)


def trained(dump: Dump) -> list[Array]:
    return [array for array in dump.arrays.values() if array.is_parameter and array.trainable]


def apply_optimizer(launch: Launch, request: Request, traced: TracedState | None = None) -> Dump:
    """Also `--accumulate`, which wraps the new optimizer or the source's own.

    `traced` gives the new one's state, where the source has it already.
    """
    dump = launch.dump
    if not request.optimizer and not request.accumulate:
        return dump
    others = []
    own_state = []
    for array in dump.arrays.values():
        if array.is_optimizer_state:
            own_state.append(array._replace(path=array.path.removeprefix(OPT_STATE)))
        else:
            others.append(array)

    state = own_state
    if request.optimizer:
        state = _new_state(request.optimizer, launch, request, traced)
    accumulates_already = any(array.path == "mini_step" for array in state)
    if request.accumulate and not accumulates_already:
        if not state and request.optimizer in (None, "none"):
            message = "--accumulate needs an optimizer to wrap"
            raise ShardctlError(message, help="add --optimizer adamw")
        state = list(optimizers.multi_steps(state, trained(dump)))
    was_offloaded = bool(own_state) and all(array.host for array in own_state)
    if was_offloaded:
        state = [array._replace(host=True) for array in state]
    return _rebuilt(dump, [*others, *under("opt_state", state)], dump.layout)


def _new_state(
    name: str, launch: Launch, request: Request, traced: TracedState | None
) -> list[Array]:
    dump = launch.dump
    if name == "none":
        return []
    if name in optimizers.NAMES:
        is_matrix = launch.framework.is_muon_matrix
        return list(optimizers.state(name, trained(dump), is_matrix=is_matrix))
    if traced is not None:
        return traced(trained(dump))
    from shardctl.sources.live.optimizer import optimizer_state

    return optimizer_state(request, trained(dump))


def reshard(launch: Launch, request: Request) -> Dump:
    """Shard afresh on the topology and mesh asked for, keeping the source's own where none is."""
    dump, framework = launch
    if _lacks_rules(dump, framework):
        raise ShardctlError(f"{request.model} has no rules to shard it by", help="add --rules FILE")
    topology = dump.topology
    if request.topology is not None or request.slices is not None:
        topology = request.target(topology)
    plan = _mesh_plan(dump.layout, framework, request)
    mesh = plan.on(topology) if topology else plan.alone()
    layout = dump.layout._replace(mesh_plan=plan)
    refusal = framework.mesh_refusal(layout, mesh, dump.mesh)
    if refusal:
        raise refusal
    arrays = place(dump.arrays.values(), layout, mesh)
    if mesh != dump.mesh or topology != dump.topology:
        # The batch, the kernels and the experts' layout depend on them, and only a config says how.
        dump = dump._replace(activations=None)
    return dump._replace(topology=topology, mesh=mesh, layout=layout, arrays=arrays)


def _lacks_rules(dump: Dump, framework: Framework) -> bool:
    layout = dump.layout
    if layout.rules is not None or layout.path_rules:
        return False
    if framework.needs_rules:
        return True
    return any(array.logical and array.given_spec is None for array in dump.arrays.values())


def _mesh_plan(layout: Layout, framework: Framework, request: Request) -> MeshPlan:
    plan = layout.mesh_plan
    if request.mesh is not None:
        ignores_slices = plan is not None and plan.ignores_slices
        plan = plan_with(layout, parse_sizes(request.mesh), framework.has_fixed_axes)
        plan = plan._replace(ignores_slices=ignores_slices)
    if plan is None or not plan.sizes:
        advice = "give one, as in --mesh fsdp=-1,tensor=4"
        raise ShardctlError(f"{request.model} has no mesh", help=advice)
    return plan
