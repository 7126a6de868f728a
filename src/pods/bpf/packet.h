// Reads a UDP datagram's headers, and turns a query into its reply.
#pragma once

#include "maps.h"
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>
#include <linux/udp.h>
#include <stdbool.h>

#define INLINE static inline __attribute__((always_inline))

#define HELPER(result, name, ...) static result (*const name)(__VA_ARGS__) = (void *)BPF_FUNC_##name
HELPER(void *, map_lookup_elem, struct map *, const void *key);
HELPER(long, map_update_elem, struct map *, const void *key, const void *value, __u64 flags);
HELPER(long, map_delete_elem, struct map *, const void *key);
HELPER(long, tail_call, struct __sk_buff *, struct map *, __u32 index);
HELPER(__u64, ktime_get_ns, void);
HELPER(__u32, get_prandom_u32, void);
HELPER(__s64, csum_diff, const void *from, __u32, const void *to, __u32, __u32 seed);
HELPER(long, l4_csum_replace, struct __sk_buff *, __u32 at, __u64 from, __u64 to, __u64 flags);
HELPER(long, skb_load_bytes, struct __sk_buff *, __u32 at, void *to, __u32);
HELPER(long, skb_store_bytes, struct __sk_buff *, __u32 at, const void *from, __u32, __u64 flags);
HELPER(long, skb_change_tail, struct __sk_buff *, __u32 size, __u64 flags);
HELPER(long, ringbuf_output, struct map *, const void *, __u64 size, __u64 flags);
HELPER(__u64, ringbuf_query, struct map *, __u64 what);
HELPER(long, redirect, __u32 interface, __u64 flags);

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

// Lets the next program see the packet.
#define PASS TC_ACT_UNSPEC
#define DNS_HEADER 12
#define ID_SIZE 2
#define HOP_LIMIT 64
#define DONT_FRAGMENT 0x4000
#define MORE_FRAGMENTS 0x2000
#define FRAGMENT_OFFSET 0x1fff
// The bits of an IPv6 flow label above the signature.
#define FLOW_LABEL_PREFIX 0xd0000
// The most that one call of csum_diff takes on older kernels.
#define SUM_CHUNK 512

// What a pod's stub tells the cache program, in `skb->cb`.
enum note { NOTE_POD, NOTE_UDP_OFFSET, NOTE_IS_DROPPED };

// Masks an offset into range, since the verifier knows no bound for one that was read from a map or a packet.
INLINE __u64 below(__u64 power_of_two, __u64 offset) {
    OPAQUE(offset);
    return offset & (power_of_two - 1);
}

INLINE bool is_arriving(const struct __sk_buff *skb) {
    return skb->ingress_ifindex == skb->ifindex;
}

// Whether a sidecar-dns server, this one or another, sent the packet, and that server's program has yet to see it.
INLINE bool has_server_mark(const struct __sk_buff *skb) {
    return skb->mark >> 24 == MARK_FAMILY;
}

union ip {
    struct iphdr v4;
    struct ipv6hdr v6;
};

// Reads the signature from the IPv4 ID, or from the low bits of the IPv6 flow label. An ICMP error quotes both.
INLINE __u32 signature_of(const union ip *ip, bool is_v6) {
    return is_v6 ? (be32(*(__be32 *)ip) & 0xfffff) ^ FLOW_LABEL_PREFIX : be16(ip->v4.id);
}

struct headers {
    union ip ip;
    struct udphdr udp;
    __be16 id;
    __u8 flags[2];
    struct address source;
    struct address destination;
    __u32 udp_offset;
    bool is_v6;
};

INLINE __u32 dns_offset(const struct headers *it) {
    return it->udp_offset + sizeof it->udp;
}

INLINE bool is_reply(const struct headers *it) {
    return it->flags[0] & 0x80;
}

// The one's complement sum. The size must be a multiple of four.
INLINE __u16 sum(const void *bytes, __u64 size, __u32 seed) {
    __u32 total = csum_diff(0, 0, bytes, size, seed);
    total = (total & 0xffff) + (total >> 16);
    return total + (total >> 16);
}

INLINE __u16 pseudo_header_sum(const struct headers *it) {
    __u32 rest = it->udp.len + be16(IPPROTO_UDP);
    return it->is_v6 ? sum(&it->ip.v6.saddr, 32, rest) : sum(&it->ip.v4.saddr, 8, rest);
}

// Fails for a packet with IP options, and for any fragment but the first.
INLINE bool read_headers(struct __sk_buff *skb, struct headers *it, __u32 udp_offset) {
    it->udp_offset = udp_offset;
    it->is_v6 = skb->protocol == be16(ETH_P_IPV6);
    if (skb->vlan_present || skb_load_bytes(skb, udp_offset, &it->udp, sizeof it->udp + 4)) {
        return false;
    }
    if (it->is_v6) {
        if (skb_load_bytes(skb, ETH_HLEN, &it->ip.v6, sizeof it->ip.v6)) {
            return false;
        }
        __builtin_memcpy(&it->source, &it->ip.v6.saddr, sizeof it->source);
        __builtin_memcpy(&it->destination, &it->ip.v6.daddr, sizeof it->destination);
        // An address that starts with 32 zero bits could be mistaken for an IPv4-mapped one.
        return it->ip.v6.version == 6 && it->source.words[0] && it->destination.words[0];
    }
    if (skb_load_bytes(skb, ETH_HLEN, &it->ip.v4, sizeof it->ip.v4)) {
        return false;
    }
    it->source = (struct address){{0, 0, be32(0xffff), it->ip.v4.saddr}};
    it->destination = (struct address){{0, 0, be32(0xffff), it->ip.v4.daddr}};
    return it->ip.v4.version == 4 && it->ip.v4.ihl == 5 && !(it->ip.v4.frag_off & be16(FRAGMENT_OFFSET));
}

