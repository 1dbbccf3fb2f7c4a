/* Makes a disk that syncs in microseconds behave like a cloud provider's, which takes a millisecond.
 *
 * PostgreSQL commits with fdatasync(). Preloaded into the server, this library does the real sync and then
 * sleeps. The sleep takes no CPU and holds whatever locks the caller holds, as the wait for a disk does.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define ADDED_NANOSECONDS 1000000

int fdatasync(int descriptor) {
    if (syscall(SYS_fdatasync, descriptor) != 0) {
        return -1;
    }
    struct timespec left = {.tv_sec = 0, .tv_nsec = ADDED_NANOSECONDS};
    while (nanosleep(&left, &left) != 0 && errno == EINTR) {
        /* A signal does not hurry a disk. */
    }
    return 0;
}
