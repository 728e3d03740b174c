/* CLOCK_MONOTONIC for one thread that reads it all the time, at 10 ns in place of 21.
 *
 * The kernel's clock is asked once a millisecond, and the time between comes from the CPU's cycle counter. Unlike
 * clock_gettime, reading that counter does not wait for the loads before it. A signal handler may use its thread's clock.
 */
#pragma once

#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define ANCHOR_INTERVAL_NS 1000000
#define LONGEST_ANCHORING_NS 200 /* A look at the kernel's clock that took longer was interrupted. */
#define MOST_LEAD_NS 1000        /* over the kernel's clock. It is what a rate that is 0.1% off makes of an interval. */

/* An anchor is a moment at which both the counter and the kernel's clock were read. A new clock is all zeros. */
typedef struct {
    volatile uint64_t anchor_ticks;
    volatile uint64_t valid_ticks; /* after the anchor; 0 while the kernel must be asked */
    volatile uint64_t rate;        /* nanoseconds a tick, times 2^32 */
    volatile int64_t kernel_ns;    /* what the kernel said at the anchor */
    volatile int64_t floor_ns;     /* the latest time that may have been given before the anchor */
    volatile int64_t anchor_ns;    /* the later of those two, so that time never goes back */
    volatile bool is_anchoring;
} TickClock;

/* All files of a library share it. */
__attribute__((weak, visibility("hidden"))) bool ticks_are_steady;

static inline int64_t clock_ns(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static inline uint64_t read_ticks(void) {
#ifdef __x86_64__
    return __builtin_ia32_rdtsc();
#else
    return 0;
#endif
}

/* Call this once. The counter is used only if the kernel keeps its own time by it, having found it the same on all
 * cores. */
static inline void check_ticks(void) {
    const char *path = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
    char name[8] = {0};
    int fd = syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    syscall(SYS_read, fd, name, sizeof name - 1);
    syscall(SYS_close, fd);
    ticks_are_steady = !strcmp(name, "tsc\n") && read_ticks();
}

static inline int64_t ns_after(const TickClock *clock, uint64_t ticks) {
    return clock->anchor_ns + (ticks * clock->rate >> 32);
}

/* An anchor is used only if the counter's rate since the last one is the rate before that, within 0.1%. So an interval
 * in which the machine was suspended is never taken for the rate. */
static inline void set_anchor(TickClock *clock) {
    uint64_t ticks_before = read_ticks();
    int64_t ns = clock_ns(CLOCK_MONOTONIC);
    uint64_t ticks_after = read_ticks();
    uint64_t ticks = ticks_before + (ticks_after - ticks_before) / 2;
    double ns_per_tick = (double)(ns - clock->kernel_ns) / (ticks - clock->anchor_ticks);
    bool is_exact = (ticks_after - ticks_before) * ns_per_tick < LONGEST_ANCHORING_NS;
    uint64_t earlier_rate = clock->rate;
    uint64_t rate = is_exact ? ns_per_tick * (1ULL << 32) : 0;
    clock->anchor_ticks = ticks;
    clock->anchor_ns = ns > clock->floor_ns ? ns : clock->floor_ns;
    clock->kernel_ns = ns;
    clock->rate = rate;
    if (rate > earlier_rate - earlier_rate / 1024 && rate < earlier_rate + earlier_rate / 1024) {
        clock->valid_ticks = ANCHOR_INTERVAL_NS / ns_per_tick;
    }
}

__attribute__((noinline, unused)) static int64_t ask_kernel(TickClock *clock) {
    if (!ticks_are_steady || clock->is_anchoring) return clock_ns(CLOCK_MONOTONIC);
    clock->is_anchoring = true;
    int64_t latest_ns = clock->valid_ticks ? ns_after(clock, clock->valid_ticks) : clock->floor_ns;
    clock->valid_ticks = 0;
    int64_t ns = clock_ns(CLOCK_MONOTONIC); /* This may wait long for the caller's loads, so it makes no anchor. */
    /* The anchor's interval may be far from over, if a signal handler has just set it. */
    clock->floor_ns = latest_ns < ns + MOST_LEAD_NS ? latest_ns : ns + MOST_LEAD_NS;
    if (ns - clock->kernel_ns > ANCHOR_INTERVAL_NS / 2) set_anchor(clock);
    if (ns < clock->floor_ns) ns = clock->floor_ns;
    clock->is_anchoring = false;
    return ns;
}

static inline int64_t tick_clock_ns(TickClock *clock) {
    uint64_t anchor_ticks = clock->anchor_ticks;
    uint64_t valid_ticks = clock->valid_ticks;
    uint64_t ticks = valid_ticks ? read_ticks() - anchor_ticks : 0;
    int64_t ns = ns_after(clock, ticks);
    /* A signal handler may have set another anchor meanwhile. */
    return ticks < valid_ticks && anchor_ticks == clock->anchor_ticks ? ns : ask_kernel(clock);
}
