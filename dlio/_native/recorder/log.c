/* The logs that a process writes its events to. traces/recording/logs.py reads them.
 *
 * A log is a file: a header, a buffer, and the rows that have been flushed from that buffer. The header and the buffer
 * are mapped, so they outlast _exit, exec and SIGKILL. A thread holds a log only while it adds to it, and takes another
 * if that one is held. So there are as many logs as there were callers at once, signal handlers among them.
 */
#include "recorder.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statfs.h>
#include <sys/utsname.h>

#define LOG_VERSION 1
#define MOST_LOGS 256
/* The buffer is flushed only when it is full. So each write begins at a multiple of 64 KiB in the file, and its space has
 * been allocated. The page cache then takes it in large pieces, and the job waits half as long. */
#define BUFFER_ROWS 4096
#define FLUSHED_START (256 << 10)
#define TEXT_BYTES 44
#define FIRST_TEXT_BYTES 32
#define ROWS_AHEAD 8
#define USAGE_INTERVAL_NS 50000000
#define TRIES_BETWEEN_RETRIES 1024
#define FLUSHES_BETWEEN_SPACE_CHECKS 8
#define RESERVED_BYTES (256 << 20) /* of the file system, left to the job */

struct row {
    int64_t start_ns;
    int64_t duration_ns;
    uint64_t file;
    int64_t offset;
    int64_t requested;
    int32_t result;
    uint32_t tag; /* the op in the low byte, and the thread's id above it */
};

/* A name begins with `shared` bytes of the name before it in the log. If `text` cannot hold the rest, TEXT rows follow.
 * A table of the names that have been written would miss the CPU's cache, which takes longer than writing one again. */
struct name_row {
    uint64_t file;
    uint16_t length;
    uint16_t shared;
    char text[FIRST_TEXT_BYTES];
    uint32_t tag;
};
_Static_assert(sizeof(struct name_row) == sizeof(struct row), "rows have one size");

struct header {
    int32_t version;
    int32_t pid;
    int32_t parent_pid;
    int32_t rank;
    int32_t ranks;
    uint32_t unseen;
    int64_t unix_minus_monotonic_ns;
    int64_t rows;
    int64_t flushed_rows;
    int64_t lost_rows;
    int64_t other_bytes_read; /* from pipes, sockets and devices, which the kernel counts along with files */
    int64_t began_ns;
    int64_t sampled_ns;
    int64_t cpu_ns;
    int64_t core_wait_ns;
    char host[72];
    char spare[104];
};

struct mapped {
    struct header header;
    struct row buffer[BUFFER_ROWS];
};
_Static_assert(sizeof(struct header) == 272, "logs.py relies on this layout");

struct log {
    _Alignas(64) bool is_held;
    struct mapped *mapped;
    uint32_t flushes;
    uint32_t tries_until_retry;
    size_t name_length;
    char name[2 * PATH_MAX]; /* the last that was written */
    /* The folder that relative names were last resolved in: the working folder's generation, or an open one's hash. */
    uint64_t base_key;
    size_t base_length;
    char base[PATH_MAX];
    char scratch[2 * PATH_MAX];
    char path[PATH_MAX];
};

bool recording;
pid_t own_pid;
THREAD_LOCAL TickClock thread_clock;
uint32_t folder_generation = 1;

static struct log logs[MOST_LOGS];
static char log_folder[PATH_MAX - 128];
static struct header first_header;
static int64_t rows_lost_without_a_log;
static THREAD_LOCAL struct {
    uint32_t tid;
    uint32_t latest_log;
} self;

static char *append_number(char *end, uint64_t number) {
    char digits[20];
    int count = 0;
    do {
        digits[count++] = '0' + number % 10;
        number /= 10;
    } while (number);
    while (count) *end++ = digits[--count];
    *end = 0;
    return end;
}

static int first_number_among(const char *const *variables) {
    for (; *variables; variables++) {
        const char *value = getenv(*variables);
        if (value && *value >= '0' && *value <= '9') return atoi(value);
    }
    return UNKNOWN;
}

