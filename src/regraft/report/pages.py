"""Renders self-contained HTML pages. Every value is escaped, and a page has no script and loads no resource."""

from jinja2 import Environment, PackageLoader, StrictUndefined

_ENVIRONMENT = Environment(loader=PackageLoader("regraft.report"), autoescape=True, undefined=StrictUndefined)


def render_page(template: str, **values: object) -> str:
    """Render the file `template` of report/templates with `values`."""
    return _ENVIRONMENT.get_template(template).render(**values)
