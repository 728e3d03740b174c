"""Indexes each of a sample's keys."""

from collections.abc import Callable

from dlio.formats.base import Index, Layouts
from dlio.formats.format import Format
from dlio.workload.loader_settings import LoaderSettings


def with_fields(
    settings: LoaderSettings, form: Format, indexed: Callable[[LoaderSettings], tuple[Index, Layouts]]
) -> tuple[Index, Layouts]:
    """Return the index of the first key, and its layouts."""
    return indexed(settings)
