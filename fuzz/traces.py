"""Fuzzes the readers of other tools' traces, and the imitation of what they give. Run it as parsers.py is run."""

import sys
import tempfile
from contextlib import suppress

import atheris

from dlio.errors import UsageError

with atheris.instrument_imports(include=["dlio.traces", "dlio.study.job_imitation"]):
    import dlio.traces.darshan
    import dlio.traces.dftracer
    import dlio.traces.strace  # noqa: F401
    from dlio.study.job_imitation.observation import observe
    from dlio.study.job_imitation.workload import draft_of
    from dlio.traces.opening import open_trace


def one_input(data: bytes) -> None:
    with tempfile.NamedTemporaryFile() as file, suppress(UsageError):
        file.write(data)
        file.flush()
        job = observe(open_trace(file.name))
        assert job.summary.files
        assert draft_of(job, 0.5 if len(data) % 2 else 1).values


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
