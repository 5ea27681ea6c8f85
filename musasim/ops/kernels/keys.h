// Unsigned keys that order values from worst to best. ranking.py has the twin.

DEVICE u32 ascending(f32 x) {
    const u32 bits = bit_cast<u32>(x + 0.0f);  // the sum makes -0 equal to 0
    return bits ^ (u32(i32(bits) >> 31) | 0x80000000u);
}
DEVICE u64 ascending(f64 x) {
    const u64 bits = bit_cast<u64>(x + 0.0);
    return bits ^ (u64(i64(bits) >> 63) | 0x8000000000000000ull);
}
template <class Of> DEVICE Key ascending(Of x) { return Key(x) - Key(Limits<Of>::lowest()); }

DEVICE Key key_of(T value) {
    const auto x = widen(value);
    if (x != x) return NAN_FIRST ? ~Key(0) : Key(0);
    return LARGEST ? ascending(x) : ~ascending(x);
}
