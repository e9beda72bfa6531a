// Runs the program in argv[1]: one action a line, as `[REGISTER =] [repeat|many|each N] VERB [ARGUMENT...]`.
//
// A verb is a system call's number or a name from `perform`. An argument is a number, a register
// (a to z), "text" without spaces, `buf` (zeroed memory), or [1,a,buf] (an array of 64-bit words).
// A child process runs the lines from `child` to `end`, and its parent skips them.
//
// `repeat` does an action N times. `many` also keeps each result as a descriptor. `each` does it N times
// on each of those, with the descriptor in register e and a falling even number in register i.
//
// Each action reports "@LINE RESULT;" on stderr, where a negative result is an errno. The main
// process reports "@root ID;" first and "@exit CODE;" last.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

// Longer than the driver waits, so that a missed kill shows as a hang and still ends.
enum { LONGEST_SECONDS = 90, ARGUMENTS = 7, PAGE = 4096, MOST_KEPT = 4096, WIDEST_POLL = 65536, PROXY_PORT = 61080 };

static char buf[16 * PAGE] __attribute__((aligned(PAGE))), texts[ARGUMENTS][512];
static long registers[26], words[1024];
static int texts_used, words_used, is_child, trace;
static int kept[MOST_KEPT], kept_count;
// Where the present action's arguments name register e or i.
static struct { long *slot, *source; } variables[ARGUMENTS];
static int variables_used;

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

static struct stat disk;

static long fill(const char *path, long bytes) {
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK, 0644);
    if (fd < 0) return -errno;
    long done = flood(fd, bytes);
    // A link can lead off the disk, and another process can truncate the file, so `done` may be more than it holds.
    struct stat file;
    struct statfs system;
    int is_in_image = !fstatfs(fd, &system) && system.f_type == OVERLAYFS_SUPER_MAGIC;
    if (!fstat(fd, &file) && (file.st_dev == disk.st_dev || is_in_image)) dprintf(trace, "@stored %ld;", file.st_blocks * 512);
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

// One end of a new connection over loopback, which does not block. The other end is never read, and
// unless `accepts` it stays in the listener's queue. A datagram socket is connected to itself.
static long connection(int family, int type, int accepts) {
    static int listeners[AF_INET6 + 1];
    union { struct sockaddr any; struct sockaddr_in inet; struct sockaddr_in6 inet6; } at = {.any.sa_family = family};
    // With no name, a Unix socket is given an abstract one.
    socklen_t length = family == AF_UNIX ? sizeof at.any.sa_family : sizeof at;
    if (family == AF_INET) at.inet.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (family == AF_INET6) at.inet6.sin6_addr = in6addr_loopback;
    int fd = socket(family, type | SOCK_NONBLOCK, 0), peer = type == SOCK_DGRAM ? fd : listeners[family];
    if (fd < 0 || (peer == fd && bind(fd, &at.any, length))) return -errno;
    if (!peer) {
        peer = socket(family, type | SOCK_NONBLOCK, 0);
        if (peer < 0 || bind(peer, &at.any, length) || listen(peer, MOST_KEPT)) return -errno;
        listeners[family] = peer;
    }
    length = sizeof at;
    if (getsockname(peer, &at.any, &length) || (connect(fd, &at.any, length) && errno != EINPROGRESS)) return -errno;
    if (accepts && peer != fd) accept(peer, NULL, NULL);
    return fd;
}

// The writing end of a pipe that is never read.
static long piped(void) {
    int ends[2];
    return pipe2(ends, O_NONBLOCK) ? -errno : ends[1];
}

static struct pollfd polled[WIDEST_POLL];

static void *poll_once(void *width) {
    sigset_t all;
    sigfillset(&all);
    ppoll(polled, (long)width, &(struct timespec){LONGEST_SECONDS, 0}, &all);
    return NULL;
}

// Threads that each wait in one call on `width` entries, which go round the kept descriptors.
static long polls(long count, long width) {
    if (!kept_count || width > WIDEST_POLL) return -EINVAL;
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){WIDEST_POLL, WIDEST_POLL});
    for (long at = 0; at < width; at++) polled[at].fd = kept[at % kept_count];
    pthread_t thread;
    for (long made = 0; made < count; made++)
        if (pthread_create(&thread, NULL, poll_once, (void *)width)) return made;
    return count;
}

