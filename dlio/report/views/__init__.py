"""How each inference phase is shown: in the terminal, in lists of runs, on a page and in a comparison."""

from collections.abc import Iterator
from typing import Any

from dlio.report.views.base import PhaseView
from dlio.report.views.kv_cache import KvCacheView
from dlio.report.views.model_load import ModelLoadView
from dlio.report.views.replay import ReplayView

VIEWS: tuple[PhaseView[Any, Any], ...] = (KvCacheView(), ModelLoadView(), ReplayView())


def parts_of(document: object) -> Iterator[tuple[PhaseView[Any, Any], Any]]:
    """Yield each inference phase's part of a result or a plan, after its view."""
    for view in VIEWS:
        if part := getattr(document, view.name, None):
            yield view, part
