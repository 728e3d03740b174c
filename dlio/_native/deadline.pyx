"""Ends the process some seconds after SIGINT or SIGTERM, even if a stuck thread holds the GIL."""

cdef extern from * nogil:
    """
    #include <poll.h>
    #include <pthread.h>
    #include <signal.h>
    #include <unistd.h>

    static int tenths_left;

    static void* count_down(void* unused) {
        static const char words[] = "dlio: interrupted, and ended at once because it did not stop in time.\\n";
        struct pollfd error = {2, POLLOUT, 0};
        while (__atomic_sub_fetch(&tenths_left, 1, __ATOMIC_RELAXED) >= 0) usleep(100000);
        if (poll(&error, 1, 0) == 1 && write(2, words, sizeof(words) - 1)) {}
        _exit(130);
    }

    static void allow_tenths(int tenths) { __atomic_store_n(&tenths_left, tenths, __ATOMIC_RELAXED); }

    static int await_signal(int fd, int tenths) {
        unsigned char number = 0;
        sigset_t all;
        pthread_t thread;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, NULL);
        while (number != SIGINT && number != SIGTERM)
            if (read(fd, &number, 1) != 1) return 0;
        allow_tenths(tenths);
        pthread_create(&thread, NULL, count_down, NULL);
        return number;
    }
    """
    int await_signal(int fd, int tenths)
    void allow_tenths(int tenths)


def start_on_signal(int wakeup_fd, int seconds):
    """Wait for one of the two signals on Python's wakeup descriptor, start the countdown, and return the signal.

    Return 0 if the descriptor is closed.
    """
    cdef int number
    with nogil:
        number = await_signal(wakeup_fd, 10 * seconds)
    return number


def allow(int seconds):
    """Set how many seconds are left of the countdown."""
    allow_tenths(10 * seconds)
