"""Reports as one HTML page each, which makes no request."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from shardctl import __version__
from shardctl.core.secrets import redact
from shardctl.core.units import size
from shardctl.report.html import colours


def filled(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        size=size,
        redact=redact,
        class_of=colours.class_of,
        axis_colours=colours.of_axes(),
        version=__version__,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    return environment.get_template(template).render(values) + "\n"
