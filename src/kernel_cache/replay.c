// Runs on the node's end of a pod's veth, and turns a query that it knows into the stored reply.
// It reads no DNS beyond the header: the server wrote each reply, and says where its TTLs and addresses are.

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>
#include <linux/udp.h>
#include <stdbool.h>

#define INLINE static inline __attribute__((always_inline))
#define SECTION(name) __attribute__((section(name), used))

// program.rs has the same limits and structs.
#define MAX_ENTRIES 4096
#define MAX_QUERY 172
#define MAX_REPLY 512
#define MAX_RECORDS 32
#define WATCH_FLAG 0
#define WATCH_DROPPED 1

#define RING_SIZE (256 << 10)

#define DNS_HEADER 12
#define ID_SIZE 2
#define HOP_LIMIT 64
#define DONT_FRAGMENT 0x4000
#define NANOSECONDS 1000000000
// Lets the next program see the packet.
#define PASS TC_ACT_UNSPEC

struct key {
    // IPv4 is mapped into IPv6.
    __u32 address[4];
    __be16 port;
    __u16 size;
    // What follows the ID.
    __u8 query[MAX_QUERY];
};

struct entry {
    __u64 serial;
    __u64 generation;
    __u64 starts_ns;
    __u64 lasts_ns;
    __u64 hits;
    __u32 ttl;
    __u16 size;
    __u16 ttl_count;
    __u16 first_address;
    __u16 address_size;
    __u16 address_stride;
    __u16 address_count;
    __u8 reply[MAX_REPLY];
    __u16 ttl_offsets[MAX_RECORDS];
};

// One reply, for `top` and `tail`.
struct hit {
    __u64 serial;
    __u64 time_ns;
    // The client's. IPv4 is mapped into IPv6.
    __u32 address[4];
    __be16 port;
    __u8 padding[6];
};

// Too large for the stack.
struct scratch {
    struct key key;
    struct entry entry;
    union {
        struct iphdr v4;
        struct ipv6hdr v6;
    };
    struct udphdr udp;
    __be16 id;
    struct ethhdr ethernet;
};

struct map {
    __u32 type, key_size, value_size, max_entries, flags;
};

struct map SECTION("maps") entries = {
    BPF_MAP_TYPE_HASH, sizeof(struct key), sizeof(struct entry), MAX_ENTRIES, BPF_F_NO_PREALLOC};
struct map SECTION("maps") generation = {BPF_MAP_TYPE_ARRAY, sizeof(__u32), sizeof(__u64), 1, 0};
struct map SECTION("maps") watch = {BPF_MAP_TYPE_ARRAY, sizeof(__u32), sizeof(__u64), 2, 0};
struct map SECTION("maps") hits = {BPF_MAP_TYPE_RINGBUF, 0, 0, RING_SIZE, 0};
struct map SECTION("maps") scratch = {
    BPF_MAP_TYPE_PERCPU_ARRAY, sizeof(__u32), sizeof(struct scratch), 1, 0};

char SECTION("license") program_license[] = "Apache-2.0";

#define HELPER(result, name, ...) static result (*const name)(__VA_ARGS__) = (void *)BPF_FUNC_##name
HELPER(void *, map_lookup_elem, struct map *, const void *key);
HELPER(__u64, ktime_get_ns, void);
HELPER(__u32, get_prandom_u32, void);
HELPER(__s64, csum_diff, const void *from, __u32, const void *to, __u32, __u32 seed);
HELPER(long, l4_csum_replace, struct __sk_buff *, __u32 at, __u64 from, __u64 to, __u64 flags);
HELPER(long, skb_load_bytes, struct __sk_buff *, __u32 at, void *to, __u32);
HELPER(long, skb_store_bytes, struct __sk_buff *, __u32 at, const void *from, __u32, __u64 flags);
HELPER(long, skb_change_tail, struct __sk_buff *, __u32 size, __u64 flags);
HELPER(long, skb_change_type, struct __sk_buff *, __u32 type);
HELPER(long, ringbuf_output, struct map *, const void *, __u64 size, __u64 flags);
HELPER(long, redirect_peer, __u32 interface, __u64 flags);

