#include "words.h"

#include "index.h"

enum {
    WORD_BYTES = 5,
    LONGEST_WORD = 24, // or number; what runs on past that is cut into short words
    RUN_ON_BYTES = 4,
    LONGEST_RUN = 200, // past any ruler, indentation or line of dots; each further byte is a word
    LONGEST_TAG = 48,
    TAG_FAMILY = 1,
    EMOJI_FAMILY = 2,
    LONG_NUMBER_FAMILY = 3,
};

static bool is_digit(uint8_t byte) {
    return byte >= '0' && byte <= '9';
}

static bool is_letter(uint8_t byte) {
    return byte >= 0x80 || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z');
}

// Most scripts from three bytes a character up have no spaces, so each character is a word there.
static bool starts_wide_character(uint8_t byte) {
    return byte >= 0xE0;
}

// Dashes, arrows, box drawing and shapes: U+2000 to U+2FFF.
static bool starts_symbol(uint8_t byte) {
    return byte == 0xE2;
}

// By a character's first two bytes: U+1F000 to U+1FFFF, or U+2600 to U+27BF.
static bool shows_emoji(uint8_t first, uint8_t second) {
    return (first == 0xF0 && second == 0x9F) || (first == 0xE2 && second >= 0x98 && second <= 0x9E);
}

static void follow_tag(pykls_reader *reader, uint8_t byte) {
    const bool goes_on = reader->tag_bytes > 0 && reader->tag_bytes < LONGEST_TAG &&
                         (is_letter(byte) || is_digit(byte) || byte == '_');
    reader->tag_bytes = byte == '#' || byte == '@' ? 1 : goes_on ? reader->tag_bytes + 1 : 0;
}

static int emit(pykls_unit unit, pykls_unit *out) {
    unit.hash = unit.family ? unit.family : unit.hash;
    *out = unit;
    return 1;
}

// A run of one mark is one unit, and a run of spaces is none, until it is too long to be layout.
static int emit_mark(pykls_reader *reader, uint64_t hash, uint64_t family, pykls_unit *out) {
    if (hash != reader->last_mark) {
        reader->last_mark = hash;
        reader->run = 1;
        return emit((pykls_unit){.hash = hash, .family = family, .bytes = 1, .kind = PYKLS_MARK},
                    out);
    }
    if (reader->run < LONGEST_RUN) {
        reader->run++;
        return 0;
    }
    return emit(
        (pykls_unit){.hash = hash, .family = family, .bytes = WORD_BYTES, .kind = PYKLS_WORD}, out);
}

static int finish_pending(pykls_reader *reader, pykls_unit *out) {
    if (!reader->pending.bytes) {
        return 0;
    }
    const pykls_unit unit = reader->pending;
    reader->pending.bytes = 0;
    if (unit.kind == PYKLS_MARK) {
        return emit_mark(reader, unit.hash, unit.family, out);
    }
    reader->last_mark = 0;
    return emit(unit, out);
}

static bool fits_pending(const pykls_reader *reader, uint8_t byte) {
    if (reader->is_wide) {
        return (byte & 0xC0) == 0x80;
    }
    const bool is_narrow_letter = is_letter(byte) && !starts_wide_character(byte);
    return reader->runs_on                        ? is_narrow_letter || is_digit(byte)
           : reader->pending.kind == PYKLS_NUMBER ? is_digit(byte)
                                                  : is_narrow_letter;
}

// A word that starts over, as in "lampslamp", is two words. Returns how many units that completed.
static int add_letter(pykls_reader *reader, uint8_t letter, pykls_unit *out) {
    pykls_unit *word = &reader->pending;
    reader->earlier_hashes[word->bytes % PYKLS_STEM_BYTES] = word->hash;
    word->hash = pykls_mix(word->hash, letter);
    reader->last_letters = (reader->last_letters << 8 | letter) & 0xFFFFFF;
    if (word->bytes == PYKLS_STEM_BYTES) {
        reader->first_letters = reader->last_letters;
        reader->stem_hash = word->hash;
    }
    if (word->bytes < 2 * PYKLS_STEM_BYTES || reader->last_letters != reader->first_letters) {
        return 0;
    }
    const pykls_unit first = {.hash = reader->earlier_hashes[(word->bytes + 1) % PYKLS_STEM_BYTES],
                              .family = word->family,
                              .bytes = word->bytes - PYKLS_STEM_BYTES,
                              .kind = PYKLS_WORD};
    word->hash = reader->stem_hash;
    word->bytes = PYKLS_STEM_BYTES;
    reader->last_mark = 0;
    return emit(first, out);
}

int pykls_read_byte(pykls_reader *reader, uint8_t byte, pykls_unit *units) {
    const bool fits = reader->pending.bytes && fits_pending(reader, byte);
    const bool is_full = reader->pending.bytes >= (reader->runs_on ? RUN_ON_BYTES : LONGEST_WORD);
    const int count = fits && !is_full ? 0 : finish_pending(reader, units);
    reader->runs_on = fits && (reader->runs_on || is_full);
    const uint8_t previous = reader->last_byte;
    reader->last_byte = byte;
    const bool is_space = byte <= ' ';
    reader->digits = is_digit(byte) ? reader->digits + (reader->digits < LONGEST_RUN) : 0;
    follow_tag(reader, byte);
    reader->spaces = is_space ? reader->spaces + (reader->spaces <= LONGEST_RUN) : 0;
    if (is_space) {
        const pykls_unit blank = {.hash = ' ', .bytes = WORD_BYTES, .kind = PYKLS_WORD};
        return count + (reader->spaces > LONGEST_RUN ? emit(blank, units + count) : 0);
    }
    if (!is_digit(byte) && !is_letter(byte)) {
        return count + emit_mark(reader, byte, 0, units + count);
    }
    if (!reader->pending.bytes) {
        reader->is_wide = starts_wide_character(byte);
        const pykls_unit_kind kind = is_digit(byte) && !reader->runs_on ? PYKLS_NUMBER : PYKLS_WORD;
        reader->pending = (pykls_unit){.kind = starts_symbol(byte) ? PYKLS_MARK : kind};
    }
    reader->pending.bytes++;
    if (reader->tag_bytes) {
        reader->pending.family = TAG_FAMILY;
    } else if (reader->digits > LONGEST_WORD && reader->digits < LONGEST_RUN) {
        reader->pending.family = LONG_NUMBER_FAMILY;
    } else if (reader->is_wide && shows_emoji(previous, byte)) {
        reader->pending.family = EMOJI_FAMILY;
    }
    if (reader->pending.kind == PYKLS_NUMBER) {
        reader->pending.value = 10 * reader->pending.value + (uint32_t)(byte - '0');
        return count;
    }
    return count + add_letter(reader, byte < 0x80 ? byte | 0x20 : byte, units + count);
}
