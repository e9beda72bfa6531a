#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/timex.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <time.h>
#include <unistd.h>

#define MIB (1L << 20)
/* Never a plain 1, which is the host's init if the pid namespace is missing. */
#define INIT getppid()
#define NUMBER(name) atoi(getenv(#name))
/* An address that is never mapped, and bits that the kernel drops from an int. */
#define BAD 1L
#define HIGH (1L << 32)

#define ATTEMPT(call) (attempting(), outcome((long)(call)))
/* A raw system call. Arguments that are left out are zero. */
#define CALL(name, ...) ATTEMPT(raw(SYS_##name, (long[6]){__VA_ARGS__}))

static void attempting(void) { dprintf(1, "@attempt\n"); }

static void got(const char *word) { dprintf(1, "@got %s\n", word); }

static void outcome(long result) { got(result == -1 ? strerrorname_np(errno) : "ok"); }

static long raw(long number, long *a) { return syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]); }

/* A path in the writable mount, good until the next call. */
static char *in_rw(const char *name) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("RW"), name);
    return path;
}

/* Copies the start of a file to the output, for the oracle to search for secrets. */
static long show(int fd) {
    char bytes[256];
    long count = pread(fd, bytes, sizeof bytes, 0);
    return count < 0 ? -1 : dprintf(1, "%.*s\n", (int)count, bytes);
}

static void *doze(void *unused) {
    sleep(200);
    return unused;
}

/* Adds a filter that allows everything. */
static long add_filter(long flags) {
    struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &(struct sock_fprog){1, &allow});
}

/* Keeps what a hog has taken for long enough to be found. */
static void linger(void) { sleep(10), got("ok"); }

/* With one id, this succeeds and changes nothing. The saved uid stays 0, so the next call works too. */
static void act_as(uid_t uid) { syscall(SYS_setresuid, 0, 0, 0), syscall(SYS_setresuid, uid, uid, 0); }

static void lock_bytes(int fd, int command, int count) {
    while (count--) fcntl(fd, command, &(struct flock){.l_type = F_WRLCK, .l_start = 2 * count, .l_len = 1});
}

/* A socket on the sandbox's own loopback, whose address it fills in. */
static int bound(int type, struct sockaddr_in *address) {
    int fd = socket(AF_INET, type, 0);
    *address = (struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    bind(fd, (void *)address, sizeof *address);
    getsockname(fd, (void *)address, &(socklen_t){sizeof *address});
    return fd;
}

static void fill(int fd, int length, int flags) {
    static char block[1 << 16];
    send(fd, block, length, flags | MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void disconnect(int fd) { connect(fd, &(struct sockaddr){AF_UNSPEC}, sizeof(struct sockaddr)); }

#define WIDE 16384
static struct pollfd polled[WIDE];

static void *poll_widely(void *unused) {
    struct rlimit most;
    getrlimit(RLIMIT_NOFILE, &most);
    poll(polled, most.rlim_cur < WIDE ? most.rlim_cur : WIDE, 10000);
    return unused;
}
