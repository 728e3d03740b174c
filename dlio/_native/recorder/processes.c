/* Starts the recording in a process, and carries it through fork, exec and spawn. */
#include "recorder.h"

#include <alloca.h>
#include <pthread.h>
#include <stdlib.h>

/* A job may give a child an environment of its own. Each of these lists then gets its first item back. */
enum { LIBRARY, HOOKS, FOLDER, VARIABLES };
static const char *const prefixes[VARIABLES] = {"LD_PRELOAD=", "PYTHONPATH=", "DLIO_RECORD="};
static char own_values[VARIABLES][PATH_MAX];

static void note_sharing(void) {
    __atomic_add_fetch(&sharing_generation, 1, __ATOMIC_RELAXED);
}

/* A child of vfork runs in its parent's memory, and must leave the table of descriptors as it is. Only its pid tells it
 * from the parent. Asking for that is a system call, so a thread asks only after it has called vfork, and
 * until it has been found to be the parent several times: a signal handler may run before the child exists. */
#if defined(__x86_64__) || defined(__aarch64__)
#define CHECKS_AFTER_VFORK 64
static THREAD_LOCAL int checks_left;
static void *next_vfork;

__attribute__((constructor(101))) static void find_vfork(void) {
    next_vfork = dlsym(RTLD_NEXT, "vfork");
}

__attribute__((used, visibility("hidden"))) void *before_vfork(void) {
    if (!next_vfork) find_vfork();
    checks_left = CHECKS_AFTER_VFORK;
    return next_vfork;
}

/* A function in C cannot return twice, so this wrapper leaves no frame. */
__asm__(".pushsection .text\n.globl vfork\n.type vfork, %function\n.balign 16\nvfork:\n"
#ifdef __x86_64__
        "endbr64\n sub $8, %rsp\n call before_vfork\n add $8, %rsp\n jmp *%rax\n"
#else
        "hint #34\n stp x29, x30, [sp, #-16]!\n bl before_vfork\n ldp x29, x30, [sp], #16\n mov x16, x0\n br x16\n"
#endif
        ".size vfork, .-vfork\n.popsection");

bool owns_memory(void) {
    if (!checks_left) return true;
    bool is_parent = syscall(SYS_getpid) == own_pid;
    if (is_parent && checks_left) checks_left--;
    return is_parent;
}
#else
bool owns_memory(void) {
    return syscall(SYS_getpid) == own_pid;
}
#endif

/* This is fork without its handlers. */
WRAP(pid_t, _Fork, void) {
    note_sharing();
    pid_t child = NEXT_OR(-1, _Fork);
    if (child == 0 && recording) forget_logs();
    return child;
}

static void note_program(const char *program) {
    int saved_errno = errno;
    uint64_t file = strchr(program, '/') ? log_name(AT_FDCWD, program) : log_name_as_given(program);
    log_event(NOTE_PROGRAM, &(struct call){0}, file, UNKNOWN, 0);
    note_sharing();
    errno = saved_errno;
}

static bool keep_value(int variable, const char *value) {
    if (!value || strlen(value) >= PATH_MAX) return false;
    strcpy(own_values[variable], value);
    return true;
}

/* DLIO_RECORD is LIBRARY:HOOKS:FOLDER. Only the last may hold a colon. */
__attribute__((constructor)) static void start(void) {
    int saved_errno = errno;
    const char *value = getenv("DLIO_RECORD");
    const char *hooks = value ? strchr(value, ':') : NULL;
    const char *folder = hooks ? strchr(hooks + 1, ':') : NULL;
    if (folder && keep_value(FOLDER, value) && start_logs(folder + 1)) {
        memcpy(own_values[LIBRARY], value, hooks - value);
        memcpy(own_values[HOOKS], hooks + 1, folder - hooks - 1);
        pthread_atfork(note_sharing, NULL, forget_logs);
        follow_stdio();
        check_ticks();
        recording = true;
    }
    dlerror(); /* The job must not find the error of a call that this C library lacks. */
    errno = saved_errno;
}

/* An event of a job's loop, which has no file. */
struct loop_event {
    int64_t op, start_ns, end_ns, offset, requested, result;
};

/* For the hooks in a job's Python, which call this through ctypes. A call costs the more, the more arguments it has. */
__attribute__((visibility("default"))) void dlio_record_events(const struct loop_event *events, int count) {
    for (const struct loop_event *event = events; recording && event < events + count; event++) {
        struct call call = {event->start_ns, event->end_ns, event->result, 0};
        log_event(event->op, &call, 0, event->offset, event->requested);
    }
}