// Whether the packet is one datagram and no more. A damaged one is left for the network to drop.
INLINE bool is_whole(const struct __sk_buff *skb, const struct headers *it) {
    if (skb->gso_size || !it->udp.source || be16(it->udp.len) != skb->len - it->udp_offset) {
        return false;
    }
    if (it->is_v6) {
        return it->ip.v6.payload_len == it->udp.len;
    }
    return !(it->ip.v4.frag_off & be16(MORE_FRAGMENTS)) && be16(it->ip.v4.tot_len) == skb->len - ETH_HLEN &&
           sum(&it->ip.v4, sizeof it->ip.v4, 0) == 0xffff;
}

// `after_id` is padded with zeros up to `size`.
INLINE bool has_right_checksum(const struct headers *it, const void *after_id, __u64 size) {
    if (it->udp.check == 0) {
        return !it->is_v6;
    }
    __u16 pseudo = pseudo_header_sum(it);
    // With checksum offload, a local sender fills in only the pseudo-header's sum.
    return it->udp.check == pseudo ||
           sum(after_id, size, sum(&it->udp, sizeof it->udp, pseudo) + it->id) == 0xffff;
}

INLINE bool turn_ip_around(struct __sk_buff *skb, struct headers *it) {
    if (it->is_v6) {
        __builtin_memcpy(&it->ip.v6.saddr, &it->destination, sizeof it->destination);
        __builtin_memcpy(&it->ip.v6.daddr, &it->source, sizeof it->source);
        // The version and the signature's flow label, with no traffic class.
        *(__be32 *)&it->ip.v6 = be32(6 << 28 | FLOW_LABEL_PREFIX | SOLE_REPLY);
        it->ip.v6.payload_len = it->udp.len;
        it->ip.v6.hop_limit = HOP_LIMIT;
        return !skb_store_bytes(skb, ETH_HLEN, &it->ip.v6, sizeof it->ip.v6, BPF_F_RECOMPUTE_CSUM);
    }
    it->ip.v4.saddr = it->destination.words[3];
    it->ip.v4.daddr = it->source.words[3];
    it->ip.v4.tos = 0;
    it->ip.v4.id = be16(SOLE_REPLY);
    it->ip.v4.frag_off = be16(DONT_FRAGMENT);
    it->ip.v4.tot_len = be16(sizeof it->ip.v4 + be16(it->udp.len));
    it->ip.v4.ttl = HOP_LIMIT;
    it->ip.v4.check = 0;
    it->ip.v4.check = ~sum(&it->ip.v4, sizeof it->ip.v4, 0);
    return !skb_store_bytes(skb, ETH_HLEN, &it->ip.v4, sizeof it->ip.v4, BPF_F_RECOMPUTE_CSUM);
}

INLINE bool turn_ethernet_around(struct __sk_buff *skb) {
    __u8 addresses[2][ETH_ALEN];
    return !skb_load_bytes(skb, 0, addresses, sizeof addresses) &&
           !skb_store_bytes(skb, 0, addresses[1], ETH_ALEN, 0) &&
           !skb_store_bytes(skb, ETH_ALEN, addresses[0], ETH_ALEN, 0);
}

// The packet has the reply's length already. `reply` is padded with zeros to a multiple of four.
INLINE bool write_reply(struct __sk_buff *skb, struct headers *it, const __u8 *reply, __u64 size) {
    it->udp = (struct udphdr){it->udp.dest, it->udp.source, be16(sizeof it->udp + size), 0xffff};
    __u16 data_sum = sum(&it->udp, sizeof it->udp, 0);
    __u64 padded = (size + 3) & ~3;
#pragma unroll
    for (__u64 start = 0; start < MAX_REPLY; start += SUM_CHUNK) {
        __u64 length = padded > start ? padded - start : 0;
        OPAQUE(length);
        data_sum = length > SUM_CHUNK ? sum(reply + start, SUM_CHUNK, data_sum) : sum(reply + start, length, data_sum);
    }
    __u32 check = it->udp_offset + __builtin_offsetof(struct udphdr, check);
    __u64 add = BPF_F_MARK_MANGLED_0 | BPF_F_MARK_ENFORCE;
    // The checksum is added in two steps, because the kernel skips the second under checksum offload.
    return turn_ethernet_around(skb) && turn_ip_around(skb, it) &&
           !skb_store_bytes(skb, it->udp_offset, &it->udp, sizeof it->udp, BPF_F_RECOMPUTE_CSUM) &&
           !skb_store_bytes(skb, dns_offset(it), reply, size, BPF_F_RECOMPUTE_CSUM) &&
           !l4_csum_replace(skb, check, 0, pseudo_header_sum(it), add | BPF_F_PSEUDO_HDR) &&
           !l4_csum_replace(skb, check, 0, data_sum, add);
}
