// Runs on a pod's own interface, in both directions. Whatever it is unsure of passes untouched.
//
// It makes no entry and parses no record. It shows the server what leaves and arrives, and the server says where
// a reply's TTLs and addresses are.

#include "packet.h"
#include <linux/pkt_cls.h>

// Lets the next program see the packet.
#define PASS TC_ACT_UNSPEC
// In `tc_index`, on a reply that comes from a server like us and not from the network.
#define TURNED_AROUND 0xd5d5
#define DNS_PORT 53
#define COOKIE_SIZE 8
#define MILLISECONDS 1000000
#define SECONDS 1000000000
// One kind of event from one pod may fill the ring up to this fraction of what is still free.
#define SHARE_OF_RING 4
// This many bytes of them do not wait for the server to poll.
#define BACKLOG 8192

// Too large for the stack. Buffers are as long as a masked offset can reach.
struct scratch {
    struct headers headers;
    struct key key __attribute__((aligned(8)));
    // What follows the ID.
    __u8 query[MAX_REPLY];
    __u8 cookie[COOKIE_SIZE];
    struct entry_header entry;
    __u8 reply[2 * MAX_REPLY + 16];
    __u8 unrotated[MAX_REPLY + 16];
    struct name_key forward;
    struct name_key backward;
    __u32 name_size;
    struct event event;
    __u8 frame[MAX_FRAME];
};

MAP(scratch, PERCPU_ARRAY, sizeof(__u32), sizeof(struct scratch), 1, 0);

char SECTION("license") program_license[] = "Apache-2.0";

// The verifier cannot follow an offset that was read from a map.
INLINE __u64 below(__u64 power_of_two, __u64 offset) {
    OPAQUE(offset);
    return offset & (power_of_two - 1);
}

// Copies the packet to the server, unless the pod has used up its share of the ring.
INLINE bool report(struct __sk_buff *skb, struct scratch *it, struct shared *all, enum kind kind) {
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
    it->event.view = it->key.view;
    size += sizeof it->event;

    // Signed, since the server may have read an event before it is counted here.
    __s64 held = (__s32)(pod->bytes_sent[kind] - pod->bytes_read[kind]);
    bool has_room = held * SHARE_OF_RING < RING_SIZE - (__s64)ringbuf_query(&events, BPF_RB_AVAIL_DATA);
    // Waking the server would cost the pod microseconds, so a busy server polls.
    bool is_awaited = kind == HANDED_OVER || (kind == ARRIVED && (all->is_asleep || it->event.slot));
    bool wakes = is_awaited || (held < BACKLOG && held + (__s64)size >= BACKLOG);
    if (!has_room || ringbuf_output(&events, &it->event, size, wakes ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP)) {
        __sync_fetch_and_add(&all->unreported, 1);
        return false;
    }
    __sync_fetch_and_add(&pod->bytes_sent[kind], size);
    return true;
}

// Fills in the key, but for the pod and the view. dig makes up a client cookie each time, so that is left out.
INLINE bool make_key(struct scratch *it, __u64 size) {
    if (size > MAX_KEY_QUERY) {
        return false;
    }
    __builtin_memcpy(it->key.query, it->query, MAX_KEY_QUERY);
    it->key.client = it->headers.source;
    it->key.size = size;
    if (size >= DNS_HEADER + 4 + COOKIE_SIZE) {
        __u8 *option = it->key.query + below(256, size - 4 - COOKIE_SIZE);
        if (option[0] == 0 && option[1] == 10 && option[2] == 0 && option[3] == COOKIE_SIZE) {
            __builtin_memcpy(it->cookie, option + 4, COOKIE_SIZE);
            __builtin_memset(option + 4, 0, COOKIE_SIZE);
        }
    }
    return true;
}

INLINE bool copy_entry_from(struct map *entries, __u64 data_size, struct scratch *it) {
    const struct entry_header *stored = map_lookup_elem(entries, &it->key);
    if (!stored) {
        return false;
    }
    it->entry = *stored;
    const __u64 *from = (const void *)(stored + 1);
#pragma unroll
    for (__u64 i = 0; i < data_size / sizeof *from; i++) {
        ((__u64 *)it->reply)[i] = from[i];
    }
    // The map reuses an entry's memory at once, so it may have changed under the copy.
    BARRIER();
    stored = map_lookup_elem(entries, &it->key);
    return stored && stored->serial == it->entry.serial;
}

