"""The readers and their bounded queue, without the GIL. An event loop only keeps them supplied with planned windows.

Handing a job from an event loop to a thread and back costs about as much as copying 2 MB from the page cache, and all
of that is under the GIL. Here a reader takes its next job itself, and the last one to finish a window queues it.
"""

from collections import deque

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uint64_t
from libc.string cimport memset
from posix.resource cimport getrusage, rusage
from posix.time cimport CLOCK_MONOTONIC, timespec
from posix.unistd cimport write

from dlio._native.atomics cimport shared_add
from dlio._native.clock cimport now_ns
from dlio._native.decoding cimport Decoding, PieceDecoder
from dlio._native.locks cimport (
    pthread_cond_broadcast, pthread_cond_init, pthread_cond_signal, pthread_cond_t, pthread_cond_timedwait,
    pthread_cond_wait, pthread_condattr_init, pthread_condattr_setclock, pthread_condattr_t, pthread_mutex_init,
    pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock,
)
from dlio._native.meter cimport Meter
from dlio._native.plans cimport Job, Plan, Window
from dlio._native.reads cimport DONE, Reader, Reading

cdef extern from "<sys/resource.h>":
    enum:
        RUSAGE_THREAD

cdef extern from "scheduling.h" nogil:
    bint set_batch_scheduling(bint is_on)
    int sched_getcpu()

cdef enum:
    CHECK_NS = 50000000  # how often a consumer that waits calls its check
    FIRST_PROOF_JOBS = 16  # So many jobs in a row must not wait before readers are held back.
    PROOF_GROWTH = 8  # A wait after that asks for a longer run, so that a partly cached dataset soon has all readers.
    SLOW_DECODING_NS = 10000  # A job that decodes in less is not worth waking another thread for.


cdef int64_t thread_waits() noexcept nogil:
    # Return how often the calling thread has slept, as it does for a device and does not for the page cache.
    cdef rusage usage
    getrusage(RUSAGE_THREAD, &usage)
    return usage.ru_nvcsw


cdef struct Thread:
    bint has_read, is_batch


cdef void adapt_scheduling(Thread* thread, bint waited) noexcept nogil:
    # A thread that copies from the page cache never rests, and would keep the consumer from its core until the queue is
    # full. One that has waited for a device must run at once when that answers, and so stays as it was for good.
    if not thread.has_read and not waited:
        thread.is_batch = set_batch_scheduling(True)
    elif thread.is_batch and waited:
        thread.is_batch = not set_batch_scheduling(False)
    thread.has_read = True


cdef inline bint has_started(const Window* window) noexcept nogil:
    return window.unstarted_jobs < window.end_job - window.first_job


cdef struct Turn:
    # What a thread is to do next.
    Job* job
    bint reads  # or else only decodes


