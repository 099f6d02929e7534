#include "index.h"

#include <stdlib.h>

enum { LEAST_CAPACITY = 64, MOST_ITEMS = 1 << 28 };

void *pykls_grown(void *items, size_t item_size, int32_t *capacity, int64_t needed) {
    if (items && needed <= *capacity) {
        return items;
    }
    if (needed > MOST_ITEMS || (uint64_t)needed > SIZE_MAX / 2 / item_size) {
        return NULL;
    }
    int32_t larger = LEAST_CAPACITY;
    while (larger < needed) {
        larger *= 2;
    }
    void *moved = realloc(items, (size_t)larger * item_size);
    if (moved) {
        *capacity = larger;
    }
    return moved;
}

static int32_t *slot_of(const pykls_index *index, uint64_t hash) {
    const size_t mask = 2 * (size_t)index->capacity - 1;
    size_t slot = (size_t)(hash >> 32) & mask;
    while (index->latest[slot] != PYKLS_NO_ENTRY &&
           index->entries[index->latest[slot]].hash != hash) {
        slot = (slot + 1) & mask;
    }
    return &index->latest[slot];
}

bool pykls_index_reserve(pykls_index *index, int64_t entries) {
    if (entries <= index->capacity) {
        return true;
    }
    int32_t capacity = index->capacity;
    pykls_entry *moved = pykls_grown(index->entries, sizeof *moved, &capacity, entries);
    if (!moved) {
        return false;
    }
    index->entries = moved;
    int32_t *latest = malloc(2 * (size_t)capacity * sizeof *latest);
    if (!latest) {
        return false;
    }
    free(index->latest);
    index->latest = latest;
    index->capacity = capacity;
    for (size_t slot = 0; slot < 2 * (size_t)capacity; slot++) {
        latest[slot] = PYKLS_NO_ENTRY;
    }
    // In order of arrival, which is what lets a truncation simply empty a slot.
    for (int32_t number = 0; number < index->count; number++) {
        *slot_of(index, index->entries[number].hash) = number;
    }
    return true;
}

void pykls_index_free(pykls_index *index) {
    free(index->entries);
    free(index->latest);
}

int32_t pykls_index_add(pykls_index *index, uint64_t hash) {
    int32_t *slot = slot_of(index, hash);
    const int32_t earlier = *slot;
    index->entries[index->count] = (pykls_entry){hash, earlier};
    *slot = index->count++;
    return earlier;
}

void pykls_index_truncate(pykls_index *index, int32_t count) {
    while (index->count > count) {
        const pykls_entry *dropped = &index->entries[--index->count];
        *slot_of(index, dropped->hash) = dropped->earlier;
    }
}
