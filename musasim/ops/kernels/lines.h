// Teams of threads that each work along one line of an [outer, length, inner] array, or along one
// part of it. lines.py makes the `Lines` and shapes the block. Along rows (inner 1) a team's lanes
// are neighbouring threads; along columns, neighbours are in different teams. Either way
// neighbouring threads read neighbouring memory. LANES, unless it is 0, is the size of every team;
// lines are then whole, the grid has a team for each, and an idle team is given the first.

struct Team {
    int lane, lanes;
    int gap;  // from one lane's thread to the next's
    bool active;  // idle teams still take part in barriers
    Index number;  // in [outer, parts, inner]
    Index outer, part, inner;
    Index start, stride;  // the line's elements are x[start + i * stride]
    Index begin, end;  // this part's range of i
    Index loose;  // with RAGGED: the one i outside that range that falls to this lane, or -1
    mutable int joins;  // made so far
};

DEVICE f32 inverse_root(f32 x) { return rsqrtf(x); }
DEVICE f64 inverse_root(f64 x) { return 1 / sqrt(x); }

DEVICE int thread_number() { return threadIdx.y * blockDim.x + threadIdx.x; }

// Rows of odd length start anywhere, so their range is narrowed to whole packs of RAGGED elements
// that start at a sector. It stops a pack short, so that `load_skewed` stays inside a row. What is
// cut from both ends is handed out, an element to a lane.
DEVICE void trim_to_packs(Team& team) {
    const Index length = team.end - team.begin;
    const Index head = minimum<Index>(-(team.start + team.begin) & (2 * RAGGED - 1), length);
    const Index tail = minimum<Index>(((length - head) & (RAGGED - 1)) + RAGGED, length - head);
    team.begin += head;
    team.end -= tail;
    const Index from = team.lane < head ? team.begin : team.end;
    team.loose = team.lane < head + tail ? from + team.lane - head : -1;
}

// Calls work(team) until every line is done. A team takes `Across` neighbouring columns at once.
template <int Across, class Work> DEVICE void for_each_line(const Lines& lines, Work work) {
    const Index teams = ROWS ? blockDim.y : blockDim.x, count = Index(lines.count / Across);
    Team team;
    team.lane = ROWS ? threadIdx.x : threadIdx.y;
    team.lanes = LANES ? LANES : ROWS ? blockDim.x : blockDim.y;
    team.gap = ROWS ? 1 : blockDim.x;
    team.loose = -1;
    team.joins = 0;
    team.stride = ROWS ? 1 : Index(lines.inner.value);
    for (Index first = blockIdx.x * teams; first < count; first += gridDim.x * teams) {
        const Index mine = first + (ROWS ? threadIdx.y : threadIdx.x);
        team.active = mine < count;
        team.outer = team.number = team.active ? mine * Across : 0;
        team.inner = ROWS ? 0 : split_off(team.outer, lines.inner);
        team.part = LANES ? 0 : split_off(team.outer, lines.parts);
        team.start = team.outer * Index(lines.length) * team.stride + team.inner;
        team.begin = team.part * Index(lines.span);
        team.end = Index(lines.length);
        if (!LANES) team.end = team.active ? minimum(team.begin + Index(lines.span), team.end) : 0;
        if (RAGGED) trim_to_packs(team);
        work(team);
        if (LANES) break;
    }
}

// Calls use(load(i), i) for i from `first` to `end`, with several loads in flight at once.
template <class Load, class Use>
DEVICE void for_each_load(Index first, Index end, Index step, Load load, Use use) {
    decltype(load(first)) loaded[IN_FLIGHT];
    Index i = first;
    for (; i + (IN_FLIGHT - 1) * step < end; i += IN_FLIGHT * step) {
#pragma unroll
        for (int u = 0; u < IN_FLIGHT; u++) loaded[u] = load(i + u * step);
#pragma unroll
        for (int u = 0; u < IN_FLIGHT; u++) use(loaded[u], i + u * step);
    }
    if (i >= end) return;
    // In the last batch a load past the end repeats the first, so that none waits behind a branch.
#pragma unroll
    for (int u = 0; u < IN_FLIGHT - 1; u++) loaded[u] = load(i + u * step < end ? i + u * step : i);
#pragma unroll
    for (int u = 0; u < IN_FLIGHT - 1; u++)
        if (i + u * step < end) use(loaded[u], i + u * step);
}

