/* Follows stdio down to its system calls.
 *
 * fread, fgets, fprintf and the rest call the kernel from inside the C library, where no wrapper is reached. But they
 * all go through that library's exported tables of a stream's operations, so the entries of those are replaced. What is
 * logged is then each real request, and not each call that a buffer served.
 */
#include "recorder.h"

#include <link.h>
#include <stdio.h>
#include <sys/mman.h>

#define TABLE_ENTRIES 21

static ssize_t (*library_read)(FILE *, void *, ssize_t);
static ssize_t (*library_write)(FILE *, const void *, ssize_t);
static off_t (*library_seek)(FILE *, off_t, int);
static int (*library_stat)(FILE *, struct stat *);
static int (*library_close)(FILE *);

static ssize_t stream_read(FILE *stream, void *data, ssize_t size) {
    TIMED(library_read(stream, data, size), note_transfer(OP_READ, &call, stream->_fileno, UNKNOWN, size));
}

static ssize_t stream_write(FILE *stream, const void *data, ssize_t size) {
    TIMED(library_write(stream, data, size), note_transfer(OP_WRITE, &call, stream->_fileno, UNKNOWN, size));
}

static off_t stream_seek(FILE *stream, off_t offset, int whence) {
    off_t position = library_seek(stream, offset, whence);
    if (position >= 0) note_position(stream->_fileno, position);
    return position;
}

static int stream_stat(FILE *stream, struct stat *status) {
    TIMED(library_stat(stream, status),
          if (!result) note_fstat(&call, stream->_fileno, status->st_mode, status->st_size));
}

static int stream_close(FILE *stream) {
    uint64_t file = before_close(stream->_fileno);
    TIMED(library_close(stream), if (file) log_event(OP_CLOSE, &call, file, UNKNOWN, 0));
}

/* Return 1 if the loader made this page read-only after relocating it. Some builds leave the tables writable. */
static int protects_page(struct dl_phdr_info *object, size_t size, void *page) {
    uintptr_t page_mask = -(uintptr_t)getpagesize();
    for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++) {
        uintptr_t start = object->dlpi_addr + segment->p_vaddr;
        uintptr_t end = start + segment->p_memsz;
        bool holds_page = (start & page_mask) <= (uintptr_t)page && (uintptr_t)page < (end & page_mask);
        if (segment->p_type == PT_GNU_RELRO && holds_page) return 1;
    }
    return 0;
}

static bool replace_entry(void **table, void *old, void *new) {
    for (void **entry = table; table && old && entry < table + TABLE_ENTRIES; entry++) {
        if (*entry != old) continue;
        void *page = (void *)((uintptr_t)entry & -(uintptr_t)getpagesize());
        if (mprotect(page, 1, PROT_READ | PROT_WRITE)) return false;
        *entry = new;
        if (dl_iterate_phdr(protects_page, page)) mprotect(page, 1, PROT_READ);
        return true;
    }
    return false;
}

static bool follow_table(const char *name) {
    void **table = dlsym(RTLD_NEXT, name);
    replace_entry(table, library_stat, stream_stat);
    return replace_entry(table, library_close, stream_close) && replace_entry(table, library_seek, stream_seek)
           && replace_entry(table, library_read, stream_read) && replace_entry(table, library_write, stream_write);
}

static bool is_following;

void follow_stdio(void) {
    library_read = dlsym(RTLD_NEXT, "_IO_file_read");
    library_write = dlsym(RTLD_NEXT, "_IO_file_write");
    library_seek = dlsym(RTLD_NEXT, "_IO_file_seek");
    library_stat = dlsym(RTLD_NEXT, "_IO_file_stat");
    library_close = dlsym(RTLD_NEXT, "_IO_file_close");
    is_following = follow_table("_IO_file_jumps");
    follow_table("_IO_wfile_jumps");
    if (!is_following) log_unseen(UNSEEN_STDIO);
}

static int flags_of(const char *mode) {
    int flags = *mode == 'r' ? 0 : O_CREAT | (*mode == 'a' ? O_APPEND : O_TRUNC);
    size_t length = strcspn(mode, ",");
    if (memchr(mode, 'x', length)) flags |= O_EXCL;
    if (memchr(mode, 'e', length)) flags |= O_CLOEXEC;
    return flags | (memchr(mode, '+', length) ? O_RDWR : *mode == 'r' ? O_RDONLY : O_WRONLY);
}

static FILE *opened(FILE *stream, int64_t start_ns, const char *path, const char *mode) {
    if (!recording || !is_following) return stream;
    struct call call = returned(start_ns, stream ? stream->_fileno : -1);
    note_open(&call, AT_FDCWD, path, flags_of(mode));
    errno = call.saved_errno;
    return stream;
}

#define WRAP_FOPENS(suffix)                                                                      \
    WRAP(FILE *, fopen##suffix, const char *path, const char *mode) {                            \
        int64_t start_ns = now_ns();                                                             \
        return opened(NEXT_OR(NULL, fopen##suffix, path, mode), start_ns, path, mode);           \
    }                                                                                            \
    WRAP(FILE *, freopen##suffix, const char *path, const char *mode, FILE *stream) {            \
        int64_t start_ns = now_ns();                                                             \
        return opened(NEXT_OR(NULL, freopen##suffix, path, mode, stream), start_ns, path, mode); \
    }

WRAP_FOPENS()
WRAP_FOPENS(64)
