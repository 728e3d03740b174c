/* Which file each descriptor stands for, and where in it the next read or write will be. */
#include "recorder.h"

#define MOST_DESCRIPTORS (1 << 20) /* Linux's usual ceiling. Only the pages that are touched take memory. */

uint32_t sharing_generation = 1;

static struct descriptor descriptors[MOST_DESCRIPTORS];
static unsigned highest_seen;
static uint64_t unused_closes;

struct descriptor *descriptor_at(int fd) {
    if ((unsigned)fd >= MOST_DESCRIPTORS) return NULL;
    unsigned highest = __atomic_load_n(&highest_seen, __ATOMIC_RELAXED);
    while ((unsigned)fd > highest
           && !__atomic_compare_exchange_n(&highest_seen, &highest, fd, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
        continue;
    }
    return &descriptors[fd];
}

static void classify(struct descriptor *descriptor, int fd, mode_t mode) {
    bool is_file = S_ISREG(mode) || S_ISBLK(mode);
    if (descriptor->kind == KIND_UNKNOWN) {
        if (!owns_memory()) return;
        bool has_name = !S_ISFIFO(mode) && !S_ISSOCK(mode) && !S_ISCHR(mode);
        *descriptor = (struct descriptor){.file = has_name ? log_name_of_descriptor(fd) : 0, .is_used = true};
    }
    descriptor->kind = is_file && descriptor->file ? KIND_FILE : KIND_OTHER;
}

/* Return a descriptor if it is a plain file's. The kernel is asked once, unless the job's own fstat has told. */
struct descriptor *open_file(int fd) {
    struct descriptor *descriptor = descriptor_at(fd);
    struct stat status;
    if (!descriptor) return NULL;
    if (descriptor->kind < KIND_FILE && syscall(SYS_fstat, fd, &status) == 0) {
        classify(descriptor, fd, status.st_mode);
        if (descriptor->kind == KIND_FILE) log_event(NOTE_SIZE, &(struct call){0}, descriptor->file, status.st_size, 0);
    }
    return descriptor->kind == KIND_FILE ? descriptor : NULL;
}

void note_open(const struct call *call, int folder_fd, const char *path, int flags) {
    if (call->result == -EFAULT) return;
    struct descriptor *descriptor = descriptor_at(call->result);
    bool is_nameless = descriptor && (flags & O_TMPFILE) == O_TMPFILE;
    uint64_t file = is_nameless ? log_name_of_descriptor(call->result) : log_name(folder_fd, path);
    if (descriptor && owns_memory()) {
        *descriptor = (struct descriptor){
            .file = file,
            .generation = flags & O_APPEND ? 0 : sharing_generation,
            .kind = file ? KIND_UNCHECKED : KIND_UNKNOWN,
            .is_used = flags & (O_DIRECTORY | O_PATH),
        };
    }
    if (file) log_event(OP_OPEN, call, file, UNKNOWN, flags);
}

void note_fstat(const struct call *call, int fd, mode_t mode, int64_t size) {
    struct descriptor *descriptor = descriptor_at(fd);
    if (!descriptor || call->result < 0) return;
    if (descriptor->kind < KIND_FILE) classify(descriptor, fd, mode);
    if (descriptor->file) log_event(OP_FSTAT, call, descriptor->file, S_ISREG(mode) ? size : UNKNOWN, 0);
}

/* `offset` is UNKNOWN for a call that uses the descriptor's position. */
void note_transfer(enum op op, const struct call *call, int fd, int64_t offset, int64_t requested) {
    struct descriptor *descriptor = open_file(fd);
    int64_t moved = call->result > 0 ? call->result : 0;
    if (!descriptor) {
        log_other_bytes(op == OP_READ ? moved : 0, call->end_ns);
        return;
    }
    if (offset == UNKNOWN && descriptor->generation == sharing_generation) {
        offset = __atomic_fetch_add(&descriptor->position, moved, __ATOMIC_RELAXED);
    } else if (offset == UNKNOWN) {
        int64_t position = syscall(SYS_lseek, fd, 0L, SEEK_CUR);
        offset = position >= moved ? position - moved : UNKNOWN;
    }
    descriptor->is_used = true;
    log_event(op, call, descriptor->file, offset, requested);
}

void note_on_descriptor(enum op op, const struct call *call, int fd, int64_t offset, int64_t requested) {
    open_file(fd);
    struct descriptor *descriptor = descriptor_at(fd);
    if (!descriptor || !descriptor->file) return;
    descriptor->is_used |= op == OP_MMAP;
    log_event(op, call, descriptor->file, offset, requested);
}

/* With UNKNOWN, the kernel is asked from now on. */
void note_position(int fd, int64_t position) {
    struct descriptor *descriptor = descriptor_at(fd);
    if (!descriptor) return;
    descriptor->position = position;
    if (position == UNKNOWN) descriptor->generation = 0;
}

void note_duplicate(int fd, int copy) {
    struct descriptor *original = descriptor_at(fd);
    struct descriptor *duplicate = descriptor_at(copy);
    if (!original || !duplicate || fd == copy || !owns_memory()) return;
    original->generation = 0; /* The two share one position. */
    original->is_used = true;
    *duplicate = *original;
}

/* Forget a descriptor while no other thread can yet be given its number. Return its file, or 0. */
uint64_t before_close(int fd) {
    if (!recording || (unsigned)fd > highest_seen) return 0;
    struct descriptor *descriptor = &descriptors[fd];
    if (descriptor->kind == KIND_UNKNOWN || !owns_memory()) return 0;
    uint64_t file = descriptor->file;
    if (!descriptor->is_used && descriptor->kind != KIND_OTHER) {
        /* A ring may have read it. Looking is slow, so it is done for the 1st, 2nd, 4th... such file. */
        uint64_t count = __atomic_add_fetch(&unused_closes, 1, __ATOMIC_RELAXED);
        int saved_errno = errno;
        if (!(count & (count - 1))) look_for_rings();
        errno = saved_errno;
    }
    *descriptor = (struct descriptor){0};
    return file;
}

void forget_descriptors(unsigned first, unsigned last) {
    for (unsigned fd = first; fd <= last && fd <= highest_seen; fd++) {
        if (descriptors[fd].kind == KIND_UNKNOWN) continue;
        if (!owns_memory()) return;
        descriptors[fd] = (struct descriptor){0};
    }
}
