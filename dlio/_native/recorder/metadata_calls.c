/* Wrappers of the calls that look up, list, make, rename and remove names. */
#include "recorder.h"

#include <dirent.h>

/* The beginning of the kernel's `struct statx`, which old headers lack. */
struct statx_start {
    uint32_t unused[7];
    uint16_t mode;
    uint64_t inode;
    uint64_t size;
};

static void note_on_name(enum op op, const struct call *call, int folder, const char *path, int64_t offset) {
    uint64_t file = call->result == -EFAULT ? 0 : log_name(folder, path);
    if (file) log_event(op, call, file, offset, 0);
}

static void note_status(const struct call *call, int folder, const char *path, mode_t mode, int64_t size) {
    if (call->result >= 0 && folder != AT_FDCWD && (!path || !*path)) note_fstat(call, folder, mode, size);
    else note_on_name(OP_STAT, call, folder, path, S_ISREG(mode) ? size : UNKNOWN);
}

static void note_stat(const struct call *call, int folder, const char *path, const struct stat *status) {
    if (call->result < 0) note_status(call, folder, path, 0, 0);
    else note_status(call, folder, path, status->st_mode, status->st_size);
}

/* Before version 2.33 the C library had only the names with an x, and since then dlsym may not find those. */
#define WRAP_STATS(suffix)                                                                                            \
    WRAP(int, stat##suffix, const char *path, struct stat *status) {                                                  \
        TIMED(NEXT(stat##suffix, path, status), note_stat(&call, AT_FDCWD, path, status));                            \
    }                                                                                                                 \
    WRAP(int, lstat##suffix, const char *path, struct stat *status) {                                                 \
        TIMED(NEXT(lstat##suffix, path, status), note_stat(&call, AT_FDCWD, path, status));                           \
    }                                                                                                                 \
    WRAP(int, fstat##suffix, int fd, struct stat *status) {                                                           \
        TIMED(NEXT(fstat##suffix, fd, status), note_stat(&call, fd, NULL, status));                                   \
    }                                                                                                                 \
    WRAP(int, fstatat##suffix, int folder, const char *path, struct stat *status, int flags) {                        \
        TIMED(NEXT(fstatat##suffix, folder, path, status, flags), note_stat(&call, folder, path, status));            \
    }                                                                                                                 \
    WRAP(int, __xstat##suffix, int version, const char *path, struct stat *status) {                                  \
        if (next_stat##suffix || !HAS_NEXT(__xstat##suffix)) return wrap_stat##suffix(path, status);                  \
        TIMED(next___xstat##suffix(version, path, status), note_stat(&call, AT_FDCWD, path, status));                 \
    }                                                                                                                 \
    WRAP(int, __lxstat##suffix, int version, const char *path, struct stat *status) {                                 \
        if (next_lstat##suffix || !HAS_NEXT(__lxstat##suffix)) return wrap_lstat##suffix(path, status);               \
        TIMED(next___lxstat##suffix(version, path, status), note_stat(&call, AT_FDCWD, path, status));                \
    }                                                                                                                 \
    WRAP(int, __fxstat##suffix, int version, int fd, struct stat *status) {                                           \
        if (next_fstat##suffix || !HAS_NEXT(__fxstat##suffix)) return wrap_fstat##suffix(fd, status);                 \
        TIMED(next___fxstat##suffix(version, fd, status), note_stat(&call, fd, NULL, status));                        \
    }                                                                                                                 \
    WRAP(int, __fxstatat##suffix, int version, int folder, const char *path, struct stat *status, int flags) {        \
        if (next_fstatat##suffix || !HAS_NEXT(__fxstatat##suffix)) {                                                  \
            return wrap_fstatat##suffix(folder, path, status, flags);                                                 \
        }                                                                                                             \
        TIMED(next___fxstatat##suffix(version, folder, path, status, flags), note_stat(&call, folder, path, status)); \
    }                                                                                                                 \
    WRAP(int, truncate##suffix, const char *path, off_t size) {                                                       \
        TIMED(NEXT(truncate##suffix, path, size), note_on_name(OP_TRUNCATE, &call, AT_FDCWD, path, size));            \
    }

WRAP_STATS()
WRAP_STATS(64)

WRAP(int, statx, int folder, const char *path, int flags, unsigned mask, struct statx_start *status) {
    TIMED(NEXT(statx, folder, path, flags, mask, status),
          note_status(&call, folder, path, result ? 0 : status->mode, result ? 0 : status->size));
}

WRAP(int, access, const char *path, int mode) {
    TIMED(NEXT(access, path, mode), note_on_name(OP_STAT, &call, AT_FDCWD, path, UNKNOWN));
}

WRAP(int, faccessat, int folder, const char *path, int mode, int flags) {
    TIMED(NEXT(faccessat, folder, path, mode, flags), note_on_name(OP_STAT, &call, folder, path, UNKNOWN));
}

WRAP(ssize_t, readlink, const char *path, char *target, size_t size) {
    TIMED(NEXT(readlink, path, target, size), note_on_name(OP_STAT, &call, AT_FDCWD, path, UNKNOWN));
}

WRAP(ssize_t, readlinkat, int folder, const char *path, char *target, size_t size) {
    TIMED(NEXT(readlinkat, folder, path, target, size), note_on_name(OP_STAT, &call, folder, path, UNKNOWN));
}

/* Making, renaming and removing. */

WRAP(int, mkdir, const char *path, mode_t mode) {
    TIMED(NEXT(mkdir, path, mode), note_on_name(OP_MKDIR, &call, AT_FDCWD, path, UNKNOWN));
}

WRAP(int, mkdirat, int folder, const char *path, mode_t mode) {
    TIMED(NEXT(mkdirat, folder, path, mode), note_on_name(OP_MKDIR, &call, folder, path, UNKNOWN));
}

WRAP(int, rmdir, const char *path) {
    TIMED(NEXT(rmdir, path), note_on_name(OP_RMDIR, &call, AT_FDCWD, path, UNKNOWN));
}

WRAP(int, unlink, const char *path) {
    TIMED(NEXT(unlink, path), note_on_name(OP_UNLINK, &call, AT_FDCWD, path, UNKNOWN));
}

WRAP(int, remove, const char *path) {
    TIMED(NEXT(remove, path), note_on_name(OP_UNLINK, &call, AT_FDCWD, path, UNKNOWN));
}

WRAP(int, unlinkat, int folder, const char *path, int flags) {
    enum op op = flags & AT_REMOVEDIR ? OP_RMDIR : OP_UNLINK;
    TIMED(NEXT(unlinkat, folder, path, flags), note_on_name(op, &call, folder, path, UNKNOWN));
}

static void note_rename(const struct call *call, int folder, const char *path, int new_folder, const char *new_path) {
    uint64_t new_file = call->result == -EFAULT ? 0 : log_name(new_folder, new_path);
    if (new_file) note_on_name(OP_RENAME, call, folder, path, new_file);
}

WRAP(int, rename, const char *path, const char *new_path) {
    TIMED(NEXT(rename, path, new_path), note_rename(&call, AT_FDCWD, path, AT_FDCWD, new_path));
}

WRAP(int, renameat, int folder, const char *path, int new_folder, const char *new_path) {
    TIMED(NEXT(renameat, folder, path, new_folder, new_path), note_rename(&call, folder, path, new_folder, new_path));
}

WRAP(int, renameat2, int folder, const char *path, int new_folder, const char *new_path, unsigned flags) {
    TIMED(NEXT(renameat2, folder, path, new_folder, new_path, flags),
          note_rename(&call, folder, path, new_folder, new_path));
}

static int folder_changed(int result) {
    __atomic_add_fetch(&folder_generation, 1, __ATOMIC_RELAXED);
    return result;
}

WRAP(int, chdir, const char *path) {
    return folder_changed(NEXT(chdir, path));
}

WRAP(int, fchdir, int fd) {
    return folder_changed(NEXT(fchdir, fd));
}

/* Listing. All the calls on an open folder make one event, which lasts as long as they do together. */

WRAP(DIR *, opendir, const char *path) {
    int64_t start_ns = now_ns();
    DIR *folder = NEXT_OR(NULL, opendir, path);
    if (!recording) return folder;
    struct call call = returned(start_ns, folder ? dirfd(folder) : -1);
    struct descriptor *descriptor = descriptor_at(call.result);
    if (!descriptor) {
        note_on_name(OP_LIST, &call, AT_FDCWD, path, UNKNOWN);
    } else if (owns_memory()) {
        *descriptor = (struct descriptor){
            .file = log_name(AT_FDCWD, path),
            .listing_start_ns = start_ns,
            .listing_ns = call.end_ns - start_ns,
            .kind = KIND_OTHER,
            .is_opened_by_opendir = true,
        };
    }
    errno = call.saved_errno;
    return folder;
}

static void note_entry(DIR *folder, int64_t start_ns, bool is_found) {
    struct descriptor *descriptor = descriptor_at(dirfd(folder));
    if (!descriptor || !descriptor->file) return;
    if (!descriptor->listing_start_ns) descriptor->listing_start_ns = start_ns;
    descriptor->listing_ns += now_ns() - start_ns;
    descriptor->entries += is_found;
    descriptor->is_used = true;
}

#define WRAP_LISTING(suffix)                                                               \
    WRAP(void *, readdir##suffix, DIR *folder) {                                           \
        int64_t start_ns = now_ns();                                                       \
        void *entry = NEXT_OR(NULL, readdir##suffix, folder);                              \
        note_entry(folder, start_ns, entry);                                               \
        return entry;                                                                      \
    }                                                                                      \
    WRAP(int, scandir##suffix, const char *path, void *names, void *keep, void *compare) { \
        TIMED(NEXT(scandir##suffix, path, names, keep, compare),                           \
              note_on_name(OP_LIST, &call, AT_FDCWD, path, UNKNOWN));                      \
    }

WRAP_LISTING()
WRAP_LISTING(64)

static void note_listing(const struct call *closing, const struct descriptor *folder) {
    if (folder->listing_start_ns) {
        int64_t start_ns = folder->listing_start_ns;
        struct call listing = {start_ns, start_ns + folder->listing_ns, folder->entries, 0};
        log_event(OP_LIST, &listing, folder->file, UNKNOWN, 0);
    }
    if (!folder->is_opened_by_opendir) log_event(OP_CLOSE, closing, folder->file, UNKNOWN, 0);
}

WRAP(int, closedir, DIR *folder) {
    struct descriptor *descriptor = folder ? descriptor_at(dirfd(folder)) : NULL;
    struct descriptor listed = descriptor ? *descriptor : (struct descriptor){0};
    if (!descriptor || !before_close(dirfd(folder))) return NEXT(closedir, folder);
    TIMED(NEXT(closedir, folder), note_listing(&call, &listed));
}
