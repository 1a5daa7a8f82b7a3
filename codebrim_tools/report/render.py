"""Template rendering. No page loads anything from the network, and all text is escaped."""

import jinja2

from codebrim_tools import __version__
from codebrim_tools.report import tables
from codebrim_tools.storage.sources import escape_surrogates


def render_template(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("codebrim_tools.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": tables.format_percent, "interval": tables.format_interval}
    return escape_surrogates(environment.get_template(template).render(version=__version__, **values))
