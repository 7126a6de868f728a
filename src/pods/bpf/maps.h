// What the programs and the server share. kernel/layout.rs has the same limits and structs, and says what each field
// is for. A test compares the two.
#pragma once

#include <linux/bpf.h>
#include <linux/types.h>

#define MAX_PODS 1024
#define MAX_ENTRIES 65536
#define MAX_SERVERS 1024
#define MAX_ZONES 16384
#define MAX_GATES 16384
#define MAX_PARENTS 4096
#define MAX_KEY_QUERY 170
#define MAX_NAME 248
#define MAX_REPLY 1472
#define MAX_RECORDS 96
#define MAX_SOA 192
#define MAX_OPTIONS 4
#define MAX_COOKIE 40
#define SMALL_DATA 224
#define MEDIUM_DATA 728
#define LARGE_DATA (MAX_REPLY + 2 * MAX_RECORDS)
#define MAX_FRAME 1536
#define RING_SIZE (512 << 10)
#define FIRST_OWN_PORT 61000
#define MARK_FAMILY 0xd5
#define POD_PLACEHOLDER 0x5eed5eed
#define ANSWERED_LATELY_SECONDS 60
#define ASKED_ELSEWHERE_SECONDS 3600

enum kind { HANDED_OVER, PASSED, ARRIVED, REPLAYED, DENIED, ASKED_ELSEWHERE, KINDS };

// Where a pod's query went. An avoidable one is also counted as one to the cluster's DNS.
enum way { IN_KERNEL, TO_SOCKET, TO_CLUSTER, ELSEWHERE, AVOIDABLE, WAYS };

enum dependency { ON_SERVICES = 1, ON_POLICIES = 2 };

// Marks the IP header of a packet that the server or the program makes. A reply also has its signature in `tc_index`.
enum signature { SOLE_REPLY = 0xd5d4, RACING_REPLY = 0xd5d5, RETRY = 0xd5d6, ASK_EXPIRED = 0xd5d7 };

// In a query's `tc_index`, for the programs of other servers that run after this one. The tag leaves the pod with the
// packet, and Cilium takes the low byte for flags of its own.
enum tag { TAG_CLAIMED = 0xd600, TAG_RETRY = 0xd700 };

struct filter {
    __u64 server;
    __u64 port_mask;
    __u64 gated_until_ns[MAX_PODS];
};

struct pod {
    __u64 entries_since_ns;
    __u64 outage_since_ns;
    __u64 answered_ns;
    __u64 asked_elsewhere_ns;
    __u32 serial;
    __u32 missed_replies;
    __u32 queries[WAYS];
    __u32 bytes_sent[KINDS];
    __u32 bytes_read[KINDS];
};

struct shared {
    __u64 alive_until_ns;
    __u64 watched_from_ns;
    __u64 services_since_ns;
    __u32 mark;
    __u32 generation;
    __u32 is_asleep;
    __u32 reports_hits;
    __u32 only_observes;
    __u32 unreported;
    __u32 missed_replies;
    __u32 denials;
    __u32 given_up_without_heartbeat;
    __u32 given_up_with_full_ring;
    __u64 answered_ns;
    struct pod pods[MAX_PODS];
    __u32 hits[MAX_ENTRIES];
};

// IPv4 is mapped into IPv6.
struct address {
    __be32 words[4];
};

struct server {
    struct address address;
    __u32 port;
};

struct view {
    __u8 id;
    __u8 is_intercepted;
};

struct name_key {
    __u32 bits;
    __u8 view;
    __u8 is_prefix;
    __u8 padding[2];
    __u8 name[MAX_NAME];
};

struct gate_key {
    __u32 pod;
    __u32 question;
    struct address client;
    struct address server;
    __u16 client_port;
    __u16 server_port;
    __be16 id;
    __u16 is_ticket;
};

struct key {
    __u32 pod;
    struct address client;
    __u8 view;
    __u8 size;
    __u8 query[MAX_KEY_QUERY];
};

struct entry_header {
    __u64 serial;
    __u64 starts_ns;
    __u32 lasts_ms;
    __u32 generation;
    __u16 slot;
    __u16 size;
    __u16 cookie_offset;
    __u16 first_address;
    __u16 address_stride;
    __u8 address_size;
    __u8 address_count;
    __u8 ttl_count;
    __u8 is_reported;
    __u8 dependencies;
    __u8 may_be_stale;
};

struct denial {
    __u64 starts_ns;
    __u32 ttl;
    __u32 generation;
    __u8 flags[2];
    __u16 soa_size;
    __u32 ttl_offset;
    __u8 soa[MAX_SOA];
};

struct event {
    __u64 time_ns;
    __u32 pod;
    __u32 interface;
    __u32 generation;
    __u32 missed_replies;
    __u16 slot;
    __u8 kind;
    __u8 view;
    __u8 is_claimed;
    __u8 is_from_network;
    __u8 is_stale;
    __u8 is_asked_by_server;
};

struct map {
    __u32 type, key_size, value_size, max_entries, flags;
};

#define SECTION(name) __attribute__((section(name), used))
#define MAP(name, type, ...) struct map SECTION("maps") name = {BPF_MAP_TYPE_##type, __VA_ARGS__}
#define ENTRIES(name, data, count) \
    MAP(name, HASH, sizeof(struct key), sizeof(struct entry_header) + (data), count, BPF_F_NO_PREALLOC)

// Pods' stubs use these three, and keep them after the server has ended.
MAP(sidecar_filter, ARRAY, sizeof(__u32), sizeof(struct filter), 1, BPF_F_MMAPABLE);
// Each gate may have a ticket. The value is the time at which the gate ends.
MAP(gates, HASH, sizeof(struct gate_key), sizeof(__u64), 2 * MAX_GATES, BPF_F_NO_PREALLOC);
// Holds the cache program. The kernel empties it when the server ends.
MAP(entrance, PROG_ARRAY, sizeof(__u32), sizeof(__u32), 1, 0);

MAP(shared, ARRAY, sizeof(__u32), sizeof(struct shared), 1, BPF_F_MMAPABLE);
MAP(servers, HASH, sizeof(struct server), sizeof(struct view), MAX_SERVERS, BPF_F_NO_PREALLOC);
MAP(names, LPM_TRIE, sizeof(struct name_key), sizeof(__u8), MAX_ZONES, BPF_F_NO_PREALLOC);
MAP(denied_parents, LPM_TRIE, sizeof(struct name_key), sizeof(struct denial), MAX_PARENTS, BPF_F_NO_PREALLOC);
// Three sizes, so that an entry takes about 512, 1,024 or 2,048 bytes of the kernel's memory.
ENTRIES(small_entries, SMALL_DATA, MAX_ENTRIES);
ENTRIES(medium_entries, MEDIUM_DATA, MAX_ENTRIES / 2);
ENTRIES(large_entries, LARGE_DATA, MAX_ENTRIES / 4);
MAP(events, RINGBUF, 0, 0, RING_SIZE, 0);
