"""Repeats a trace's calls below one folder. Each lane is a thread, which holds the GIL only to start and to end."""

import numpy as np

cimport cython
from libc.errno cimport EEXIST, EINTR, EINVAL, EISDIR, ENAMETOOLONG, ENODEV, ENOENT, ENOTDIR, ENOTEMPTY
from libc.errno cimport EOPNOTSUPP, errno
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.stdio cimport SEEK_SET
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, mmap, munmap
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close, dup, fdatasync, fsync, ftruncate, lseek, pread, pwrite

from dlio._native.atomics cimport shared_load, shared_store
from dlio._native.clock cimport nap_until, now_ns
from dlio._native.histogram cimport Histogram
from dlio._native.locks cimport (
    pthread_cond_broadcast,
    pthread_cond_init,
    pthread_cond_t,
    pthread_cond_wait,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
)
from dlio._native.meter cimport Meter
from dlio._native.paths cimport PATH_BYTES, Paths
from dlio._native.prng cimport fill_bytes
from dlio._native.replay_ops cimport (
    ADVISE,
    ALLOCATE,
    ARRIVAL_COLUMNS,
    ARRIVAL_EVENT,
    ARRIVAL_PATH,
    BEGUN,
    CLOSE,
    DATASYNC,
    ENDED,
    EVICTS,
    FLAGS,
    FSTAT,
    HANDLE_COLUMNS,
    HAS_ARRIVALS,
    IS_AWAITED,
    LAST_USE,
    LIST,
    MKDIR,
    MMAP,
    OPEN,
    OPENER,
    READ,
    RENAME,
    RMDIR,
    STAT,
    SYNC,
    TRUNCATE,
    UNLINK,
    USES,
    WRITE,
    WRITE_BACK,
)
from dlio._native.throttle cimport LONGEST_NAP_NS

cdef extern from *:
    """
    #include <fcntl.h>
    #include <stdio.h>
    #include <sys/prctl.h>
    #include <sys/stat.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    #define count_down(p) __atomic_sub_fetch(p, 1, __ATOMIC_ACQ_REL)
    #define read_entries(fd, out, size) syscall(SYS_getdents64, fd, out, size)
    """
    enum:
        AT_REMOVEDIR
        AT_SYMLINK_NOFOLLOW
        O_CLOEXEC
        O_DIRECTORY
        O_EXCL
        O_NOFOLLOW
        O_RDONLY
        O_WRONLY
        POSIX_FADV_DONTNEED
        PR_SET_TIMERSLACK
    int64_t count_down(int64_t* count) nogil
    long read_entries(int fd, void* out, size_t size) nogil
    int openat(int folder, const char* path, int flags, int mode) nogil
    int fstatat(int folder, const char* path, struct_stat* status, int flags) nogil
    int mkdirat(int folder, const char* path, int mode) nogil
    int unlinkat(int folder, const char* path, int flags) nogil
    int renameat(int folder, const char* path, int new_folder, const char* new_path) nogil
    int fallocate(int fd, int mode, int64_t offset, int64_t length) nogil
    int posix_fadvise(int fd, int64_t offset, int64_t length, int advice) nogil
    int sync_file_range(int fd, int64_t offset, int64_t length, unsigned flags) nogil
    int prctl(int option, unsigned long value) nogil

cdef enum:
    NONE = -1
    SKIPPED = -4096  # in place of minus an errno: the call's file could not be opened
    SHORTEST_NAP_NS = 20000  # A shorter think time is added to the next, since no sleep is that exact.
    LISTING_BYTES = 32768  # as in glibc's readdir
    PROGRESS_STRIDE = 8  # The lanes' progress lies a cache line apart.

cdef const char** OP_NAMES = [
    "open", "close", "read", "write", "fsync", "fdatasync", "stat", "fstat", "list", "mkdir", "rmdir", "rename",
    "unlink", "truncate", "allocate", "mmap", "advise",
]


def op_names():
    """Return what a trace or a message calls each kind of event, by its number."""
    return [OP_NAMES[op].decode() for op in range(ADVISE + 1)]


cdef inline int64_t or_errno(int64_t result) noexcept nogil:
    return -errno if result < 0 else result


cdef inline bint is_about_names(int64_t error) noexcept nogil:
    # Such an error tells that the files are not as the job found them. Any other is the storage's.
    return error == ENOENT or error == EEXIST or error == ENOTEMPTY or error == ENOTDIR or error == EISDIR