// Sends text in which %20 stands for a space, and so on.
static long say(int fd, const char *text) {
    char bytes[sizeof *texts];
    int length = 0;
    for (; *text; length++) {
        int is_escape = *text == '%' && text[1] && text[2];
        bytes[length] = is_escape ? strtol((char[]){text[1], text[2], 0}, NULL, 16) : *text;
        text += is_escape ? 3 : 1;
    }
    return checked(write(fd, bytes, length));
}

// A connection to the sandbox's proxy, on which `text` has been said.
static long ask(const char *text) {
    struct sockaddr_in at = {AF_INET, htons(PROXY_PORT), {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&at, sizeof at)) return -errno;
    return say(fd, text), fd;
}

// Says `text` to `host` through the proxy, over TLS, and then ends the connection. The answers go to stdout.
static long ask_securely(const char *host, const char *text) {
    char line[256];
    snprintf(line, sizeof line, "exec timeout 10 openssl s_client -quiet -proxy 127.0.0.1:%d -connect %s 2>/dev/null",
             PROXY_PORT, host);
    FILE *client = popen(line, "w");
    if (!client) return -errno;
    say(fileno(client), text);
    say(fileno(client), "GET%20/%20HTTP/1.1%0d%0aConnection:close%0d%0a%0d%0a");
    return pclose(client);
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
    ON("connection", connection(a[0] == AF_INET || a[0] == AF_INET6 ? a[0] : AF_UNIX, a[1], a[2]));
    ON("piped", piped());
    ON("send", checked(send(a[0], (void *)a[1], a[2], a[3] | MSG_DONTWAIT)));
    ON("polls", polls(a[0], a[1]));
    ON("say", say(a[0], (char *)a[1]));
    ON("ask", ask((char *)a[0]));
    ON("ask_securely", ask_securely((char *)a[0], (char *)a[1]));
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

static void store(long *slot, char *word);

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
        store(&words[words_used++], item);
    }
    return (long)array;
}

static void store(long *slot, char *word) {
    if ((*word == 'e' || *word == 'i') && !word[1] && variables_used < ARGUMENTS) {
        variables[variables_used].slot = slot;
        variables[variables_used++].source = &registers[*word - 'a'];
    }
    *slot = value(word);
}

// These three return the best result, so that one success among many is seen.
static long repeat(long times, const char *verb, const long *a) {
    long best = perform(verb, a);
    while (--times > 0) {
        long result = perform(verb, a);
        if (result > best) best = result;
    }
    return best;
}

static long many(long times, const char *verb, const long *a) {
    long best = -EMFILE;
    for (long made = 0; made < times && kept_count < MOST_KEPT; made++) {
        long fd = perform(verb, a);
        if (fd < 0) return made ? best : fd;
        best = kept[kept_count++] = fd;
    }
    return best;
}

// A failure ends a descriptor's turn. It ends them all if nothing has succeeded, or if the call blocked.
static long each(long times, const char *verb, const long *a) {
    long best = -EBADF;
    for (int index = 0; index < kept_count; index++) {
        registers['e' - 'a'] = kept[index];
        for (long left = times; left > 0; left--) {
            registers['i' - 'a'] = 2 * left;
            for (int at = 0; at < variables_used; at++) *variables[at].slot = *variables[at].source;
            long result = perform(verb, a);
            if (result < 0 && best < 0) return result;
            if (result == -EINTR) return best;
            if (result < 0) break;
            if (result > best) best = result;
        }
    }
    return best;
}

static long act(char *line) {
    long unused, *target = &unused, times = 1, a[ARGUMENTS] = {0};
    if (strlen(line) > 4 && line[2] == '=' && *line >= 'a' && *line <= 'z') target = &registers[*line - 'a'], line += 4;
    __typeof__(repeat) *loop = !strncmp(line, "many ", 5) ? many : !strncmp(line, "each ", 5) ? each : repeat;
    if (loop != repeat || !strncmp(line, "repeat ", 7)) times = strtol(strchr(line, ' '), &line, 0), line++;
    const char *verb = strsep(&line, " ");
    variables_used = 0;
    for (int index = 0; line && index < ARGUMENTS; index++) store(&a[index], strsep(&line, " "));
    return *target = loop(times, verb, a);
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

    // Copies of a template share one root filesystem.
    struct stat root;
    if (!stat("/", &root)) dprintf(trace, "@root %lu.%ld.%ld;", root.st_dev, root.st_ctim.tv_sec, root.st_ctim.tv_nsec);
    // No case mounts a host folder there.
    stat("/dev/shm", &disk);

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