static void note_process(void) {
    own_pid = syscall(SYS_getpid);
    first_header.pid = own_pid;
    first_header.parent_pid = getppid();
    first_header.began_ns = now_ns();
    first_header.unix_minus_monotonic_ns = clock_ns(CLOCK_REALTIME) - first_header.began_ns;
}

bool start_logs(const char *folder) {
    static const char *const ranks[] = {
        "RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID", "ALPS_APP_PE", "SLURM_PROCID", NULL};
    static const char *const sizes[] = {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", NULL};
    struct utsname system;
    if (strlen(folder) >= sizeof log_folder || uname(&system)) return false;
    strcpy(log_folder, folder);
    strcpy(first_header.host, system.nodename);
    /* torchrun's names are common words, so they count only together. */
    int skipped = getenv("RANK") && getenv("WORLD_SIZE") ? 0 : 1;
    first_header.rank = first_number_among(ranks + skipped);
    first_header.ranks = first_number_among(sizes + skipped);
    first_header.version = LOG_VERSION;
    note_process();
    return true;
}

/* In the child of a fork, which must not write to its parent's logs. */
void forget_logs(void) {
    for (struct log *log = logs; log < logs + MOST_LOGS && (log->mapped || log->is_held || *log->path); log++) {
        if (log->mapped) syscall(SYS_munmap, log->mapped, sizeof *log->mapped);
        log->mapped = NULL;
        log->is_held = false;
        log->flushes = 0;
        log->tries_until_retry = 0;
    }
    self.tid = 0;
    self.latest_log = 0;
    rows_lost_without_a_log = 0;
    note_process();
}

/* Going past the limit on a file's size would kill the job with SIGXFSZ. */
static bool may_reach(uint64_t end) {
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) || end <= limit.rlim_cur;
}

static bool write_at(int fd, const void *data, size_t size, int64_t offset) {
    return may_reach(offset + size) && syscall(SYS_pwrite64, fd, data, size, offset) == (long)size;
}

static bool has_room(int fd) {
    struct statfs space;
    if (fstatfs(fd, &space) || !space.f_blocks) return true;
    return space.f_bavail > space.f_blocks / 2 || space.f_bavail * space.f_bsize > RESERVED_BYTES;
}

/* Allocating is only for speed, and not every file system can. */
static bool make_room(int fd, int64_t offset, int64_t flush_bytes) {
    if (!has_room(fd)) return false;
    int64_t size = FLUSHES_BETWEEN_SPACE_CHECKS * flush_bytes;
    if (may_reach(offset + size)) syscall(SYS_fallocate, fd, FALLOC_FL_KEEP_SIZE, offset, size);
    return true;
}

/* The buffer is written before it is mapped. Otherwise a full disk would show as SIGBUS. */
static bool create(struct log *log) {
    static struct mapped zeros;
    char *end = stpcpy(stpcpy(stpcpy(log->path, log_folder), "/"), first_header.host);
    end = append_number(stpcpy(end, "-"), own_pid);
    end = append_number(stpcpy(end, "-"), first_header.began_ns);
    strcpy(append_number(stpcpy(end, "-"), log - logs), ".log");
    int fd = syscall(SYS_openat, AT_FDCWD, log->path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0) return false;
    if (has_room(fd) && write_at(fd, &zeros, sizeof zeros, 0)) {
        void *memory = (void *)syscall(SYS_mmap, NULL, sizeof zeros, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0L);
        if (memory != MAP_FAILED) {
            log->mapped = memory;
            log->name_length = 0;
            log->mapped->header = first_header;
            log->mapped->header.lost_rows = __atomic_exchange_n(&rows_lost_without_a_log, 0, __ATOMIC_RELAXED);
        }
    }
    syscall(SYS_close, fd);
    return log->mapped;
}

