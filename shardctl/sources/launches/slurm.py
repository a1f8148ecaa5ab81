"""What `#SBATCH` lines and the options of `sbatch` and `srun` allocate."""

import re

from shardctl.core.chips import CHIPS
from shardctl.core.diagnostics import ShardctlError
from shardctl.core.request import Launcher
from shardctl.core.topology import GPUS_PER_NODE, parse_topology
from shardctl.shell.text import Text, unknown
from shardctl.sources.launches.found import Allocation, Options, count, known

SWITCHES = (
    r"-[lukKOQsvXEHW]+|--(label|unbuffered|exclusive|exact|overlap|overcommit|oversubscribe|pty"
    r"|verbose|quiet|kill-on-bad-exit|no-kill|preserve-env|parsable|(no-)?requeue|hold|contiguous"
    r"|(no-)?container-(mount-home|remap-root|writable|readonly|entrypoint(-log)?)|wait$)"
)
_MOST_ARRAY_TASKS = 200
# By the variables in which Slurm hands them on, so that `srun` inherits them as it does there.
_VARIABLES = {
    "SLURM_JOB_NUM_NODES": ("-N", "--nodes"),
    "SLURM_NTASKS": ("-n", "--ntasks"),
    "SLURM_NTASKS_PER_NODE": ("--ntasks-per-node", "--tasks-per-node"),
    "SLURM_GPUS_PER_NODE": ("--gpus-per-node",),
    "SLURM_GPUS_PER_TASK": ("--gpus-per-task",),
    "SLURM_GPUS": ("-G", "--gpus"),
    "SLURM_CPUS_PER_TASK": ("-c", "--cpus-per-task"),
    "SLURM_JOB_NAME": ("-J", "--job-name"),
    "SBATCH_GRES": ("--gres",),
    "SBATCH_CONSTRAINT": ("-C", "--constraint"),
}


def directives(script: Text) -> list[Text]:
    """Slurm reads no further than the first command, and expands nothing."""
    words = []
    for line in script.lines():
        if line.strip() and not line.lstrip().startswith("#"):
            break
        if line.startswith("#SBATCH"):
            written = line.part(len("#SBATCH"), len(re.sub(r"\s#.*", "", line)))
            if written.strip() in ("hetjob", "packjob"):
                message = "shardctl does not follow a heterogeneous job"
                raise ShardctlError(message, at=line.origin, help="paste the trainer's command")
            words += [each.trimmed("\"'") for each in written.pieces(r"""(?:".*?"|'.*?'|\S)+""")]
    return words


def variables(options: Options, outer: dict[str, Text], launcher: Text) -> dict[str, Text]:
    """Those of a job, or of a step within the job that has the variables `outer`."""
    given = {name: options.last(*flags) for name, flags in _VARIABLES.items()}
    own = {name: value for name, value in given.items() if value is not None}
    found = outer | own
    if own.keys() & {"SLURM_JOB_NUM_NODES", "SLURM_NTASKS_PER_NODE"} and "SLURM_NTASKS" not in own:
        found.pop("SLURM_NTASKS", None)
    if "SLURM_NTASKS" in own and "SLURM_NTASKS_PER_NODE" not in own:
        found.pop("SLURM_NTASKS_PER_NODE", None)
    found.setdefault("SLURM_JOB_ID", unknown("$SLURM_JOB_ID", "is set only when it runs", None))
    try:
        nodes, gpus, tasks = _counts(found)
    except ShardctlError:  # `allocation` says why
        return found
    numbers = {"SLURM_JOB_NUM_NODES": nodes, "SLURM_NNODES": nodes, "SLURM_GPUS_ON_NODE": gpus}
    if found.keys() & {"SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"}:
        numbers["SLURM_NTASKS"] = tasks
    for name, number in numbers.items():
        if number and found.get(name) != str(number):
            found[name] = Text.at(launcher.origin, str(number))
    return found


def array_tasks(options: Options) -> list[int] | None:
    """The indexes of `--array`, such as 0-15:4%2. None where they are not known."""
    written = (options.last("-a", "--array") or "").partition("%")[0]
    spans = [
        re.fullmatch(r"(\d{1,6})(?:-(\d{1,6})(?::([1-9]\d*))?)?", each)
        for each in written.split(",")
    ]
    tasks = [
        index
        for span in filter(None, spans)
        for index in range(int(span[1]), int(span[2] or span[1]) + 1, int(span[3] or 1))
    ]
    return tasks if all(spans) and 0 < len(tasks) <= _MOST_ARRAY_TASKS else None