// Rounds the age up, so that no client keeps a record past its first TTL.
INLINE void count_down(struct scratch *it, __u64 age_ns, bool has_expired) {
    __u64 mask = (__u64)has_expired - 1;
    OPAQUE(mask);
    __u32 seconds = (age_ns + SECONDS - 1) / SECONDS;
    const __u16 *offsets = (void *)(it->reply + below(2ULL * MAX_REPLY, (it->entry.size + 3) & ~3));
    for (__u32 i = 0; i < MAX_RECORDS && i < it->entry.ttl_count; i++) {
        __be32 *ttl = (void *)(it->reply + below(MAX_REPLY, offsets[i]));
        *ttl = be32((be32(*ttl) - seconds) & (__u32)mask);
    }
}

INLINE void rotate_addresses(struct scratch *it) {
    const struct entry_header *entry = &it->entry;
#pragma unroll
    for (__u32 i = 0; i < MAX_REPLY / sizeof(__u64); i++) {
        ((__u64 *)it->unrotated)[i] = ((__u64 *)it->reply)[i];
    }
    __u32 turn = get_prandom_u32() >> 1;
    for (__u32 i = 0; i < MAX_RECORDS && i < entry->address_count; i++) {
        __u64 other = (i + turn) % entry->address_count;
        __u32 *to = (void *)(it->reply + below(MAX_REPLY, entry->first_address + (__u64)i * entry->address_stride));
        __u32 *from = (void *)(it->unrotated + below(MAX_REPLY, entry->first_address + other * entry->address_stride));
        to[0] = from[0];
        if (entry->address_size == sizeof(struct address)) {
            to[1] = from[1];
            to[2] = from[2];
            to[3] = from[3];
        }
    }
}

// Only a living server can tell when the need ends.
INLINE bool needs(const struct scratch *it, const struct shared *all, enum help help) {
    return (all->pods[below(MAX_PODS, it->key.pod)].help & help) && it->event.time_ns < all->alive_until_ns;
}

// Leaves the finished reply in the scratch space.
INLINE bool find_reply(struct scratch *it, const struct shared *all) {
    if (!copy_entry_from(&small_entries, SMALL_DATA, it) && !copy_entry_from(&large_entries, LARGE_DATA, it)) {
        return false;
    }
    __u64 age_ns = it->event.time_ns - it->entry.starts_ns;
    bool is_current = !it->entry.generation || it->entry.generation == all->generation;
    bool has_expired = age_ns >= (__u64)it->entry.lasts_ms * MILLISECONDS ||
                       (it->entry.is_about_services && it->entry.starts_ns < all->services_since_ns);
    if (!is_current || (has_expired && !(it->entry.may_be_stale && needs(it, all, GIVES_STALE)))) {
        return false;
    }
    *(__be16 *)it->reply = it->headers.id;
    if (it->entry.cookie_offset) {
        __builtin_memcpy(it->reply + below(MAX_REPLY, it->entry.cookie_offset), it->cookie, COOKIE_SIZE);
    }
    count_down(it, age_ns, has_expired);
    if (it->entry.address_count > 1) {
        rotate_addresses(it);
    }
    return true;
}

INLINE int turn_to_ingress(struct __sk_buff *skb) {
    // A reply from the network has none of the query's state. A service mesh routes by the mark.
    skb->mark = 0;
    skb->priority = 0;
    skb->tc_index = TURNED_AROUND;
    return (int)redirect(skb->ifindex, BPF_F_INGRESS);
}

INLINE int replay(struct __sk_buff *skb, struct scratch *it, struct shared *all) {
    if (skb_change_tail(skb, dns_offset(&it->headers) + it->entry.size, 0)) {
        return PASS;
    }
    if (!write_reply(skb, &it->headers, it->reply, below(MAX_REPLY, it->entry.size - 1) + 1)) {
        return TC_ACT_SHOT;
    }
    it->event.slot = it->entry.slot;
    if (!(it->entry.is_reported || all->reports_hits) || !report(skb, it, all, REPLAYED)) {
        __sync_fetch_and_add(&all->hits[below(MAX_ENTRIES, it->entry.slot)], 1);
    }
    return turn_to_ingress(skb);
}

INLINE bool is_listed(struct name_key *key, __u8 view, bool is_prefix, __u32 name_size) {
    key->bits = 8 * (sizeof *key - sizeof key->bits - sizeof key->name + name_size);
    key->view = view;
    key->is_prefix = is_prefix;
    const __u8 *found = map_lookup_elem(&names, key);
    return found && *found;
}

// It compares bytes and not labels. The server has the last word, so a wrong guess only costs time.
INLINE bool is_for_server(struct scratch *it) {
    const __u8 *name = it->query + DNS_HEADER - ID_SIZE;
    __u32 size = 0;
    for (; size < MAX_NAME && name[size]; size++) {
        // Lowers the case without a branch, which the verifier would follow for each byte.
        __u64 byte = name[size];
        __u64 is_upper = ('A' - 1 - byte) & (byte - 'Z' - 1);
        OPAQUE(is_upper);
        it->forward.name[size] = byte | (is_upper >> 63 << 5);
    }
    // By way of memory, so that the verifier checks what follows once, and not for each size.
    it->name_size = size;
    BARRIER();
    for (__u32 i = 0; i < MAX_NAME && i < *(volatile __u32 *)&it->name_size; i++) {
        it->backward.name[i] = it->forward.name[below(256, it->name_size - 1 - i)];
    }
    BARRIER();
    return is_listed(&it->backward, it->key.view, false, it->name_size) ||
           is_listed(&it->forward, it->key.view, true, it->name_size);
}

