// Attention's tiles in shared memory, and how they get there.
#include "matrix/copies.h"

constexpr int PAD = 16 / sizeof(T);
constexpr int HEAD_PITCH = HEAD + PAD, VALUE_PITCH = VALUE + PAD;

struct Stage {
    T keys[KEYS * HEAD_PITCH], values[KEYS * VALUE_PITCH];
};

// The runs of a [LINES][WIDTH] tile that a thread moves: the same column in every STEPth line.
// Unless WIDTH is a power of two, some threads rest.
template <int LINES, int WIDTH, int COUNT, bool INTERLEAVED = false> struct Share {
    static constexpr int SPAN = WIDTH > 128 ? 256 : WIDTH > 64 ? 128 : WIDTH > 32 ? 64 : WIDTH;
    static constexpr int PITCH = WIDTH + PAD;
    static constexpr int ACROSS = SPAN / COUNT, STEP = THREADS / ACROSS;
    static constexpr int TURNS = (LINES + STEP - 1) / STEP;
    static DEVICE int column() { return threadIdx.x % ACROSS * COUNT; }
    static DEVICE int line(int turn) { return threadIdx.x / ACROSS + turn * STEP; }
    static DEVICE bool has(int turn) {
        return (WIDTH == SPAN || column() < WIDTH) && (LINES % STEP == 0 || line(turn) < LINES);
    }
    // INTERLEAVED, the even pairs of each 16 lines come first, and then the odd ones.
    static DEVICE int place(int line) {
        return INTERLEAVED ? (line & ~14) | (line & 12) >> 1 | (line & 2) << 2 : line;
    }
    static DEVICE T* at(T* tile, int turn) {
        // Where no bit carries into the interleaved ones, each turn is a constant further on.
        if (STEP % 16 && STEP & (STEP - 1)) return tile + (place(line(turn)) * PITCH + column());
        return tile + (place(line(0)) * PITCH + column()) + place(turn * STEP) * PITCH;
    }

    // Stores read(line), with several loads in flight.
    template <class Read> static DEVICE void load(T* tile, Read read) {
        constexpr int TOGETHER = TURNS < 8 ? TURNS : 8;
#pragma unroll 1
        for (int turn = 0; turn < TURNS; turn += TOGETHER) {
            Pack<T, COUNT> held[TOGETHER];
            UNROLL for (int i = 0; i < TOGETHER; ++i) held[i] = read(line(turn + i));
            UNROLL for (int i = 0; i < TOGETHER; ++i) {
                if (has(turn + i)) store_pack(at(tile, turn + i), held[i]);
            }
        }
    }
};

// One head's keys or values, whose rows are `step` apart. Past its edges a tile is zeros.
template <int WIDTH, int COUNT, Access ACCESS> struct Rows {
    typedef Share<KEYS, WIDTH, COUNT, IN_REGISTERS> Own;
    const T* first;
    Index step, stride, columns;

    DEVICE void fetch(T* tile, Index key, Index keys) const {
        const Index rows = WHOLE_HEADS || Own::column() < columns ? lesser(keys - key, KEYS) : 0;
#if ASYNC_COPIES
        const T* const from = first + ((key + Own::line(0)) * step + Own::column());
        const auto copy = [&](bool all) {
            UNROLL for (int turn = 0; turn < Own::TURNS; ++turn) {
                if (!Own::has(turn)) break;
                const bool inside = all || turn * Own::STEP < rows - Own::line(0);
                copy_if<COUNT>(inside, Own::at(tile, turn), from + turn * Own::STEP * step);
            }
        };
        WHOLE_HEADS && rows == KEYS ? copy(true) : copy(false);
#else
        Own::load(tile, [&](Index line) {
            const bool inside = line < rows && Own::column() < columns;
            return load_run_if<COUNT, ACCESS>(inside, first, (key + line) * step, Own::column(),
                                              stride);
        });
#endif
    }
};

// A thread has ROWS rows, and shares each with LANES threads. These are its runs of the row's
// scores at each step, and of its outputs.
constexpr int ROWS = QUERIES * LANES * SLICES / THREADS, SLICE_KEYS = KEYS / SLICES;
constexpr int SCORE_RUNS = SLICE_KEYS / LANES / RUN, OUT_RUNS = VALUE / LANES / OUT_RUN;

template <int LENGTH> DEVICE int own_column(int run) {
    return (threadIdx.x % LANES + run * LANES) * LENGTH;
}
