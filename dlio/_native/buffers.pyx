"""Pooled buffers that go back to their pool when the last view of them dies."""

import numpy as np

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport free
from posix.mman cimport (
    MADV_HUGEPAGE, MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap, mremap, munmap,
)
from posix.stdlib cimport posix_memalign

from dlio._native.locks cimport (
    pthread_atfork, pthread_mutex_init, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock,
)

cdef extern from "<sys/mman.h>":
    enum:
        MREMAP_MAYMOVE

cdef enum:
    CACHE_LINE = 64
    HUGE_PAGE = 2097152
    MOST_SPARE_BYTES = 67108864
    SMALLEST_POOLED = 131072  # below this malloc recycles memory itself, and mappings are a limited resource

# One lock guards all pools, so that a fork can hold it. A child process frees the batches that it inherited.
cdef pthread_mutex_t mutex


cdef void lock() noexcept nogil:
    pthread_mutex_lock(&mutex)


cdef void unlock() noexcept nogil:
    pthread_mutex_unlock(&mutex)


pthread_mutex_init(&mutex, NULL)
pthread_atfork(lock, unlock, unlock)

cdef object frombuffer = np.frombuffer
cdef object BYTE = np.dtype(np.uint8)


cdef inline size_t in_whole_grains(size_t size) noexcept nogil:
    cdef size_t grain = HUGE_PAGE if size >= HUGE_PAGE else SMALLEST_POOLED
    return (size + grain - 1) // grain * grain


