/* Preloaded into a process, so that looking up a name that starts with "slow" takes longer by DELAY_MS. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <string.h>
#include <unistd.h>

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found) {
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    if (name && strncmp(name, "slow", 4) == 0) {
        usleep(DELAY_MS * 1000);
    }
    return real(name, service, hints, found);
}
