// Values and their squares are summed about an origin that lies among them, so that the sums do not
// cancel where the values are far from zero.

#include "lines.h"

struct Sums {
    Wide plain, squares;

    DEVICE Sums operator+(Sums more) const { return {plain + more.plain, squares + more.squares}; }
    // The sum of squares about the mean, which lies `offset` from the origin.
    DEVICE Wide about(Wide offset) const { return maximum(squares - plain * offset, Wide(0)); }
};