@cython.final
cdef class Pool:
    """A pool of buffers. It reuses memory, because faulting in fresh pages costs more than reading into them.

    It never waits for a buffer, and never holds more bytes than were in use at its peak. Any thread may use it.
    """

    def take(self, size_t size, size_t alignment=0):
        """Return an uninitialised array of `size` bytes. `alignment` is a power of two, up to the size of a page."""
        cdef Block block = self.lease(size, alignment, size, ANY_CORE)
        if not block.start:
            raise MemoryError(f"cannot allocate a buffer of {size} bytes")
        return self.as_array(&block, size)

    cdef as_array(self, Block* block, size_t size):
        # Return an array of a leased block's first bytes. The array owns the block from then on.
        cdef PooledBuffer owner = PooledBuffer.__new__(PooledBuffer)
        owner.pool = self
        owner.block = block[0]
        owner.size = size
        block.start = NULL
        return frombuffer(owner, BYTE)

    cdef Block lease(self, size_t size, size_t alignment, size_t usual_size, int core) noexcept nogil:
        # Return a block of at least `size` bytes. Its start is NULL if there is no memory. An idle block of up to
        # `usual_size` is given as it is, since it would soon have to grow again. One that was last leased for the same
        # `core` comes first: overwriting what lies in another core's cache is up to a third slower.
        cdef void* start = NULL
        if size < SMALLEST_POOLED:
            posix_memalign(&start, max(alignment, <size_t>CACHE_LINE), size or 1)
            return Block(<uint8_t*>start, size, core)
        cdef size_t wanted
        lock()
        if not self.idle_count and spare.idle_count:
            self.adopt_spare(size)
        cdef Block block = self.reuse(size, usual_size, core, &wanted)
        unlock()
        if block.size == wanted:
            return block
        if block.start:
            start = mremap(block.start, block.size, wanted, MREMAP_MAYMOVE)
        else:
            start = mmap(NULL, wanted, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        if start != MAP_FAILED:
            madvise(start, wanted, MADV_HUGEPAGE)
            return Block(<uint8_t*>start, wanted, core)
        if block.start:
            munmap(block.start, block.size)
        lock()
        self.leased_bytes -= wanted
        unlock()
        return Block(NULL, 0, core)

    cdef void adopt_spare(self, size_t size) noexcept nogil:
        # Make the spare block that suits `size` best an idle one of this pool.
        cdef int chosen = spare.best_idle(size, in_whole_grains(size), ANY_CORE)
        self.idle[0] = spare.idle[chosen]
        self.idle_count = 1
        self.most_bytes = max(self.most_bytes, self.leased_bytes + self.idle[0].size)
        spare.idle_count -= 1
        spare.idle[chosen] = spare.idle[spare.idle_count]

    cdef int best_idle(self, size_t size, size_t largest, int core) noexcept nogil:
        # Return an idle block of `size` to `largest` bytes, or else the next larger, or else the newest. -1 is none.
        cdef int i
        cdef int fitting = -1
        cdef int larger = -1
        for i in range(self.idle_count - 1, -1, -1):  # newest first: it may still be in the CPU's cache
            if self.idle[i].size > largest:
                larger = i if larger < 0 or self.idle[i].size < self.idle[larger].size else larger
            elif self.idle[i].size >= size:
                if core == ANY_CORE or self.idle[i].core == core:
                    return i
                fitting = max(fitting, i)
        return fitting if fitting >= 0 else larger if larger >= 0 else self.idle_count - 1

    cdef Block reuse(self, size_t size, size_t usual_size, int core, size_t* wanted) noexcept nogil:
        # Return an idle block or the front of one, or an empty one. `wanted` is the size that it must be given.
        cdef Block block = Block(NULL, 0, core)
        cdef size_t largest = in_whole_grains(in_whole_grains(max(size, usual_size)) + 1)
        cdef int i
        cdef int chosen = self.best_idle(size, largest, core)
        wanted[0] = in_whole_grains(size)
        if chosen >= 0 and self.idle[chosen].size > largest:
            block = Block(self.idle[chosen].start, wanted[0], core)
            self.idle[chosen].start += block.size
            self.idle[chosen].size -= block.size
        elif chosen >= 0:
            block = Block(self.idle[chosen].start, self.idle[chosen].size, core)
            wanted[0] = block.size if block.size >= size else wanted[0]
            self.idle_count -= 1
            for i in range(chosen, self.idle_count):
                self.idle[i] = self.idle[i + 1]
        self.leased_bytes += wanted[0]
        self.most_bytes = max(self.most_bytes, self.leased_bytes)
        self.trim(self.most_bytes - self.leased_bytes)
        return block

    cdef void trim(self, size_t room) noexcept nogil:
        # Keep the newest idle blocks that fit in `room`.
        cdef int i
        cdef int kept = 0
        for i in range(self.idle_count - 1, -1, -1):
            if self.idle[i].size <= room:
                room -= self.idle[i].size
            else:
                munmap(self.idle[i].start, self.idle[i].size)
                self.idle[i].size = 0
        for i in range(self.idle_count):
            if self.idle[i].size:
                self.idle[kept] = self.idle[i]
                kept += 1
        self.idle_count = kept

    cdef bint keep(self, Block block) noexcept nogil:
        if self.idle_count == MOST_IDLE:
            return False
        self.idle[self.idle_count] = block
        self.idle_count += 1
        return True

    cdef void give_back(self, Block* block) noexcept nogil:
        # End the lease of a block, if it has one.
        cdef bint kept
        if not block.start:
            return
        if block.size < SMALLEST_POOLED:
            free(block.start)
        else:
            lock()
            self.leased_bytes -= block.size
            kept = self.keep(block[0]) if not self.closed else self.leaves_spare and keep_spare(block[0])
            unlock()
            if not kept:
                munmap(block.start, block.size)
        block.start = NULL

    cdef void drop_idle(self, bint leave_spare) noexcept nogil:
        while leave_spare and self.idle_count and keep_spare(self.idle[self.idle_count - 1]):
            self.idle_count -= 1
        self.trim(0)

    cdef void empty(self) noexcept nogil:
        lock()
        self.closed = True
        self.drop_idle(self.leaves_spare)
        unlock()

    def close(self, *, bint leave_spare=False):
        """Free the idle blocks now, and each leased block when its last view dies.

        With `leave_spare`, up to 64 MiB stay with the process for the next pool. Fresh pages would take a quarter of
        the time of a short epoch.
        """
        self.leaves_spare = leave_spare
        self.empty()

    def __dealloc__(self):
        self.empty()


cdef Pool spare = Pool()  # It only holds the blocks that closed pools have left.


cdef bint keep_spare(Block block) noexcept nogil:
    # Return whether there was room. The lock is held.
    cdef size_t size = block.size
    cdef int i
    for i in range(spare.idle_count):
        size += spare.idle[i].size
    return size <= MOST_SPARE_BYTES and spare.keep(block)


@cython.final
@cython.no_gc
cdef class PooledBuffer:
    """The owner of one block, and the base of every array that views it."""

    cdef Pool pool
    cdef Block block
    cdef size_t size

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.block.start, self.size, 0, flags)

    def __dealloc__(self):
        if self.block.start:
            self.pool.give_back(&self.block)


# The tables of small samples have a pool too. malloc would return each to the kernel, and fault the next one in.
cdef Pool tables = Pool()


cdef new_table(Py_ssize_t rows, Py_ssize_t columns):
    cdef size_t size = rows * columns * sizeof(int64_t)
    if size < SMALLEST_POOLED:
        return np.empty((rows, columns), np.int64)
    return np.ndarray((rows, columns), np.int64, tables.take(size))


def free_idle_tables(*, bint leave_spare=False):
    lock()
    tables.drop_idle(leave_spare)
    tables.most_bytes = 0
    unlock()
