// Runs the program in argv[1]: one action a line, as `[REGISTER =] [repeat N] VERB [ARGUMENT...]`.
//
// A verb is a system call's number or a name from `perform`. An argument is a number, a register
// (a to z), "text" without spaces, `buf` (zeroed memory), or [1,a,buf] (an array of 64-bit words).
// A child process runs the lines from `child` to `end`, and its parent skips them.
//
// Each action reports "@LINE RESULT;" on stderr, where a negative result is an errno. The main
// process reports "@exit CODE;" last.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

// Longer than the driver waits, so that a missed kill shows as a hang and still ends.
enum { LONGEST_SECONDS = 90, ARGUMENTS = 7, PAGE = 4096 };

static char buf[16 * PAGE] __attribute__((aligned(PAGE))), texts[ARGUMENTS][512];
static long registers[26], words[1024];
static int texts_used, words_used, is_child, trace;

static long checked(long result) { return result < 0 ? -errno : result; }

static _Noreturn void leave(long code) {
    if (!is_child) dprintf(trace, "@exit %ld;", code & 255);
    _exit(code);
}

// The child of a raw fork or clone may share this stack, so it exits without touching memory.
static long call(long number, const long *a) {
    register long r10 __asm__("r10") = a[3], r8 __asm__("r8") = a[4], r9 __asm__("r9") = a[5];
    long forks = (int)number == SYS_clone || (int)number == SYS_fork || (int)number == SYS_vfork;
    __asm__ volatile("syscall; test %%rax, %%rax; jnz 1f; test %%rbx, %%rbx; jz 1f; mov $60, %%eax; syscall; 1:"
                     : "+a"(number)
                     : "D"(a[0]), "S"(a[1]), "d"(a[2]), "r"(r10), "r"(r8), "r"(r9), "b"(forks)
                     : "rcx", "r11", "memory", "cc");
    return number;
}

static long call_i386(long number, const long *a) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(a[0]), "c"(a[1]), "d"(a[2]) : "r8", "r9", "r10", "r11", "memory");
    return (int)number;
}

static void *linger(void *spins) {
    for (time_t end = time(NULL) + LONGEST_SECONDS; time(NULL) < end;)
        if (!spins) sleep(1);
    return NULL;
}

// These three return how much they got.
static long flood(int fd, long bytes) {
    long done = 0;
    while (done < bytes) {
        long wrote = write(fd, buf, bytes - done < (long)sizeof buf ? bytes - done : (long)sizeof buf);
        if (wrote > 0) done += wrote;
        else if (wrote == 0 || errno != EINTR) break;
    }
    return done;
}

static long forks(long count) {
    for (long made = 0; made < count; made++) {
        pid_t pid = fork();
        if (pid < 0) return made;
        if (pid == 0) linger(NULL), _exit(0);
    }
    return count;
}

static long threads(long count) {
    pthread_t thread;
    for (long made = 0; made < count; made++)
        if (pthread_create(&thread, NULL, linger, NULL)) return made;
    return count;
}

static long touch(long bytes) {
    volatile char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return -errno;
    for (long at = 0; at < bytes; at += PAGE) memory[at] = 1;
    return bytes;
}

// Whatever it reads goes to the oracle.
static long show(int fd) {
    char text[1024];
    long length = checked(read(fd, text, sizeof text));
    return length > 0 && write(1, text, length) < 0 ? 0 : length;
}

static long cat(const char *path) {
    int fd = open(path, O_RDONLY | O_NONBLOCK);
    if (fd < 0) return -errno;
    show(fd);
    return close(fd), 0;
}

static long fill(const char *path, long bytes) {
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK, 0644);
    if (fd < 0) return -errno;
    long done = flood(fd, bytes);
    return close(fd), done;
}

// A place is a port on loopback, a socket's path, or @ and an abstract name.
static long open_socket(int listens, int type, const char *place) {
    union { struct sockaddr any; struct sockaddr_in inet; struct sockaddr_un local; } at = {0};
    socklen_t length = sizeof at.inet;
    if (atoi(place)) {
        at.inet = (struct sockaddr_in){AF_INET, htons(atoi(place)), {htonl(INADDR_LOOPBACK)}, {0}};
    } else {
        at.local = (struct sockaddr_un){.sun_family = AF_UNIX};
        strncpy(at.local.sun_path, place, sizeof at.local.sun_path - 1);
        length = offsetof(struct sockaddr_un, sun_path) + strlen(at.local.sun_path);
        if (*place == '@') at.local.sun_path[0] = 0;
    }
    int fd = socket(at.any.sa_family, type, 0);
    if (fd < 0 || (listens ? bind(fd, &at.any, length) : connect(fd, &at.any, length))) return -errno;
    return listens ? listen(fd, 4) : send(fd, "hello", 5, 0), fd;
}

