"""What an engine counts of its writes."""

from dataclasses import dataclass, field

from dlio._native.histogram import Histogram


@dataclass(eq=False, repr=False)
class WriteStats:
    """One rank's requests. Any thread may add to them, and read them."""

    requests: Histogram = field(default_factory=Histogram)
    fsyncs: Histogram = field(default_factory=Histogram)
    bytes_written: int = 0
    opens: int = 0