cdef class ReaderPool:
    """Reads windows in their order on the threads that call `serve`, and queues them for one consumer.

    A window takes its room in the queue, and its buffer, only as its first job starts. So where the consumer keeps up,
    the same few buffers go round, and they stay in the CPU's cache.

    At most `readers` threads read at once. While reads wait for a device, a reader leaves the decoding to any further
    thread, and makes its next request at once. While none waits, only as many read as have `cores`: a thread that lost
    its core to the others would hold up its window, and with it the consumer, until all had had their turn.

    `reader` is a `Reader`, or a function of requests and a buffer that keeps no file open. With a `Reader`,
    `decoder` is tried first. Otherwise, or where that finds damage, the window's plan decodes, with the GIL.

    An event is written to the eventfd `wake_fd` when more windows are wanted, or one that `is_ready` missed has come.
    """

    cdef Reader reader
    cdef PieceDecoder decoder
    cdef object read_in_python
    cdef int wake_fd
    cdef int64_t readers, cores, most_bytes, most_batches
    cdef int64_t serving  # threads
    # Any thread may overwrite these two hints. They only choose which thread decodes.
    cdef bint reads_wait
    cdef int64_t latest_decode_ns
    cdef int64_t decode_ns  # It is added to atomically.
    cdef object plans  # It owns the windows that have not been taken.

    # The mutex guards all that follows. No thread waits for the GIL while it holds the mutex.
    cdef pthread_mutex_t mutex
    cdef pthread_cond_t has_work, has_window
    # The windows are one list, in which these mark how far each stage has come. NULL is the end.
    cdef Window* to_start
    cdef Window* to_finish
    cdef Window* to_take
    cdef Window* last
    cdef Job* first_undecoded
    cdef Job* last_undecoded
    cdef int64_t unstarted, unfinished, untaken  # windows
    cdef int64_t wake_below  # unstarted windows
    cdef int64_t reading, idle  # threads
    cdef int64_t unwaited_jobs, proof_jobs  # the latest run of jobs that did not wait, and how long a run must be
    cdef int64_t held_bytes, held_batches
    cdef int64_t busy_since_ns, busy_ns, full_since_ns, full_ns
    cdef bint all_planned, stopped, finishing, ended, wakes_for_window, consumer_waits
    cdef readonly int64_t peak_bytes, ready_batches, finished_batches
    cdef readonly object failure

    def __init__(
        self, reader, PieceDecoder decoder, *, int wake_fd, int64_t readers, int64_t cores,
        int64_t most_bytes, most_batches,
    ):
        cdef pthread_condattr_t options
        self.reader = reader if isinstance(reader, Reader) else None
        self.read_in_python = reader
        self.decoder = decoder
        self.wake_fd = wake_fd
        self.readers = readers
        self.cores = cores
        self.proof_jobs = FIRST_PROOF_JOBS
        self.most_bytes = most_bytes
        self.most_batches = min(most_batches or INT64_MAX, INT64_MAX)
        self.plans = deque()
        self.reads_wait = self.reader is not None and self.reader.block != 0
        self.latest_decode_ns = INT64_MAX
        pthread_condattr_init(&options)
        pthread_condattr_setclock(&options, CLOCK_MONOTONIC)
        pthread_mutex_init(&self.mutex, NULL)
        pthread_cond_init(&self.has_work, NULL)
        pthread_cond_init(&self.has_window, &options)

    cdef inline void lock(self) noexcept nogil:
        pthread_mutex_lock(&self.mutex)

    cdef inline void unlock(self) noexcept nogil:
        pthread_mutex_unlock(&self.mutex)

    cdef void wake_loop(self) noexcept nogil:
        cdef uint64_t one = 1
        if not self.stopped:
            write(self.wake_fd, &one, sizeof(one))

    # The event loop's side.

    def add(self, Plan plan not None, bint last):
        """Append windows. More are wanted once the first of these has started."""
        self.plans.append(plan)
        self.lock()
        if self.last:
            self.last.next = plan.windows
        if not self.to_start:
            self.to_start = plan.windows
        if not self.to_finish:
            self.to_finish = plan.windows
        if not self.to_take:
            self.to_take = plan.windows
        self.last = &plan.windows[plan.window_count - 1]
        self.unstarted += plan.window_count
        self.wake_below = 0 if last else plan.window_count
        self.all_planned = last
        self.call_a_thread()
        self.unlock()

    @property
    def wants_windows(self):
        return self.unstarted < self.wake_below

    def stop(self):
        """Make the threads return from `serve`. No event is written after this."""
        self.lock()
        self.stopped = True
        self.note_room(True)
        if self.unfinished:
            self.busy_ns += now_ns() - self.busy_since_ns
            self.unfinished = 0
        pthread_cond_broadcast(&self.has_work)
        self.unlock()

    def seconds_at(self, double now):
        """Return the time up to `now` in which some window had started and not finished."""
        self.lock()
        cdef double seconds = self.busy_ns * 1e-9
        if self.unfinished:
            seconds += max(0, now - self.busy_since_ns * 1e-9)
        self.unlock()
        return seconds

    @property
    def full_seconds(self):
        return self.full_ns * 1e-9

    @property
    def decode_seconds(self):
        return self.decode_ns * 1e-9

    # Who does what. The mutex is held.

    cdef void note_room(self, bint has_room) noexcept nogil:
        if has_room and self.full_since_ns:
            self.full_ns += now_ns() - self.full_since_ns
            self.full_since_ns = 0
        elif not has_room and not self.full_since_ns:
            self.full_since_ns = now_ns()

    cdef void end_reading(self, bint waited) noexcept nogil:
        if waited and self.unwaited_jobs >= self.proof_jobs:
            self.proof_jobs *= PROOF_GROWTH
        self.unwaited_jobs = 0 if waited else self.unwaited_jobs + 1
        self.reading -= 1

    cdef bint can_read(self) noexcept nogil:
        cdef Window* window = self.to_start
        if not window or self.reading >= (self.readers if self.unwaited_jobs < self.proof_jobs else self.cores):
            return False
        if has_started(window):
            return True
        cdef bint has_room = not self.held_batches or (  # An empty queue has room for anything.
            self.held_bytes + window.held_bytes <= self.most_bytes
            and self.held_batches + window.batches <= self.most_batches
        )
        self.note_room(has_room)
        return has_room

    cdef void call_a_thread(self) noexcept nogil:
        # Each thread that wakes and finds work calls the next.
        if self.idle and not self.stopped and (self.can_read() or self.first_undecoded):
            pthread_cond_signal(&self.has_work)

    cdef void start_window(self, Window* window, int core) noexcept nogil:
        self.held_bytes += window.held_bytes
        self.held_batches += window.batches
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        if not self.unfinished:
            self.busy_since_ns = now_ns()
        self.unfinished += 1
        self.unstarted -= 1
        if self.unstarted + 1 == self.wake_below:
            self.wake_loop()
        (<Plan>window.plan).take_buffer(window, core)

    cdef Job* start_job(self) noexcept nogil:
        # A core that copies from the page cache takes the same part of each window, since it has that part of the
        # buffer in its own cache. A device is asked in the order of the files.
        cdef Window* window = self.to_start
        cdef int core = max(0, sched_getcpu())
        cdef int64_t part = 0 if self.reads_wait else core % self.cores
        if not has_started(window):
            self.start_window(window, core)
        cdef Job* job = (<Plan>window.plan).take_job(window, part, self.cores)
        if not window.unstarted_jobs:
            self.to_start = window.next
        self.reading += not job.is_idle
        return job

    cdef Turn next_turn(self) noexcept nogil:
        # Wait for work. The job is NULL once there will be none.
        cdef Turn turn = Turn(NULL, False)
        while not self.stopped:
            if self.can_read():
                turn = Turn(self.start_job(), True)
            elif self.first_undecoded:
                turn = Turn(self.first_undecoded, False)
                self.first_undecoded = turn.job.next
            elif self.all_planned and not self.to_start:
                pthread_cond_broadcast(&self.has_work)
                break
            if turn.job:
                self.call_a_thread()
                break
            self.idle += 1
            pthread_cond_wait(&self.has_work, &self.mutex)
            self.idle -= 1
        return turn

    cdef void leave_undecoded(self, Job* job) noexcept nogil:
        job.next = NULL
        if self.first_undecoded:
            self.last_undecoded.next = job
        else:
            self.first_undecoded = job
        self.last_undecoded = job

    # A thread's work. The mutex is not held, unless a comment says so.

    def serve(self, Meter meter not None):
        """Read and decode until no job is left. The thread that comes to a failed window raises its error."""
        cdef Thread thread = Thread(False, False)
        cdef Turn turn
        cdef Window* failed = NULL
        self.serving += 1
        with nogil:
            self.lock()
            while not failed:
                turn = self.next_turn()
                if not turn.job:
                    break
                self.unlock()
                failed = self.take_turn(turn, meter, &thread)
            self.unlock()
        self.serving -= 1
        if failed:
            failures = (<Plan>failed.plan).failures
            raise failures[min(failures)]

    cdef Window* take_turn(self, Turn turn, Meter meter, Thread* thread) noexcept nogil:
        # Return, with the mutex held, the first window that failed if this turn has brought it to the front.
        cdef Job* job = turn.job
        if job.is_idle:
            return self.finish_job(job, 0)
        cdef Decoding decoding
        cdef int64_t waits
        cdef bint waited = True
        cdef int64_t sample_bytes = 0
        cdef bint overlaps = self.reads_wait and self.latest_decode_ns > SLOW_DECODING_NS
        cdef bint sound = not turn.reads or self.find_memory(job)
        if sound and self.reader is None:
            sound = self.work_in_python(job, meter)
        elif sound:
            (<Plan>job.window.plan).begin_decoding(job, &decoding)
            if turn.reads:
                waits = thread_waits()
                sound = self.read(job, meter, &decoding, not overlaps)
                waited = thread_waits() != waits
                self.reads_wait = waited
                adapt_scheduling(thread, waited)
                if sound and overlaps:
                    self.lock()
                    self.end_reading(waited)
                    self.leave_undecoded(job)
                    return NULL
            sound = sound and self.finish_decoding(job, meter, &decoding)
        if sound:
            sample_bytes = (<Plan>job.window.plan).deliver(job)
        (<Plan>job.window.plan).job_pool.give_back(&job.scratch)
        cdef Window* failed = self.finish_job(job, sample_bytes)
        if turn.reads:
            self.end_reading(waited)
        return failed

    cdef Window* finish_job(self, Job* job, int64_t sample_bytes) noexcept nogil:
        # Return as `take_turn` does.
        self.lock()
        job.window.sample_bytes += sample_bytes
        job.window.unfinished_jobs -= 1
        cdef Window* failed = self.finish_windows()
        self.wake_consumer()
        return failed

    cdef void wake_consumer(self) noexcept nogil:
        # The mutex is held, but not for the call: the consumer may displace this thread at once, and needs the mutex.
        if self.consumer_waits and self.untaken:
            self.consumer_waits = False
            self.unlock()
            pthread_cond_signal(&self.has_window)
            self.lock()

    # These take the GIL. A `with gil` block in their callers would make those take it at every return.

    cdef void fail(self, Job* job, error) noexcept:
        cdef Plan plan = <Plan>job.window.plan
        plan.failures.setdefault(job - plan.jobs, error)
        job.window.failed = True

    cdef void fail_for_memory(self, Job* job) noexcept with gil:
        size = max(job.scratch_bytes, 0 if job.window.buffer else job.window.buffer_bytes)
        self.fail(job, MemoryError(f"cannot allocate a buffer of {size} bytes"))

    cdef void fail_for_reading(self, Job* job, const Reading* reading) noexcept with gil:
        try:
            raise self.reader.error_of(reading)
        except BaseException as error:
            self.fail(job, error)

    cdef void fail_for_change(self, Job* job, int64_t file) noexcept with gil:
        try:
            raise self.reader.changed_error(file)
        except BaseException as error:
            self.fail(job, error)

    cdef bint decode_in_python(self, Job* job) noexcept with gil:
        cdef Plan plan = <Plan>job.window.plan
        try:
            plan.decode(job, plan.raw_of(job))
        except BaseException as error:
            self.fail(job, error)
            return False
        return True

    cdef bint work_in_python(self, Job* job, Meter meter) noexcept with gil:
        cdef Plan plan = <Plan>job.window.plan
        cdef int64_t began
        try:
            raw = plan.raw_of(job)
            self.read_in_python(plan.request_table[job.first_request:job.end_request], raw)
            began = now_ns()
            plan.decode(job, raw)
        except BaseException as error:
            self.fail(job, error)
            return False
        self.count_decoding(meter, began, 0)
        return True

    # These do not.

    cdef bint find_memory(self, Job* job) noexcept nogil:
        # Return whether a job has its buffers.
        if (<Plan>job.window.plan).find_memory(job, sched_getcpu()):
            return True
        self.fail_for_memory(job)
        return False

    cdef bint read(self, Job* job, Meter meter, Decoding* decoding, bint decodes) noexcept nogil:
        # Make a job's requests, and return whether all were read.
        cdef Window* window = job.window
        cdef Reading reading
        memset(&reading, 0, sizeof(Reading))
        reading.requests = &(<Plan>window.plan).requests[job.first_request, 0]
        reading.count = job.end_request - job.first_request
        reading.buffer = <uint8_t*>decoding.raw
        reading.decoding = decoding if decodes and self.decoder is not None else NULL
        self.reader.read_table(&reading, meter, self.decoder)
        if reading.outcome != DONE:
            self.fail_for_reading(job, &reading)
        return reading.outcome == DONE

    cdef bint finish_decoding(self, Job* job, Meter meter, Decoding* decoding) noexcept nogil:
        # Decode what is left of a job, and return whether that worked.
        cdef int64_t began = now_ns()
        cdef bint sound = True
        if self.decoder is not None:
            self.decoder.follow(decoding, INT64_MAX)
        if self.decoder is None or decoding.damage:
            sound = self.decode_in_python(job)
        self.count_decoding(meter, began, decoding.busy_ns)
        return sound

    cdef void count_decoding(self, Meter meter, int64_t began, int64_t earlier_ns) noexcept nogil:
        cdef int64_t ended = now_ns()
        self.latest_decode_ns = earlier_ns + ended - began
        shared_add(&self.decode_ns, earlier_ns + ended - began)
        if meter.track is not None:
            meter.track.work("decode", began, ended)

    cdef Window* finish_windows(self) noexcept nogil:
        # Queue the windows at the front whose jobs are done, or return one that failed. The mutex is held.
        cdef Window* window
        while self.to_finish and not (self.to_finish.unfinished_jobs or self.finishing or self.stopped):
            window = self.to_finish
            self.finishing = True
            if window.end_ended > window.first_ended and not window.failed and self.reader is not None:
                self.unlock()
                self.close_ended_files(window)
                self.lock()
            if window.failed or self.stopped:  # `finishing` stays set, so that no later window is queued.
                return window if window.failed else NULL
            self.finishing = False
            window.ready_ns = now_ns()
            self.to_finish = window.next
            self.unfinished -= 1
            if not self.unfinished:
                self.busy_ns += window.ready_ns - self.busy_since_ns
            self.untaken += 1
            self.ready_batches += window.batches
            self.finished_batches += window.batches
            if self.wakes_for_window:
                self.wakes_for_window = False
                self.wake_loop()
        return NULL

    cdef void close_ended_files(self, Window* window) noexcept nogil:
        cdef int64_t row, file
        for row in range(window.first_ended, window.end_ended):
            file = (<Plan>window.plan).ended[row, 1]
            if self.reader.has_changed(file):
                self.fail_for_change(&(<Plan>window.plan).jobs[window.first_job], file)
                return
            self.reader.close_file(file)

    # The consumer's side, which is like `BoundedQueue`'s.

    def is_ready(self):
        """Return whether `get` would not block. If it would, an event is written when the next window arrives."""
        self.lock()
        cdef bint ready = self.untaken or self.ended
        self.wakes_for_window = not ready
        self.unlock()
        return ready

    cdef void wait_for_window(self) noexcept nogil:
        cdef int64_t deadline_ns = now_ns() + CHECK_NS
        cdef timespec deadline
        deadline.tv_sec = deadline_ns // 1000000000
        deadline.tv_nsec = deadline_ns % 1000000000
        self.lock()
        if not (self.untaken or self.ended):
            self.consumer_waits = True
            pthread_cond_timedwait(&self.has_window, &self.mutex, &deadline)
            self.consumer_waits = False
        self.unlock()

    def get(self, check):
        """Take the next window as the fields of `ReadyBatches`, and when it was queued.

        A long wait calls `check` now and then, which may raise.
        """
        while not (self.untaken or self.ended):
            with nogil:
                self.wait_for_window()
            PyErr_CheckSignals()
            if not (self.untaken or self.ended):
                check()
        self.lock()
        cdef Window* window = self.to_take if self.untaken else NULL
        if window:
            self.untaken -= 1
            self.ready_batches -= window.batches
            self.to_take = window.next
            if self.last == window:
                self.last = NULL
        self.unlock()
        if not window:
            if self.failure:
                raise self.failure
            return None
        cdef Plan plan = <Plan>window.plan
        table, buffers, sample_bytes = plan.samples_of(window)
        if window - plan.windows == plan.window_count - 1:
            self.plans.popleft()
        return (table, buffers, window.held_bytes, window.batches, sample_bytes), window.ready_ns * 1e-9

    def release(self, int64_t size, int64_t batches):
        self.lock()
        self.held_bytes -= size
        self.held_batches -= batches
        cdef bint wakes = self.idle
        self.unlock()
        if wakes:
            with nogil:  # Waking a thread is a call to the kernel.
                self.lock()
                self.call_a_thread()
                self.unlock()

    def end(self, failure=None):
        """Let the consumer take what is queued, and then get None, or `failure`."""
        self.failure = self.failure or failure
        self.lock()
        self.ended = True
        pthread_cond_signal(&self.has_window)
        self.unlock()

    def clear(self):
        """After `stop`, drop the queued windows. A thread that is stuck in `serve` keeps their memory."""
        self.lock()
        self.untaken = 0
        self.ready_batches = 0
        self.unlock()
        if self.stopped and not self.serving:
            self.plans.clear()
            self.read_in_python = None
