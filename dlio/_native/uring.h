/* The part of io_uring that reading needs, written against the kernel's stable interface.
 *
 * Neither liburing nor <linux/io_uring.h> is used, so a wheel that is built on an old system has the engine too.
 */
#include <errno.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { URING_SETUP_CALL = 425, URING_ENTER_CALL = 426 };
enum { URING_TIMEOUT = 11, URING_OPENAT = 18, URING_READ = 22, URING_ABSOLUTE = 1 };
enum { URING_WAIT = 1, URING_NO_INTERRUPTS = 1 << 8, URING_LINUX_5_6 = 1 << 3 };

typedef struct {
    uint8_t operation, flags;
    uint16_t priority;
    int32_t fd;
    uint64_t offset, address;
    uint32_t length, options;
    uint64_t tag, unused[3];
} uring_call;

typedef struct {
    uint64_t tag;
    int32_t result;
    uint32_t flags;
} uring_answer;

typedef struct {
    uint32_t calls, answers, flags, unused1[2], features, unused2[4];
    struct { uint32_t head, tail, mask, entries, flags, dropped, array, unused[3]; } in;
    struct { uint32_t head, tail, mask, entries, overflow, array, flags, unused[3]; } out;
} uring_setup;

typedef struct {
    int fd;
    uring_setup setup;
    uint8_t *queues;
    size_t queue_bytes;
    uring_call *calls;
    uint32_t unsent;
} uring;

static inline uint32_t *uring_word(const uring *ring, uint32_t offset) { return (uint32_t *)(ring->queues + offset); }

static void uring_close(uring *ring) {
    if (ring->calls) munmap(ring->calls, ring->setup.calls * sizeof(uring_call));
    if (ring->queues) munmap(ring->queues, ring->queue_bytes);
    if (ring->fd >= 0) close(ring->fd);
    ring->calls = NULL;
    ring->queues = NULL;
    ring->fd = -1;
}

static void *uring_map(const uring *ring, size_t size, off_t offset) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, ring->fd, offset);
    return start == MAP_FAILED ? NULL : start;
}

/* Make a ring for `depth` calls at once. Return 0 or an errno. */
static int uring_open(uring *ring, uint32_t depth) {
    uring_setup *setup = &ring->setup;
    memset(ring, 0, sizeof *ring);
    setup->flags = URING_NO_INTERRUPTS; /* a hint that kernels before 5.19 refuse */
    ring->fd = (int)syscall(URING_SETUP_CALL, depth, setup);
    if (ring->fd < 0 && errno == EINVAL) {
        memset(setup, 0, sizeof *setup);
        ring->fd = (int)syscall(URING_SETUP_CALL, depth, setup);
    }
    if (ring->fd < 0) return errno;
    if (!(setup->features & URING_LINUX_5_6)) {
        uring_close(ring);
        return ENOSYS;
    }
    size_t in = setup->in.array + setup->calls * sizeof(uint32_t);
    size_t out = setup->out.array + setup->answers * sizeof(uring_answer);
    ring->queue_bytes = in > out ? in : out;
    ring->queues = (uint8_t *)uring_map(ring, ring->queue_bytes, 0);
    ring->calls = (uring_call *)uring_map(ring, setup->calls * sizeof(uring_call), 0x10000000);
    if (!ring->queues || !ring->calls) {
        uring_close(ring);
        return ENOMEM;
    }
    for (uint32_t i = 0; i < setup->calls; i++) uring_word(ring, setup->in.array)[i] = i;
    return 0;
}

/* Queue a call. The caller has at most `depth` of them unanswered. */
static inline void uring_add(
    uring *ring, int operation, int fd, const void *address, uint32_t length, uint64_t offset, uint32_t options,
    uint64_t tag
) {
    uint32_t *tail = uring_word(ring, ring->setup.in.tail);
    uring_call call = {(uint8_t)operation, 0, 0, fd, offset, (uintptr_t)address, length, options, tag, {0, 0, 0}};
    ring->calls[*tail & (ring->setup.calls - 1)] = call;
    __atomic_store_n(tail, *tail + 1, __ATOMIC_RELEASE);
    ring->unsent++;
}

/* Send the queued calls and, if `wait`, wait for an answer. Return 0 or an errno. */
static inline int uring_enter(uring *ring, int wait) {
    long sent = syscall(URING_ENTER_CALL, ring->fd, ring->unsent, wait, URING_WAIT, NULL, 0);
    if (sent < 0 && errno == EAGAIN) { /* the kernel is short of memory or threads, and the calls stay queued */
        usleep(100);
        return 0;
    }
    if (sent < 0) return errno == EINTR || errno == EBUSY ? 0 : errno;
    ring->unsent -= (uint32_t)sent;
    return 0;
}

/* Take the next answer, if there is one. */
static inline int uring_take(uring *ring, uring_answer *answer) {
    uint32_t *head = uring_word(ring, ring->setup.out.head);
    if (*head == __atomic_load_n(uring_word(ring, ring->setup.out.tail), __ATOMIC_ACQUIRE)) return 0;
    *answer = ((uring_answer *)(ring->queues + ring->setup.out.array))[*head & (ring->setup.answers - 1)];
    __atomic_store_n(head, *head + 1, __ATOMIC_RELEASE);
    return 1;
}
