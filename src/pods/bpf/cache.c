// The cache program. Pods' stubs call it for each DNS packet, in both directions. Whatever it is unsure of goes on
// untouched.
//
// It makes no entry and parses no record. It shows the server what leaves and arrives, and the server says where
// a reply's TTLs and addresses are.

#include "reply.h"
#include "stub.h"

#define DNS_PORT 53
#define RCODE 0x0f
#define NXDOMAIN 3
// One kind of event from one pod may fill the ring up to this fraction of what is still free.
#define SHARE_OF_RING 4
// Once a pod's unread events of one kind reach this many bytes, the server is woken without waiting for its next poll.
#define BACKLOG 8192

char SECTION("license") program_license[] = "Apache-2.0";

// Copies the packet to the server, unless the pod has used up its share of the ring. Waking the server would cost the
// pod microseconds, so a busy server polls for all but urgent events.
INLINE bool report(struct __sk_buff *skb, struct scratch *it, struct shared *all, __u64 kind, bool is_urgent) {
    struct pod *pod = &all->pods[below(MAX_PODS, it->key.pod)];
    __u64 size = skb->len;
    OPAQUE(size);
    if (size > MAX_FRAME) {
        size = MAX_FRAME;
    }
    OPAQUE(size);
    // A verifier before Linux 6.8 learns no lower bound from a comparison with zero.
    if (size < ETH_HLEN || skb_load_bytes(skb, 0, it->frame, size)) {
        return false;
    }
    it->event.pod = it->key.pod;
    it->event.interface = skb->ifindex;
    it->event.generation = all->generation;
    it->event.missed_replies = pod->missed_replies;
    it->event.kind = kind;
    it->event.view = it->view.id;
    size += sizeof it->event;

    // Signed, since the server may have read an event before it is counted here.
    __s64 held = (__s32)(pod->bytes_sent[kind] - pod->bytes_read[kind]);
    bool has_room = held * SHARE_OF_RING < RING_SIZE - (__s64)ringbuf_query(&events, BPF_RB_AVAIL_DATA);
    bool wakes = is_urgent || (held < BACKLOG && held + (__s64)size >= BACKLOG);
    if (!has_room || ringbuf_output(&events, &it->event, size, wakes ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP)) {
        __sync_fetch_and_add(&all->unreported, 1);
        return false;
    }
    __sync_fetch_and_add(&pod->bytes_sent[kind], size);
    return true;
}

INLINE void count(struct pod *pod, enum way way) {
    __sync_fetch_and_add(&pod->queries[way], 1);
}

INLINE int turn_to_ingress(struct __sk_buff *skb, __u32 signature) {
    // A reply from the network has none of the query's state. A service mesh routes by the mark.
    skb->mark = 0;
    skb->priority = 0;
    skb->tc_index = signature;
    return (int)redirect(skb->ifindex, BPF_F_INGRESS);
}

// Counts the query and lets it leave. An ASK_EXPIRED query is dropped instead, since the pod's original has left
// already.
INLINE int leave_unanswered(const struct scratch *it, struct pod *pod) {
    if (it->event.is_asked_by_server) {
        return TC_ACT_SHOT;
    }
    if (it->view.is_intercepted) {
        count(pod, TO_CLUSTER);
    } else {
        count(pod, TO_SOCKET);
    }
    return PASS;
}

// Lets the query go, and tells the server to wait for its reply.
INLINE int let_pass(struct __sk_buff *skb, struct scratch *it, struct shared *all, struct pod *pod) {
    __u64 kind = it->event.kind;
    OPAQUE(kind);
    if (kind < KINDS && !it->event.is_asked_by_server && is_alive(it, all) && report(skb, it, all, kind, false) &&
        it->view.is_intercepted) {
        skb->tc_index = TAG_CLAIMED;
    }
    return leave_unanswered(it, pod);
}