INLINE bool find_view(struct scratch *it, const struct address *address, __be16 port) {
    struct server server = {*address, be16(port)};
    const __u8 *view = map_lookup_elem(&servers, &server);
    if (view) {
        it->key.view = *view;
    }
    return view;
}

INLINE int leave(struct __sk_buff *skb, struct scratch *it, struct shared *all) {
    const struct headers *headers = &it->headers;
    if (skb->mark == all->mark) {
        // From our own packet socket: a reply for the pod, or a query in its name.
        skb->mark = 0;
        return is_reply(headers) ? turn_to_ingress(skb) : PASS;
    }
    // Two servers overlap in an upgrade, and leave each other's packets alone.
    if (skb->mark >> 24 == MARK_FAMILY || is_reply(headers)) {
        return PASS;
    }
    if (!find_view(it, &headers->destination, headers->udp.dest)) {
        if (headers->udp.dest == be16(DNS_PORT)) {
            __sync_fetch_and_add(&all->queries_elsewhere, 1);
        }
        return PASS;
    }
    __u64 size = (__u64)skb->len - dns_offset(headers) - ID_SIZE;
    OPAQUE(size);
    if (size >= sizeof it->query || size < DNS_HEADER || !is_whole(skb, headers)) {
        return PASS;
    }
    __builtin_memset(it->query, 0, sizeof it->query);
    OPAQUE(size);
    if (size < DNS_HEADER || size >= sizeof it->query || skb_load_bytes(skb, dns_offset(headers) + ID_SIZE, it->query, size) ||
        !has_right_checksum(headers, it->query, (size + 3) & ~3)) {
        return PASS;
    }
    it->event.time_ns = ktime_get_ns();
    if (make_key(it, size) && find_reply(it, all)) {
        return replay(skb, it, all);
    }
    if (it->event.time_ns >= all->alive_until_ns) {
        return PASS;
    }
    if (needs(it, all, STEERS) || is_for_server(it)) {
        // A redirect to nowhere, since a drop would be reported to the pod's socket as an error.
        return report(skb, it, all, HANDED_OVER) ? (int)redirect(0, 0) : PASS;
    }
    report(skb, it, all, PASSED);
    return PASS;
}

INLINE int arrive(struct __sk_buff *skb, struct scratch *it, struct shared *all) {
    const struct headers *headers = &it->headers;
    if (skb->tc_index == TURNED_AROUND || !is_reply(headers) || !find_view(it, &headers->source, headers->udp.source)) {
        return PASS;
    }
    struct own_query query = {it->key.pod, be16(headers->udp.dest), headers->id};
    bool is_own = query.port >= FIRST_OWN_PORT && map_lookup_elem(&own_queries, &query);
    it->event.slot = is_own;
    it->event.time_ns = ktime_get_ns();
    if (it->event.time_ns >= all->alive_until_ns || !report(skb, it, all, ARRIVED)) {
        // The pod may take this reply, so the server must not take a later one in its place.
        __sync_fetch_and_add(&all->pods[below(MAX_PODS, it->key.pod)].missed_replies, 1);
    }
    return is_own ? TC_ACT_SHOT : PASS;
}

// A pod's stub has put its serial in cb[0]. A pod can forge its addresses, but not where a program is attached.
SECTION("classifier") int cache(struct __sk_buff *skb) {
    __u32 udp_offset = find_udp(skb);
    if (!udp_offset) {
        return PASS;
    }
    __u32 first = 0;
    __be16 ports[2];
    struct shared *all = map_lookup_elem(&shared, &first);
    if (!all || skb_load_bytes(skb, udp_offset, ports, sizeof ports)) {
        return PASS;
    }
    if (!((all->port_mask >> (be16(ports[0]) % 64) | all->port_mask >> (be16(ports[1]) % 64)) & 1)) {
        return PASS;
    }
    struct scratch *it = map_lookup_elem(&scratch, &first);
    __u32 pod = skb->cb[0];
    if (!it || all->pods[below(MAX_PODS, pod)].serial != pod || !read_headers(skb, &it->headers, udp_offset)) {
        return PASS;
    }
    it->key.pod = pod;
    return skb->ingress_ifindex == skb->ifindex ? arrive(skb, it, all) : leave(skb, it, all);
}