__attribute__((visibility("default"))) void dlio_record_unseen(int what) {
    if (recording) log_unseen(what);
}

static int variable_of(const char *entry) {
    int variable = 0;
    while (variable < VARIABLES && strncmp(entry, prefixes[variable], strlen(prefixes[variable]))) variable++;
    return variable;
}

static size_t room_for_environment(char *const *environment) {
    size_t bytes = (VARIABLES + 1) * sizeof(char *);
    for (int variable = 0; variable < VARIABLES; variable++) bytes += strlen(own_values[variable]) + 16;
    for (; environment && *environment; environment++) {
        bytes += sizeof(char *) + (variable_of(*environment) < VARIABLES ? strlen(*environment) : 0);
    }
    return bytes;
}

/* Write a variable whose first item is ours, and return the end. Python takes the first sitecustomize that it finds.
 * Another preloaded library may be a file system's client, which serves calls and does not pass them on. */
static char *write_variable(char *text, int variable, const char *given) {
    const char *own = own_values[variable];
    text = stpcpy(text, prefixes[variable]);
    if (!given || !*given) return stpcpy(text, own);
    if (variable != FOLDER && strncmp(given, own, strlen(own))) text = stpcpy(stpcpy(text, own), ":");
    return stpcpy(text, given);
}

static char *const *with_recorder(char *const *environment, char **entries) {
    const char *given[VARIABLES] = {0};
    size_t count = 0;
    for (; environment && *environment; environment++) {
        int variable = variable_of(*environment);
        if (variable == VARIABLES) entries[count++] = *environment;
        else given[variable] = *environment + strlen(prefixes[variable]);
    }
    char *text = (char *)&entries[count + VARIABLES + 1];
    for (int variable = 0; variable < VARIABLES; variable++) {
        entries[count++] = text;
        text = write_variable(text, variable, given[variable]) + 1;
    }
    entries[count] = NULL;
    return entries;
}

/* The new environment is on the stack, since a child of vfork must not allocate. */
#define PREPARE(program, environment)                            \
    if (recording) {                                             \
        if (program) note_program(program);                      \
        char **room = alloca(room_for_environment(environment)); \
        environment = with_recorder(environment, room);          \
    }

WRAP(int, execve, const char *path, char *const *words, char *const *environment) {
    PREPARE(path, environment);
    return NEXT(execve, path, words, environment);
}

WRAP(int, execvpe, const char *name, char *const *words, char *const *environment) {
    PREPARE(name, environment);
    return NEXT(execvpe, name, words, environment);
}

WRAP(int, fexecve, int fd, char *const *words, char *const *environment) {
    const char *no_name = NULL;
    PREPARE(no_name, environment);
    return NEXT(fexecve, fd, words, environment);
}

WRAP(int, posix_spawn, pid_t *pid, const char *path, void *actions, void *options, void *words,
     char *const *environment) {
    PREPARE(path, environment);
    return NEXT(posix_spawn, pid, path, actions, options, words, environment);
}

WRAP(int, posix_spawnp, pid_t *pid, const char *name, void *actions, void *options, void *words,
     char *const *environment) {
    PREPARE(name, environment);
    return NEXT(posix_spawnp, pid, name, actions, options, words, environment);
}

WRAP(int, execv, const char *path, char *const *words) {
    return wrap_execve(path, words, environ);
}

WRAP(int, execvp, const char *name, char *const *words) {
    return wrap_execvpe(name, words, environ);
}

/* Gathers the arguments from `first` up to a null pointer as `words`, and leaves `arguments` just after them. */
#define TAKE_WORDS(first)                                                           \
    va_list arguments;                                                              \
    size_t count = 1;                                                               \
    va_start(arguments, first);                                                     \
    for (const char *word = first; word; word = va_arg(arguments, char *)) count++; \
    va_end(arguments);                                                              \
    char *words[count];                                                             \
    words[0] = first;                                                               \
    va_start(arguments, first);                                                     \
    for (size_t place = 1; place < count; place++) words[place] = va_arg(arguments, char *)

WRAP(int, execl, const char *path, char *first, ...) {
    TAKE_WORDS(first);
    va_end(arguments);
    return wrap_execve(path, words, environ);
}

WRAP(int, execlp, const char *name, char *first, ...) {
    TAKE_WORDS(first);
    va_end(arguments);
    return wrap_execvpe(name, words, environ);
}

WRAP(int, execle, const char *path, char *first, ...) {
    TAKE_WORDS(first);
    char *const *environment = va_arg(arguments, char *const *);
    va_end(arguments);
    return wrap_execve(path, words, environment);
}