// Handles a query to an unknown name server. Only the first is reported until the server resets the count, which it
// does each second.
INLINE int leave_for_other_server(struct __sk_buff *skb, struct scratch *it, struct shared *all, struct pod *pod) {
    if (it->event.is_asked_by_server) {
        return TC_ACT_SHOT;
    }
    if (it->headers.udp.dest == be16(DNS_PORT)) {
        if (!pod->queries[ELSEWHERE]) {
            report(skb, it, all, ASKED_ELSEWHERE, false);
        }
        count(pod, ELSEWHERE);
    }
    return PASS;
}

// Turns the query's packet into the reply that is in the scratch space.
INLINE int send_reply(struct __sk_buff *skb, struct scratch *it, struct shared *all, struct pod *pod) {
    if (skb_change_tail(skb, dns_offset(&it->headers) + it->entry.size, 0)) {
        return leave_unanswered(it, pod);
    }
    if (!write_reply(skb, &it->headers, it->reply, below(REPLY_MASK, it->entry.size - 1) + 1)) {
        return TC_ACT_SHOT;
    }
    // Otherwise the query was counted as it left.
    if (!it->event.is_asked_by_server) {
        count(pod, IN_KERNEL);
    }
    // A reply without a serial was made from a parent's denial, not from an entry.
    if (!it->entry.serial) {
        __sync_fetch_and_add(&all->denials, 1);
        report(skb, it, all, DENIED, false);
    } else if (!(it->entry.is_reported || it->event.is_stale || it->event.is_asked_by_server || all->reports_hits) ||
               !report(skb, it, all, REPLAYED, false)) {
        __sync_fetch_and_add(&all->hits[below(MAX_ENTRIES, it->entry.slot)], 1);
    }
    return turn_to_ingress(skb, it->event.is_asked_by_server ? RACING_REPLY : SOLE_REPLY);
}

INLINE bool find_view(struct scratch *it, const struct address *address, __be16 port) {
    struct server server = {*address, be16(port)};
    const struct view *view = map_lookup_elem(&servers, &server);
    it->view = view ? *view : (struct view){0};
    it->key.view = it->view.id;
    return view;
}

// Handles a packet from the server's packet socket: a reply for the pod, a query that is sent on, or a retry.
INLINE int leave_from_server(struct __sk_buff *skb, const struct headers *headers, struct pod *pod, __u32 signature) {
    if (is_reply(headers)) {
        return turn_to_ingress(skb, signature);
    }
    if (signature != RETRY) {
        count(pod, TO_CLUSTER);
    }
    skb->mark = 0;
    skb->tc_index = signature == RETRY ? TAG_RETRY : TAG_CLAIMED;
    return PASS;
}

INLINE bool read_query(struct __sk_buff *skb, struct scratch *it) {
    const struct headers *headers = &it->headers;
    __u64 size = (__u64)skb->len - dns_offset(headers) - ID_SIZE;
    if (!is_whole(skb, headers)) {
        return false;
    }
    __builtin_memset(it->query, 0, MAX_QUERY);
    OPAQUE(size);
    if (size < DNS_HEADER || size >= MAX_QUERY || skb_load_bytes(skb, dns_offset(headers) + ID_SIZE, it->query, size) ||
        !has_right_checksum(headers, it->query, (size + 3) & ~3)) {
        return false;
    }
    it->query_size = size;
    read_name(it);
    take_out_cookie(it);
    return true;
}

INLINE int hand_over(struct __sk_buff *skb, struct scratch *it, struct shared *all, struct pod *pod) {
    if (!is_alive(it, all)) {
        __sync_fetch_and_add(&all->given_up_without_heartbeat, 1);
        return leave_unanswered(it, pod);
    }
    if (!report(skb, it, all, HANDED_OVER, true)) {
        __sync_fetch_and_add(&all->given_up_with_full_ring, 1);
        return leave_unanswered(it, pod);
    }
    // A redirect to nowhere, since a drop would be reported to the pod's socket as an error.
    return (int)redirect(0, 0);
}

// Decides what to do with a query. For REPLAYED and DENIED, the reply is then in the scratch space.
INLINE enum kind choose(struct __sk_buff *skb, struct scratch *it, const struct shared *all, const struct pod *pod) {
    if (it->is_name_valid && !it->event.is_claimed && reply_from_entry(skb, it, all, pod)) {
        it->event.slot = it->entry.slot;
        return REPLAYED;
    }
    reverse_name(it);
    if (is_for_server(it)) {
        return HANDED_OVER;
    }
    return it->is_name_valid && !it->event.is_claimed && reply_with_denial(skb, it, all, pod) ? DENIED : PASSED;
}

