// Follows the shape of a text: code fences, records and matrices, where repetition is wanted.

#ifndef PYKLS_SHAPE_H
#define PYKLS_SHAPE_H

#include <stdbool.h>
#include <stdint.h>

// All zeros is the start of a text.
typedef struct {
    uint8_t last, before_last; // bytes
    int32_t line_bytes;        // other than spaces, up to a few
    int32_t fence_marks;       // that the line starts with
    int32_t record_lines;      // how many more lines count as a record's, this one included
    int32_t since_word;        // units
    int32_t numerals, row, longest_row; // units, since anything that a matrix does not hold
    bool in_fence, has_brackets;
} pykls_shape;

void pykls_shape_take_byte(pykls_shape *shape, uint8_t byte);
void pykls_shape_take_unit(pykls_shape *shape, bool is_word);
// In or just after a line of JSON, CSV, markup or a table.
bool pykls_shape_in_record(const pykls_shape *shape);
// Far from any word.
bool pykls_shape_in_cells(const pykls_shape *shape);
// Among bare numbers, of which there are not yet more rows than a matrix would have.
bool pykls_shape_in_matrix(const pykls_shape *shape);

#endif
