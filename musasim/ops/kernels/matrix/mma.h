// A warp's matrix instructions, whose layouts NVIDIA documents. A block is 8x8 values of 16 bits,
// of which lane l holds a word: row l / 4, columns 2 (l % 4) and the next.

typedef Pack<u32, 4> Blocks;

// Lane l gives the address in shared memory of row l % 8 of block l / 8.
template <bool TRANSPOSED> DEVICE Blocks load_blocks(const T* row) {
    Blocks to;
    const u32 address = __cvta_generic_to_shared(row);
#define LOAD_BLOCKS(HOW)                                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(to.at[0]), "=r"(to.at[1]), "=r"(to.at[2]), "=r"(to.at[3])       \
                 : "r"(address)                                                         \
                 : "memory")
    if constexpr (TRANSPOSED) LOAD_BLOCKS(".trans");
    else LOAD_BLOCKS("");
    return to;
}

// Adds a 16x16 matrix, whose blocks come column by column, times the transpose of an 8x16 one.
// A lane has a pair of the upper eight rows' sums, and a pair of the lower ones'.
DEVICE void multiply_add(f32* upper, f32* lower, const Blocks& left, const u32* right) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE ".f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "r"(right[0]),
          "r"(right[1]));
}

DEVICE u32 rounded_pair(const f32* pair) {
    u32 word;
    asm("cvt.rn." PTX_TYPE "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair[1]), "f"(pair[0]));
    return word;
}
