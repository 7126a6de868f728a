// Makes a reply in the scratch space, from one of the pod's entries or from the denial of a parent name.
#pragma once

#include "query.h"

#define MILLISECONDS 1000000
#define SECONDS 1000000000
#define TYPE_A 1
#define TYPE_AAAA 28
#define TYPE_OPT 41
#define CLASS_IN 1
// In the two bytes of a header's flags.
#define OPCODE 0x78
#define RECURSION_DESIRED 0x01
#define CHECKING_DISABLED 0x10

INLINE bool is_alive(const struct scratch *it, const struct shared *all) {
    return it->event.time_ns < all->alive_until_ns;
}

// Whether the server would end an entry if a Service or a policy changed now.
INLINE bool is_watching(const struct scratch *it, const struct shared *all) {
    return is_alive(it, all) && it->event.time_ns >= all->watched_from_ns;
}

// Rounds an age up, so that no client keeps a record past its original TTL.
INLINE __u32 whole_seconds(__u64 age_ns) {
    return (age_ns + SECONDS - 1) / SECONDS;
}

// Copies from the query's packet, which still has the client's own spelling and cookie.
INLINE bool copy_from_query(struct __sk_buff *skb, struct scratch *it, __u64 from, __u64 to, __u64 size) {
    from += dns_offset(&it->headers) + ID_SIZE;
    return !skb_load_bytes(skb, from, it->reply + below(REPLY_MASK, to), below(MAX_QUERY, size - 1) + 1);
}

