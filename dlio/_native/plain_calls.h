/* The system calls of a small read, made in place. Each returns a negated errno if it fails.
 *
 * The C library's open, pread and close are cancellation points, which cost two atomic operations each. Its fstat is an
 * fstatat of an empty path, which the kernel has to fetch and look at. And the CPU mispredicts the first returns after
 * a system call, so a function around one costs 1% of a cached read of 4 KiB.
 */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static inline long negated_errno(long result) {
    return result < 0 ? -errno : result;
}

static inline long plain_call(long number, long first, long second, long third, long fourth) {
#ifdef __x86_64__
    register long r10 __asm__("r10") = fourth;
    __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third), "r"(r10) : "rcx", "r11", "memory");
    return number;
#else
    return negated_errno(syscall(number, first, second, third, fourth));
#endif
}

#define plain_open(path, flags) plain_call(SYS_openat, AT_FDCWD, (long)(path), flags, 0)
#define plain_pread(fd, out, size, offset) plain_call(SYS_pread64, fd, (long)(out), size, offset)
#define plain_close(fd) plain_call(SYS_close, fd, 0, 0, 0)
#if defined(__x86_64__) || defined(__aarch64__)
#define plain_fstat(fd, status) plain_call(SYS_fstat, fd, (long)(status), 0, 0)
#else
#define plain_fstat(fd, status) negated_errno(fstat(fd, status))
#endif
