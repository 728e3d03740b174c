/* The library that `dlio record` preloads into a job. It wraps the C library's file calls, and needs no Python.
 *
 * A wrapper may run in a signal handler, or between vfork and exec. So nothing here waits for a lock or calls malloc,
 * and the library's own calls go straight to the kernel. No descriptor is kept open, since a job may close them all.
 */
#pragma once

/* These would turn the names that are wrapped into others. */
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../tick_clock.h"

#pragma GCC visibility push(hidden)

#define UNKNOWN (-1)
#define WRITE_BACK 0x100 /* as in traces/model.py */
/* Any other kind of thread-local variable may be allocated at its first use. */
#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))

/* Those up to STEP are `Op` of traces/model.py. The others are no events:
 * NAME and TEXT: a path and its hash. See `struct name_row` in log.c.
 * SIZE: `offset` is the size of `file`.
 * PROGRAM: `file` is about to be run.
 * RANK: `offset` is the rank that torch.distributed gave this process. */
enum op {
    OP_OPEN, OP_CLOSE, OP_READ, OP_WRITE, OP_SYNC, OP_DATASYNC, OP_STAT, OP_FSTAT, OP_LIST, OP_MKDIR, OP_RMDIR,
    OP_RENAME, OP_UNLINK, OP_TRUNCATE, OP_ALLOCATE, OP_MMAP, OP_ADVISE, OP_EPOCH, OP_WAIT, OP_STEP,
    NOTE_NAME = 128, NOTE_TEXT, NOTE_SIZE, NOTE_PROGRAM, NOTE_RANK,
};

/* What a process used that cannot be followed: `Unseen` of traces/account.py. */
enum unseen { UNSEEN_IO_URING = 1, UNSEEN_AIO = 2, UNSEEN_STDIO = 4, UNSEEN_TF_GRAPH = 8 };

/* A call that has returned. */
struct call {
    int64_t start_ns;
    int64_t end_ns;
    int64_t result; /* minus errno if it failed */
    int saved_errno; /* which the wrapper restores last */
};

/* log.c */
extern bool recording;
extern pid_t own_pid;
extern THREAD_LOCAL TickClock thread_clock;
extern uint32_t folder_generation; /* Raised when the working folder changes. */
bool start_logs(const char *folder);
void forget_logs(void);
void log_event(enum op op, const struct call *call, uint64_t file, int64_t offset, int64_t requested);
uint64_t log_name(int folder_fd, const char *path);
uint64_t log_name_as_given(const char *name);
uint64_t log_name_of_descriptor(int fd);
void log_other_bytes(int64_t bytes, int64_t now);
void log_unseen(enum unseen what);
void look_for_rings(void);

/* descriptors.c */
enum kind {
    KIND_UNKNOWN,   /* closed, or made by a call that is not wrapped */
    KIND_UNCHECKED, /* opened by name, and not yet known to be a plain file */
    KIND_FILE,
    KIND_OTHER,     /* a pipe, a socket, a folder or a device */
};

struct descriptor {
    uint64_t file;       /* the hash of its path, or 0 */
    int64_t position;
    int64_t listing_start_ns;
    int64_t listing_ns;
    int32_t entries;
    uint32_t generation; /* `position` holds only while this equals `sharing_generation` */
    uint8_t kind;
    bool is_used;        /* read, written, mapped or listed */
    bool is_opened_by_opendir;
};

extern uint32_t sharing_generation; /* Raised when another process may have come to share the open files. */
struct descriptor *descriptor_at(int fd);
struct descriptor *open_file(int fd);
void note_open(const struct call *call, int folder_fd, const char *path, int flags);
void note_fstat(const struct call *call, int fd, mode_t mode, int64_t size);
void note_transfer(enum op op, const struct call *call, int fd, int64_t offset, int64_t requested);
void note_on_descriptor(enum op op, const struct call *call, int fd, int64_t offset, int64_t requested);
void note_position(int fd, int64_t position);
void note_duplicate(int fd, int copy);
uint64_t before_close(int fd);
void forget_descriptors(unsigned first, unsigned last);

/* processes.c */
bool owns_memory(void);

/* stdio.c */
void follow_stdio(void);

static inline int64_t now_ns(void) {
    return tick_clock_ns(&thread_clock);
}

/* Call this straight after the wrapped call, while errno is still its own. */
static inline struct call returned(int64_t start_ns, int64_t result) {
    int error = errno;
    return (struct call){start_ns, now_ns(), result < 0 ? -error : result, error};
}

/* Begins the definition of a wrapper. Its name in C differs from its symbol, so that no header's declaration matters.
 * dlsym is not safe in a signal handler, so the next definition is looked up as the library loads. It finds
 * its caller by the return address, so `volatile` keeps it from becoming a tail call where the result is unused. */
#define WRAP(type, name, ...)                                                            \
    static type (*volatile next_##name)(__VA_ARGS__);                                    \
    __attribute__((constructor(101))) static void find_##name(void) {                    \
        next_##name = (type (*)(__VA_ARGS__))dlsym(RTLD_NEXT, #name);                    \
    }                                                                                    \
    __attribute__((visibility("default"))) type wrap_##name(__VA_ARGS__) __asm__(#name); \
    type wrap_##name(__VA_ARGS__)

/* Another library's constructor may call a wrapper before ours have run. An old C library lacks some calls. */
#define HAS_NEXT(name) (next_##name || (find_##name(), next_##name))
#define NEXT_OR(failure, name, ...) (HAS_NEXT(name) ? next_##name(__VA_ARGS__) : (errno = ENOSYS, failure))
#define NEXT(name, ...) NEXT_OR(-1, name, __VA_ARGS__)

/* The body of most wrappers: it times `invocation`, and runs `note`, which sees `call` and `result`. */
#define TIMED(invocation, note)                        \
    int64_t start_ns = now_ns();                       \
    __typeof__(invocation) result = invocation;        \
    if (recording) {                                   \
        struct call call = returned(start_ns, result); \
        note;                                          \
        errno = call.saved_errno;                      \
    }                                                  \
    return result

#pragma GCC visibility pop
