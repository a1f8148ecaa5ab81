"""From a config to a dump: parse, freeze, derive, validate, and only then build."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NamedTuple

from shardctl.core import limits
from shardctl.core.dump import Dump, Layout, build
from shardctl.core.errors import ShardctlError
from shardctl.core.mesh import Mesh
from shardctl.core.request import Request
from shardctl.files import fields
from shardctl.files.documents import Table
from shardctl.maxtext import fp8, history
from shardctl.maxtext.arch import Arch
from shardctl.maxtext.config.derive import derive_arch, derive_family
from shardctl.maxtext.config.merge import read_config
from shardctl.maxtext.config.mesh import Placement, derive_placement, sizes_that_fit
from shardctl.maxtext.config.report import Report
from shardctl.maxtext.config.settings import Settings
from shardctl.maxtext.config.unmodelled import unmodelled_settings
from shardctl.maxtext.config.validate import validate_mesh, validate_model
from shardctl.maxtext.family import Family
from shardctl.maxtext.restore import MaxTextLoader
from shardctl.maxtext.state import train_state
from shardctl.maxtext.step.judge import MaxTextStep
from shardctl.maxtext.step.trial import Changes, Model


class ForeignModel(NamedTuple):
    """A model that MaxText has no file for."""

    settings: Table
    adjust: Callable[[Arch], Arch]  # for what MaxText has no key for


class Launch(NamedTuple):
    dump: Dump
    settings: Settings
    family: Family
    arch: Arch


def load_launch(
    config: Table | None, request: Request, given: Layout, foreign: ForeignModel | None = None
) -> Launch:
    """Without `config`, MaxText's own base.yml. `given` holds what `--rules` read."""
    report = Report()
    model_file = foreign.settings if foreign else None
    settings = read_config(config, request.overrides, report, model_file)

    placement = report.attempt(partial(derive_placement, request=request, given=given), settings)
    if placement:
        report.gather(placement.notes)
        settings = settings.with_layer(placement.sizes_as_keys)
    model = _checked_model(settings, report)
    mesh = _checked_mesh(settings, placement, report) if placement else None
    vintage = report.attempt(partial(history.vintage_of, version=request.maxtext), settings)
    if placement is None or model is None or mesh is None or vintage is None:
        raise report.failure()

    family, arch = model
    report.gather(history.validate_vintage(vintage, settings, request.maxtext))
    report.gather(history.built_otherwise(vintage, family, arch, settings))
    report.raise_errors()
    if foreign:
        arch = foreign.adjust(arch)

    built = history.variables(vintage, family, arch)
    if fp8.keeps_scales(settings):
        built = fp8.with_scales(built, settings)
    variables = list(islice(built, limits.ARRAYS + 1))
    for shape in {array.shape for array in variables}:
        fields.require_possible(shape or (), None)
    state = train_state(variables, settings, vintage, request, report)
    dump = build(settings.text("model_name"), state, placement.layout, placement.topology, mesh)
    reload = partial(_reloaded, config, request, given, foreign)
    step = MaxTextStep(Model(settings, family, arch), mesh, vintage, given.rules is None, reload)
    dump = dump._replace(step=step, loader=MaxTextLoader(settings, True, reload))
    if vintage.is_current:  # the names of older activations have not been compared
        dump = dump._replace(activations=step.activations(dump) or None)
    return Launch(dump.noting(*report.notes), settings, family, arch)


def _reloaded(
    config: Table | None,
    request: Request,
    given: Layout,
    foreign: ForeignModel | None,
    changes: Changes,
) -> Dump:
    words = [f"{key}={value}" for key, value in changes.items()]
    request = request._replace(overrides=(*request.overrides, *words), mesh=None)
    return load_launch(config, request, given, foreign).dump


def _checked_model(settings: Settings, report: Report) -> tuple[Family, Arch] | None:
    errors_before = len(report.errors)
    report.gather(unmodelled_settings(settings))
    family = report.attempt(derive_family, settings)
    if family is None or len(report.errors) > errors_before:
        return None  # what would be said of another model may not hold for this one
    arch = report.attempt(partial(derive_arch, family=family), settings)
    validate_model(settings, family, arch, report)
    if arch is None:
        return None
    return family, arch


def _checked_mesh(settings: Settings, placement: Placement, report: Report) -> Mesh | None:
    try:
        mesh = placement.plan.on(placement.topology)
    except ShardctlError as error:
        report.add(error.guessing(**sizes_that_fit(placement.plan, placement.topology)))
        return None
    report.gather(validate_mesh(settings, placement.layout, placement.topology, mesh))
    return mesh
