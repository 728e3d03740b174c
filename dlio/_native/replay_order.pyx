"""One pass over a trace's events, which finds what a replay needs and a trace does not say.

That is: which open file each call used, which files were there before the job began, and which calls of one thread
have to wait for another's. A *node* is a file or a folder, whatever its name is now. Each path begins with the node of
its own number. A *lane* is a thread of the replay.
"""

import array

import numpy as np

cimport cython
from cpython cimport array
from libc.errno cimport EEXIST, EINVAL, EISDIR, ENOENT
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t

from dlio._native.replay_ops cimport (
    ALLOCATE,
    ARRIVAL_COLUMNS,
    ARRIVAL_NODE,
    ARRIVAL_PATH,
    BEGUN,
    CLOSE,
    DATASYNC,
    ENDED,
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
)

cdef extern from "<fcntl.h>" nogil:
    enum:
        O_ACCMODE
        O_APPEND
        O_CREAT
        O_DIRECT
        O_DIRECTORY
        O_EXCL
        O_PATH
        O_RDONLY
        O_RDWR
        O_TRUNC
        O_WRONLY

cdef enum:
    NONE = -1
    CLOSED_KEPT = 16  # A copy of a closed descriptor may live on, so a file's latest closed handles can still be found.
    ADDED_KEPT = 256  # A handle that the trace never opened serves until so many more of its kind have been added.
    MOST_ANCESTORS = 32
    SECTOR_BYTES = 512  # O_DIRECT takes nothing finer.
    MOST_WAITS = 100000000

    # How an event uses a name or a node's content. Events that use it in one way, but for ALONE, need no order.
    UNUSED = 0
    READING = 1
    WRITING = 2
    ALONE = 3


cdef struct Order:
    # The latest events that used something in one way, and those before them. Each list has an event for each lane.
    int64_t latest, earlier
    uint8_t way, earlier_way


cdef struct Name:
    Order order
    int64_t node  # It stays when the name is removed, since descriptors may still be open.
    bint is_removed


cdef struct Node:
    Order order
    int64_t newest_handle
    int64_t least_bytes, most_bytes  # what the reads tell of its size before the job
    int64_t written_end, written_bytes, used_bytes
    uint8_t is_present, existed, is_made, is_folder, is_searched, is_opened, has_bytes, is_emptied


cdef struct Handle:
    int64_t row[HANDLE_COLUMNS]
    int64_t position, older
    int64_t added  # its number among the handles that the trace never opened, or 0
    int32_t lane, process, waiting_lane
    bint is_closed


cdef inline bint is_writable(int64_t flags) noexcept:
    return flags & O_ACCMODE != O_RDONLY


cdef inline bint allows(int64_t flags, int op, bint is_aligned) noexcept:
    if flags & O_PATH:
        return op == CLOSE or op == FSTAT
    if flags & O_DIRECT and (op == READ or op == WRITE) and not is_aligned:
        return False
    if op == READ or op == MMAP or op == LIST:
        return flags & O_ACCMODE != O_WRONLY
    return is_writable(flags) if op == WRITE or op == TRUNCATE or op == ALLOCATE else True


cdef inline int64_t append(array.array values, int64_t value) except -1:
    cdef Py_ssize_t place = len(values)
    array.resize_smart(values, place + 1)
    values.data.as_longlongs[place] = value
    return place


cdef void* address(uint8_t[::1] data) noexcept:
    return &data[0]


cdef bint is_within(values, int64_t least, int64_t bound) except -1:
    column = np.asarray(values)
    return column.size == 0 or (column.min() >= least and column.max() < bound)


