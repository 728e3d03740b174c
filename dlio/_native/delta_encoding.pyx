"""Delta encoding for many values of a few kinds: each is stored as its differences from the first of its kind.

A value is a tree of tuples and dataclasses. Its skeleton is that tree with its Nones, booleans and simple NumPy types,
and everything else is a leaf. A value's record lists the leaves that differ, each as its number, type and content, and
ends with a 0.
"""

import pickle
from array import array

import numpy as np

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE, PyByteArray_Resize
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

from dlio._native.varint cimport LONGEST_VARINT, put_varint, take_varint

cdef enum:
    # The types of leaves.
    INTEGER = 0
    REAL = 1
    INTEGER_ARRAY = 2
    PICKLED = 3

    NO_MORE = 0x7FFFFFFF  # the leaf number that a cursor has at the end of a record

cdef object LEAF = ...
cdef object ndarray = np.ndarray
cdef object numpy_type = np.dtype
cdef object numpy_integer = np.integer
cdef object numpy_boolean = type(np.True_)
cdef list ARRAY_TYPES = [np.dtype(name) for name in ("i8", "u8", "i4", "u4", "i2", "u2", "i1", "u1")]
cdef dict ARRAY_NUMBERS = {dtype: number for number, dtype in enumerate(ARRAY_TYPES)}


cdef object skeleton_of(value, list leaves):
    cdef type kind = type(value)
    if kind is int or kind is float or kind is str or kind is ndarray:
        leaves.append(value)
        return LEAF
    if value is None or kind is bool:
        return value
    if isinstance(value, tuple):
        return (kind, *[skeleton_of(part, leaves) for part in value])
    if isinstance(value, numpy_type) and value.names is None:
        return value
    if kind is numpy_boolean:
        return bool(value)
    if hasattr(kind, "__dataclass_fields__"):
        return (kind, *[skeleton_of(getattr(value, name), leaves) for name in kind.__dataclass_fields__])
    leaves.append(int(value) if isinstance(value, numpy_integer) else value)
    return LEAF


cdef bint same(first, second) except -1:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) is ndarray:
        return first.shape == second.shape and first.dtype == second.dtype and first.tobytes() == second.tobytes()
    return first == second


@cython.final
cdef class DeltaEncoder:
    """Encodes values into `data`, and notes the kind of each in `kinds` and the start of its record in `starts`.

    For each kind, `skeletons` has the skeleton and the start of a record with all leaves of the first value. An encoder
    is not thread-safe.
    """

    cdef readonly bytearray data
    cdef readonly list skeletons
    cdef readonly object kinds, starts
    cdef dict known

    def __init__(self):
        self.data = bytearray(8)  # offset 0 holds the empty record, for values with no differences
        self.skeletons = []
        self.kinds = array("i")
        self.starts = array("q")
        self.known = {}

    cdef int put(self, const void* source, Py_ssize_t length) except -1:
        # Append `length` bytes from `source`, or zeros if it is NULL.
        cdef Py_ssize_t size = PyByteArray_GET_SIZE(self.data)
        PyByteArray_Resize(self.data, size + length)
        if source:
            memcpy(PyByteArray_AS_STRING(self.data) + size, source, length)
        else:
            memset(PyByteArray_AS_STRING(self.data) + size, 0, length)
        return 0

    cdef int put_number(self, uint64_t number) except -1:
        cdef uint8_t[LONGEST_VARINT] text
        return self.put(text, put_varint(text, number) - text)

    cdef int put_leaf(self, int64_t number, leaf) except -1:
        cdef uint64_t head = (number + 1) << 2
        cdef double real
        cdef bytes content
        if type(leaf) is int and -(2**62) < leaf < 2**62:
            self.put_number(head | INTEGER)
            return self.put_number(abs(leaf) << 1 | (leaf < 0))
        if isinstance(leaf, float):
            real = leaf
            self.put_number(head | REAL)
            return self.put(&real, sizeof(real))
        if type(leaf) is ndarray and leaf.dtype in ARRAY_NUMBERS:
            self.put_number(head | INTEGER_ARRAY)
            self.put_number(leaf.ndim << 3 | ARRAY_NUMBERS[leaf.dtype])
            for length in leaf.shape:
                self.put_number(length)
            self.put(NULL, -len(self.data) & (leaf.itemsize - 1))
            content = leaf.tobytes()
        else:
            content = pickle.dumps(leaf)
            self.put_number(head | PICKLED)
            self.put_number(len(content))
        return self.put(<const char*>content, len(content))

    def add(self, value, traits):
        """Append a value. Values are of one kind if their skeletons and their `traits` are equal."""
        cdef list firsts
        cdef list leaves = []
        cdef Py_ssize_t number
        cdef Py_ssize_t start = len(self.data)
        skeleton = skeleton_of(value, leaves)
        found = self.known.get((skeleton, traits))
        if found is None:
            for number in range(len(leaves)):
                self.put_leaf(number, leaves[number])
            self.put_number(0)
            found = len(self.skeletons), leaves
            self.known[skeleton, traits] = found
            self.skeletons.append((skeleton, start))
            start = len(self.data)
        kind, firsts = found
        for number in range(len(leaves)):
            if not same(leaves[number], firsts[number]):
                self.put_leaf(number, leaves[number])
        if len(self.data) == start:
            start = 0
        else:
            self.put_number(0)
        self.kinds.append(kind)
        self.starts.append(start)

    def finish(self):
        """Return the data, in a whole number of 64-bit words. Nothing can be added after this."""
        self.put(NULL, -len(self.data) & 7)
        return np.frombuffer(self.data, np.uint8)