def _gpu_requests(found: dict[str, Text]) -> dict[str, Text]:
    """Each is COUNT or KIND:COUNT."""
    names = ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS")
    requests = {name: found[name] for name in names if name in found}
    for resource in found["SBATCH_GRES"].pieces("[^,]+") if "SBATCH_GRES" in found else ():
        if re.match("(gres[/:])?gpu:", resource):
            requests.setdefault(names[0], resource.part(resource.index("gpu:") + len("gpu:")))
    return requests


def _counts(found: dict[str, Text]) -> tuple[int, int, int]:
    """The nodes, the GPUs on each, and the tasks."""

    def number(name: str, default: int) -> int:
        return count(_VARIABLES[name][-1], found[name]) if name in found else default

    gpus = {
        name: count("the number of GPUs", request.part(request.rfind(":") + 1))
        for name, request in _gpu_requests(found).items()
    }
    tasks, each = number("SLURM_NTASKS", 0), number("SLURM_NTASKS_PER_NODE", 0)
    nodes = number("SLURM_JOB_NUM_NODES", 0)
    if not nodes and tasks and each:
        nodes = -(-tasks // each)
    if not nodes and gpus.keys() >= {"SLURM_GPUS", "SLURM_GPUS_PER_NODE"}:
        nodes = gpus["SLURM_GPUS"] // gpus["SLURM_GPUS_PER_NODE"]
    at = next((value.origin for value in _gpu_requests(found).values()), None)
    if not nodes and (tasks > 1 or gpus.get("SLURM_GPUS", 0) > GPUS_PER_NODE):
        raise ShardctlError(
            "the number of nodes is left to Slurm", at=at, help="add --nodes, or -t"
        )
    nodes = nodes or 1
    if tasks and each and tasks > nodes * each:
        message = f"{tasks} tasks do not fit on {nodes} nodes with {each} each"
        raise ShardctlError(message, at=found["SLURM_NTASKS"].origin, help="correct one of them")
    tasks = tasks or nodes * (each or 1)
    per_node = gpus.get("SLURM_GPUS_PER_NODE") or gpus.get("SLURM_GPUS", 0) // nodes
    return nodes, per_node or gpus.get("SLURM_GPUS_PER_TASK", 0) * tasks // nodes, tasks


def allocation(found: dict[str, Text], is_step: bool) -> Allocation:
    """A command with no `srun` before it runs on the job's first node alone."""
    try:
        nodes, gpus, tasks = _counts(found)
        requests = list(_gpu_requests(found).values())
        launcher = Launcher("slurm", next((each.origin for each in requests), None))
        if not gpus:
            return Allocation()
        chip = _chip(found, requests, nodes * gpus)
        if not is_step and nodes > 1:
            raise ShardctlError(
                f"the command has no srun, so it would run on 1 of the job's {nodes} nodes",
                help="put srun before it; or if another launcher spreads it, add -t",
            )
        tasks = tasks if is_step else 1
    except ShardctlError as error:
        return Allocation(problem=error)
    if CHIPS[chip].most > GPUS_PER_NODE:  # its nodes are joined into racks
        return Allocation(launcher, f"{nodes * gpus}x{chip}", processes=tasks)
    return Allocation(launcher, f"{gpus}x{chip}", nodes, tasks)


def _chip(found: dict[str, Text], requests: list[Text], total: int) -> str:
    kinds = [each.part(0, each.rfind(":")) for each in requests if ":" in each]
    constraint = found.get("SBATCH_CONSTRAINT")
    kinds += constraint.pieces("[^&,]+") if constraint and "|" not in constraint else []
    for kind in kinds:
        name = re.sub(r"(?i)[_-](hbm3e?|sxm\d?)", "", known("the kind of GPU", kind))
        try:
            return parse_topology(f"1x{name}").chip.name
        except ShardctlError:
            continue
    raise ShardctlError(
        f"Slurm is asked for {total} GPUs, and for no kind that shardctl knows",
        at=requests[0].origin,
        help=f"name it, as in -t {total}xH100",
    )