static bool flush(struct log *log) {
    struct header *header = &log->mapped->header;
    int fd = syscall(SYS_openat, AT_FDCWD, log->path, O_WRONLY | O_CLOEXEC);
    if (fd < 0) return false;
    size_t size = sizeof log->mapped->buffer;
    int64_t offset = FLUSHED_START + header->flushed_rows * sizeof(struct row);
    bool is_written = (log->flushes % FLUSHES_BETWEEN_SPACE_CHECKS || make_room(fd, offset, size))
                      && write_at(fd, log->mapped->buffer, size, offset);
    is_written &= syscall(SYS_close, fd) == 0;
    if (is_written) {
        __atomic_store_n(&header->flushed_rows, header->rows, __ATOMIC_RELEASE);
        log->flushes++;
    }
    return is_written;
}

/* After a failure, such as a full disk, the job must not pay for another try at each of its calls. */
static bool attempt(bool (*action)(struct log *), struct log *log) {
    if (log->tries_until_retry) {
        log->tries_until_retry--;
        return false;
    }
    if (action(log)) return true;
    log->tries_until_retry = errno == EMFILE ? 0 : TRIES_BETWEEN_RETRIES;
    return false;
}

static void release(struct log *log) {
    __atomic_store_n(&log->is_held, false, __ATOMIC_RELEASE);
}

static struct log *hold(void) {
    struct log *log = &logs[self.latest_log];
    for (uint32_t next = 0; __atomic_exchange_n(&log->is_held, true, __ATOMIC_ACQUIRE); next++) {
        if (next == MOST_LOGS) return NULL;
        log = &logs[next];
        self.latest_log = next;
    }
    if (log->mapped || attempt(create, log)) return log;
    release(log);
    return NULL;
}

static void commit(struct log *log, int64_t count) {
    __atomic_store_n(&log->mapped->header.rows, log->mapped->header.rows + count, __ATOMIC_RELEASE);
}

/* Return room for some rows, which count only once they are committed. */
static struct row *reserve(struct log *log, int64_t count) {
    struct header *header = &log->mapped->header;
    int64_t used = header->rows - header->flushed_rows;
    if (used + count > BUFFER_ROWS) {
        /* A TEXT row that follows no name is passed over, so such rows fill what is left. */
        for (int64_t row = used; row < BUFFER_ROWS; row++) log->mapped->buffer[row] = (struct row){.tag = NOTE_TEXT};
        commit(log, BUFFER_ROWS - used);
        if (!attempt(flush, log)) return NULL;
    }
    struct row *row = &log->mapped->buffer[header->rows - header->flushed_rows];
    __builtin_prefetch(row + ROWS_AHEAD, 1); /* The job's own data has pushed the buffer out of the CPU's cache. */
    return row;
}

