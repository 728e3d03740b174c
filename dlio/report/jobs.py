"""Makes the record of a job that `dlio record` ran."""

from pathlib import Path

import numpy as np

from dlio.report.record import RunRecord, numbers
from dlio.report.results import from_result
from dlio.traces import recorded
from dlio.traces.figures.result import job_result
from dlio.traces.model import Op

_ACCOUNT_FIGURES = (
    *("seconds", "data_files_read", "data_bytes_read", "seen_bytes_read"),
    *("kernel_bytes_read", "device_bytes_read", "mapped_bytes"),
)


def from_trace(path: Path) -> RunRecord:
    trace = recorded.read([path])
    account = trace.account
    assert account
    record = from_result(path, job_result(trace, account))
    record.settings["tool"] = "dlio record"
    record.settings["job.program"] = account.program
    batches = trace.events.requested[trace.events.op == Op.STEP]
    if len(batches):
        sizes, counts = np.unique(batches, return_counts=True)
        record.settings["reader.batch_size"] = int(sizes[counts.argmax()])
    record.labels["job.exit_status"] = account.exit_status
    del record.labels["device_type"]
    record.figures |= numbers({name: getattr(account, name) for name in _ACCOUNT_FIGURES}, "job.")
    for split in ("train", "evaluation"):  # A recording does not measure these, and its result has 0 for them.
        for name in ("sample_bytes", "samples_dropped", "samples_skipped", "late_seconds"):
            record.figures.pop(f"{split}.{name}", None)
    return record