// Two servers overlap in an upgrade. The first program to report a query claims it, so that only one server retries it.
// The second still hands over its server's local names, which the first may not know yet.
INLINE int leave(struct __sk_buff *skb, struct scratch *it, struct shared *all, struct pod *pod) {
    const struct headers *headers = &it->headers;
    if (skb->mark == all->mark) {
        __u32 signature = signature_of(&headers->ip, headers->is_v6);
        if (signature != ASK_EXPIRED) {
            return leave_from_server(skb, headers, pod, signature);
        }
        it->event.is_asked_by_server = true;
    } else if (has_server_mark(skb) || skb->tc_index == TAG_RETRY || is_reply(headers)) {
        return PASS;
    }
    BARRIER();
    bool is_known = find_view(it, &headers->destination, headers->udp.dest);
    if (!it->view.is_intercepted && headers->udp.dest == be16(DNS_PORT)) {
        pod->asked_elsewhere_ns = it->event.time_ns;
    }
    if (!is_known) {
        return leave_for_other_server(skb, it, all, pod);
    }
    if (!read_query(skb, it)) {
        return leave_unanswered(it, pod);
    }
    it->event.is_claimed = skb->tc_index == TAG_CLAIMED;
    BARRIER();
    it->event.kind = choose(skb, it, all, pod);
    BARRIER();
    if (it->event.kind == PASSED && it->event.is_claimed) {
        return leave_unanswered(it, pod);
    }
    if (it->event.kind == PASSED || all->only_observes) {
        if (it->event.kind == REPLAYED || it->event.kind == DENIED) {
            count(pod, AVOIDABLE);
        }
        return let_pass(skb, it, all, pod);
    }
    if (it->event.kind == HANDED_OVER) {
        return it->event.is_asked_by_server ? TC_ACT_SHOT : hand_over(skb, it, all, pod);
    }
    return send_reply(skb, it, all, pod);
}

INLINE void arrive(struct __sk_buff *skb, struct scratch *it, struct shared *all, struct pod *pod) {
    const struct headers *headers = &it->headers;
    if (!is_reply(headers) || !find_view(it, &headers->source, headers->udp.source)) {
        return;
    }
    it->event.is_from_network = skb->tc_index != RACING_REPLY;
    __u8 rcode = headers->flags[1] & RCODE;
    if (it->event.is_from_network && it->view.is_intercepted && (rcode == 0 || rcode == NXDOMAIN)) {
        all->answered_ns = pod->answered_ns = it->event.time_ns;
    }
    // A reply that a gate has stopped may be a retry's, which the pod is waiting for.
    if (!is_alive(it, all) || !report(skb, it, all, ARRIVED, all->is_asleep || skb->cb[NOTE_IS_DROPPED])) {
        // The pod may have taken this reply, so the server must not give it another or keep a later one.
        __sync_fetch_and_add(&pod->missed_replies, 1);
        __sync_fetch_and_add(&all->missed_replies, 1);
    }
}

SECTION("classifier") int cache(struct __sk_buff *skb) {
    __u32 first = 0, serial = skb->cb[NOTE_POD];
    struct shared *all = map_lookup_elem(&shared, &first);
    struct scratch *it = map_lookup_elem(&scratch, &first);
    if (all && it) {
        struct pod *pod = &all->pods[below(MAX_PODS, serial)];
        if (pod->serial == serial && read_headers(skb, &it->headers, skb->cb[NOTE_UDP_OFFSET])) {
            it->key.pod = serial;
            it->event = (struct event){.time_ns = ktime_get_ns()};
            if (!is_arriving(skb)) {
                return leave(skb, it, all, pod);
            }
            arrive(skb, it, all, pod);
        }
    }
    return skb->cb[NOTE_IS_DROPPED] ? TC_ACT_SHOT : PASS;
}
