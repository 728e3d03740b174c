"""One HTML file with all that it needs inside: the data, its own script and Plotly's."""

from collections.abc import Collection, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

import dlio
from dlio.redaction import redact
from dlio.report.many_runs import many_runs
from dlio.report.one_run import one_run
from dlio.report.record import RunRecord


def page(records: Sequence[RunRecord], warnings: Sequence[str], ignored: Collection[str] = ()) -> str:
    """Return the page of one run, or that of many."""
    templates = Environment(
        loader=PackageLoader("dlio.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    if records[1:]:
        name = "runs"
        content = many_runs(records, ignored)
    else:
        name = "run"
        content = one_run(records[0])
    shared = {"version": dlio.__version__, "plotly": get_plotlyjs(), "warnings": redact(list(warnings))}
    return templates.get_template(f"{name}.html").render(shared | content)
