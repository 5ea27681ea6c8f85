// One pass of a stable merge sort, best first, over the places in each line. `order` holds sorted
// runs of `width` places, or is null for the first pass. A binary search in the neighbouring run
// tells each place where it belongs.

#include "keys.h"

extern "C" __global__ void merge_runs(Position* merged, const Position* order, const T* x,
                                      i64 count, Divisor length, Divisor inner, i64 width) {
    FOR_EACH(i, count) {
        Index outer = i;
        split_off(outer, inner);
        const Index slot = split_off(outer, length);
        const Index stride = Index(inner.value), start = i - slot * stride, run = Index(width);
        const auto place_at = [&](Index s) { return order ? Index(order[start + s * stride]) : s; };

        const Index place = place_at(slot), own = slot & ~(run - 1), other = own ^ run;
        const Key key = key_of(x[start + place * stride]);
        Index low = other, high = minimum<Index>(other + run, Index(length.value));
        while (low < high) {
            const Index middle = low + (high - low) / 2;
            const Key rival = key_of(x[start + place_at(middle) * stride]);
            if (other < own ? rival >= key : rival > key) low = middle + 1;
            else high = middle;
        }
        merged[start + (minimum(own, other) + slot - own + low - other) * stride] = Position(place);
    }
}
