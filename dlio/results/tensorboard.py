"""Writes a result's figures as TensorBoard's scalars.

The few protobuf fields are encoded here because both libraries load a whole framework where one is installed. Importing
tensorboardX 2.6.5 took 5.4 s of CPU and 212 MiB, with PyTorch. Opening the `EventFileWriter` of tensorboard 2.22 took
17 s and 562 MiB, with TensorFlow. The tests read these files back with TensorBoard itself.
"""

import socket
import struct
from collections.abc import Iterator
from pathlib import Path

from dlio._native.checksum import crc32c
from dlio.errors import failed
from dlio.results.models.run import EvaluationEpoch, RunResult
from dlio.results.models.timeline import Timeline

_EPOCH_FIELDS = (
    *("samples_per_second", "au_percent", "sustained_au_percent", "goodput_percent"),
    *("seconds", "compute_seconds", "stall_seconds", "sync_seconds", "late_seconds"),
)
_TIMELINE_FIELDS = ("samples_per_second", "bytes_per_second", "queued_batches", "least_queued_batches")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, data: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def _with_checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _event(unix_seconds: float, step: int, content: bytes) -> bytes:
    """Return a TFRecord of an `Event`: wall_time (1), step (2), and file_version (3) or summary (5)."""
    event = b"\x09" + struct.pack("<d", unix_seconds) + b"\x10" + _varint(step) + content
    return _with_checksum(struct.pack("<Q", len(event))) + _with_checksum(event)


def _scalars(result: RunResult, timeline: Timeline) -> Iterator[tuple[str, float, int, float | None]]:
    """Yield tags, seconds into the timeline, steps and values."""
    for name in _TIMELINE_FIELDS:
        for seconds, value in zip(timeline.seconds, getattr(timeline, name) or (), strict=False):
            yield f"timeline/{name}", seconds, round(seconds * 1000), value
    for tag, section in (("train", result.train), ("evaluation", result.evaluation)):
        number = 0
        for epoch in section.epochs if section else ():
            number += epoch.merged
            step = epoch.after_epoch if isinstance(epoch, EvaluationEpoch) else number
            if epoch.end_seconds is not None:
                for name in _EPOCH_FIELDS:
                    yield f"{tag}/{name}", epoch.end_seconds, step, getattr(epoch, name)


def write_scalars(folder: Path, result: RunResult) -> Path:
    """Write the events file of a result that has a timeline, and return its path."""
    timeline = result.timeline
    assert timeline
    began = timeline.unix_seconds
    assert began is not None
    events = [_event(began, 0, _field(3, b"brain.Event:2"))]
    for tag, seconds, step, value in _scalars(result, timeline):
        if value is not None:  # a `Summary` has values (1), each with a tag (1) and a simple_value (2)
            summary = _field(1, _field(1, tag.encode()) + b"\x15" + struct.pack("<f", value))
            events.append(_event(began + seconds, step, _field(5, summary)))
    path = folder / f"events.out.tfevents.{began:.0f}.{socket.gethostname()}"
    try:
        path.write_bytes(b"".join(events))
    except OSError as error:
        raise failed("write", path, error) from None
    return path