#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define be16(value) __builtin_bswap16(value)
#define be32(value) __builtin_bswap32(value)
#else
#define be16(value) (value)
#define be32(value) (value)
#endif

// Keeps the compiler from moving or dropping a check that the verifier needs.
#define OPAQUE(value) __asm__ volatile("" : "+r"(value))
#define BARRIER() __asm__ volatile("" ::: "memory")

INLINE __u32 udp_offset(bool is_v6) {
    return ETH_HLEN + (is_v6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr));
}

INLINE __u32 dns_offset(bool is_v6) {
    return udp_offset(is_v6) + sizeof(struct udphdr);
}

// The one's complement sum. The size must be a multiple of four.
INLINE __u16 sum(const void *bytes, __u64 size, __u32 seed) {
    __u32 total = csum_diff(0, 0, bytes, size, seed);
    total = (total & 0xffff) + (total >> 16);
    return total + (total >> 16);
}

INLINE __u16 pseudo_header_sum(const struct scratch *it, bool is_v6) {
    __u32 rest = it->udp.len + be16(IPPROTO_UDP);
    return is_v6 ? sum(&it->v6.saddr, 32, rest) : sum(&it->v4.saddr, 8, rest);
}

// All that other traffic costs.
INLINE bool looks_like_query(const struct __sk_buff *skb, bool is_v6) {
    const __u8 *packet = (void *)(long)skb->data;
    const __u8 *dns = packet + dns_offset(is_v6);
    if (dns + DNS_HEADER > (__u8 *)(long)skb->data_end) {
        return false;
    }
    __u8 protocol = packet[ETH_HLEN + (is_v6 ? 6 : 9)];
    // Not a reply, the standard opcode, and one question.
    return protocol == IPPROTO_UDP && (dns[2] & 0xf8) == 0 && dns[4] == 0 && dns[5] == 1;
}

// Takes no options, fragments or padding. A damaged packet is left for the kernel to drop.
INLINE bool read_ip(struct __sk_buff *skb, struct scratch *it, bool is_v6) {
    if (skb_load_bytes(skb, ETH_HLEN, &it->v6, udp_offset(is_v6) - ETH_HLEN)) {
        return false;
    }
    if (is_v6) {
        __builtin_memcpy(it->key.address, &it->v6.daddr, sizeof it->key.address);
        bool is_mapped = !it->key.address[0] && !it->key.address[1];
        return it->v6.version == 6 && !is_mapped &&
               be16(it->v6.payload_len) == skb->len - udp_offset(is_v6);
    }
    it->key.address[2] = be32(0xffff);
    it->key.address[3] = it->v4.daddr;
    return it->v4.version == 4 && it->v4.ihl == 5 && !(it->v4.frag_off & ~be16(DONT_FRAGMENT)) &&
           be16(it->v4.tot_len) == skb->len - ETH_HLEN && sum(&it->v4, sizeof it->v4, 0) == 0xffff;
}

INLINE bool has_right_checksum(const struct scratch *it, bool is_v6) {
    if (it->udp.check == 0) {
        return !is_v6;
    }
    __u16 pseudo = pseudo_header_sum(it, is_v6);
    // A sender on this machine leaves the rest of the sum to a network card.
    if (it->udp.check == pseudo) {
        return true;
    }
    return sum(it->key.query, MAX_QUERY, sum(&it->udp, sizeof it->udp, pseudo) + it->id) == 0xffff;
}

