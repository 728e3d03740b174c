"""One HTML file with all that it needs inside: the data, its own script and Plotly's."""

from collections.abc import Collection, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

import dlio
from dlio.redaction import redact
from dlio.report.capacity_page import capacity_page
from dlio.report.many_runs import many_runs, warnings_of
from dlio.report.one_run import one_run
from dlio.report.record import RunRecord
from dlio.report.searches import Search


def page(
    records: Sequence[RunRecord],
    warnings: Sequence[str],
    ignored: Collection[str] = (),
    searches: Sequence[Search] = (),
) -> str:
    """Return the page of one run, that of many, or with `searches` the one that opens with their answers."""
    templates = Environment(
        loader=PackageLoader("dlio.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    if searches or records[1:]:  # These pages show a run's warnings only while it passes the filters.
        of_runs = {text for record in records for text in warnings_of(record)}
        warnings = [text for text in warnings if text not in of_runs]
    if searches:
        name = "capacity"
        content = capacity_page(searches, records, ignored)
    elif records[1:]:
        name = "runs"
        content = many_runs(records, ignored)
    else:
        name = "run"
        content = one_run(records[0])
    shared = {"version": dlio.__version__, "plotly": get_plotlyjs(), "warnings": redact(list(warnings))}
    return templates.get_template(f"{name}.html").render(shared | content)
