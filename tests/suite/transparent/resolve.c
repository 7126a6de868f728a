// Prints the addresses of a name, as the C library that it is linked with finds them.

#include <netdb.h>
#include <stddef.h>
#include <stdio.h>

int main(int count, char **arguments) {
    struct addrinfo *found = NULL;
    if (count != 2 || getaddrinfo(arguments[1], NULL, NULL, &found)) {
        return 1;
    }
    for (const struct addrinfo *each = found; each; each = each->ai_next) {
        char text[NI_MAXHOST];
        if (!getnameinfo(each->ai_addr, each->ai_addrlen, text, sizeof text, NULL, 0, NI_NUMERICHOST)) {
            puts(text);
        }
    }
    freeaddrinfo(found);
    return 0;
}