cdef struct Cursor:
    const uint8_t* base
    const uint8_t* at
    # The leaf that has just been read.
    int64_t leaf, integer, length
    int leaf_type, array_type, axes
    double real
    const uint8_t* shape
    const uint8_t* content


cdef void advance(Cursor* cursor) noexcept nogil:
    cdef uint64_t number = take_varint(&cursor.at)
    cdef int _axis
    if not number:
        cursor.leaf = NO_MORE
        return
    cursor.leaf = (number >> 2) - 1
    cursor.leaf_type = number & 3
    if cursor.leaf_type == REAL:
        memcpy(&cursor.real, cursor.at, sizeof(double))
        cursor.at += sizeof(double)
        return
    number = take_varint(&cursor.at)
    if cursor.leaf_type == INTEGER:
        cursor.integer = -<int64_t>(number >> 1) if number & 1 else <int64_t>(number >> 1)
        return
    cursor.length = number
    if cursor.leaf_type == INTEGER_ARRAY:
        cursor.array_type = number & 7
        cursor.axes = number >> 3
        cursor.shape = cursor.at
        cursor.length = 8 >> (cursor.array_type >> 1)
        number = cursor.length - 1
        for _axis in range(cursor.axes):
            cursor.length *= take_varint(&cursor.at)
        cursor.at += (cursor.base - cursor.at) & number
    cursor.content = cursor.at
    cursor.at += cursor.length


@cython.final
cdef class Node:
    """A node in the tree of a kind's first value. Leaves are numbered depth first, and its own end before `end`."""

    cdef object value, kind
    cdef list parts  # None for a leaf or a constant
    cdef int64_t end
    cdef bint is_leaf

    cdef object assemble(self, list values):
        return tuple.__new__(self.kind, values) if issubclass(self.kind, tuple) else self.kind(*values)

    cdef Node part(self, str name):
        names = getattr(self.kind, "_fields", None) or list(getattr(self.kind, "__dataclass_fields__", ()))
        return self.parts[names.index(name)] if self.parts is not None else None


