#include "shape.h"

#include <string.h>

enum { FENCE_MARKS = 3, CELL_DISTANCE = 8, LONGEST_ROW = 128, SPARE_ROWS = 16, MANY = 1 << 20 };

static bool is_among(uint8_t byte, const char *bytes) {
    return byte && strchr(bytes, byte);
}

static bool is_digit(uint8_t byte) {
    return byte >= '0' && byte <= '9';
}

static bool separates_fields(const pykls_shape *shape, uint8_t byte) {
    const bool is_quote = is_among(byte, "\"'"),
               in_number = is_digit(shape->before_last) && is_digit(byte);
    return byte == '|' || (byte == '\t' && shape->line_bytes > 0) ||
           (byte == ':' && is_among(shape->last, "\"'")) || (byte == '/' && shape->last == '<') ||
           (shape->last == ',' && byte > ' ' && !in_number && !is_quote) ||
           (shape->last == ' ' && shape->before_last == ',' && byte == '\'');
}

static void follow_fence(pykls_shape *shape, uint8_t byte) {
    if (is_among(byte, "`~") && shape->fence_marks == shape->line_bytes) {
        shape->in_fence ^= ++shape->fence_marks == FENCE_MARKS;
    }
}

static void follow_matrix(pykls_shape *shape, uint8_t byte) {
    if (byte > ' ' && !is_digit(byte) && !is_among(byte, ",.;-&|\\[](){}")) {
        shape->numerals = shape->row = shape->longest_row = 0;
        shape->has_brackets = false;
    }
    shape->has_brackets |= byte == '[';
    // Between brackets, each cell may have a line of its own.
    if (byte == ']' || byte == '}' || (byte == '\n' && !shape->has_brackets)) {
        shape->row = 0;
    }
}

void pykls_shape_take_byte(pykls_shape *shape, uint8_t byte) {
    follow_fence(shape, byte);
    follow_matrix(shape, byte);
    if (separates_fields(shape, byte)) {
        shape->record_lines = 2;
    }
    if (byte == '\n') {
        shape->record_lines -= shape->record_lines > 0;
        shape->line_bytes = shape->fence_marks = 0;
    }
    shape->line_bytes += byte > ' ' && shape->line_bytes <= FENCE_MARKS;
    shape->before_last = shape->last;
    shape->last = byte;
}

void pykls_shape_take_unit(pykls_shape *shape, bool is_word) {
    shape->since_word = is_word ? 0 : shape->since_word + (shape->since_word < MANY);
    if (is_word) {
        shape->numerals = shape->row = shape->longest_row = 0;
    } else if (shape->numerals < MANY) {
        shape->numerals++;
        shape->row++;
        shape->longest_row = shape->row > shape->longest_row ? shape->row : shape->longest_row;
    }
}

bool pykls_shape_in_record(const pykls_shape *shape) {
    return shape->record_lines > 0;
}

bool pykls_shape_in_cells(const pykls_shape *shape) {
    return shape->since_word > CELL_DISTANCE;
}

bool pykls_shape_in_matrix(const pykls_shape *shape) {
    return shape->numerals > CELL_DISTANCE && shape->longest_row <= LONGEST_ROW &&
           shape->numerals <= (SPARE_ROWS + 2 * shape->longest_row) * shape->longest_row;
}
