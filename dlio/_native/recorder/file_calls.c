/* Wrappers of the calls that open, close, read, write, map and sync files. */
#include "recorder.h"

#include <sys/mman.h>
#include <sys/uio.h>

#ifndef RWF_APPEND
#define RWF_APPEND 0x10
#endif
#define CLOSE_RANGE_ONLY_ON_EXEC 4

/* Opening. The names with underscores are those that _FORTIFY_SOURCE calls. */

#define TAKE_MODE(flags)                                                                               \
    va_list arguments;                                                                                 \
    va_start(arguments, flags);                                                                        \
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t) : 0; \
    va_end(arguments)

#define WRAP_OPENS(suffix)                                                                                      \
    WRAP(int, open##suffix, const char *path, int flags, ...) {                                                 \
        TAKE_MODE(flags);                                                                                       \
        TIMED(NEXT(open##suffix, path, flags, mode), note_open(&call, AT_FDCWD, path, flags));                  \
    }                                                                                                           \
    WRAP(int, openat##suffix, int folder, const char *path, int flags, ...) {                                   \
        TAKE_MODE(flags);                                                                                       \
        TIMED(NEXT(openat##suffix, folder, path, flags, mode), note_open(&call, folder, path, flags));          \
    }                                                                                                           \
    WRAP(int, __open##suffix##_2, const char *path, int flags) {                                                \
        TIMED(NEXT(__open##suffix##_2, path, flags), note_open(&call, AT_FDCWD, path, flags));                  \
    }                                                                                                           \
    WRAP(int, __openat##suffix##_2, int folder, const char *path, int flags) {                                  \
        TIMED(NEXT(__openat##suffix##_2, folder, path, flags), note_open(&call, folder, path, flags));          \
    }                                                                                                           \
    WRAP(int, creat##suffix, const char *path, mode_t mode) {                                                   \
        TIMED(NEXT(creat##suffix, path, mode), note_open(&call, AT_FDCWD, path, O_WRONLY | O_CREAT | O_TRUNC)); \
    }                                                                                                           \
    WRAP(int, mkstemp##suffix, char *path) {                                                                    \
        TIMED(NEXT(mkstemp##suffix, path), note_temporary(&call, path, 0));                                     \
    }                                                                                                           \
    WRAP(int, mkstemps##suffix, char *path, int kept) {                                                         \
        TIMED(NEXT(mkstemps##suffix, path, kept), note_temporary(&call, path, 0));                              \
    }                                                                                                           \
    WRAP(int, mkostemp##suffix, char *path, int flags) {                                                        \
        TIMED(NEXT(mkostemp##suffix, path, flags), note_temporary(&call, path, flags));                         \
    }                                                                                                           \
    WRAP(int, mkostemps##suffix, char *path, int kept, int flags) {                                             \
        TIMED(NEXT(mkostemps##suffix, path, kept, flags), note_temporary(&call, path, flags));                  \
    }

static void note_temporary(const struct call *call, const char *path, int flags) {
    note_open(call, AT_FDCWD, path, (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL);
}

WRAP_OPENS()
WRAP_OPENS(64)

/* Closing and copying descriptors. */

WRAP(int, close, int fd) {
    uint64_t file = before_close(fd);
    if (!file) return NEXT(close, fd);
    TIMED(NEXT(close, fd), log_event(OP_CLOSE, &call, file, UNKNOWN, 0));
}

WRAP(int, close_range, unsigned first, unsigned last, int flags) {
    if (!(flags & CLOSE_RANGE_ONLY_ON_EXEC)) forget_descriptors(first, last);
    return NEXT(close_range, first, last, flags);
}

WRAP(void, closefrom, int first) {
    forget_descriptors(first, UINT_MAX);
    if (HAS_NEXT(closefrom)) next_closefrom(first);
}

WRAP(int, dup, int fd) {
    TIMED(NEXT(dup, fd), note_duplicate(fd, result));
}

WRAP(int, dup2, int fd, int copy) {
    TIMED(NEXT(dup2, fd, copy), note_duplicate(fd, result));
}

WRAP(int, dup3, int fd, int copy, int flags) {
    TIMED(NEXT(dup3, fd, copy, flags), note_duplicate(fd, result));
}

static void note_fcntl(int fd, int command, uintptr_t argument, int result) {
    if (command == F_DUPFD || command == F_DUPFD_CLOEXEC) note_duplicate(fd, result);
    if (command == F_SETFL && argument & O_APPEND) note_position(fd, UNKNOWN);
}

#define WRAP_FCNTL(name)                                            \
    WRAP(int, name, int fd, int command, ...) {                     \
        va_list arguments;                                          \
        va_start(arguments, command);                               \
        uintptr_t argument = va_arg(arguments, uintptr_t);          \
        va_end(arguments);                                          \
        int result = NEXT(name, fd, command, argument);             \
        if (result >= 0) note_fcntl(fd, command, argument, result); \
        return result;                                              \
    }

WRAP_FCNTL(fcntl)
WRAP_FCNTL(fcntl64)

/* A file that the job closed by a raw system call is still in the table, and a pipe or a socket may get its number. */

static int forgotten(int fd) {
    if (fd >= 0) forget_descriptors(fd, fd);
    return fd;
}

static int both_forgotten(int result, const int *fds) {
    if (result == 0) {
        forgotten(fds[0]);
        forgotten(fds[1]);
    }
    return result;
}

WRAP(int, pipe, int *fds) {
    return both_forgotten(NEXT(pipe, fds), fds);
}

WRAP(int, pipe2, int *fds, int flags) {
    return both_forgotten(NEXT(pipe2, fds, flags), fds);
}

WRAP(int, socketpair, int domain, int type, int protocol, int *fds) {
    return both_forgotten(NEXT(socketpair, domain, type, protocol, fds), fds);
}

WRAP(int, socket, int domain, int type, int protocol) {
    return forgotten(NEXT(socket, domain, type, protocol));
}

WRAP(int, accept, int fd, void *address, void *length) {
    return forgotten(NEXT(accept, fd, address, length));
}

WRAP(int, accept4, int fd, void *address, void *length, int flags) {
    return forgotten(NEXT(accept4, fd, address, length, flags));
}

WRAP(int, eventfd, unsigned value, int flags) {
    return forgotten(NEXT(eventfd, value, flags));
}

/* Reading and writing. */

static void note_vectors(
    enum op op, const struct call *call, int fd, int64_t offset, const struct iovec *parts, int count) {
    int64_t requested = 0;
    for (int part = 0; call->result >= 0 && part < count; part++) requested += parts[part].iov_len;
    note_transfer(op, call, fd, offset, requested);
}

WRAP(ssize_t, read, int fd, void *data, size_t size) {
    TIMED(NEXT(read, fd, data, size), note_transfer(OP_READ, &call, fd, UNKNOWN, size));
}

WRAP(ssize_t, __read_chk, int fd, void *data, size_t size, size_t room) {
    TIMED(NEXT(__read_chk, fd, data, size, room), note_transfer(OP_READ, &call, fd, UNKNOWN, size));
}

WRAP(ssize_t, write, int fd, const void *data, size_t size) {
    TIMED(NEXT(write, fd, data, size), note_transfer(OP_WRITE, &call, fd, UNKNOWN, size));
}

WRAP(ssize_t, readv, int fd, const struct iovec *parts, int count) {
    TIMED(NEXT(readv, fd, parts, count), note_vectors(OP_READ, &call, fd, UNKNOWN, parts, count));
}

WRAP(ssize_t, writev, int fd, const struct iovec *parts, int count) {
    TIMED(NEXT(writev, fd, parts, count), note_vectors(OP_WRITE, &call, fd, UNKNOWN, parts, count));
}

#define WRAP_POSITIONED(suffix)                                                                                    \
    WRAP(off_t, lseek##suffix, int fd, off_t offset, int whence) {                                                 \
        off_t position = NEXT(lseek##suffix, fd, offset, whence);                                                  \
        if (position >= 0) note_position(fd, position);                                                            \
        return position;                                                                                           \
    }                                                                                                              \
    WRAP(ssize_t, pread##suffix, int fd, void *data, size_t size, off_t at) {                                      \
        TIMED(NEXT(pread##suffix, fd, data, size, at), note_transfer(OP_READ, &call, fd, at, size));               \
    }                                                                                                              \
    WRAP(ssize_t, __pread##suffix##_chk, int fd, void *data, size_t size, off_t at, size_t room) {                 \
        TIMED(NEXT(__pread##suffix##_chk, fd, data, size, at, room), note_transfer(OP_READ, &call, fd, at, size)); \
    }                                                                                                              \
    WRAP(ssize_t, pwrite##suffix, int fd, const void *data, size_t size, off_t at) {                               \
        TIMED(NEXT(pwrite##suffix, fd, data, size, at), note_transfer(OP_WRITE, &call, fd, at, size));             \
    }                                                                                                              \
    WRAP(ssize_t, preadv##suffix, int fd, const struct iovec *parts, int count, off_t at) {                        \
        TIMED(NEXT(preadv##suffix, fd, parts, count, at), note_vectors(OP_READ, &call, fd, at, parts, count));     \
    }                                                                                                              \
    WRAP(ssize_t, pwritev##suffix, int fd, const struct iovec *parts, int count, off_t at) {                       \
        TIMED(NEXT(pwritev##suffix, fd, parts, count, at), note_vectors(OP_WRITE, &call, fd, at, parts, count));   \
    }

/* preadv2 and pwritev2 take an offset of -1, which is UNKNOWN, for the descriptor's position. */
#define WRAP_FLAGGED(reading, writing)                                                                          \
    WRAP(ssize_t, reading, int fd, const struct iovec *parts, int count, off_t at, int flags) {                 \
        TIMED(NEXT(reading, fd, parts, count, at, flags), note_vectors(OP_READ, &call, fd, at, parts, count));  \
    }                                                                                                           \
    WRAP(ssize_t, writing, int fd, const struct iovec *parts, int count, off_t at, int flags) {                 \
        if (flags & RWF_APPEND) note_position(fd, UNKNOWN);                                                     \
        TIMED(NEXT(writing, fd, parts, count, at, flags), note_vectors(OP_WRITE, &call, fd, at, parts, count)); \
    }

WRAP_POSITIONED()
WRAP_POSITIONED(64)
WRAP_FLAGGED(preadv2, pwritev2)
WRAP_FLAGGED(preadv64v2, pwritev64v2)

/* A copy inside the kernel is logged as a read and then a write, which share its time. */
static void note_copy(const struct call *call, int from, const off_t *from_end, int to, const off_t *to_end) {
    if (call->result < 0) return; /* Programs try these calls, and fall back on others. */
    struct call reading = *call;
    struct call writing = *call;
    reading.end_ns = (call->start_ns + call->end_ns) / 2;
    writing.start_ns = reading.end_ns;
    note_transfer(OP_READ, &reading, from, from_end ? *from_end - call->result : UNKNOWN, call->result);
    if (call->result) note_transfer(OP_WRITE, &writing, to, to_end ? *to_end - call->result : UNKNOWN, call->result);
}

WRAP(ssize_t, sendfile, int to, int from, off_t *offset, size_t size) {
    TIMED(NEXT(sendfile, to, from, offset, size), note_copy(&call, from, offset, to, NULL));
}

WRAP(ssize_t, sendfile64, int to, int from, off_t *offset, size_t size) {
    TIMED(NEXT(sendfile64, to, from, offset, size), note_copy(&call, from, offset, to, NULL));
}

WRAP(ssize_t, copy_file_range, int from, off_t *from_at, int to, off_t *to_at, size_t size, unsigned flags) {
    TIMED(NEXT(copy_file_range, from, from_at, to, to_at, size, flags), note_copy(&call, from, from_at, to, to_at));
}

WRAP(ssize_t, splice, int from, off_t *from_at, int to, off_t *to_at, size_t size, unsigned flags) {
    TIMED(NEXT(splice, from, from_at, to, to_at, size, flags), note_copy(&call, from, from_at, to, to_at));
}

/* Syncing, sizing, advising and mapping. */

WRAP(int, fsync, int fd) {
    TIMED(NEXT(fsync, fd), note_on_descriptor(OP_SYNC, &call, fd, UNKNOWN, 0));
}

WRAP(int, syncfs, int fd) {
    TIMED(NEXT(syncfs, fd), note_on_descriptor(OP_SYNC, &call, fd, UNKNOWN, 0));
}

WRAP(int, fdatasync, int fd) {
    TIMED(NEXT(fdatasync, fd), note_on_descriptor(OP_DATASYNC, &call, fd, UNKNOWN, 0));
}

/* The calls named posix_* return an error's number. */
static void note_range(enum op op, struct call *call, int fd, off_t at, off_t size, int error, int result) {
    call->result = error ? -error : result;
    note_on_descriptor(op, call, fd, at, size);
}

/* This makes nothing durable, so it counts as advice and not as a sync. */
WRAP(int, sync_file_range, int fd, off_t at, off_t size, unsigned flags) {
    TIMED(NEXT(sync_file_range, fd, at, size, flags),
          note_range(OP_ADVISE, &call, fd, at, size, -call.result, WRITE_BACK | flags));
}

WRAP(ssize_t, readahead, int fd, off_t at, size_t size) {
    TIMED(NEXT(readahead, fd, at, size), note_range(OP_ADVISE, &call, fd, at, size, -call.result, POSIX_FADV_WILLNEED));
}

/* An allocator maps memory before this library has started, and dlsym may allocate. */
#define WRAP_RANGES(suffix)                                                                                          \
    WRAP(int, ftruncate##suffix, int fd, off_t size) {                                                               \
        TIMED(NEXT(ftruncate##suffix, fd, size), note_on_descriptor(OP_TRUNCATE, &call, fd, size, 0));               \
    }                                                                                                                \
    WRAP(int, fallocate##suffix, int fd, int mode, off_t at, off_t size) {                                           \
        TIMED(NEXT(fallocate##suffix, fd, mode, at, size),                                                           \
              note_range(OP_ALLOCATE, &call, fd, at, size, -call.result, mode));                                     \
    }                                                                                                                \
    WRAP(int, posix_fallocate##suffix, int fd, off_t at, off_t size) {                                               \
        TIMED(NEXT(posix_fallocate##suffix, fd, at, size), note_range(OP_ALLOCATE, &call, fd, at, size, result, 0)); \
    }                                                                                                                \
    WRAP(int, posix_fadvise##suffix, int fd, off_t at, off_t size, int advice) {                                     \
        TIMED(NEXT(posix_fadvise##suffix, fd, at, size, advice),                                                     \
              note_range(OP_ADVISE, &call, fd, at, size, result, advice));                                           \
    }                                                                                                                \
    WRAP(intptr_t, mmap##suffix, void *address, size_t size, int protection, int flags, int fd, off_t at) {          \
        if (!next_mmap##suffix) return syscall(SYS_mmap, address, size, protection, flags, fd, at);                  \
        if (flags & MAP_ANONYMOUS) return next_mmap##suffix(address, size, protection, flags, fd, at);               \
        TIMED(next_mmap##suffix(address, size, protection, flags, fd, at),                                           \
              note_range(OP_MMAP, &call, fd, at, size, result == -1 ? call.saved_errno : 0, 0));                     \
    }

WRAP_RANGES()
WRAP_RANGES(64)
