/* Reads a file under a hail of signals whose handler reads too, and prints the clock before and after its own reads. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#define READS 200000

static int other;
static long long times[READS + 1];

static void read_other(int number) {
    char byte;
    (void)!pread(other, &byte, 1, 0);
}

static long long now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int main(void) {
    int sample = open("sample", O_RDONLY);
    char byte;
    other = open("/dev/zero", O_RDONLY);
    signal(SIGALRM, read_other);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 37}, {0, 37}}, NULL);
    times[0] = now_ns();
    for (int number = 1; number <= READS; number++) {
        if (pread(sample, &byte, 1, 0) != 1) return 1;
        times[number] = now_ns();
    }
    signal(SIGALRM, SIG_IGN);
    for (int number = 0; number <= READS; number++) printf("%lld\n", times[number]);
    return 0;
}