template <class Of> DEVICE Of shuffle_xor(Of value, int distance) {
    u32 words[(sizeof(Of) + 3) / 4] = {};
    memcpy(words, &value, sizeof value);
#pragma unroll
    for (u32& word : words) word = __shfl_xor_sync(0xffffffffu, word, distance);
    memcpy(&value, words, sizeof value);
    return value;
}

template <class Of, class Join> DEVICE Of join_in_warp(Of value, int lanes, Join join) {
#pragma unroll
    for (int distance = WARP_SIZE / 2; distance; distance /= 2)
        if (distance < lanes) value = join(value, shuffle_xor(value, distance));
    return value;
}

// Gives every lane the join of its team's values. Every thread of the block must call it.
template <class Of, class Join> DEVICE Of join_lanes(const Team& team, Of value, Join join) {
    const u32 thread = thread_number(), leader = thread - team.lane * team.gap;
    // How far a shuffle reaches in a wider warp is not documented, so those use shared memory.
#if ROWS && WARP_SIZE == 32
    value = join_in_warp(value, team.lanes, join);
    if (team.lanes <= WARP_SIZE) return value;
    // Joins take turns at two arrays, so that one barrier serves each.
    __shared__ Of arrays[2][THREADS / WARP_SIZE];
    Of* const warps = arrays[team.joins++ & 1] + leader / WARP_SIZE;
    if (team.lane % WARP_SIZE == 0) warps[team.lane / WARP_SIZE] = value;
    __syncthreads();
    const int count = team.lanes / WARP_SIZE;
    if (!LANES || LANES > 256) return join_in_warp(warps[thread & (count - 1)], count, join);
    value = warps[0];
#pragma unroll
    for (int warp = 1; warp < count; warp++) value = join(value, warps[warp]);
    return value;
#else
    __shared__ Of values[THREADS];
    if (team.lanes == 1) return value;
    __syncthreads();
    values[thread] = value;
    for (int half = team.lanes / 2; half; half /= 2) {
        __syncthreads();
        if (team.lane < half)
            values[thread] = join(values[thread], values[thread + half * team.gap]);
    }
    __syncthreads();
    return values[leader];
#endif
}

template <class Of> DEVICE Of sum_lanes(const Team& team, Of value) {
    return join_lanes(team, value, [](Of a, Of b) { return a + b; });
}

// Calls use(the join of the team's values, e), in one lane, for each of the team's columns e.
template <class Of, int Count, class Join, class Use>
DEVICE void join_columns(const Team& team, Pack<Of, Count> values, Join join, Use use) {
#if ROWS
    const Of joined = join_lanes(team, values.at[0], join);
    if (team.active && team.lane == 0) use(joined, 0);
#else
    // The padding puts a thread's columns in different banks.
    __shared__ Of partials[Count][THREADS + 4];
    const int threads = team.gap * team.lanes;
    int reach = team.gap;
    for (; WARP_SIZE == 32 && reach < minimum(WARP_SIZE, threads); reach *= 2)
#pragma unroll
        for (Of& value : values.at) value = join(value, shuffle_xor(value, reach));
    __syncthreads();
#pragma unroll
    for (int e = 0; e < Count; e++) partials[e][thread_number()] = values.at[e];
    __syncthreads();
#pragma unroll 1
    for (int e = team.lane; e < Count && team.active; e += team.lanes) {
        Of joined = partials[e][threadIdx.x];
#pragma unroll 4
        for (int from = threadIdx.x + reach; from < threads; from += reach)
            joined = join(joined, partials[e][from]);
        use(joined, e);
    }
#endif
}
