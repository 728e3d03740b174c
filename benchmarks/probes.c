/* What benchmarks/probes.py calls: the copy limit, with or without a loader's duties, and a sampler of who holds the GIL. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#include "crc.h"

/* What a loader must do beside copying. Timing a request and checking a file for a change are the benchmark's part. */
enum { TIME_REQUESTS = 1, CHECK_FILES = 2, CRC_32C = 4, CRC_32 = 8, HAND_OVER = 16 };

static crc_kind checksum;
static sem_t ready;

typedef struct {
    int64_t file, offset, length;
} request;

typedef struct {
    char **paths;
    const int *descriptors; /* NULL if a file is opened for each request */
    const request *requests;
    int64_t count, at_once, ring_bytes, duties;
    atomic_long *taken;
    char *ring;
    int64_t moved;
    uint32_t crc;
    pthread_t thread;
} copier;

static void *copy(void *argument) {
    copier *self = argument;
    int64_t used = 0, moved = 0;
    uint32_t crc = 0;
    const int level = crc_best_level();
    struct stat status;
    struct timespec time;
    for (;;) {
        int64_t first = atomic_fetch_add(self->taken, self->at_once);
        if (first >= self->count) break;
        int64_t end = first + self->at_once < self->count ? first + self->at_once : self->count;
        for (const request *one = self->requests + first; one < self->requests + end; one++) {
            int descriptor = self->descriptors ? self->descriptors[one->file] : open(self->paths[one->file], O_RDONLY);
            if (!self->descriptors && self->duties & CHECK_FILES) fstat(descriptor, &status);
            if (one->length > self->ring_bytes - used) used = 0;
            moved += pread(descriptor, self->ring + used, one->length, one->offset);
            if (self->duties & TIME_REQUESTS) clock_gettime(CLOCK_MONOTONIC, &time);
            if (self->duties & (CRC_32C | CRC_32))
                crc = crc_advance(&checksum, level, crc, (uint8_t *)self->ring + used, one->length);
            used += (one->length + 63) / 64 * 64;
            if (!self->descriptors) close(descriptor);
            if (self->duties & HAND_OVER && (one - self->requests + 1) % (2 * self->at_once) == 0) sem_post(&ready);
        }
    }
    self->moved = moved;
    self->crc = crc;
    return NULL;
}

/* A consumer is woken once for every two runs of requests, or 2 MiB, and does nothing. */
static void *consume(void *is_over) {
    while (!atomic_load((atomic_int *)is_over)) sem_wait(&ready);
    return NULL;
}

/* Make the requests on so many threads, each into its own ring in `memory`. Return the bytes that arrived. */
int64_t copy_all(char **paths, const int *descriptors, const request *requests, int64_t count, int64_t at_once,
                 char *memory, int64_t ring_bytes, int64_t threads, int64_t duties) {
    atomic_long taken = 0;
    int64_t moved = 0;
    copier *copiers = calloc(threads, sizeof(copier));
    if (duties & (CRC_32C | CRC_32)) crc_prepare(&checksum, !!(duties & CRC_32C));
    atomic_int is_over = 0;
    pthread_t consumer;
    sem_init(&ready, 0, 0);
    if (duties & HAND_OVER) pthread_create(&consumer, NULL, consume, &is_over);
    for (int64_t i = 0; i < threads; i++) {
        char *ring = memory + i * ring_bytes;
        copiers[i] = (copier){paths, descriptors, requests, count, at_once, ring_bytes, duties, &taken, ring};
        if (i + 1 < threads) pthread_create(&copiers[i].thread, NULL, copy, &copiers[i]);
    }
    copy(&copiers[threads - 1]);
    for (int64_t i = 0; i < threads; i++) {
        if (i + 1 < threads) pthread_join(copiers[i].thread, NULL);
        moved += copiers[i].moved;
    }
    is_over = 1;
    sem_post(&ready);
    if (duties & HAND_OVER) pthread_join(consumer, NULL);
    free(copiers);
    return moved;
}

int PyGILState_Check(void);

atomic_long ticks, ticks_under_gil;

/* The kernel sends this signal to the thread that was running when a tick of the process's CPU time ended. */
static void on_tick(int signal_number) {
    ticks++;
    ticks_under_gil += PyGILState_Check();
}

void sample_gil(int is_on) {
    struct sigaction action = {.sa_handler = on_tick, .sa_flags = SA_RESTART};
    struct itimerval timer = {{0, is_on * 1000}, {0, is_on * 1000}};
    sigaction(SIGPROF, &action, NULL);
    setitimer(ITIMER_PROF, &timer, NULL);
}
