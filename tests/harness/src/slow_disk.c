/* Preloaded into a process, so that each sync takes longer by DELAY_MS. */
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int file) {
    usleep(DELAY_MS * 1000);
    return syscall(SYS_fsync, file);
}

int fdatasync(int file) {
    return fsync(file);
}