@cython.final
cdef class Stage:
    """What the lanes of one process share: the script, the open files, and how far each lane of any process is."""

    cdef const uint8_t[::1] op, marks
    cdef const int32_t[::1] file, result, lane, handle_of
    cdef const int64_t[::1] start_ns, duration_ns, offset, requested, first_wait, waits
    cdef const int64_t[:, ::1] handles, arrivals
    cdef int64_t[::1] uses_left
    cdef int32_t[::1] descriptors
    cdef int64_t[:, ::1] progress
    cdef Paths paths
    cdef int folder
    cdef double time_scale
    cdef bint has_durations
    cdef uint64_t key
    cdef int64_t is_stopped
    cdef pthread_mutex_t mutex
    cdef pthread_cond_t moved
    cdef readonly int64_t began_ns

    def __init__(self, script, Paths paths not None, int folder, double speed, uint64_t key):
        """`paths` are relative to the descriptor `folder`, and end with those of the arrivals.

        `key` decides the bytes that are written.
        """
        events = script.events
        self.op = events.op
        self.file = events.file
        self.result = events.result
        self.start_ns = events.start_ns
        self.duration_ns = events.duration_ns
        self.offset = events.offset
        self.requested = events.requested
        self.lane = script.lane
        self.handle_of = script.handle_of
        self.first_wait = script.first_wait
        self.waits = script.waits
        self.marks = script.marks
        self.handles = script.handles
        self.arrivals = script.arrivals
        self.has_durations = script.has_durations
        if self.handles.shape[1] != HANDLE_COLUMNS or self.arrivals.shape[1] != ARRIVAL_COLUMNS:
            raise ValueError("the script is not one that an Ordering made")
        self.uses_left = script.handles[:, USES].copy()
        self.descriptors = np.full(len(script.handles), NONE, np.int32)
        self.progress = np.zeros((len(script.lane_ranks), PROGRESS_STRIDE), np.int64)
        self.paths = paths
        self.folder = folder
        self.time_scale = 1 / speed if speed else 0
        self.key = key
        pthread_mutex_init(&self.mutex, NULL)
        pthread_cond_init(&self.moved, NULL)

    def begin(self):
        """Start the clock by which the lanes keep time, and return it as `time.monotonic_ns` would."""
        self.began_ns = now_ns()
        return self.began_ns

    cdef void wake(self) noexcept nogil:
        pthread_mutex_lock(&self.mutex)
        pthread_cond_broadcast(&self.moved)
        pthread_mutex_unlock(&self.mutex)

    def stop(self):
        """Have every lane end after its call under way. Any thread may call this."""
        shared_store(&self.is_stopped, 1)
        self.wake()

    def lanes_progress(self):
        """Return how far each lane is."""
        return np.asarray(self.progress)[:, 0].copy()

    def note_progress(self, const int64_t[::1] lanes not None, const int64_t[::1] progress not None):
        """Take in how far some lanes of other processes are. `progress` is of all lanes."""
        cdef int64_t lane
        for lane in lanes:
            if not 0 <= lane < min(progress.shape[0], self.progress.shape[0]):
                raise IndexError("there is no such lane")
            shared_store(&self.progress[lane, 0], progress[lane])
        self.wake()

    def close(self):
        """Close the files that a replay which ended early has left open. No lane may be running."""
        cdef int64_t handle
        for handle in range(self.descriptors.shape[0]):
            if self.descriptors[handle] != NONE:
                close(self.descriptors[handle])
                self.descriptors[handle] = NONE

    cdef inline void reach(self, int64_t event, int64_t part) noexcept nogil:
        shared_store(&self.progress[self.lane[event], 0], 2 * event + part)
        if self.marks[event] & IS_AWAITED:
            self.wake()

    cdef bint wait_for_others(self, int64_t event) noexcept nogil:
        # Return whether it had to wait.
        cdef bint has_waited = False
        cdef int64_t place, wanted
        cdef int64_t* reached
        for place in range(self.first_wait[event], self.first_wait[event + 1]):
            wanted = self.waits[place]
            reached = &self.progress[self.lane[(wanted - 1) // 2], 0]
            if shared_load(reached) < wanted:
                has_waited = True
                pthread_mutex_lock(&self.mutex)
                while shared_load(reached) < wanted and not shared_load(&self.is_stopped):
                    pthread_cond_wait(&self.moved, &self.mutex)
                pthread_mutex_unlock(&self.mutex)
        return has_waited

    cdef int64_t rename(self, int64_t file, int64_t new_file) noexcept nogil:
        cdef char[PATH_BYTES] path
        cdef char[PATH_BYTES] new_path
        if not self.paths.spell(file, path) or not self.paths.spell(new_file, new_path):
            return -ENAMETOOLONG
        return or_errno(renameat(self.folder, path, self.folder, new_path))

    cdef void bring_arrivals(self, int64_t event) noexcept nogil:
        # If one cannot be moved, the event's own call fails, and that is counted.
        cdef int64_t count = self.arrivals.shape[0]
        cdef int64_t row = 0
        cdef int64_t end = count
        while row < end:
            if self.arrivals[(row + end) // 2, ARRIVAL_EVENT] < event:
                row = (row + end) // 2 + 1
            else:
                end = (row + end) // 2
        while row < count and self.arrivals[row, ARRIVAL_EVENT] == event:
            self.rename(self.paths.count - count + row, self.arrivals[row, ARRIVAL_PATH])
            row += 1

    cdef void sleep_until(self, int64_t due_ns) noexcept nogil:
        cdef int64_t now = now_ns()
        while due_ns - now > SHORTEST_NAP_NS and not shared_load(&self.is_stopped):
            nap_until(min(due_ns, now + LONGEST_NAP_NS))
            now = now_ns()


@cython.final
cdef class Lane:
    """One thread's events, and what it has counted. Any thread may read the counts."""

    cdef Stage stage
    cdef const int64_t[::1] events
    cdef uint8_t[::1] buffer
    cdef readonly Meter meter
    cdef readonly Histogram writes, syncs, metadata, behind
    cdef readonly int64_t done, bytes_written, ended_ns, waited_ns, evicting_ns, event
    cdef readonly int64_t behind_ns, late_ns  # of its latest call: after the job's, and after it was due
    cdef readonly int64_t differed, first_differed, first_outcome, skipped
    cdef readonly int error  # the errno that ended the lane at `event`, or 0

    def __init__(self, Stage stage not None, const int64_t[::1] events not None, uint8_t[::1] buffer not None):
        """`buffer` holds its largest request, and is aligned for O_DIRECT."""
        cdef int64_t event
        for event in events:
            if not 0 <= event < stage.op.shape[0] or not 0 <= stage.file[event] < stage.paths.count:
                raise IndexError("there is no such event")
            if stage.op[event] in (READ, WRITE) and not 0 <= stage.requested[event] <= buffer.shape[0]:
                raise ValueError("the buffer is too small")
        self.stage = stage
        self.events = events
        self.buffer = buffer
        self.meter = Meter()
        self.writes = Histogram()
        self.syncs = Histogram()
        self.metadata = Histogram()
        self.behind = Histogram()
        self.first_differed = NONE

    cdef int64_t open(self, int64_t file, int flags) noexcept nogil:
        cdef char[PATH_BYTES] path
        cdef int64_t fd = -EINTR
        if not self.stage.paths.spell(file, path):
            return -ENAMETOOLONG
        while fd == -EINTR:
            fd = or_errno(openat(self.stage.folder, path, flags | O_CLOEXEC | O_NOFOLLOW, 0o666))
        return fd

    cdef int64_t open_handle(self, int64_t event, int64_t handle) noexcept nogil:
        cdef int flags = self.stage.handles[handle, FLAGS]
        cdef int64_t fd = self.open(self.stage.file[event], flags)
        if fd == -EEXIST:  # The file was made for an earlier call, and the writes that follow should not be lost.
            fd = self.open(self.stage.file[event], flags & ~O_EXCL)
        if fd >= 0:
            self.stage.descriptors[handle] = fd
        return min(fd, 0)

    cdef int64_t list_entries(self, int fd) noexcept nogil:
        cdef uint8_t[LISTING_BYTES] entries
        cdef int64_t length = 1
        while length > 0:
            length = or_errno(read_entries(fd, entries, LISTING_BYTES))
        return length

    cdef int64_t move(self, int64_t event, int fd) noexcept nogil:
        cdef int64_t size = self.stage.requested[event]
        cdef int64_t offset = self.stage.offset[event]
        cdef int64_t moved
        if self.stage.op[event] == READ:
            moved = or_errno(pread(fd, &self.buffer[0], size, offset))
            self.meter.bytes_read += max(moved, 0)
            return moved
        cdef int64_t written = 0
        while True:  # A write stops short on a full disk, and only the next call says so.
            moved = or_errno(pwrite(fd, &self.buffer[0] + written, size - written, offset + written))
            if moved < 0:
                return moved
            written += moved
            self.bytes_written += moved
            if written == size or not moved:
                return written

    cdef int64_t call_on(self, int64_t event, int fd) noexcept nogil:
        cdef int op = self.stage.op[event]
        cdef int64_t offset = self.stage.offset[event]
        cdef int64_t size = self.stage.requested[event]
        cdef struct_stat status
        cdef void* mapped
        if op == READ or op == WRITE:
            return self.move(event, fd)
        if op == SYNC:
            return or_errno(fsync(fd))
        if op == DATASYNC:
            return or_errno(fdatasync(fd))
        if op == FSTAT:
            return or_errno(fstat(fd, &status))
        if op == LIST:
            return self.list_entries(fd)
        if op == TRUNCATE:
            return or_errno(ftruncate(fd, offset))
        if op == ALLOCATE:
            return or_errno(fallocate(fd, self.stage.result[event], offset, size))
        if op == ADVISE and self.stage.result[event] & WRITE_BACK:
            return or_errno(sync_file_range(fd, offset, size, self.stage.result[event] & ~WRITE_BACK))
        if op == ADVISE:
            return -posix_fadvise(fd, offset, size, self.stage.result[event])
        if op == MMAP:
            mapped = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, offset)
            return -errno if mapped == MAP_FAILED else munmap(mapped, size)
        if op == CLOSE:  # The job closed one copy of a descriptor, and goes on to use another.
            fd = dup(fd)
            return -errno if fd < 0 else or_errno(close(fd))
        return 0

    cdef int64_t call_with_handle(self, int64_t event, int64_t handle) noexcept nogil:
        cdef int op = self.stage.op[event]
        cdef int fd = self.stage.descriptors[handle]
        if op == OPEN:
            return self.open_handle(event, handle)
        if fd == NONE:
            return SKIPPED
        if op == CLOSE and self.stage.handles[handle, LAST_USE] == event:  # `release` closes it.
            return 0
        if op == LIST:  # An earlier listing may have left the descriptor at the folder's end.
            lseek(fd, 0, SEEK_SET)
        return self.call_on(event, fd)

    cdef int64_t release(self, int64_t handle) noexcept nogil:
        # The lane that is the last to use a file closes it, so that none has to wait for that.
        cdef int fd = self.stage.descriptors[handle]
        if count_down(&self.stage.uses_left[handle]) or fd == NONE:
            return 0
        self.stage.descriptors[handle] = NONE
        return or_errno(close(fd))

    cdef int64_t call_by_name(self, int64_t event) noexcept nogil:
        cdef int op = self.stage.op[event]
        cdef int64_t file = self.stage.file[event]
        cdef int folder = self.stage.folder
        cdef char[PATH_BYTES] path
        cdef struct_stat status
        cdef int64_t fd, outcome
        if op == OPEN or op == LIST or op == TRUNCATE:  # An open has no handle if the job's failed.
            fd = self.open(
                file, self.stage.requested[event] if op == OPEN else O_RDONLY | O_DIRECTORY if op == LIST else O_WRONLY
            )
            if fd < 0:
                return fd
            outcome = self.call_on(event, fd)
            close(fd)
            return outcome
        if op == RENAME:
            return self.stage.rename(file, self.stage.offset[event])
        if not self.stage.paths.spell(file, path):
            return -ENAMETOOLONG
        if op == STAT:
            return or_errno(fstatat(folder, path, &status, AT_SYMLINK_NOFOLLOW))
        if op == MKDIR:
            return or_errno(mkdirat(folder, path, 0o777))
        if op == UNLINK or op == RMDIR:
            return or_errno(unlinkat(folder, path, AT_REMOVEDIR if op == RMDIR else 0))
        return -EINVAL

    cdef void count(self, int op, int64_t event, int64_t began, int64_t ended, int64_t outcome) noexcept nogil:
        cdef bint moves = op == READ or op == WRITE
        if op == READ:
            self.meter.reads.record(ended - began)
        elif op == WRITE:
            self.writes.record(ended - began)
        elif op == OPEN:
            self.meter.opens.record(ended - began)
        elif op == SYNC or op == DATASYNC:
            self.syncs.record(ended - began)
        else:
            self.metadata.record(ended - began)
        if self.meter.track is not None:
            self.meter.track.call(
                OP_NAMES[op], 0, began, ended, self.stage.file[event], self.stage.offset[event] if moves else 0,
                max(outcome, 0) if moves else NONE,
            )

    cdef void judge(self, int64_t event, int64_t outcome) noexcept nogil:
        # Hold a call's outcome against the job's.
        cdef int op = self.stage.op[event]
        cdef int64_t recorded = self.stage.result[event]
        cdef bint is_optional = op == ALLOCATE or op == ADVISE or op == MMAP
        if outcome == SKIPPED:
            self.skipped += 1
        elif outcome < 0 and recorded >= 0 and not is_about_names(-outcome) and not (
            is_optional and (outcome == -EOPNOTSUPP or outcome == -EINVAL or outcome == -ENODEV)
        ):
            self.error = -outcome
        elif op == STAT and recorded < 0 and not is_about_names(-recorded):  # such as a readlink of what is no link
            pass
        elif outcome != recorded if op == READ or op == WRITE else (outcome < 0) != (recorded < 0):
            self.differed += 1
            if self.first_differed == NONE:
                self.first_differed = event
                self.first_outcome = outcome

    cdef int64_t play(self, int64_t event, int64_t began) noexcept nogil:
        # Make one event's call, and return when it ended.
        cdef int op = self.stage.op[event]
        cdef int64_t handle = self.stage.handle_of[event]
        cdef int64_t outcome = 0
        cdef int64_t closed = 0
        cdef int64_t ended
        if handle != NONE and op != OPEN and self.stage.handles[handle, OPENER] == event:
            outcome = self.open_handle(event, handle)
            ended = now_ns()
            self.count(OPEN, event, began, ended, 0)
            began = ended
        if handle != NONE and self.stage.marks[event] & EVICTS:
            posix_fadvise(self.stage.descriptors[handle], 0, 0, POSIX_FADV_DONTNEED)
            ended = now_ns()
            self.evicting_ns += ended - began
            began = ended
        if outcome == 0:
            outcome = self.call_by_name(event) if handle == NONE else self.call_with_handle(event, handle)
        if handle != NONE and op == CLOSE:
            closed = self.release(handle)
        ended = now_ns()
        if outcome != SKIPPED:
            self.count(op, event, began, ended, outcome)
        if handle != NONE and op != CLOSE:
            closed = self.release(handle)
        self.judge(event, outcome)
        if closed < 0 and closed != -EINTR and not self.error:
            self.error = -closed
        return ended

    cdef void play_all(self) noexcept nogil:
        # `due` follows the think times and the calls' own times. It ignores by how much a sleep overran, so that such
        # errors do not add up.
        cdef double scale = self.stage.time_scale
        cdef int64_t due = self.stage.began_ns
        cdef int64_t recorded_end = 0
        cdef int64_t place, event, began, ready, evicted_ns
        for place in range(self.events.shape[0]):
            event = self.events[place]
            self.event = event
            if self.stage.op[event] == WRITE:
                fill_bytes(&self.buffer[0], self.stage.requested[event], self.stage.key, event, 0)
            if scale:
                due += <int64_t>(max(0, self.stage.start_ns[event] - recorded_end) * scale)
                recorded_end = max(recorded_end, self.stage.start_ns[event] + self.stage.duration_ns[event])
                self.stage.sleep_until(due)
            began = now_ns()
            if self.stage.wait_for_others(event):
                ready = now_ns()
                self.waited_ns += ready - began
                due += ready - began
                began = ready
            if shared_load(&self.stage.is_stopped):
                return
            if self.stage.marks[event] & HAS_ARRIVALS:
                self.stage.bring_arrivals(event)
                began = now_ns()
            if scale:
                self.behind_ns = began - self.stage.began_ns - <int64_t>(self.stage.start_ns[event] * scale)
                self.late_ns = began - due
                self.behind.record(max(0, self.behind_ns))
            self.stage.reach(event, BEGUN)
            self.meter.file = self.stage.file[event]
            shared_store(&self.meter.since_ns, began)
            evicted_ns = self.evicting_ns
            self.ended_ns = self.play(event, began)
            shared_store(&self.meter.since_ns, 0)
            if self.error:
                return
            if self.stage.has_durations:  # If not, the time between two starts holds the call's own time already.
                due += self.ended_ns - began - (self.evicting_ns - evicted_ns)  # The think time makes up for that.
            self.done += 1
            self.stage.reach(event, ENDED)

    def run(self):
        """Play the events on the calling thread, until they end, a call fails or the stage is stopped."""
        with nogil:
            prctl(PR_SET_TIMERSLACK, 1)  # The usual 50 us would be added to every think time.
            self.play_all()