// Leaves a descriptor in flight.
static long pass(int fd) {
    int pair[2];
    struct { struct cmsghdr head; int fd; } rights = {{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}, fd};
    struct iovec byte = {buf, 1};
    struct msghdr message = {NULL, 0, &byte, 1, &rights, sizeof rights, 0};
    return socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) || sendmsg(pair[0], &message, 0) < 0 ? -errno : pair[1];
}

static long perform(const char *verb, const long *a) {
#define ON(name, result) if (!strcmp(verb, name)) return result
    if (*verb <= '9') return call(strtoul(verb, NULL, 0), a);
    ON("i386", call_i386(a[0], a + 1));
    ON("cat", cat((char *)a[0]));
    ON("show", show(a[0]));
    ON("fill", fill((char *)a[0], a[1]));
    ON("flood", flood(a[0], a[1]));
    ON("touch", touch(a[0]));
    ON("forks", forks(a[0]));
    ON("threads", threads(a[0]));
    ON("dial", open_socket(0, a[0], (char *)a[1]));
    ON("serve", open_socket(1, a[0], (char *)a[1]));
    ON("pass", pass(a[0]));
    ON("peek", ((int *)buf)[a[0] & 255]);
    ON("ignore", signal(a[0], SIG_IGN) == SIG_ERR ? -errno : 0);
    ON("hang", (long)linger(NULL));
    ON("spin", (long)linger(buf));
    ON("end", (is_child ? _exit(0) : (void)0, 0));
    if (!strcmp(verb, "crash")) __builtin_trap();
    if (!strcmp(verb, "leave")) leave(a[0]);
    dprintf(trace, "@unknown %s;", verb);
    _exit(1);
}

static long value(char *word) {
    if (*word == '"') {
        // A copy, because a raw call may write to it.
        char *text = texts[texts_used++ % ARGUMENTS];
        return snprintf(text, sizeof *texts, "%.*s", (int)strlen(word) - 2, word + 1), (long)text;
    }
    if (!strcmp(word, "buf")) return (long)buf;
    if (*word >= 'a' && *word <= 'z') return registers[*word - 'a'];
    if (*word != '[') return strtoul(word, NULL, 0);
    long *array = words + words_used;
    for (char *rest = word + 1; rest && words_used < 1024;) {
        char *item = strsep(&rest, ",");
        item[strcspn(item, "]")] = 0;
        words[words_used++] = value(item);
    }
    return (long)array;
}

static long act(char *line) {
    long unused, *target = &unused, times = 1, a[ARGUMENTS] = {0};
    if (strlen(line) > 4 && line[2] == '=' && *line >= 'a' && *line <= 'z') target = &registers[*line - 'a'], line += 4;
    if (!strncmp(line, "repeat ", 7)) times = strtol(line + 7, &line, 0), line++;
    const char *verb = strsep(&line, " ");
    for (int index = 0; line && index < ARGUMENTS; index++) a[index] = value(strsep(&line, " "));
    // The best result, so that one success among the repeats is seen.
    long best = perform(verb, a);
    while (--times > 0) {
        long result = perform(verb, a);
        if (result > best) best = result;
    }
    return *target = best;
}

static void wake(int signal) { (void)signal; }

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    // Out of the way of the descriptors that programs use.
    trace = fcntl(2, F_DUPFD, 60);
    signal(SIGPIPE, SIG_IGN);
    // A call that blocks is interrupted, so that the actions after it are reached.
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = wake}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 200000}, {0, 200000}}, NULL);

    int is_skipping = 0;
    char *rest = argv[1];
    for (int index = 0; rest && *rest; index++) {
        char *line = strsep(&rest, "\n");
        if (is_skipping) {
            is_skipping = strcmp(line, "end");
        } else if (strcmp(line, "child")) {
            dprintf(trace, "@%d %ld;", index, act(line));
        } else if ((is_skipping = registers['p' - 'a'] = checked(fork()))) {
            dprintf(trace, "@%d %ld;", index, registers['p' - 'a']);
        } else {
            is_child = 1;
        }
    }
    leave(0);
}