/* A loader's CPU time tells its computing from its waiting. A worker may end at any time, so it is kept up to date. */
static void sample_usage(struct log *log, int64_t now) {
    struct header *header = &log->mapped->header;
    header->sampled_ns = now;
    header->cpu_ns = clock_ns(CLOCK_PROCESS_CPUTIME_ID);
    header->lost_rows += __atomic_exchange_n(&rows_lost_without_a_log, 0, __ATOMIC_RELAXED);
    int fd = syscall(SYS_openat, AT_FDCWD, "/proc/self/schedstat", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    long length = syscall(SYS_read, fd, log->scratch, 100);
    syscall(SYS_close, fd);
    if (length <= 0) return;
    header->other_bytes_read += length;
    log->scratch[length] = 0;
    const char *second = strchr(log->scratch, ' ');
    if (second) header->core_wait_ns = atoll(second);
}

void log_event(enum op op, const struct call *call, uint64_t file, int64_t offset, int64_t requested) {
    struct log *log = hold();
    bool is_event = op < NOTE_NAME;
    if (!log) {
        __atomic_add_fetch(&rows_lost_without_a_log, is_event, __ATOMIC_RELAXED);
        return;
    }
    struct row *row = reserve(log, 1);
    log->mapped->header.lost_rows += is_event && !row;
    if (row) {
        if (!self.tid && owns_memory()) self.tid = syscall(SYS_gettid);
        uint32_t tag = (self.tid ? self.tid : (uint32_t)own_pid) << 8 | op;
        *row = (struct row){call->start_ns, call->end_ns - call->start_ns, file, offset, requested, call->result, tag};
        commit(log, 1);
    }
    if (call->end_ns - log->mapped->header.sampled_ns > USAGE_INTERVAL_NS) sample_usage(log, call->end_ns);
    release(log);
}

void log_other_bytes(int64_t bytes, int64_t now) {
    struct log *log = hold();
    if (!log) return;
    log->mapped->header.other_bytes_read += bytes;
    if (now - log->mapped->header.sampled_ns > USAGE_INTERVAL_NS) sample_usage(log, now);
    release(log);
}

void log_unseen(enum unseen what) {
    struct log *log = hold();
    if (!log) return;
    log->mapped->header.unseen |= what;
    release(log);
}

/* liburing and libaio call the kernel themselves, but their rings show among the process's mappings. */
void look_for_rings(void) {
    enum { OVERLAP = 16 };
    struct log *log = hold();
    if (!log) return;
    struct header *header = &log->mapped->header;
    int fd = syscall(SYS_openat, AT_FDCWD, "/proc/self/maps", O_RDONLY | O_CLOEXEC);
    char *text = log->scratch;
    long length;
    memset(text, 0, OVERLAP);
    while (fd >= 0 && (length = syscall(SYS_read, fd, text + OVERLAP, sizeof log->scratch - OVERLAP)) > 0) {
        header->other_bytes_read += length;
        if (memmem(text, OVERLAP + length, "[io_uring]", 10)) header->unseen |= UNSEEN_IO_URING;
        if (memmem(text, OVERLAP + length, "/[aio]", 6)) header->unseen |= UNSEEN_AIO;
        memmove(text, text + length, OVERLAP);
    }
    if (fd >= 0) syscall(SYS_close, fd);
    release(log);
}

static uint64_t folded_product(uint64_t first, uint64_t second) {
    __uint128_t product = (__uint128_t)first * second;
    return product ^ product >> 64;
}

/* A file is known by the hash of its path, which means the same in every process. It is never 0. */
static uint64_t hash_of(const char *text, size_t length) {
    uint64_t words[2] = {0};
    uint64_t hash = folded_product(length, 0xd6e8feb86659fd93);
    for (size_t done = 0; done < length; done += sizeof words) {
        if (length < sizeof words) memcpy(words, text, length);
        else memcpy(words, text + (done + sizeof words < length ? done : length - sizeof words), sizeof words);
        hash = folded_product(words[0] ^ 0xbf58476d1ce4e5b9, words[1] ^ 0x94d049bb133111eb ^ hash);
    }
    hash = folded_product(hash, 0xd6e8feb86659fd93);
    return hash ? hash : 1;
}

/* Return how many of their first `most` bytes two texts have in common, before the first that differs. */
static size_t common_length(const char *first, const char *second, size_t most) {
    size_t length = 0;
    while (length + 8 <= most && !memcmp(first + length, second + length, 8)) length += 8;
    while (length < most && first[length] == second[length]) length++;
    return length;
}

static uint64_t write_name(struct log *log, const char *name, size_t length) {
    uint64_t hash = hash_of(name, length);
    size_t shared = common_length(name, log->name, length < log->name_length ? length : log->name_length);
    size_t rest = length - shared;
    int64_t count = 1 + (rest + TEXT_BYTES - 1 - FIRST_TEXT_BYTES) / TEXT_BYTES;
    struct row *row = reserve(log, count);
    if (!row) return hash;
    struct name_row *first = (struct name_row *)row;
    *first = (struct name_row){.file = hash, .length = length, .shared = shared, .tag = NOTE_NAME};
    memcpy(first->text, name + shared, rest < FIRST_TEXT_BYTES ? rest : FIRST_TEXT_BYTES);
    for (size_t done = shared + FIRST_TEXT_BYTES; done < length; done += TEXT_BYTES) {
        *++row = (struct row){.tag = NOTE_TEXT};
        memcpy(row, name + done, length - done < TEXT_BYTES ? length - done : TEXT_BYTES);
    }
    commit(log, count);
    memcpy(log->name + shared, name + shared, rest);
    log->name_length = length;
    return hash;
}

static long read_path_of(int fd, char *path) {
    char link[40];
    append_number(stpcpy(link, "/proc/self/fd/"), fd);
    return syscall(SYS_readlinkat, AT_FDCWD, link, path, PATH_MAX);
}

static bool find_base(struct log *log, int folder_fd) {
    struct descriptor *folder = descriptor_at(folder_fd);
    uint64_t key = folder_fd == AT_FDCWD ? folder_generation : folder ? folder->file : 0;
    if (key && key == log->base_key) return true;
    long length = folder_fd == AT_FDCWD ? syscall(SYS_getcwd, log->base, PATH_MAX) - 1
                                        : read_path_of(folder_fd, log->base);
    log->base_key = length > 0 && owns_memory() ? key : 0;
    log->base_length = length > 1 ? length : 0;
    return length > 0;
}

/* Add a path's parts to a folder's, without `.`, `..` or doubled slashes. Return the new length. */
static size_t append_parts(char *whole, size_t length, const char *path) {
    for (const char *end; *path; path = end + (*end == '/')) {
        end = strchrnul(path, '/');
        size_t size = end - path;
        if (size == 2 && path[0] == '.' && path[1] == '.') {
            while (length && whole[--length] != '/') continue;
        } else if (size > 1 || (size == 1 && *path != '.')) {
            whole[length++] = '/';
            memcpy(whole + length, path, size);
            length += size;
        }
    }
    if (!length) whole[length++] = '/';
    return length;
}

typedef char Chars __attribute__((vector_size(16), aligned(1), may_alias));

/* Return true for nearly all paths that `append_parts` would leave as they are: no slash is followed by a slash, a dot
 * or the end. This looks at 16 characters at once. */
static bool is_plain(const char *path, size_t length) {
    if (length <= sizeof(Chars) || *path != '/' || path[length - 1] == '/') return false;
    Chars found = {0};
    size_t last = length - sizeof(Chars) - 1;
    for (size_t done = 0; done < length - 1; done += sizeof(Chars)) {
        const char *at = path + (done < last ? done : last);
        Chars next = *(const Chars *)(at + 1);
        found |= (Chars)((*(const Chars *)at == '/') & ((next == '/') | (next == '.')));
    }
    return !memcmp(&found, &(Chars){0}, sizeof found);
}

/* Log a path in its absolute form, and return its hash, or 0 if it has no such form. Links are not followed. */
uint64_t log_name(int folder_fd, const char *path) {
    size_t path_length = path ? strnlen(path, PATH_MAX) : 0;
    if (!path_length || path_length == PATH_MAX) return 0;
    struct log *log = hold();
    if (!log) return 0;
    uint64_t hash = 0;
    if (is_plain(path, path_length)) {
        hash = write_name(log, path, path_length);
    } else if (*path == '/' || find_base(log, folder_fd)) {
        size_t length = *path == '/' ? 0 : log->base_length;
        memcpy(log->scratch, log->base, length);
        hash = write_name(log, log->scratch, append_parts(log->scratch, length, path));
    }
    release(log);
    return hash;
}

uint64_t log_name_as_given(const char *name) {
    struct log *log = hold();
    if (!log) return 0;
    uint64_t hash = write_name(log, name, strnlen(name, PATH_MAX));
    release(log);
    return hash;
}

uint64_t log_name_of_descriptor(int fd) {
    struct log *log = hold();
    if (!log) return 0;
    long length = read_path_of(fd, log->scratch);
    uint64_t hash = length > 0 && *log->scratch == '/' ? write_name(log, log->scratch, length) : 0;
    if (length > 0 && !hash && memmem(log->scratch, length, "[io_uring]", 10)) {
        log->mapped->header.unseen |= UNSEEN_IO_URING;
    }
    release(log);
    return hash;
}
