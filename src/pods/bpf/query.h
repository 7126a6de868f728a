// Reads a query's name and cookie, and looks the name up in the tries.
#pragma once

#include "packet.h"

#define MAX_QUERY 512
// Offsets count from the end of the query's ID.
#define NAME_OFFSET (DNS_HEADER - ID_SIZE)
#define TYPE_AND_CLASS 4
#define OPT_SIZE 11
#define OPTION_HEADER 4
#define COOKIE_CODE 10
#define MIN_COOKIE 8
// The power of two above MAX_REPLY.
#define REPLY_MASK 2048

// Per-CPU working memory, too large for the BPF stack. Each buffer is as long as a masked offset can reach.
//
// Sizes pass from one step to the next through this memory. The verifier then checks each step once, and not once for
// each size.
struct scratch {
    struct headers headers;
    struct view view;
    struct key key __attribute__((aligned(8)));
    // What follows the ID, with the name in lower case and the cookie zeroed.
    __u8 query[MAX_QUERY + 2 * MAX_COOKIE];
    volatile __u32 query_size;
    // The name's length in bytes, without the root label.
    volatile __u32 name_size;
    volatile __u32 is_name_valid;
    // Zero if the query has no cookie.
    volatile __u32 cookie_offset;
    volatile __u32 cookie_size;
    struct entry_header entry;
    __u8 reply[2 * REPLY_MASK + 16];
    struct address addresses[128];
    struct name_key forward;
    struct name_key backward;
    struct event event;
    __u8 frame[MAX_FRAME];
};

MAP(scratch, PERCPU_ARRAY, sizeof(__u32), sizeof(struct scratch), 1, 0);

// Lowers the name's case, and copies it for the tries with a zero for each label's length. So a zone matches only
// whole labels. The loop has no branch but its end, since the verifier would follow each one for each byte.
INLINE void read_name(struct scratch *it) {
    __u8 *name = it->query + NAME_OFFSET;
    __u64 size = 0, next_label = 0, lengths = 0;
#pragma nounroll
    for (; size < MAX_NAME && name[size]; size++) {
        __u64 byte = name[size];
        __u64 is_upper = ('A' - 1 - byte) & (byte - 'Z' - 1);
        __u64 is_length = next_label - size - 1;
        OPAQUE(is_upper);
        OPAQUE(is_length);
        __u64 length_mask = (__s64)is_length >> 63;
        OPAQUE(length_mask);
        next_label += (byte + 1) & length_mask;
        lengths |= byte & length_mask;
        byte |= is_upper >> 63 << 5;
        name[size] = byte;
        it->forward.name[size] = byte & ~length_mask;
    }
    it->name_size = size;
    __u64 faults = (next_label ^ size) | lengths >> 6 | name[size];
    OPAQUE(faults);
    it->is_name_valid = (faults - 1) >> 63;
    BARRIER();
}

INLINE __u64 question_end(const struct scratch *it) {
    return NAME_OFFSET + below(256, it->name_size) + 1 + TYPE_AND_CLASS;
}

// dig makes up a client cookie each time, and a server's cookie changes too. So the cookie is no part of the key.
INLINE void take_out_cookie(struct scratch *it) {
    it->cookie_offset = it->cookie_size = 0;
    __u64 at = question_end(it) + OPT_SIZE;
#pragma unroll
    for (int i = 0; i < MAX_OPTIONS; i++) {
        const __u8 *option = it->query + below(MAX_QUERY, at);
        __u64 size = option[2] << 8 | option[3];
        at += OPTION_HEADER + size;
        if (at > it->query_size) {
            break;
        }
        if (option[0] == 0 && option[1] == COOKIE_CODE && size >= MIN_COOKIE && size <= MAX_COOKIE) {
            it->cookie_offset = at - size;
            it->cookie_size = size;
            break;
        }
    }
    BARRIER();
    volatile __u8 *cookie = it->query + below(MAX_QUERY, it->cookie_offset);
#pragma nounroll
    for (__u64 i = 0; i < MAX_COOKIE && i < it->cookie_size; i++) {
        cookie[i] = 0;
    }
    BARRIER();
}

// Fills in the key, but for the pod and the view.
INLINE bool make_key(struct scratch *it) {
    if (it->query_size > MAX_KEY_QUERY) {
        return false;
    }
    __builtin_memcpy(it->key.query, it->query, MAX_KEY_QUERY);
    it->key.client = it->headers.source;
    it->key.size = it->query_size;
    return true;
}

// A trie matches the start of its key, so zones are looked up by the name's bytes in reverse.
INLINE void reverse_name(struct scratch *it) {
#pragma nounroll
    for (__u64 i = 0; i < MAX_NAME && i < it->name_size; i++) {
        it->backward.name[i] = it->forward.name[below(256, it->name_size - 1 - i)];
    }
    BARRIER();
}

INLINE const void *find_name(struct map *trie, struct name_key *key, __u8 view, bool is_prefix, __u32 name_size) {
    key->bits = 8 * (sizeof *key - sizeof key->bits - sizeof key->name + name_size);
    key->view = view;
    key->is_prefix = is_prefix;
    return map_lookup_elem(trie, key);
}

// Whether to hand the query over. The server checks the name again, so a false match only costs time.
INLINE bool is_for_server(struct scratch *it) {
    const __u8 *zone = find_name(&names, &it->backward, it->view.id, false, it->name_size);
    if (zone && *zone) {
        return true;
    }
    const __u8 *prefix = find_name(&names, &it->forward, it->view.id, true, it->name_size);
    return prefix && *prefix;
}
