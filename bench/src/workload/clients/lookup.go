// For each name on standard input, prints the nanoseconds that Go's own resolver took, and the addresses.
package main

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"os"
	"strings"
	"time"
)

func main() {
	resolver := net.Resolver{PreferGo: true}
	for names := bufio.NewScanner(os.Stdin); names.Scan(); {
		start := time.Now()
		// A failure shows as a line without addresses.
		addresses, _ := resolver.LookupHost(context.Background(), names.Text())
		fmt.Println(time.Since(start).Nanoseconds(), strings.Join(addresses, " "))
	}
}
