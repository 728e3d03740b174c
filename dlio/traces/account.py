"""What `dlio record` knows of a job beside its events, and above all what it could not see."""

import signal
from enum import IntFlag

from dlio.documents import Model, means
from dlio.meters.mounts import IN_MEMORY, OWN_CACHE, is_remote
from dlio.units import format_bytes, named, plural

_LOADER_BYTES = 256 << 10  # The kernel and the dynamic loader read the headers of a program and of each library.
_TELLING_SHARE = 0.02
_SMALL_SHARE = 0.1


class Unseen(IntFlag):
    """What a process used that cannot be followed. The numbers are stored."""

    IO_URING = 1
    AIO = 2
    STDIO = 4
    TF_GRAPH = 8


_ON_UNSEEN = {
    Unseen.IO_URING: "The job used io_uring, whose requests cannot be seen.",
    Unseen.AIO: "The job used Linux's asynchronous I/O (libaio), whose requests cannot be seen.",
    Unseen.STDIO: "This C library's stdio cannot be followed, so what fread and fwrite moved is missing.",
    Unseen.TF_GRAPH: "The job took batches from tf.data inside a tf.function, where their waits cannot be seen.",
}


class ProcessUsage(Model):
    """A process's CPU time, up to the last call that it was seen to make."""

    host: str = means("Where it ran.")
    pid: int = means("Its id there.")
    seconds: float = means("How long it had lived by then.")
    cpu_seconds: float = means("The CPU time of all its threads.")
    core_wait_seconds: float = means("How long its main thread was ready to run without a core.")


