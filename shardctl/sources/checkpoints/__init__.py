"""A checkpoint as a MODEL. Only its metadata is read."""

from shardctl.core.checkpoint import state_of
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Layout, build
from shardctl.core.errors import ShardctlError
from shardctl.core.mesh import Mesh, MeshPlan
from shardctl.core.origin import Origin
from shardctl.core.wording import plural
from shardctl.sources.checkpoints.finding import find
from shardctl.sources.source import Found, Given, Placing


def read(given: Given) -> Found:
    request = given.request
    checkpoint = find(request.model, request)
    at = Origin(checkpoint.location)
    arrays = [array._replace(origin=at) for array in state_of(checkpoint)]
    if not arrays:
        raise ShardctlError("the checkpoint holds no arrays", at=at, help="name another item")

    layout = Layout()
    mesh = Mesh({})
    if checkpoint.mesh:
        plan = MeshPlan(dict(checkpoint.mesh))
        layout = Layout(plan, omits_size_one_axes=True)  # JAX may have cut them from the specs
        mesh = plan.alone()
    # Its name is not the folder's, which would make the dump depend on where that is.
    dump = build(f"{checkpoint.format} checkpoint", arrays, layout, None, mesh)
    if checkpoint.level in ("run", "root"):
        which = f"the newest of {plural(checkpoint.steps, 'finished step')}"
        if checkpoint.steps == 1:
            which = "the only finished step"
        dump = dump.noting(Diagnostic.note(f"this is {checkpoint.location}, {which}"))
    return Found(dump, Placing.IF_ASKED)