INLINE bool copy_question(struct __sk_buff *skb, struct scratch *it) {
    *(__be16 *)it->reply = it->headers.id;
    return copy_from_query(skb, it, NAME_OFFSET, DNS_HEADER, question_end(it) - NAME_OFFSET);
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

INLINE void count_down(struct scratch *it) {
    __u64 mask = (__u64)it->event.is_stale - 1;
    OPAQUE(mask);
    __u32 seconds = whole_seconds(it->event.time_ns - it->entry.starts_ns);
    const __u16 *offsets = (void *)(it->reply + below(REPLY_MASK, (it->entry.size + 3) & ~3));
#pragma nounroll
    for (__u64 i = 0; i < MAX_RECORDS && i < *(volatile __u8 *)&it->entry.ttl_count; i++) {
        __be32 *ttl = (void *)(it->reply + below(REPLY_MASK, offsets[i]));
        *ttl = be32((be32(*ttl) - seconds) & (__u32)mask);
    }
    BARRIER();
}

INLINE __u32 *address_in_reply(struct scratch *it, __u64 index) {
    return (void *)(it->reply + below(REPLY_MASK, it->entry.first_address + index * it->entry.address_stride));
}

INLINE void rotate_addresses(struct scratch *it) {
    const volatile __u8 *count = &it->entry.address_count;
    __u64 turn = get_prandom_u32();
#pragma nounroll
    for (__u64 i = 0; i < MAX_RECORDS && i < *count; i++) {
        it->addresses[below(128, (i + turn) % *count)] = *(struct address *)address_in_reply(it, i);
    }
    BARRIER();
    // An IPv4 address has only the first word. A mask spares the verifier a branch in the loop.
    __u64 rest = (__s64)(sizeof(__be32) - it->entry.address_size) >> 63;
    OPAQUE(rest);
#pragma nounroll
    for (__u64 i = 0; i < MAX_RECORDS && i < *count; i++) {
        __u32 *to = address_in_reply(it, i);
        const __u32 *from = it->addresses[i].words;
        to[0] = from[0];
#pragma unroll
        for (int word = 1; word < 4; word++) {
            to[word] ^= (to[word] ^ from[word]) & rest;
        }
    }
    BARRIER();
}

// The first real answer ends an outage. Expired entries also need the heartbeat, since only a running server can tell
// that the outage continues.
INLINE bool gets_expired_entries(const struct scratch *it, const struct shared *all, const struct pod *pod) {
    bool has_other_server =
        pod->asked_elsewhere_ns && it->event.time_ns < pod->asked_elsewhere_ns + (__u64)ASKED_ELSEWHERE_SECONDS * SECONDS;
    return pod->outage_since_ns > all->answered_ns && !has_other_server && is_alive(it, all);
}

INLINE bool reply_from_entry(struct __sk_buff *skb, struct scratch *it, const struct shared *all, const struct pod *pod) {
    if (!make_key(it) || !(copy_entry_from(&small_entries, SMALL_DATA, it) ||
                           copy_entry_from(&medium_entries, MEDIUM_DATA, it) ||
                           copy_entry_from(&large_entries, LARGE_DATA, it))) {
        return false;
    }
    BARRIER();
    const struct entry_header *entry = &it->entry;
    if (entry->starts_ns < pod->entries_since_ns || (entry->generation && entry->generation != all->generation)) {
        return false;
    }
    if (it->event.time_ns - entry->starts_ns >= (__u64)entry->lasts_ms * MILLISECONDS ||
        (entry->dependencies && !is_watching(it, all)) ||
        (entry->dependencies & ON_SERVICES && entry->starts_ns < all->services_since_ns)) {
        if (!entry->may_be_stale || !gets_expired_entries(it, all, pod)) {
            return false;
        }
        it->event.is_stale = true;
    }
    BARRIER();
    if (!copy_question(skb, it) ||
        (entry->cookie_offset && !copy_from_query(skb, it, it->cookie_offset, entry->cookie_offset, it->cookie_size))) {
        return false;
    }
    count_down(it);
    if (entry->address_count > 1) {
        rotate_addresses(it);
    }
    return true;
}

// Whether this is an A or AAAA query, with no flag or EDNS option that the cluster's DNS would do more than echo.
INLINE bool is_plain_address_query(const struct scratch *it) {
    const __u8 *header = it->query;
    const __u8 *type = it->query + question_end(it) - TYPE_AND_CLASS;
    if (header[0] & OPCODE || *(__be16 *)(header + 2) != be16(1) || *(__be16 *)(header + 4) || *(__be16 *)(header + 6) ||
        type[0] || (type[1] != TYPE_A && type[1] != TYPE_AAAA) || type[2] || type[3] != CLASS_IN) {
        return false;
    }
    __u64 rest = it->query_size - question_end(it);
    if (*(__be16 *)(header + 8) != be16(1)) {
        return *(__be16 *)(header + 8) == 0 && rest == 0;
    }
    // A client that sets DO needs a DNSSEC proof for the exact name, which a parent's denial cannot give.
    const __u8 *opt = type + TYPE_AND_CLASS;
    __u64 options = it->cookie_size ? OPTION_HEADER + it->cookie_size : 0;
    return !(opt[0] | opt[1] | opt[5] | opt[6] | opt[7] | opt[8] | opt[9]) && opt[2] == TYPE_OPT && opt[10] == options &&
           rest == OPT_SIZE + options;
}

// Nothing exists below a name that does not exist (RFC 8020). The server lists only parents for which that is true.
INLINE bool reply_with_denial(struct __sk_buff *skb, struct scratch *it, const struct shared *all, const struct pod *pod) {
    if (pod->answered_ns <= pod->entries_since_ns || !it->name_size || !is_plain_address_query(it)) {
        return false;
    }
    // Without its last byte, a parent's own name does not match.
    const struct denial *denial = find_name(&denied_parents, &it->backward, it->view.id, false, it->name_size - 1);
    if (!denial || denial->generation != all->generation) {
        return false;
    }
    __u32 age = whole_seconds(it->event.time_ns - denial->starts_ns), ttl = denial->ttl - age;
    if (age >= denial->ttl || denial->starts_ns < all->services_since_ns || !is_watching(it, all) ||
        it->event.time_ns >= pod->answered_ns + (__u64)ANSWERED_LATELY_SECONDS * SECONDS) {
        // In an outage the denial is served stale. Otherwise the search list would fail before it reached the name that
        // the pod has an expired entry for.
        if (!gets_expired_entries(it, all, pod)) {
            return false;
        }
        it->event.is_stale = true;
        ttl = 0;
    }
    __builtin_memcpy(it->reply + ID_SIZE, it->query, NAME_OFFSET);
    it->reply[2] = denial->flags[0] | (it->query[0] & RECURSION_DESIRED);
    it->reply[3] = denial->flags[1] | (it->query[1] & CHECKING_DISABLED);
    // The count of authority records.
    it->reply[9] = 1;
    __u64 question = question_end(it);
    __u8 *soa = it->reply + ID_SIZE + question;
#pragma unroll
    for (__u64 i = 0; i < MAX_SOA / sizeof(__u64); i++) {
        ((__u64 *)soa)[i] = ((const __u64 *)denial->soa)[i];
    }
    *(__be32 *)(soa + below(256, denial->ttl_offset)) = be32(ttl);
    __u64 opt_size = it->query_size - question, opt_offset = ID_SIZE + question + denial->soa_size;
    it->entry = (struct entry_header){.size = opt_offset + opt_size};
    *(__u32 *)(it->reply + below(REPLY_MASK, opt_offset + opt_size)) = 0;
    return copy_question(skb, it) && (!opt_size || copy_from_query(skb, it, question, opt_offset, opt_size));
}
