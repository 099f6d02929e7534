// Cuts text into words, numbers and marks, so that detection does not depend on a tokenizer.
//
// Letter case and spacing are ignored, and a run of one mark counts as one mark.

#ifndef PYKLS_WORDS_H
#define PYKLS_WORDS_H

#include <stdbool.h>
#include <stdint.h>

enum { PYKLS_STEM_BYTES = 3 };

typedef enum { PYKLS_WORD, PYKLS_NUMBER, PYKLS_MARK } pykls_unit_kind;

typedef struct {
    uint64_t hash;   // the same for all numbers
    uint64_t family; // tags, emoji or long numbers, which stands in for the hash; or 0
    uint32_t value;  // of a number, wrapped around
    int32_t bytes;
    pykls_unit_kind kind;
} pykls_unit;

// All zeros is the start of a text. It holds no pointer, so a copy is a snapshot.
typedef struct {
    pykls_unit pending;
    uint32_t first_letters, last_letters;      // of the pending word
    uint64_t earlier_hashes[PYKLS_STEM_BYTES]; // of the word before each of its last letters
    uint64_t stem_hash;                        // of its first letters
    int32_t run;                               // of the last mark
    int32_t spaces;                            // since the last unit
    uint64_t last_mark;
    int32_t digits;    // in a row
    int32_t tag_bytes; // of a word that begins with # or @
    bool is_wide, runs_on;
    uint8_t last_byte;
} pykls_reader;

enum { PYKLS_MOST_UNITS_PER_BYTE = 2 };

// Returns how many units the byte completed.
int pykls_read_byte(pykls_reader *reader, uint8_t byte, pykls_unit *units);

#endif