class Account(Model):
    """It is stored in the trace, so a new field needs a default."""

    program: str = means("The names of the command and its script, without arguments.")
    started_unix_ns: int = means("When the job began.")
    seconds: float | None = means("How long it ran.")
    exit_status: int | None = means("The first that was not 0 among the ranks, or minus the signal that ended it.")
    is_anonymous: bool = means("Whether names were replaced.")
    is_finished: bool = means("Whether the recorders saw the job end.")
    left_processes: bool = means("Whether some of its processes were still running then.")
    lost_events: int = means("Events for which there was no room.")
    lost_logs: int = means("Logs of processes that could not be begun, or lack their end.")
    missing_ranks: int = means("Ranks that the launcher counted, of which there is no log.")
    has_batches: bool = means("Whether the waits of a DataLoader or of tf.data were seen.")
    data_files_read: int = means("The files of data that were read.")
    data_bytes_read: int = means("The bytes that were read from them.")
    file_system: str | None = means("The type of file system that holds the one that was read most.")
    cores: int = means("The cores that the first rank's recorder could use.")
    seen_bytes_read: int = means("The bytes seen to be read from all files, on the recorders' hosts.", default=0)
    kernel_bytes_read: int | None = means("The kernel's `rchar`, less pipes and sockets.", default=None)
    device_bytes_read: int | None = means("The bytes that the kernel fetched from block devices.", default=None)
    mapped_files: int = means("The files of data that were mapped into memory.")
    mapped_bytes: int = means("Their size.")
    unread_files: int = means("The files of data that were opened for reading, and neither read nor mapped.")
    unseen: int = means("The bits of `Unseen`.")
    static_programs: list[str] = means("The programs that were run and are statically linked.")
    programs_run: int = means("How many times a process began, or began another program.")
    processes: list[ProcessUsage] = means("Each process.")

    was_cut_in_storage: bool = means("Whether this is a copy of a file that was cut or damaged.", default=False)

    @property
    def is_cut(self) -> bool:
        return not self.is_finished or self.was_cut_in_storage or bool(self.lost_events or self.lost_logs)

    @property
    def ending(self) -> str | None:
        """Say how the job ended, unless that was well or is not known."""
        if not self.exit_status:
            return None
        if self.exit_status > 0:
            return f"The job ended with exit status {self.exit_status}."
        return f"The job was ended by signal {-self.exit_status} ({signal.strsignal(-self.exit_status)})."

    @property
    def why_cached_is_unknown(self) -> str | None:
        """Say why the kernel's count for the whole job cannot tell how much of its data came from memory."""
        data = self.data_bytes_read
        device = self.device_bytes_read
        if self.file_system in IN_MEMORY:
            return None
        if device is None or not data or is_remote(self.file_system) or self.file_system in OWN_CACHE:
            return "the kernel did not count what came from this storage"
        if min(device, self.seen_bytes_read - data) > _SMALL_SHARE * data or self.blind_spots():
            return "the kernel's count holds the job's code and its other files too"
        return None

    @property
    def cached_percent(self) -> float | None:
        if self.why_cached_is_unknown:
            return None
        if self.file_system in IN_MEMORY:
            return 100.0
        return 100 * max(0, 1 - (self.device_bytes_read or 0) / self.data_bytes_read)

    def counts(self) -> str:
        """Set the kernel's counts beside the recorder's."""
        text = f"The recorder saw {format_bytes(self.seen_bytes_read)} read from all files. "
        if self.kernel_bytes_read is None:
            return text + "The kernel's count is not known."
        text += f"The kernel counted {format_bytes(self.kernel_bytes_read)} in read calls"
        if self.device_bytes_read is not None:
            text += f", and {format_bytes(self.device_bytes_read)} fetched from devices"
        return text + "."

    def gaps(self) -> list[str]:
        """Say why the trace lacks a part of the job's time or of its processes."""
        gaps = []
        if not self.is_finished:
            gaps.append("The recording is unfinished: the job or its recorder was killed, or is still running.")
        if self.lost_events or self.lost_logs:
            lost = {"event": self.lost_events, "whole log": self.lost_logs}
            what = " and ".join(plural(count, noun) for noun, count in lost.items() if count)
            gaps.append(f"The trace is cut: {what} could not be written, as on a nearly full disk or past `ulimit -f`.")
        if self.was_cut_in_storage:
            gaps.append("The trace is a copy of one that was cut, and lacks the end of the job.")
        if self.left_processes:
            gaps.append("Some of the job's processes outlived its command. What they did later is not recorded.")
        if self.missing_ranks:
            gaps.append(
                f"The trace lacks {plural(self.missing_ranks, 'rank')}. To record every host, put `dlio record` after "
                "the launcher, and the trace in a folder that the hosts share."
            )
        return gaps

    def blind_spots(self) -> list[str]:
        """Say which of the job's I/O could not be seen."""
        spots = [text for flag, text in _ON_UNSEEN.items() if self.unseen & flag & ~Unseen.TF_GRAPH]
        if self.mapped_files:
            spots.append(
                f"The job mapped {plural(self.mapped_files, 'file')} of data ({format_bytes(self.mapped_bytes)}) into "
                "memory. What it read or wrote through the maps cannot be seen."
            )
        if self.static_programs:
            spots.append(f"The calls of statically linked programs cannot be seen: {named(self.static_programs)}.")
        missed = (self.kernel_bytes_read or 0) - self.seen_bytes_read
        usual = _TELLING_SHARE * self.seen_bytes_read + _LOADER_BYTES * (self.programs_run + 4)
        if missed > usual and not self.is_cut:
            spots.append(f"{format_bytes(missed)} were read by calls that bypass the C library, and are missing.")
        if not spots and self.unread_files > self.data_files_read:
            spots.append(f"{plural(self.unread_files, 'file')} of data were opened, and no read of them was seen.")
        return spots

    def notes(self) -> list[str]:
        """Return all that a user of the trace should know."""
        notes = [*filter(None, [self.ending]), *self.gaps()]
        if self.unseen & Unseen.TF_GRAPH:
            notes.append(_ON_UNSEEN[Unseen.TF_GRAPH])
        if spots := self.blind_spots():
            notes.append(" ".join([*spots, self.counts()]))
        return notes
