// The stub: a small program of which each pod has its own copy. It picks out DNS packets and calls the cache program.
//
// It also hides the server's retries from the pod. That must go on after the server is killed, while replies to retries
// are still on their way. So the stub stays attached, and needs nothing from the server but its gates.
#pragma once

#include "packet.h"

#define ICMP_HEADER 8
#define FRAGMENT_HEADER 8
#define MAX_QUESTION 256
#define FNV_BASIS 0x811c9dc5
#define FNV_PRIME 0x01000193

// Gives the IP protocol, and where its header starts. Of an IPv6 packet in fragments, only the first has one.
INLINE __u8 find_protocol(struct __sk_buff *skb, __u32 *offset) {
    __u8 protocol = 0;
    if (skb->protocol == be16(ETH_P_IP)) {
        *offset = ETH_HLEN + sizeof(struct iphdr);
        skb_load_bytes(skb, ETH_HLEN + __builtin_offsetof(struct iphdr, protocol), &protocol, 1);
    } else if (skb->protocol == be16(ETH_P_IPV6)) {
        *offset = ETH_HLEN + sizeof(struct ipv6hdr);
        skb_load_bytes(skb, ETH_HLEN + __builtin_offsetof(struct ipv6hdr, nexthdr), &protocol, 1);
        if (protocol == IPPROTO_FRAGMENT) {
            __u8 fragment[4] = {0};
            skb_load_bytes(skb, *offset, fragment, sizeof fragment);
            *offset += FRAGMENT_HEADER;
            protocol = fragment[2] || fragment[3] >> 3 ? 0 : fragment[0];
        }
    }
    return protocol;
}

INLINE bool may_be_server_port(const struct filter *all, __be16 port) {
    return all->port_mask >> (be16(port) % 64) & 1;
}

// Whether an ICMP error is about a packet that the server or the program made: a retry that was refused, or a reply
// that found its socket closed.
INLINE bool is_about_our_packet(struct __sk_buff *skb, const struct filter *all, __u32 offset) {
    bool is_v6 = skb->protocol == be16(ETH_P_IPV6);
    __u8 type;
    union ip quoted = {0};
    __be16 ports[2];
    __u32 quote = offset + ICMP_HEADER;
    __u32 ip_size = is_v6 ? sizeof quoted.v6 : sizeof quoted.v4;
    if (skb_load_bytes(skb, offset, &type, 1) || skb_load_bytes(skb, quote, &quoted, sizeof quoted.v4) ||
        skb_load_bytes(skb, quote + ip_size, ports, sizeof ports)) {
        return false;
    }
    // "Destination unreachable" or "time exceeded".
    bool is_error = is_v6 ? type == 1 || type == 3 : type == 3 || type == 11;
    if (!is_error || (is_v6 ? quoted.v6.nexthdr : quoted.v4.protocol) != IPPROTO_UDP) {
        return false;
    }
    __u32 signature = signature_of(&quoted, is_v6);
    if (is_arriving(skb)) {
        return signature == RETRY && be16(ports[0]) >= FIRST_OWN_PORT && may_be_server_port(all, ports[1]);
    }
    return (signature == SOLE_REPLY || signature == RACING_REPLY) && may_be_server_port(all, ports[0]);
}

// FNV-1a of the name, in either case, and of the type.
INLINE __u32 hash_question(struct __sk_buff *skb, __u32 offset) {
    __u8 question[MAX_QUESTION + 8] __attribute__((aligned(8))) = {0};
    __u64 size = (__u64)skb->len - offset;
    OPAQUE(size);
    if (size > sizeof question) {
        size = sizeof question;
    }
    OPAQUE(size);
    if (size < 2 || skb_load_bytes(skb, offset, question, size)) {
        return 0;
    }
    __u32 hash = FNV_BASIS;
#pragma nounroll
    for (__u64 i = 0; i < MAX_QUESTION; i++) {
        const volatile __u8 *at = question + i;
        __u8 byte = at[0];
        if (!byte) {
            return (hash ^ (at[1] << 8 | at[2])) * FNV_PRIME;
        }
        hash = (hash ^ (byte | 0x20)) * FNV_PRIME;
    }
    return 0;
}

