/* Asks the kernel's scheduler to let other threads go first, at no cost to this thread's share of the CPU. */
#ifndef DLIO_SCHEDULING_H
#define DLIO_SCHEDULING_H

#include <sched.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The kernel's struct sched_attr, which older C libraries lack. */
typedef struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t slice_ns, deadline_ns, period_ns;
} thread_schedule;

enum { LONG_SLICE_NS = 4000000 };

/* A batch thread does not displace another as it wakes. From Linux 6.12 on, its long slice also lets a thread that wakes
 * displace it at once. Return whether the policy changed: one that the user chose is left alone. */
static int set_batch_scheduling(int is_on) {
    thread_schedule schedule;
    if (syscall(SYS_sched_getattr, 0, &schedule, sizeof(schedule), 0)) return 0;
    if (schedule.policy != (is_on ? SCHED_OTHER : SCHED_BATCH)) return 0;
    schedule.policy = is_on ? SCHED_BATCH : SCHED_OTHER;
    schedule.slice_ns = is_on ? LONG_SLICE_NS : 0;
    return !syscall(SYS_sched_setattr, 0, &schedule, 0);
}

#endif
