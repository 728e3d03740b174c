"""What `dlio mix` and the rank 0 of a tenant tell each other, over the tenant's standard input and output.

Every launcher carries those two streams, so the hosts need share no folder. A tenant is sent its `Job`, and then the
cues START and STOP. It answers READY, ENDED and last its result. It ends when its input does, however the mix ended.
"""

import json
from typing import Any, NamedTuple

from dlio.workload import Parameters

JOB = "job"
START = "start"
STOP = "stop"
READY = "ready"
ENDED = "ended"
RESULT = "result"

_MARK = "dlio-mix "  # A launcher or a login script may print too.


class Job(NamedTuple):
    """A workload, as the arguments of `load_workload`. Its secrets are thus on no command line."""

    source: str
    overrides: Parameters


class Message(NamedTuple):
    kind: str
    content: Any = None

    def encode(self) -> str:
        return f"{_MARK}{json.dumps(self)}\n"

    @classmethod
    def decode(cls, line: bytes) -> "Message | None":
        """Return None for a line that is no whole message."""
        _, mark, text = line.partition(_MARK.encode())
        try:
            return cls(*json.loads(text)) if mark else None
        except ValueError:
            return None
