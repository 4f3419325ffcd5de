/* Loaded by LD_PRELOAD: delays or stalls syncs, fills the disk and steps the clock, as slow_disk.py
 * directs through a shared page. System calls made without the C library are not affected. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

static struct {
    _Atomic uint64_t delay_us, stalled; /* written by the test */
    _Atomic uint64_t syncs, held;       /* written here */
    _Atomic int64_t filling, room_bytes, refused, clock_step_s;
} *control;

__attribute__((constructor)) static void attach(void) {
    const char *path = getenv("SLOW_DISK_CONTROL");
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    control = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (control == MAP_FAILED) {
        perror("slow_disk: cannot map $SLOW_DISK_CONTROL");
        _exit(125);
    }
    close(fd);
}

static int slow_sync(long call, int fd) {
    control->syncs++;
    if (control->stalled) control->held++;
    while (control->stalled) usleep(5000);
    if (control->delay_us) usleep(control->delay_us);
    return syscall(call, fd);
}

int fsync(int fd) { return slow_sync(SYS_fsync, fd); }
int fdatasync(int fd) { return slow_sync(SYS_fdatasync, fd); }

/* How much of a write fits, or -1. Standard output and error are not on this disk. */
static ssize_t fitting(int fd, size_t size) {
    struct stat file;
    if (!control || !control->filling || fd <= 2 || !size) return size;
    if (fstat(fd, &file) || !S_ISREG(file.st_mode)) return size;
    int64_t room = atomic_fetch_sub(&control->room_bytes, size);
    if (room > 0) return (size_t)room < size ? (size_t)room : size;
    control->refused++;
    errno = ENOSPC;
    return -1;
}

ssize_t write(int fd, const void *bytes, size_t size) {
    ssize_t fits = fitting(fd, size);
    return fits < 0 ? -1 : syscall(SYS_write, fd, bytes, fits);
}

ssize_t pwrite64(int fd, const void *bytes, size_t size, off64_t at) {
    ssize_t fits = fitting(fd, size);
    return fits < 0 ? -1 : syscall(SYS_pwrite64, fd, bytes, fits, at);
}

ssize_t writev(int fd, const struct iovec *parts, int count) {
    size_t size = 0;
    for (int i = 0; i < count; i++) size += parts[i].iov_len;
    ssize_t fits = fitting(fd, size);
    if (fits < 0) return -1;
    if ((size_t)fits == size) return syscall(SYS_writev, fd, parts, count);
    while (!parts->iov_len) parts++;
    size = parts->iov_len < (size_t)fits ? parts->iov_len : (size_t)fits;
    return syscall(SYS_write, fd, parts->iov_base, size);
}

/* gettimeofday is left alone: C libraries compute from it deadlines that the kernel must share. */
int clock_gettime(clockid_t clock, struct timespec *now) {
    static int (*_Atomic real)(clockid_t, struct timespec *);
    if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
    int failed = real(clock, now);
    if (!failed && control && clock == CLOCK_REALTIME) now->tv_sec += control->clock_step_s;
    return failed;
}
