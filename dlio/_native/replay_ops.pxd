cdef enum:
    # The numbers of `dlio.traces.model.Op`. A test holds the two together.
    OPEN = 0
    CLOSE = 1
    READ = 2
    WRITE = 3
    SYNC = 4
    DATASYNC = 5
    STAT = 6
    FSTAT = 7
    LIST = 8
    MKDIR = 9
    RMDIR = 10
    RENAME = 11
    UNLINK = 12
    TRUNCATE = 13
    ALLOCATE = 14
    MMAP = 15
    ADVISE = 16
    WRITE_BACK = 0x100  # of the same module

    # The columns of the table of handles. A handle stands for one open file, in all processes that inherit it.
    OPENER = 0  # the event that opens it, which is its first use if the trace has no open for it
    LAST_USE = 1
    USES = 2
    FLAGS = 3
    HANDLE_COLUMNS = 4

    # The columns of the table of arrivals. An arrival is a file that the job found where no event has made one, such as
    # a link or a socket in a new folder. It is made beforehand under another name, and moved there when it is needed.
    ARRIVAL_EVENT = 0
    ARRIVAL_PATH = 1
    ARRIVAL_NODE = 2
    ARRIVAL_COLUMNS = 3

    # The bits of an event's marks.
    IS_AWAITED = 1
    HAS_ARRIVALS = 2
    EVICTS = 4

    # A lane's progress is twice the number of its latest event, plus one of these.
    BEGUN = 1
    ENDED = 2
