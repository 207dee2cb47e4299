"""A record as one HTML page that needs nothing else, and its figures as files."""

from base64 import b64encode
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from reports.blocks import Chart
from reports.comparison import Reportable
from reports.contents import sections
from reports.figures.style import render
from reports.files import replacing
from reports.records import Record
from reports.summaries import opening
from reports.terminal import printable
from topologies.errors import SuperchipError


def write_page(record: Reportable, path: Path) -> None:
    page = _report("page.html", record)
    with replacing(path) as file:
        file.write(page)


def write_figures(record: Reportable, folder: Path) -> None:
    """Each figure of the page as PNG and SVG. The folder is made if it is not there."""
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise SuperchipError(f"Cannot write into {folder}: {error.strerror}.") from error
    for block in (block for section in sections(record) for block in section.blocks):
        if isinstance(block, Chart):
            for kind, image in zip(("png", "svg"), render(block, "png", "svg"), strict=True):
                with replacing(folder / f"{block.name}.{kind}") as file:
                    file.buffer.write(image)


def fragment(record: Record) -> str:
    """For a notebook: the report of a record that has one, or else a table of its fields."""
    if isinstance(record, Reportable):
        return _report("report.html", record)
    return _templates().get_template("fields.html").render(fields=record.model_dump(mode="json"))


def _report(template: str, record: Reportable) -> str:
    found = _templates().get_template(template)
    return found.render(opening=opening(record), sections=sections(record))


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "printable": printable,
        "kind": lambda block: type(block).__name__.lower(),
        # As an image, an SVG shares no ids or styles with the page, and can run nothing.
        "image": lambda chart: (
            "data:image/svg+xml;base64," + b64encode(*render(chart, "svg")).decode()
        ),
    }
    return templates
