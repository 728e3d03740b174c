/* Makes every kind of call that the recorder wraps, on the files in data/. Each 8 bytes of those spell their offset. */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

static char buffer[1 << 16];
static volatile int read_only = O_RDONLY; /* _FORTIFY_SOURCE calls its own variants for values that it cannot know. */
static volatile size_t some = 64;
static int ticking_fd;

static void positions(void) {
    struct iovec parts[] = {{buffer, 16}, {buffer + 16, 32}};
    int fd = open("data/positions", read_only);
    assert(read(fd, buffer, some) == 64);
    assert(pread(fd, buffer, some, 4096) == 64);
    assert(readv(fd, parts, 2) == 48);
    assert(preadv(fd, parts, 2, 800) == 48);
    assert(preadv2(fd, parts, 2, -1, 0) == 48);
    lseek(fd, -128, SEEK_END);
    assert(read(fd, buffer, 1000) == 128);
    lseek(fd, 8, SEEK_SET);
    int copies[] = {dup(fd), fcntl(fd, F_DUPFD_CLOEXEC, 0), dup2(fd, 300), fd};
    for (int place = 0; place < 4; place++) assert(read(copies[place], buffer, 24) == 24);
    for (int place = 0; place < 4; place++) close(copies[place]);
}

static void names(void) {
    struct stat status;
    struct statx extended;
    assert(open("data/missing", O_RDONLY) == -1 && errno == ENOENT);
    assert(mkdir("data/folder", 0700) == 0);
    int folder = open("./data//folder/", O_RDONLY | O_DIRECTORY);
    int fd = openat(folder, "../relative", read_only);
    errno = EDOM;
    assert(read(fd, buffer, 8) == 8 && errno == EDOM);
    close(fd);
    close(folder);
    assert(chdir("data") == 0);
    assert(stat("stat", &status) == 0 && lstat("stat", &status) == 0 && access("stat", R_OK) == 0);
    assert(fstatat(AT_FDCWD, "stat", &status, 0) == 0 && statx(AT_FDCWD, "stat", 0, STATX_SIZE, &extended) == 0);
    assert(rmdir("folder") == 0 && chdir("..") == 0);
    DIR *listing = opendir("data/listed");
    while (readdir(listing)) continue;
    closedir(listing);
}

static void streams(void) {
    FILE *in = fopen("data/stream", "rb");
    while (fgets(buffer, 100, in) && ftell(in) < 9000) continue;
    fseek(in, 32768, SEEK_SET);
    assert(fread(buffer, 1, 20000, in) == 20000);
    fclose(in);
    FILE *out = fopen("data/printed", "w");
    for (int line = 0; line < 2000; line++) fprintf(out, "%07d\n", line * 8);
    fclose(out);
    out = fopen("data/printed", "a");
    fprintf(out, "%07d\n", 16000);
    fclose(out);
}

static void writes(void) {
    int from = open("data/source", O_RDONLY);
    int fd = creat("data/draft", 0600);
    assert(write(fd, "0000000\n", 8) == 8 && pwrite(fd, "0000800\n", 8, 800) == 8 && write(fd, "0000008\n", 8) == 8);
    assert(fsync(fd) == 0 && fdatasync(fd) == 0 && ftruncate(fd, 1000) == 0);
    close(fd);
    assert(rename("data/draft", "data/final") == 0);
    fd = creat("data/copy", 0600);
    assert(sendfile(fd, from, NULL, 800) == 800 && copy_file_range(from, NULL, fd, NULL, 1600, 0) == 1600);
    assert(mmap(NULL, 8192, PROT_READ, MAP_SHARED, from, 4096) != MAP_FAILED);
    close(fd);
    close(from);
    assert(unlink("data/copy") == 0);
}

static void *read_often(void *unused) {
    char own[8];
    int fd = open("data/threads", O_RDONLY);
    for (int count = 0; count < 300; count++) assert(read(fd, own, 8) == 8);
    close(fd);
    return NULL;
}

static void children(char *program) {
    pthread_t threads[4];
    for (int place = 0; place < 4; place++) pthread_create(&threads[place], NULL, read_often, NULL);
    for (int place = 0; place < 4; place++) pthread_join(threads[place], NULL);

    int fd = open("data/shared", O_RDONLY);
    char *words[] = {program, "child", NULL};
    char *no_variables[] = {NULL};
    assert(read(fd, buffer, 8) == 8);
    if (!fork()) _exit(read(fd, buffer, 16) != 16);
    wait(NULL);
    assert(read(fd, buffer, 24) == 24);
    if (!vfork()) {
        dup2(fd, 0);
        syscall(SYS_close, fd);
        dup2(1, fd);
        execve(program, words, no_variables);
        _exit(1);
    }
    wait(NULL);
    assert(read(fd, buffer, 40) == 40);
    posix_spawn_file_actions_t actions;
    pid_t child;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, fd, 0);
    assert(posix_spawn(&child, program, &actions, NULL, words, no_variables) == 0);
    wait(NULL);

    /* The file's number goes to a pipe, after calls that close it unseen. */
    int ends[2];
    syscall(SYS_close, fd);
    assert(pipe(ends) == 0 && write(ends[1], buffer, 8) == 8 && read(ends[0], buffer, 8) == 8);
    closefrom(3);
    read_often(NULL);
}

static void tick(int number) {
    char own[8];
    assert(read(ticking_fd, own, 8) >= 0);
}

/* Reads in signal handlers, while the main thread is mostly inside the recorder. Prints how many there were. */
static void ticks(void) {
    ticking_fd = open("data/shared", O_RDONLY);
    int fd = open("data/positions", O_RDONLY);
    signal(SIGALRM, tick);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 100}, {0, 100}}, NULL);
    for (int count = 0; count < 100000; count++) assert(pread(fd, buffer, 8, count % 1000 * 8) == 8);
    signal(SIGALRM, SIG_IGN);
    printf("%ld\n", (long)lseek(ticking_fd, 0, SEEK_CUR));
}

int main(int count, char **words) {
    if (count > 1 && !strcmp(words[1], "child")) return read(0, buffer, 32) != 32;
    if (count > 1) {
        ticks();
        return 0;
    }
    positions();
    names();
    streams();
    writes();
    children(words[0]);
    return 0;
}
