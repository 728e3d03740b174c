"""The tenant's side of a mix."""

import threading
from typing import TextIO

from dlio.cluster import Cluster
from dlio.documents import Json
from dlio.errors import UsageError
from dlio.redaction import redact
from dlio.study.mix import protocol
from dlio.study.mix.protocol import Job, Message
from dlio.threads import TICK_SECONDS, start_thread


class StreamCues:
    """Every rank makes one, and only that of rank 0 ever hears anything."""

    def __init__(self, cluster: Cluster, out: TextIO) -> None:
        self._cluster = cluster
        self._out = out
        # It has no buffer, whose lock a thread that is still reading would hold as Python exits.
        self._input = open(0, "rb", buffering=0, closefd=False)  # noqa: SIM115
        self._started = threading.Event()
        self._stopped = threading.Event()

    def receive_job(self) -> Job:
        """Read the job, and from then on listen for cues."""
        message = Message.decode(self._input.readline())
        if not message or message.kind != protocol.JOB:
            raise UsageError("a tenant got no workload. Its launcher must pass standard input on to rank 0.")
        start_thread("cues", self._listen)
        return Job(*message.content)

    def _listen(self) -> None:
        events = {protocol.START: self._started, protocol.STOP: self._stopped}
        for message in map(Message.decode, self._input):
            if message:
                events[message.kind].set()
        self._cluster.fail(KeyboardInterrupt())

    def _send(self, kind: str, content: object = None) -> None:
        try:
            self._out.write(Message(kind, content).encode())
            self._out.flush()
        except BrokenPipeError:
            self._cluster.fail(KeyboardInterrupt())

    def wait_for_start(self) -> None:
        self._send(protocol.READY)
        while not self._started.wait(TICK_SECONDS):
            self._cluster.check()

    def is_told_to_stop(self) -> bool:
        return self._stopped.is_set()

    def note_end(self) -> None:
        self._send(protocol.ENDED)

    def send_result(self, result: Json) -> None:
        self._send(protocol.RESULT, redact(result))
