"""Which blocks a cache holds, in the order of their last use. A block takes 36 bytes, and no Python object."""

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint64_t
from libc.stdlib cimport calloc, free, realloc

from dlio._native.prng cimport mix

cdef enum:
    # Node 0 is no block. It ends each chain, and closes the ring of uses: its `newer` is the least recently used.
    NONE = 0
    FIRST_NODES = 64


cdef struct Node:
    uint64_t hash
    int64_t size
    int32_t older, newer
    int32_t chain  # the next node in its bucket, or in the list of free nodes


@cython.final
cdef class LruIndex:
    """The hashes and sizes of blocks that together take at most `capacity_bytes`."""

    cdef Node* nodes
    cdef int32_t* buckets
    cdef int64_t room  # the number of nodes and of buckets, which is a power of two
    cdef int64_t used  # nodes from here on have never held a block
    cdef int32_t first_free
    cdef readonly int64_t capacity_bytes, held_bytes, count

    def __cinit__(self, int64_t capacity_bytes):
        self.capacity_bytes = capacity_bytes
        self.nodes = <Node*>calloc(FIRST_NODES, sizeof(Node))
        self.buckets = <int32_t*>calloc(FIRST_NODES, sizeof(int32_t))
        if not self.nodes or not self.buckets:
            raise MemoryError
        self.room = FIRST_NODES
        self.used = 1

    def __dealloc__(self):
        free(self.nodes)
        free(self.buckets)

    cdef int32_t* link_to(self, uint64_t hash) noexcept:
        # Return the link that points to a block's node, or the NONE at the end of the chain where it would be.
        cdef int32_t* link = &self.buckets[mix(hash) & (self.room - 1)]
        while link[0] != NONE and self.nodes[link[0]].hash != hash:
            link = &self.nodes[link[0]].chain
        return link

    cdef void unlink(self, int32_t node) noexcept:
        self.nodes[self.nodes[node].older].newer = self.nodes[node].newer
        self.nodes[self.nodes[node].newer].older = self.nodes[node].older

    cdef void make_newest(self, int32_t node) noexcept:
        cdef int32_t newest = self.nodes[NONE].older
        self.nodes[node].older = newest
        self.nodes[node].newer = NONE
        self.nodes[newest].newer = node
        self.nodes[NONE].older = node

    cdef bint refresh(self, uint64_t hash) noexcept:
        cdef int32_t node = self.link_to(hash)[0]
        if node != NONE:
            self.unlink(node)
            self.make_newest(node)
        return node != NONE

    cdef grow(self):
        # Double the room. Every node holds a block when this is called.
        cdef int64_t node
        if 2 * self.room > INT32_MAX:
            raise MemoryError("a rank's cache holds at most a billion blocks")
        cdef Node* nodes = <Node*>realloc(self.nodes, 2 * self.room * sizeof(Node))
        if not nodes:
            raise MemoryError
        self.nodes = nodes
        cdef int32_t* buckets = <int32_t*>calloc(2 * self.room, sizeof(int32_t))
        if not buckets:
            raise MemoryError
        free(self.buckets)
        self.buckets = buckets
        self.room *= 2
        for node in range(1, self.used):
            nodes[node].chain = NONE
            self.link_to(nodes[node].hash)[0] = <int32_t>node

    cdef uint64_t evict_oldest(self) noexcept:
        cdef int32_t node = self.nodes[NONE].newer
        self.link_to(self.nodes[node].hash)[0] = self.nodes[node].chain
        self.unlink(node)
        self.nodes[node].chain = self.first_free
        self.first_free = node
        self.held_bytes -= self.nodes[node].size
        self.count -= 1
        return self.nodes[node].hash

    cdef add(self, uint64_t hash, int64_t size):
        cdef int32_t node = self.first_free
        if node != NONE:
            self.first_free = self.nodes[node].chain
        else:
            if self.used == self.room:
                self.grow()
            node = <int32_t>self.used
            self.used += 1
        self.nodes[node] = Node(hash, size, NONE, NONE, NONE)
        self.link_to(hash)[0] = node
        self.make_newest(node)
        self.held_bytes += size
        self.count += 1

    def prefix(self, list hashes not None):
        """Return how many of `hashes` are held, from the first on. This is no use of them."""
        cdef Py_ssize_t found = 0
        while found < len(hashes) and self.link_to(hashes[found])[0] != NONE:
            found += 1
        return found

    def use(self, list hashes not None):
        """Make each of `hashes` that is held the most recently used, in turn."""
        for hash in hashes:
            self.refresh(hash)

    def insert(self, list hashes not None, int64_t size):
        """Use or add each of `hashes` in turn. Return those that were added, and those that were evicted for them."""
        if not 0 < size <= self.capacity_bytes:
            raise ValueError(f"a block of {size} bytes cannot be in a cache of {self.capacity_bytes}")
        added = []
        evicted = []
        for hash in hashes:
            if not self.refresh(hash):
                while self.held_bytes > self.capacity_bytes - size:
                    evicted.append(self.evict_oldest())
                self.add(hash, size)
                added.append(hash)
        return added, evicted