INLINE bool read_query(struct __sk_buff *skb, struct scratch *it, bool is_v6) {
    __u64 size = (__u64)skb->len - dns_offset(is_v6) - ID_SIZE;
    OPAQUE(size);
    bool is_unicast = skb->pkt_type == PACKET_HOST || skb->pkt_type == PACKET_OTHERHOST;
    if (size > MAX_QUERY || skb->gso_size || skb->vlan_present || !is_unicast) {
        return false;
    }
    OPAQUE(size);
    if (size < 1) {
        return false;
    }
    __builtin_memset(&it->key, 0, sizeof it->key);
    if (skb_load_bytes(skb, dns_offset(is_v6) + ID_SIZE, it->key.query, size) ||
        skb_load_bytes(skb, udp_offset(is_v6), &it->udp, sizeof it->udp + ID_SIZE) ||
        skb_load_bytes(skb, 0, &it->ethernet, ETH_HLEN) || !read_ip(skb, it, is_v6)) {
        return false;
    }
    it->key.port = it->udp.dest;
    it->key.size = size;
    return it->udp.source != 0 && be16(it->udp.len) == skb->len - udp_offset(is_v6) &&
           has_right_checksum(it, is_v6);
}

// An offset that the verifier can see to be within the reply.
INLINE __u64 bounded(__u64 offset) {
    OPAQUE(offset);
    return offset & (MAX_REPLY - 1);
}

INLINE void count_down(struct entry *copy, __u32 seconds) {
    __be32 ttl = be32(copy->ttl - seconds);
    for (__u32 i = 0; i < MAX_RECORDS && i < copy->ttl_count; i++) {
        *(__be32 *)(copy->reply + bounded(copy->ttl_offsets[i])) = ttl;
    }
}

INLINE void rotate_addresses(struct entry *copy, const struct entry *stored) {
    __u32 turn = get_prandom_u32() >> 1;
    for (__u32 i = 0; i < MAX_RECORDS && i < copy->address_count; i++) {
        __u32 other = (i + turn) % copy->address_count;
        __u64 to_offset = bounded(copy->first_address + (__u64)i * copy->address_stride);
        __u64 from_offset = bounded(copy->first_address + (__u64)other * copy->address_stride);
        __u32 *to = (void *)(copy->reply + to_offset);
        const __u32 *from = (const void *)(stored->reply + from_offset);
        to[0] = from[0];
        if (copy->address_size == sizeof(struct in6_addr)) {
            to[1] = from[1];
            to[2] = from[2];
            to[3] = from[3];
        }
    }
}

// Leaves the finished reply in the scratch space, and gives the entry that it is from.
INLINE struct entry *find_reply(struct scratch *it, const __u64 *current) {
    struct entry *stored = map_lookup_elem(&entries, &it->key);
    if (!stored) {
        return 0;
    }
    struct entry *copy = &it->entry;
    __builtin_memcpy(copy, stored, sizeof *copy);
    __u64 age = ktime_get_ns() - copy->starts_ns;
    if (copy->generation != *current || age >= copy->lasts_ns) {
        return 0;
    }
    *(__be16 *)copy->reply = it->id;
    count_down(copy, age / NANOSECONDS);
    rotate_addresses(copy, stored);
    // The map reuses an entry's memory at once, so it may have changed under the copy.
    BARRIER();
    stored = map_lookup_elem(&entries, &it->key);
    return stored && stored->serial == copy->serial ? stored : 0;
}

INLINE void turn_headers_around(struct scratch *it, __u16 size, bool is_v6) {
    struct ethhdr ethernet = it->ethernet;
    __builtin_memcpy(it->ethernet.h_dest, ethernet.h_source, ETH_ALEN);
    __builtin_memcpy(it->ethernet.h_source, ethernet.h_dest, ETH_ALEN);
    __u16 length = sizeof it->udp + size;
    it->udp = (struct udphdr){it->udp.dest, it->udp.source, be16(length), 0xffff};
    if (is_v6) {
        it->v6.daddr = it->v6.saddr;
        __builtin_memcpy(&it->v6.saddr, it->key.address, sizeof it->key.address);
        // The version, with no traffic class or flow label.
        *(__be32 *)&it->v6 = be32(6 << 28);
        it->v6.payload_len = it->udp.len;
        it->v6.hop_limit = HOP_LIMIT;
        return;
    }
    it->v4.daddr = it->v4.saddr;
    it->v4.saddr = it->key.address[3];
    it->v4.tos = 0;
    it->v4.tot_len = be16(sizeof it->v4 + length);
    it->v4.ttl = HOP_LIMIT;
    it->v4.check = 0;
    it->v4.check = ~sum(&it->v4, sizeof it->v4, 0);
}

