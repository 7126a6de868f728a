// What the program and the server share. layout.rs has the same limits and structs, and says what each field is for.
#pragma once

#include <linux/bpf.h>
#include <linux/types.h>

#define MAX_PODS 1024
#define MAX_ENTRIES 65536
#define MAX_LARGE_ENTRIES (MAX_ENTRIES / 2)
#define MAX_SERVERS 1024
#define MAX_ZONES 16384
#define MAX_OWN_QUERIES 8192
#define MAX_KEY_QUERY 170
#define MAX_NAME 248
#define MAX_REPLY 512
#define MAX_RECORDS 32
#define SMALL_DATA 224
#define LARGE_DATA (MAX_REPLY + 2 * MAX_RECORDS)
#define MAX_FRAME 1536
#define RING_SIZE (512 << 10)
#define FIRST_OWN_PORT 61000
#define MARK_FAMILY 0xd5

enum kind { HANDED_OVER, PASSED, ARRIVED, REPLAYED, KINDS };

enum help { GIVES_STALE = 1, STEERS = 2 };

struct pod {
    __u32 serial;
    __u32 help;
    __u32 missed_replies;
    __u32 bytes_sent[KINDS];
    __u32 bytes_read[KINDS];
};

struct shared {
    __u64 alive_until_ns;
    __u64 services_since_ns;
    __u64 port_mask;
    __u32 mark;
    __u32 generation;
    __u32 is_asleep;
    __u32 reports_hits;
    __u32 queries_elsewhere;
    __u32 unreported;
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

struct name_key {
    __u32 bits;
    __u8 view;
    __u8 is_prefix;
    __u8 padding[2];
    __u8 name[MAX_NAME];
};

struct own_query {
    __u32 pod;
    __u16 port;
    __be16 id;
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
    __u8 is_about_services;
    __u8 may_be_stale;
};

struct event {
    __u64 time_ns;
    __u32 pod;
    __u32 interface;
    __u32 generation;
    __u32 missed_replies;
    __u32 slot;
    __u8 kind;
    __u8 view;
    __u8 padding[2];
};

struct map {
    __u32 type, key_size, value_size, max_entries, flags;
};

#define SECTION(name) __attribute__((section(name), used))
#define MAP(name, type, ...) struct map SECTION("maps") name = {BPF_MAP_TYPE_##type, __VA_ARGS__}
#define ENTRY_SIZE(data) (sizeof(struct entry_header) + (data))

MAP(shared, ARRAY, sizeof(__u32), sizeof(struct shared), 1, BPF_F_MMAPABLE);
MAP(servers, HASH, sizeof(struct server), sizeof(__u8), MAX_SERVERS, BPF_F_NO_PREALLOC);
MAP(names, LPM_TRIE, sizeof(struct name_key), sizeof(__u8), MAX_ZONES, BPF_F_NO_PREALLOC);
MAP(own_queries, HASH, sizeof(struct own_query), sizeof(__u8), MAX_OWN_QUERIES, BPF_F_NO_PREALLOC);
// Two sizes, since most replies fit in half the memory.
MAP(small_entries, HASH, sizeof(struct key), ENTRY_SIZE(SMALL_DATA), MAX_ENTRIES, BPF_F_NO_PREALLOC);
MAP(large_entries, HASH, sizeof(struct key), ENTRY_SIZE(LARGE_DATA), MAX_LARGE_ENTRIES, BPF_F_NO_PREALLOC);
MAP(events, RINGBUF, 0, 0, RING_SIZE, 0);
// Holds the program, for pods' stubs to call. The kernel empties it when the server ends.
MAP(entrance, PROG_ARRAY, sizeof(__u32), sizeof(__u32), 1, 0);