@cython.final
cdef class DeltaDecoder:
    """Decodes the values of one or more encoders. Arrays in the values are views of `data`."""

    cdef object data
    cdef const uint8_t[::1] bytes_of_data
    cdef const int32_t[::1] kinds
    cdef const int64_t[::1] starts
    cdef list roots, first_starts
    cdef readonly list firsts  # the first value of each kind

    def __init__(self, data, skeletons, kinds, starts):
        cdef Cursor cursor
        cdef int64_t leaves
        self.data = data
        self.bytes_of_data = data
        self.kinds = kinds
        self.starts = starts
        self.first_starts = [start for _, start in skeletons]
        self.roots = []
        for skeleton, start in skeletons:
            leaves = 0
            self.begin(&cursor, start)
            self.roots.append(self.node(skeleton, &cursor, &leaves))
        self.firsts = [(<Node>root).value for root in self.roots]

    cdef void begin(self, Cursor* cursor, int64_t start) noexcept nogil:
        cursor.base = &self.bytes_of_data[0]
        cursor.at = cursor.base + start
        advance(cursor)

    cdef object take_leaf(self, Cursor* cursor):
        if cursor.leaf_type == INTEGER:
            value = cursor.integer
        elif cursor.leaf_type == REAL:
            value = cursor.real
        elif cursor.leaf_type == PICKLED:
            value = pickle.loads(cursor.content[:cursor.length])
        else:
            shape = [take_varint(&cursor.shape) for _ in range(cursor.axes)]
            value = ndarray(shape, ARRAY_TYPES[cursor.array_type], self.data, cursor.content - cursor.base)
        advance(cursor)
        return value

    cdef Node node(self, skeleton, Cursor* cursor, int64_t* leaves):
        cdef Node node = Node()
        node.is_leaf = skeleton is LEAF
        if node.is_leaf:
            node.value = self.take_leaf(cursor)
            leaves[0] += 1
        elif type(skeleton) is tuple:
            node.kind = skeleton[0]
            node.parts = [self.node(part, cursor, leaves) for part in skeleton[1:]]
            node.value = node.assemble([(<Node>part).value for part in node.parts])
        else:
            node.value = skeleton
        node.end = leaves[0]
        return node

    cdef object patched(self, Node node, Cursor* cursor):
        if cursor.leaf >= node.end:
            return node.value
        if node.is_leaf:
            return self.take_leaf(cursor)
        return node.assemble([self.patched(<Node>part, cursor) for part in node.parts])

    def __len__(self):
        return self.starts.shape[0]

    def __getitem__(self, int64_t number):
        cdef Cursor cursor
        if not 0 <= number < self.starts.shape[0]:
            raise IndexError(number)
        self.begin(&cursor, self.starts[number])
        return self.patched(<Node>self.roots[self.kinds[number]], &cursor)

    cdef int64_t integer(self, int64_t start, int64_t leaf, int64_t otherwise) except? -2:
        cdef Cursor cursor
        self.begin(&cursor, start)
        while cursor.leaf < leaf:
            advance(&cursor)
        if cursor.leaf != leaf:
            return otherwise
        if cursor.leaf_type == INTEGER_ARRAY and cursor.array_type == 0:
            return (cursor.content - cursor.base) // 8
        if cursor.leaf_type != INTEGER:
            raise TypeError("a column holds integers, or the places of arrays of int64")
        return cursor.integer

    def column(self, str name, int64_t missing):
        """Return the attribute `a.b` of every value, without building the values. A None on the way gives `missing`.

        For an array of int64, the result is the index of its first item in `data` viewed as int64.
        """
        result = np.empty(len(self), np.int64)
        cdef int64_t[::1] out = result
        cdef int64_t[::1] leaves = np.full(len(self.roots), -1, np.int64)
        cdef int64_t[::1] usual = np.empty(len(self.roots), np.int64)
        cdef Py_ssize_t kind, number
        cdef Node node
        for kind, node in enumerate(self.roots):
            for step in name.split("."):
                node = node and node.part(step)
            if node is not None and node.is_leaf:
                leaves[kind] = node.end - 1
            usual[kind] = self.integer(self.first_starts[kind], leaves[kind], missing)
        for number in range(out.shape[0]):
            kind = self.kinds[number]
            out[number] = self.integer(self.starts[number], leaves[kind], usual[kind])
        return result