INLINE bool write_reply(struct __sk_buff *skb, struct scratch *it, bool is_v6) {
    __u64 size = bounded(it->entry.size - 1) + 1;
    turn_headers_around(it, size, is_v6);
    __u16 data_sum = sum(it->entry.reply, (size + 3) & ~3, sum(&it->udp, sizeof it->udp, 0));
    __u32 check = udp_offset(is_v6) + __builtin_offsetof(struct udphdr, check);
    __u64 store = BPF_F_RECOMPUTE_CSUM;
    __u64 add = BPF_F_MARK_MANGLED_0 | BPF_F_MARK_ENFORCE;
    // In two steps, because the kernel skips the second if the packet's sum is left to a network card.
    return !skb_store_bytes(skb, 0, &it->ethernet, ETH_HLEN, 0) &&
           !skb_store_bytes(skb, ETH_HLEN, &it->v6, udp_offset(is_v6) - ETH_HLEN, store) &&
           !skb_store_bytes(skb, udp_offset(is_v6), &it->udp, sizeof it->udp, store) &&
           !skb_store_bytes(skb, dns_offset(is_v6), it->entry.reply, size, store) &&
           !l4_csum_replace(skb, check, 0, pseudo_header_sum(it, is_v6), add | BPF_F_PSEUDO_HDR) &&
           !l4_csum_replace(skb, check, 0, data_sum, add);
}

// The headers are the reply's by now. The reader polls, so nothing is woken.
INLINE void report_if_watched(const struct scratch *it, bool is_v6) {
    __u32 index = WATCH_FLAG;
    const __u64 *is_watched = map_lookup_elem(&watch, &index);
    if (!is_watched || !*is_watched) {
        return;
    }
    struct hit hit = {.serial = it->entry.serial, .time_ns = ktime_get_ns(), .port = it->udp.dest};
    if (is_v6) {
        __builtin_memcpy(hit.address, &it->v6.daddr, sizeof hit.address);
    } else {
        hit.address[2] = be32(0xffff);
        hit.address[3] = it->v4.daddr;
    }
    if (ringbuf_output(&hits, &hit, sizeof hit, BPF_RB_NO_WAKEUP)) {
        index = WATCH_DROPPED;
        __u64 *dropped = map_lookup_elem(&watch, &index);
        if (dropped) {
            __sync_fetch_and_add(dropped, 1);
        }
    }
}

INLINE int answer(struct __sk_buff *skb, bool is_v6) {
    if (!looks_like_query(skb, is_v6)) {
        return PASS;
    }
    __u32 first = 0;
    struct scratch *it = map_lookup_elem(&scratch, &first);
    const __u64 *current = map_lookup_elem(&generation, &first);
    if (!it || !current || !read_query(skb, it, is_v6)) {
        return PASS;
    }
    struct entry *stored = find_reply(it, current);
    if (!stored || skb_change_tail(skb, dns_offset(is_v6) + it->entry.size, 0)) {
        return PASS;
    }
    __sync_fetch_and_add(&stored->hits, 1);
    if (!write_reply(skb, it, is_v6)) {
        return TC_ACT_SHOT;
    }
    report_if_watched(it, is_v6);
    skb_change_type(skb, PACKET_HOST);
    // Straight into the pod: the node's own programs and queues never saw the query, so they skip the reply.
    return (int)redirect_peer(skb->ifindex, 0);
}

SECTION("classifier") int replay(struct __sk_buff *skb) {
    switch (skb->protocol) {
    case be16(ETH_P_IP):
        return answer(skb, false);
    case be16(ETH_P_IPV6):
        return answer(skb, true);
    default:
        return PASS;
    }
}
