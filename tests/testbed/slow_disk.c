/* Loaded by LD_PRELOAD: delays or stalls fsync and fdatasync, as slow_disk.py directs through a
 * shared page. A program that makes the system calls without the C library is not affected. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct {
    _Atomic uint64_t delay_us, stalled; /* written by the test */
    _Atomic uint64_t syncs, held;       /* written here */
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