INLINE bool has_gate(const struct gate_key *key, __u64 now_ns) {
    const __u64 *until_ns = map_lookup_elem(&gates, key);
    return until_ns && now_ns < *until_ns;
}

// A reply gets through a gate only by taking its ticket, and each query of the pod's own puts a ticket there. Only
// one deletion can succeed, so of two replies that arrive at once on two CPUs, exactly one gets through.
INLINE bool is_stopped_by_gate(struct __sk_buff *skb, __u32 pod, __u32 udp_offset, __u64 now_ns) {
    struct headers headers = {0};
    bool arrives = is_arriving(skb);
    if (!read_headers(skb, &headers, udp_offset) || is_reply(&headers) != arrives) {
        return false;
    }
    __u32 signature = has_server_mark(skb) ? signature_of(&headers.ip, headers.is_v6) : 0;
    if (skb->tc_index == TAG_RETRY || signature == RETRY || signature == ASK_EXPIRED) {
        return false;
    }
    struct gate_key key = {.pod = pod, .id = headers.id};
    if (arrives) {
        key.client = headers.destination;
        key.server = headers.source;
    } else {
        key.client = headers.source;
        key.server = headers.destination;
    }
    key.client_port = be16(arrives ? headers.udp.dest : headers.udp.source);
    key.server_port = be16(arrives ? headers.udp.source : headers.udp.dest);
    key.question = hash_question(skb, dns_offset(&headers) + DNS_HEADER);
    if (!has_gate(&key, now_ns)) {
        // The gate of a retry or a probe matches a reply from any address.
        key.server = (struct address){0};
        key.server_port = 0;
        if (!has_gate(&key, now_ns)) {
            return false;
        }
    }
    key.is_ticket = true;
    if (arrives) {
        return map_delete_elem(&gates, &key) && skb->tc_index != SOLE_REPLY;
    }
    map_update_elem(&gates, &key, &now_ns, BPF_ANY);
    // If the server has removed the gate meanwhile, nobody else would remove this ticket.
    key.is_ticket = false;
    if (!map_lookup_elem(&gates, &key)) {
        key.is_ticket = true;
        map_delete_elem(&gates, &key);
    }
    return false;
}

// The loader puts the pod's serial in place of the placeholder. A pod can forge its addresses, but not that.
SECTION("classifier") int stub(struct __sk_buff *skb) {
    __u32 offset = 0;
    __u8 protocol = find_protocol(skb, &offset);
    if (protocol != IPPROTO_UDP && protocol != IPPROTO_ICMP && protocol != IPPROTO_ICMPV6) {
        return PASS;
    }
    __u32 first = 0;
    const struct filter *all = map_lookup_elem(&sidecar_filter, &first);
    if (!all) {
        return PASS;
    }
    if (protocol != IPPROTO_UDP) {
        return is_about_our_packet(skb, all, offset) ? TC_ACT_SHOT : PASS;
    }
    __be16 ports[2];
    if (skb_load_bytes(skb, offset, ports, sizeof ports) ||
        !(may_be_server_port(all, ports[0]) || may_be_server_port(all, ports[1]))) {
        return PASS;
    }
    __u64 pod = POD_PLACEHOLDER;
    OPAQUE(pod);
    bool is_dropped = false;
    __u64 gated_until_ns = all->gated_until_ns[below(MAX_PODS, pod)];
    if (gated_until_ns) {
        __u64 now_ns = ktime_get_ns();
        is_dropped = now_ns < gated_until_ns && is_stopped_by_gate(skb, pod, offset, now_ns);
    }
    if (skb->tc_index == SOLE_REPLY) {
        return PASS;
    }
    skb->cb[NOTE_POD] = pod;
    skb->cb[NOTE_UDP_OFFSET] = offset;
    skb->cb[NOTE_IS_DROPPED] = is_dropped;
    tail_call(skb, &entrance, 0);
    // The server has ended.
    return is_dropped ? TC_ACT_SHOT : PASS;
}