@cython.final
cdef class Ordering:
    """Making one does the pass. It fills in the offsets that the trace does not give."""

    cdef const uint8_t[::1] op, is_changed
    cdef const int32_t[::1] file, result, lane, thread, process, parent_process, parent
    cdef const int64_t[::1] start_ns, duration_ns, requested, move_bounds
    cdef const int64_t[:, ::1] moves
    cdef int64_t[::1] offset, first_wait
    cdef int32_t[::1] handle_of
    cdef uint8_t[::1] marks
    cdef array.array waits, arrivals
    cdef array.array members  # pairs of an event and the place of the next pair
    cdef object name_memory, node_memory, handle_memory
    cdef Name* names
    cdef Node* nodes
    cdef Handle* handles
    cdef int64_t path_count, node_count, most_nodes, handle_count, added_count, used_bytes
    cdef readonly int64_t peak_written_bytes

    def __init__(self, events, lane, process, parent_process, parent, is_changed, move_bounds, moves):
        """`process` is each thread's, and `parent` each path's. `is_changed` marks names that are made or removed.

        A rename's `requested` numbers its range in `move_bounds`. The `moves` in that range are the paths that it
        renames, each with its new path or -1.
        """
        self.op = events.op
        self.file = events.file
        self.result = events.result
        self.thread = events.thread
        self.start_ns = events.start_ns
        self.duration_ns = events.duration_ns
        self.offset = events.offset
        self.requested = events.requested
        self.lane = lane
        self.process = process
        self.parent_process = parent_process
        self.parent = parent
        self.is_changed = is_changed
        self.move_bounds = move_bounds
        self.moves = moves
        self.path_count = len(parent)
        self.check(events)
        self.allocate(events)
        cdef int64_t event
        for event in range(self.op.shape[0]):
            self.take(event)
            self.first_wait[event + 1] = len(self.waits)

    cdef int check(self, events) except -1:
        cdef int64_t paths = self.path_count
        columns = [events.file, events.result, events.thread, events.offset, events.requested, self.lane]
        columns += [events.start_ns, events.duration_ns]
        if any([len(column) != len(self.op) for column in columns]) or len(self.is_changed) != paths:
            raise ValueError("the columns differ in length")
        renames = (events.op == RENAME) & (events.result >= 0)
        if not (
            paths
            and len(self.op) < 2**31 - 1
            and self.moves.shape[1] == 2
            and is_within(self.file, 0, paths)
            and is_within(self.thread, 0, len(self.process))
            and is_within(self.process, 0, len(self.parent_process))
            and is_within(self.parent_process, NONE, len(self.parent_process))
            and is_within(self.parent, NONE, paths)
            and (np.asarray(self.parent) < np.arange(paths)).all()
            and is_within(self.offset, NONE, 1 << 62)
            and is_within(self.requested, NONE, 1 << 61)
            and is_within(events.offset[events.op == RENAME], 0, paths)
            and is_within(events.requested[renames], 0, len(self.move_bounds) - 1)
            and is_within(self.move_bounds, 0, len(self.moves) + 1)
            and is_within(np.asarray(self.moves)[:, 0], 0, paths)
            and is_within(np.asarray(self.moves)[:, 1], NONE, paths)
        ):
            raise ValueError("an event refers to what is not there")
        return 0

    cdef int allocate(self, events) except -1:
        # There is room for two nodes and a handle for each event. Pages that stay untouched take no memory.
        cdef int64_t count = len(events.op)
        cdef int64_t path
        self.most_nodes = 2 * (self.path_count + count)
        self.name_memory = np.zeros(self.path_count * sizeof(Name), np.uint8)
        self.node_memory = np.zeros(self.most_nodes * sizeof(Node), np.uint8)
        self.handle_memory = np.zeros((count + 1) * sizeof(Handle), np.uint8)
        self.names = <Name*>address(self.name_memory)
        self.nodes = <Node*>address(self.node_memory)
        self.handles = <Handle*>address(self.handle_memory)
        self.handle_of = np.full(count, NONE, np.int32)
        self.first_wait = np.zeros(count + 1, np.int64)
        self.marks = np.zeros(count, np.uint8)
        self.waits = array.array("q")
        self.arrivals = array.array("q")
        self.members = array.array("q", [0])  # No pair is at place 0, which ends a list.
        for path in range(self.path_count):
            self.names[path].node = self.new_node()
        return 0

    cdef int64_t new_node(self) except -1:
        if self.node_count == self.most_nodes:
            raise OverflowError("too many nodes")
        self.nodes[self.node_count].newest_handle = NONE
        self.nodes[self.node_count].most_bytes = INT64_MAX
        self.node_count += 1
        return self.node_count - 1

    # The order between lanes.

    cdef int wait(self, int64_t event, int64_t earlier, bint may_overlap) except -1:
        if self.lane[event] == self.lane[earlier]:
            return 0
        if len(self.waits) >= MOST_WAITS:
            raise OverflowError("too many waits")
        # Calls that overlapped in the job may overlap again, or a long fsync would hold up every writer.
        may_overlap = may_overlap and self.start_ns[earlier] + self.duration_ns[earlier] > self.start_ns[event]
        append(self.waits, 2 * earlier + (BEGUN if may_overlap else ENDED))
        self.marks[earlier] |= IS_AWAITED
        return 0

    cdef int use(self, Order* order, int way, int64_t event) except -1:
        cdef long long* members = self.members.data.as_longlongs
        cdef int64_t member = order.latest
        if way == ALONE or way != order.way:
            order.earlier = order.latest
            order.earlier_way = order.way
            order.latest = 0
            order.way = way
        else:
            while member:
                if self.lane[members[member]] == self.lane[event]:  # This lane has waited already.
                    members[member] = event
                    return 0
                member = members[member + 1]
        member = order.earlier
        while member:
            self.wait(event, members[member], way != ALONE and order.earlier_way != ALONE)
            member = members[member + 1]
        member = append(self.members, event)
        append(self.members, order.latest)
        order.latest = member
        return 0

    cdef int look_up(self, int64_t path, int64_t event) except -1:
        while path != NONE:
            if self.is_changed[path]:
                self.use(&self.names[path].order, READING, event)
            path = self.parent[path]
        return 0

    cdef int change_name(self, int64_t path, int64_t event) except -1:
        cdef int64_t folder = self.parent[path]
        self.use(&self.names[path].order, ALONE, event)
        if folder != NONE:
            self.require(folder, event).is_folder = True
            self.use(&self.node_at(folder).order, WRITING, event)
        return 0

    cdef int read_content(self, Node* node, int64_t event) except -1:
        if node.order.way != UNUSED:  # Most files are never written, and need no lists.
            self.use(&node.order, READING, event)
        return 0

    # What was there before the job.

    cdef inline Node* node_at(self, int64_t path) noexcept:
        return &self.nodes[self.names[path].node]

    cdef void mark_existed(self, int64_t node) noexcept:
        if node >= self.path_count:
            return
        self.nodes[node].existed = True
        while self.parent[node] != NONE:
            node = self.parent[node]
            self.nodes[node].existed = True
            self.nodes[node].is_present = True
            self.nodes[node].is_folder = True

    cdef inline bint is_there(self, int64_t path) noexcept:
        return self.node_at(path).is_present and not self.names[path].is_removed

    cdef bint is_too_late(self, int64_t path, int64_t event) except -1:
        # Return whether nothing that is at this path now can have been there before the job.
        cdef int64_t folder = self.parent[path]
        return self.names[path].is_removed or (folder != NONE and self.require(folder, event).is_made)

    cdef Node* create(self, int64_t path, int64_t event) except NULL:
        if self.is_too_late(path, event):
            self.names[path].node = self.new_node()
            self.names[path].is_removed = False
        self.change_name(path, event)
        cdef Node* node = self.node_at(path)
        node.is_present = True
        node.is_made = True
        return node

    cdef Node* require(self, int64_t path, int64_t event) except NULL:
        # A call has found something at this path. If no event made it, it was there before the job, or is an arrival.
        if self.is_there(path):
            return self.node_at(path)
        if not self.is_too_late(path, event):
            self.node_at(path).is_present = True
            self.mark_existed(self.names[path].node)
            return self.node_at(path)
        self.create(path, event).existed = True
        self.arrivals.extend([event, path, self.names[path].node])
        self.marks[event] |= HAS_ARRIVALS
        return self.node_at(path)

    cdef void release(self, Node* node) noexcept:
        self.used_bytes -= node.used_bytes
        node.used_bytes = 0
        node.written_bytes = 0

    cdef void note_written(self, Node* node, int64_t end, int64_t length) noexcept:
        node.has_bytes = True
        node.written_end = max(node.written_end, end)
        node.written_bytes += length
        self.used_bytes -= node.used_bytes
        node.used_bytes = min(node.written_end, node.written_bytes)
        self.used_bytes += node.used_bytes
        self.peak_written_bytes = max(self.peak_written_bytes, self.used_bytes)

    cdef void note_size(self, int64_t path, int64_t end) noexcept:
        # The file has bytes up to `end`. Those that the job has not written were there before.
        cdef Node* node = self.node_at(path)
        if end > node.written_end and not node.is_emptied:
            node.least_bytes = max(node.least_bytes, end)
            self.mark_existed(self.names[path].node)

    # Handles.

    cdef int generations(self, int32_t process, int32_t ancestor) noexcept:
        cdef int count
        for count in range(MOST_ANCESTORS):
            if process == ancestor:
                return count
            process = self.parent_process[process]
            if process == NONE:
                break
        return NONE

    cdef int64_t find_handle(self, Node* node, int64_t event, bint must_be_open) noexcept:
        # Prefer an open handle to a closed one, then the thread's own, then the nearest process's, and then the newest.
        cdef int64_t number = node.newest_handle
        cdef int64_t best = NONE
        cdef int least_cost = 4 * MOST_ANCESTORS
        cdef bint is_aligned = not (max(self.offset[event], 0) | self.requested[event]) % SECTOR_BYTES
        cdef int cost
        cdef Handle* handle
        while number != NONE:
            handle = &self.handles[number]
            if allows(handle.row[FLAGS], self.op[event], is_aligned) and not self.is_spent(handle, must_be_open):
                if handle.lane == self.lane[event] and not handle.is_closed and self.is_own(handle, event):
                    return number
                cost = self.generations(self.process[self.thread[event]], handle.process)
                if cost != NONE and cost + handle.is_closed * MOST_ANCESTORS < least_cost:
                    best = number
                    least_cost = cost + handle.is_closed * MOST_ANCESTORS
            number = handle.older
        return best

    cdef inline bint is_own(self, Handle* handle, int64_t event) noexcept:
        return self.thread[handle.row[OPENER]] == self.thread[event]

    cdef inline bint is_spent(self, Handle* handle, bint must_be_open) noexcept:
        return (must_be_open and handle.is_closed) or (handle.added and self.added_count - handle.added >= ADDED_KEPT)

    cdef int64_t new_handle(self, Node* node, int64_t event, int64_t flags) noexcept:
        cdef Handle* handle = &self.handles[self.handle_count]
        cdef Handle* newer = handle
        cdef Handle* other
        cdef int closed = 0
        handle.row[OPENER] = event
        handle.row[FLAGS] = flags
        handle.lane = self.lane[event]
        handle.waiting_lane = handle.lane
        handle.process = self.process[self.thread[event]]
        handle.older = node.newest_handle
        while newer.older != NONE:
            other = &self.handles[newer.older]
            closed += other.is_closed
            if (other.is_closed and closed > CLOSED_KEPT) or self.is_spent(other, False):
                newer.older = other.older
            else:
                newer = other
        node.newest_handle = self.handle_count
        node.is_opened = True
        self.handle_count += 1
        return self.handle_count - 1

    cdef Handle* attach(self, int64_t number, int64_t event) except NULL:
        cdef Handle* handle = &self.handles[number]
        if handle.waiting_lane != self.lane[event]:
            self.wait(event, handle.row[OPENER], False)
            handle.waiting_lane = self.lane[event]
        handle.row[LAST_USE] = event
        handle.row[USES] += 1
        self.handle_of[event] = number
        return handle

    # The events.

    cdef int open(self, int64_t event, int64_t flags) except -1:
        cdef int64_t path = self.file[event]
        cdef Node* node
        if flags & O_CREAT and not self.is_there(path):
            self.create(path, event)
        elif flags & O_TRUNC:
            self.use(&self.names[path].order, ALONE, event)
        node = self.require(path, event)
        if flags & O_TRUNC or (flags & O_CREAT and flags & O_EXCL):
            node.is_emptied = True
            self.release(node)
        if flags & O_DIRECTORY:
            node.is_folder = True
        if not is_writable(flags):  # On NFS, only an open that follows the writer's close is sure to see its bytes.
            self.read_content(node, event)
        self.attach(self.new_handle(node, event, flags), event)
        return 0

    cdef Handle* handle_for(self, int64_t event) except NULL:
        # The trace may lack the open, as it does for a file that a shell redirected the job's output to.
        cdef int op = self.op[event]
        cdef int64_t number = self.find_handle(self.node_at(self.file[event]), event, False)
        if number != NONE:
            return self.attach(number, event)
        self.open(event, O_RDWR | O_CREAT if op == WRITE or op == ALLOCATE else O_RDONLY)
        self.added_count += 1
        self.handles[self.handle_count - 1].added = self.added_count
        return &self.handles[self.handle_count - 1]

    cdef int take_with_handle(self, int64_t event) except -1:
        cdef int op = self.op[event]
        cdef int64_t path = self.file[event]
        cdef int64_t moved = self.result[event]
        cdef Handle* handle = self.handle_for(event)
        cdef Node* node = self.node_at(path)
        cdef bint appends = op == WRITE and handle.row[FLAGS] & O_APPEND
        if self.offset[event] == NONE:
            self.offset[event] = max(node.written_end, node.least_bytes) if appends else handle.position
        cdef int64_t offset = self.offset[event]
        if op == READ:
            handle.position = min(offset + moved, <int64_t>1 << 61)
            node.has_bytes = True
            self.note_size(path, offset + moved if moved else 0)
            if moved < self.requested[event] and not node.is_emptied:
                node.most_bytes = min(node.most_bytes, offset + moved)
        elif op == WRITE:
            handle.position = min(offset + moved, <int64_t>1 << 61)
            if appends and not node.written_end:
                self.note_size(path, offset)
            self.note_written(node, offset + moved, moved)
        elif op == ALLOCATE:
            self.note_written(node, offset + self.requested[event], self.requested[event])
        elif op == CLOSE and handle.process == self.process[self.thread[event]]:
            handle.is_closed = True
        if op == WRITE or op == ALLOCATE or (op == CLOSE and is_writable(handle.row[FLAGS]) and node.order.way):
            self.use(&node.order, WRITING, event)
        elif op == READ or op == SYNC or op == DATASYNC or op == MMAP:
            self.read_content(node, event)
        return 0

    cdef int rename(self, int64_t event) except -1:
        cdef int64_t source = self.file[event]
        cdef int64_t target = self.offset[event]
        cdef int64_t row
        if source == target:
            return 0
        self.change_name(source, event)
        self.change_name(target, event)
        if not self.names[target].is_removed:
            self.release(self.node_at(target))
        for row in range(self.move_bounds[self.requested[event]], self.move_bounds[self.requested[event] + 1]):
            source = self.moves[row, 0]
            target = self.moves[row, 1]
            if target != NONE:
                self.names[target].node = self.names[source].node
                self.names[target].is_removed = self.names[source].is_removed
            self.names[source].is_removed = True
        return 0

    cdef int take_by_name(self, int64_t event) except -1:
        cdef int op = self.op[event]
        cdef int64_t path = self.file[event]
        cdef int64_t number
        cdef Node* node = self.require(path, event)
        if op == LIST or op == RMDIR:
            node.is_folder = True
        if op == LIST or op == TRUNCATE:  # They may have been by name, or on an open file.
            number = self.find_handle(node, event, True)
            if number != NONE:
                self.attach(number, event)
        if op == LIST:
            self.read_content(node, event)
        elif op == TRUNCATE:
            self.use(&self.names[path].order, ALONE, event)
            node.is_emptied = True
            node.written_end = max(node.written_end, self.offset[event])
        elif op == UNLINK or op == RMDIR:
            self.change_name(path, event)
            self.names[path].is_removed = True
            self.release(node)
        elif op == RENAME:
            self.rename(event)
        return 0

    cdef int take_failure(self, int64_t event) except -1:
        cdef int error = -self.result[event]
        cdef int64_t path = self.file[event]
        cdef Node* node
        if error == ENOENT and self.parent[path] != NONE:
            self.node_at(self.parent[path]).is_searched = True
        elif error == EEXIST or error == EISDIR or error == EINVAL:
            node = self.require(path, event)
            if self.op[event] == MKDIR or error == EISDIR:
                node.is_folder = True
        return 0

    cdef int take(self, int64_t event) except -1:
        cdef int op = self.op[event]
        cdef int64_t path = self.file[event]
        self.look_up(path, event)
        if op == RENAME:
            self.look_up(self.offset[event], event)
        if self.result[event] < 0:
            self.take_failure(event)
        elif op == OPEN:
            self.open(event, self.requested[event])
        elif op == MKDIR:
            self.create(path, event).is_folder = True
        elif op == STAT or op == LIST or op == TRUNCATE or op == UNLINK or op == RMDIR or op == RENAME:
            self.take_by_name(event)
        else:
            self.take_with_handle(event)
        return 0

    # What was found.

    def links(self):
        """Return each event's handle or -1, where its waits begin, all waits, and each event's marks."""
        waits = np.array(self.waits, np.int64)
        return np.asarray(self.handle_of), np.asarray(self.first_wait), waits, np.asarray(self.marks)

    def handle_table(self):
        """Return a row for each handle: its opener, its last use, the number of its uses, and its flags."""
        rows = self.handle_memory[: self.handle_count * sizeof(Handle)].view(np.int64)
        return rows.reshape(-1, sizeof(Handle) // 8)[:, :HANDLE_COLUMNS].copy()

    def arrival_table(self):
        """Return a row for each arrival, in their order: its event, its path and its node."""
        return np.array(self.arrivals, np.int64).reshape(-1, ARRIVAL_COLUMNS)

    def initial_files(self, const int64_t[::1] largest_bytes not None):
        """Return for each path, and then each arrival: if a folder is to be made, a file's size or -1, if it is opened.

        `largest_bytes` are the largest sizes that the trace saw at each path, or -1.
        """
        if largest_bytes.shape[0] != self.path_count:
            raise ValueError("there is not a size for each path")
        arrivals = self.arrival_table()
        cdef int64_t[::1] paths = np.append(np.arange(self.path_count), arrivals[:, ARRIVAL_PATH])
        cdef int64_t[::1] nodes = np.append(np.arange(self.path_count), arrivals[:, ARRIVAL_NODE])
        cdef uint8_t[::1] is_folder = np.zeros(len(paths), np.uint8)
        cdef uint8_t[::1] is_opened = np.zeros(len(paths), np.uint8)
        cdef int64_t[::1] sizes = np.full(len(paths), NONE, np.int64)
        cdef int64_t row, seen
        cdef Node* node
        for row in range(paths.shape[0]):
            node = &self.nodes[nodes[row]]
            seen = largest_bytes[paths[row]]
            is_opened[row] = node.is_opened
            if node.existed and (node.is_folder or (node.is_searched and not node.has_bytes)):
                is_folder[row] = True
            elif node.existed:
                sizes[row] = max(node.least_bytes, min(seen if seen > node.written_end else 0, node.most_bytes))
        return np.asarray(is_folder).view(bool), np.asarray(sizes), np.asarray(is_opened).view(bool)
