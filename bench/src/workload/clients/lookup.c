/* For each name on standard input, prints the nanoseconds that getaddrinfo took, and the addresses. */
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

static long long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

int main(void) {
    char name[256];
    while (fgets(name, sizeof name, stdin) != NULL) {
        name[strcspn(name, "\n")] = '\0';
        struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found = NULL;
        long long start = nanoseconds();
        int error = getaddrinfo(name, NULL, &hints, &found);
        printf("%lld", nanoseconds() - start);
        if (error == 0) {
            for (struct addrinfo *it = found; it != NULL; it = it->ai_next) {
                char text[64];
                if (getnameinfo(it->ai_addr, it->ai_addrlen, text, sizeof text, NULL, 0, NI_NUMERICHOST) == 0) {
                    printf(" %s", text);
                }
            }
            freeaddrinfo(found);
        }
        if (puts("") == EOF || fflush(stdout) == EOF) {
            return 1;
        }
    }
    return 0;
}
