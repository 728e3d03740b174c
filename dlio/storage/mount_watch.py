"""Names a mount that does not answer, whichever call the run is waiting in."""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from dlio.cluster import Cluster
from dlio.cluster.signals import StuckSignals
from dlio.cluster.watchdog import Watchdog, alert
from dlio.errors import DlioError, exit_status
from dlio.meters.mounts import is_remote, mount_by_name
from dlio.threads import start_thread
from dlio.workload.keys.storage import scheme_of

_TICK_SECONDS = 0.25
_PROBE_INTERVAL_SECONDS = 0.5  # The pause between an answer and the next probe.
_OUTAGE_SECONDS = 1.5  # A probe that takes this long is recorded in the result as an outage.
_SILENT_SECONDS = 3.0  # A probe that takes this long gets a warning.
_SIGNAL_SECONDS = (
    2.0  # The cluster's own handling of a signal waits less and so goes first: it can still write a result.
)


class _FolderProbe:
    """Asks for the free space under a folder, which a network mount has to ask its server."""

    def __init__(self, key: str, path: str, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._key = key
        self._path = path
        self._thread: threading.Thread | None = None
        self._since = time.monotonic()  # When the probe under way began, or the last one ended.
        self.reported = False

    def _ask(self) -> None:
        path = Path(self._path)
        for place in (path, *path.parents):  # the folder may be a glob, or not exist yet
            with suppress(OSError, ValueError):
                os.statvfs(place)
                break
        if (seconds := time.monotonic() - self._since) >= _OUTAGE_SECONDS:
            self._watchdog.silences.append((self._key, time.time() - seconds, time.time()))
        self._since = time.monotonic()

    def silent_seconds(self) -> float:
        """Return how long the probe under way has taken, and start another if one is due."""
        waited = time.monotonic() - self._since
        if self._thread and self._thread.is_alive():
            return waited
        if waited >= _PROBE_INTERVAL_SECONDS:
            self._since = time.monotonic()
            self._thread = start_thread("statfs", self._ask)
        return 0

    def finish(self) -> None:
        if self._thread:
            self._thread.join(_TICK_SECONDS)

    def __str__(self) -> str:
        mount = mount_by_name(self._path)
        name = f"mount {mount.point} ({mount.kind})" if mount and is_remote(mount.kind) else "file system"
        return f"{name} under {self._key} ({self._path})"


class _MountWatcher:
    """The loop of the thread that watches the folders."""

    def __init__(self, folders: list[_FolderProbe], cluster: Cluster, timeout: float, *, ends_process: bool) -> None:
        self._folders = folders
        self._cluster = cluster
        self._timeout = timeout
        self._ends_process = ends_process
        self._where = f" on {cluster.hosts[cluster.rank]}" if cluster.size > 1 else ""
        self.ended = threading.Event()
        self.failed = False

    def _inspect(self, folder: _FolderProbe) -> bool:
        """Return whether the folder is silent."""
        seconds = folder.silent_seconds()
        if seconds >= _SILENT_SECONDS and not folder.reported:
            alert(f"The {folder} has not answered{self._where} for {seconds:.0f} s. Check its server.")
        elif folder.reported and not seconds:
            alert(f"The {folder} answers{self._where} again.")
        folder.reported = seconds >= _SILENT_SECONDS
        # Where the watchdog times the run's own calls, those decide: a mount may serve reads and not statvfs.
        if folder.reported and 0 < self._timeout <= seconds and self._cluster.watchdog.idle:
            self.failed = True
            self._cluster.fail(
                DlioError(
                    f"stalled: the {folder} has not answered{self._where} for {seconds:.0f} s. "
                    "Check its server, or raise storage.stall_timeout if it is meant to be so slow."
                )
            )
        return folder.reported

    def run(self) -> None:
        signals = StuckSignals(_SIGNAL_SECONDS)
        while not self.ended.wait(_TICK_SECONDS):
            silent = [folder for folder in self._folders if self._inspect(folder)]
            if self._ends_process and signals.take():
                alert(f"Interrupted while waiting for the {silent[0] if silent else 'storage'}.")
                os._exit(exit_status(KeyboardInterrupt()))
        for folder in self._folders:
            folder.finish()


@contextmanager
def watching_mounts(
    places: Mapping[str, str], cluster: Cluster, timeout: float, *, ends_process: bool = False
) -> Iterator[None]:
    """Warn of a folder that does not answer, and fail the run after `timeout`. `places` has each one by its key.

    A command passes `ends_process`, so that a signal ends it even while its main thread waits for that folder.
    """
    if not cluster.is_host_leader:
        yield
        return
    cluster.watchdog.silences.clear()  # They are those of an earlier run in this process.
    folders = [_FolderProbe(key, path, cluster.watchdog) for key, path in places.items() if not scheme_of(path)]
    watch = _MountWatcher(folders, cluster, timeout, ends_process=ends_process)
    thread = start_thread("mounts", watch.run)
    try:
        yield
    finally:
        watch.ended.set()
        thread.join()
    if watch.failed:
        cluster.check()
