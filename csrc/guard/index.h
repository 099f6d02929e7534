// Finds the latest earlier entry with the same hash, and forgets entries newest first.

#ifndef PYKLS_INDEX_H
#define PYKLS_INDEX_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { PYKLS_NO_ENTRY = -1 };

typedef struct {
    uint64_t hash;
    int32_t earlier;
} pykls_entry;

// All zeros is an empty index.
typedef struct {
    pykls_entry *entries;
    int32_t *latest; // twice as many slots as entries, probed linearly
    int32_t count, capacity;
} pykls_index;

bool pykls_index_reserve(pykls_index *index, int64_t entries);
void pykls_index_free(pykls_index *index);
// There must be room. Entries are numbered from zero.
int32_t pykls_index_add(pykls_index *index, uint64_t hash);
void pykls_index_truncate(pykls_index *index, int32_t count);

// Doubles an array until it holds `needed` items. A failure, which gives NULL, leaves it as it was.
void *pykls_grown(void *items, size_t item_size, int32_t *capacity, int64_t needed);

static inline uint64_t pykls_mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9E3779B97F4A7C15u + 0x243F6A8885A308D3u;
    return hash ^ hash >> 29;
}

#endif
