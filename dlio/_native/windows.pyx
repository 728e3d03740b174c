"""Lays out several windows at once: their requests, jobs and buffers. `pipeline/stages.py` has the terms."""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from dlio._native.buffers cimport ANY_CORE, Pool, new_table
from dlio._native.decoding cimport Decoding
from dlio._native.plans cimport Job, Plan, Window
from dlio._native.ranges cimport Cut, RequestRules
from dlio._native.tables cimport AT, BUFFER, LENGTH, SAMPLE, WIDTH

cdef enum:
    ALIGNMENT = 64


@cython.final
@cython.no_gc_clear
cdef class PlannedWindows(Plan):
    """Consecutive windows that a `ReaderPool` can read and deliver without Python.

    `samples` and `pieces` are in the order of reading, and the windows lie between the rows `bounds` of `samples`.
    `places` gives each sample's place in its window, unless it is None and that is the order of reading. `ended` has
    rows of (window, file), for the files to close after each.

    A window has one buffer, for its samples as they are delivered. Where decoding `copies` or resizes them, each job is
    read into a buffer of its own from `job_pool`. The few of those that are in use stay in the CPU's cache.

    Where the pool's own decoder does not serve, `decode` is called with a job's samples, pieces, raw buffer and
    window's buffer, and with the samples' places in the window.
    """

    def __cinit__(
        self, RequestRules rules not None, samples, pieces, const int64_t[::1] bounds not None, places,
        const int64_t[:, ::1] ended not None, *, decode, Pool pool not None, Pool job_pool not None, bint copies,
        int64_t resized_bytes, int64_t batch_size, int64_t most_batches, int64_t overhead_bytes, int64_t first_serial,
    ):
        cdef Window* window
        cdef int64_t number, count
        cdef bint sound
        self.decode_in_python = decode
        self.pool = pool
        self.job_pool = job_pool
        self.block = rules.block
        self.most_batches = most_batches
        self.in_place = not (copies or resized_bytes)
        self.reordered = places is not None
        self.sample_table = samples
        self.piece_table = pieces
        self.place_array = places
        self.delivered_table = new_table(len(samples), WIDTH) if self.reordered else samples
        self.samples = samples
        self.pieces = pieces
        self.places = places
        self.delivered = self.delivered_table
        self.request_table = new_table(len(pieces), WIDTH)
        self.requests = self.request_table
        count = bounds.shape[0] - 1
        if count < 1 or bounds[0] or bounds[count] != len(samples) or (self.reordered and len(places) != len(samples)):
            raise ValueError("the windows must cover the samples")
        self.arrays = [None] * count
        self.allocate(count, min(len(samples), count * rules.most_jobs_of_any()), ended)
        for number in range(count):
            window = &self.windows[number]
            window.serial = first_serial + number
            window.first_sample = bounds[number]
            window.end_sample = bounds[number + 1]
            window.batches = (window.end_sample - window.first_sample + batch_size - 1) // batch_size
            window.held_bytes = overhead_bytes * (window.end_sample - window.first_sample)
        with nogil:
            sound = self.lay_out(rules, copies, resized_bytes)
        if not sound:
            raise ValueError("each window must have pieces of its own, which are ranges of files")

    def __dealloc__(self):
        cdef int64_t i
        for i in range(self.window_count):
            self.pool.give_back(&self.windows[i].block)

    cdef bint lay_out(self, RequestRules rules, bint copies, int64_t resized_bytes) noexcept nogil:
        cdef Cut* cuts = <Cut*>malloc((rules.most_jobs_of_any() + 1) * sizeof(Cut))
        cdef int64_t* requests
        cdef Window* window
        cdef Job* job
        cdef int64_t number, i, first_piece, made, jobs, raw_bytes, copied_bytes, final_bytes
        cdef int64_t piece = 0
        cdef int64_t request = 0
        for number in range(self.window_count if cuts else 0):
            window = &self.windows[number]
            first_piece = piece
            while piece < self.pieces.shape[0] and self.pieces[piece, SAMPLE] < window.end_sample:
                piece += 1
            if piece == first_piece or self.pieces[first_piece, SAMPLE] != window.first_sample:
                break
            requests = &self.requests[request, 0]
            made = rules.cover(&self.samples[0, 0], &self.pieces[0, 0], first_piece, piece, requests, &raw_bytes)
            if made < 0:
                break
            jobs = rules.cut(&self.pieces[0, 0], requests, made, cuts)
            cuts[jobs] = Cut(made, piece, window.end_sample)
            window.first_job = self.job_count
            for i in range(jobs):
                job = &self.jobs[self.job_count]
                job.window = window
                job.first_request = request + cuts[i].request
                job.end_request = request + cuts[i + 1].request
                job.first_piece = cuts[i].piece
                job.end_piece = cuts[i + 1].piece
                job.first_sample = cuts[i].sample
                job.end_sample = cuts[i + 1].sample
                self.job_count += 1
            window.end_job = self.job_count
            window.unstarted_jobs = jobs
            window.unfinished_jobs = jobs
            request += made
            copied_bytes = self.place_copies(window) if copies else 0
            final_bytes = resized_bytes * (window.end_sample - window.first_sample)
            window.held_bytes += raw_bytes + copied_bytes + final_bytes
            window.buffer_bytes = final_bytes if resized_bytes else copied_bytes if copies else raw_bytes
        free(cuts)
        return self.windows[self.window_count - 1].end_job > 0

    cdef int64_t place_copies(self, const Window* window) noexcept nogil:
        # Lay decoded copies end to end in the order of delivery, so that a batch of them is one array. Return their
        # bytes. The table of delivered samples is still free, and holds the sums meanwhile.
        cdef int64_t i
        cdef int64_t first = window.first_sample
        cdef int64_t used = 0
        if self.reordered:
            for i in range(first, window.end_sample):
                self.delivered[first + self.places[i], LENGTH] = self.samples[i, LENGTH]
        for i in range(first, window.end_sample):
            self.delivered[i, AT] = used
            used += self.delivered[i, LENGTH]
        if self.reordered:
            for i in range(first, window.end_sample):
                self.samples[i, AT] = self.delivered[first + self.places[i], AT]
        return used

    cdef void take_buffer(self, Window* window, int core) noexcept nogil:
        # The buffer stays NULL if there is no memory.
        cdef int64_t usual_bytes = window.buffer_bytes // window.batches * self.most_batches
        cdef bint is_shared = window.end_job - window.first_job > 1
        window.block = self.pool.lease(window.buffer_bytes, self.block, usual_bytes, ANY_CORE if is_shared else core)
        window.buffer = window.block.start

    cdef bint find_memory(self, Job* job, int core) noexcept nogil:
        if not self.in_place:
            self.use_scratch(job, core)
        return job.window.buffer and (self.in_place or job.scratch.start)

    cdef void use_scratch(self, Job* job, int core) noexcept nogil:
        # Move a job's requests and pieces into a buffer of its own. Its start stays NULL if there is no memory.
        cdef int64_t alignment = max(self.block, <int64_t>ALIGNMENT)
        cdef int64_t start = self.requests[job.first_request, AT] & -alignment
        cdef int64_t end = self.requests[job.end_request - 1, AT] + self.requests[job.end_request - 1, LENGTH]
        cdef int64_t i
        for i in range(job.first_request, job.end_request):
            self.requests[i, AT] -= start
        for i in range(job.first_piece, job.end_piece):
            self.pieces[i, AT] -= start
        job.scratch_bytes = ((end + alignment - 1) & -alignment) - start
        self.largest_scratch_bytes = max(self.largest_scratch_bytes, job.scratch_bytes)
        job.scratch = self.job_pool.lease(job.scratch_bytes, self.block, self.largest_scratch_bytes, core)

    cdef void begin_decoding(self, const Job* job, Decoding* decoding) noexcept nogil:
        cdef Window* window = job.window
        memset(decoding, 0, sizeof(Decoding))
        decoding.samples = &self.samples[job.first_sample, 0]
        decoding.pieces = &self.pieces[job.first_piece, 0]
        decoding.count = job.end_piece - job.first_piece
        decoding.raw = job.scratch.start if job.scratch.start else window.buffer
        decoding.raw_bytes = job.scratch_bytes if job.scratch.start else window.buffer_bytes
        decoding.out = window.buffer
        decoding.out_bytes = window.buffer_bytes
        if decoding.count != job.end_sample - job.first_sample:
            decoding.damage = "a sample is not one piece"

    cdef int64_t deliver(self, const Job* job) noexcept nogil:
        # Enter a job's decoded samples in the table of delivered ones.
        cdef int64_t i
        cdef int64_t first = job.window.first_sample
        cdef int64_t size = 0
        for i in range(job.first_sample, job.end_sample):
            self.samples[i, BUFFER] = job.window.serial
            size += self.samples[i, LENGTH]
            if self.reordered:
                memcpy(&self.delivered[first + self.places[i], 0], &self.samples[i, 0], WIDTH * sizeof(int64_t))
        return size

    cdef buffer_of(self, Window* window):
        # Return a started window's buffer as an array.
        if window.block.start:
            self.arrays[window - self.windows] = self.pool.as_array(&window.block, window.buffer_bytes)
        return self.arrays[window - self.windows]

    cdef raw_of(self, Job* job):
        return self.buffer_of(job.window) if self.in_place else Plan.raw_of(self, job)

    cdef decode(self, Job* job, raw):
        cdef int64_t first = job.window.first_sample
        if self.reordered:
            places = self.place_array[job.first_sample:job.end_sample]
        else:
            places = range(job.first_sample - first, job.end_sample - first)
        samples = self.sample_table[job.first_sample:job.end_sample]
        pieces = self.piece_table[job.first_piece:job.end_piece]
        self.decode_in_python(samples, pieces, raw, self.buffer_of(job.window), places)

    cdef tuple samples_of(self, Window* window):
        buffers = {window.serial: self.buffer_of(window)}
        self.arrays[window - self.windows] = None
        return self.delivered_table[window.first_sample:window.end_sample], buffers, window.sample_bytes
