// Attention in one kernel; `Attention` in graph/ops.py is the specification. The logits never leave registers.
//
// blockIdx.x is some tiles of queries, blockIdx.y the image, and blockIdx.z the head, the area and the part of the
// values' channels. The tiles of a block read the same keys, so L1 serves all but one. Where tiles are few, several
// warps share the keys of each. Each keeps a running softmax of its share, and the first merges them.
//
// Constants: KEY and VALUE (a head's channels), PART (of the values' channels), ROW_TILES (of 16 queries on tensor
// cores, else 0).
#include "bf16x3.cuh"

// Mirrors `Attention` in arguments.py.
struct Attention {
    Map queries, keys, values, out;
    int* overflow;
    Divisor parts, areas, shares;
    int tokens;   // in an area
    float scale;  // for logits in base 2
};

// What a warp works on. Each row is a token's channels of one head.
struct Area {
    const Attention& all;
    int head, part, first_pixel, share, tile;

    DEVICE Area(const Attention& all) : all(all), head(blockIdx.z), tile((blockIdx.x * blockDim.x + threadIdx.x) / 32) {
        share = all.shares.split(tile);
        part = all.parts.split(head);
        first_pixel = blockIdx.y * all.out.pixels() + all.areas.split(head) * all.tokens;
    }

    // A token past the end stands for the last.
    DEVICE Element* row(const Map& map, int channels, int token) const {
        return map.pixel(first_pixel + min(token, all.tokens - 1)) + head * channels;
    }
};

template <int BYTES> struct OfBytes { typedef Element Type; };
template <> struct OfBytes<4> { typedef unsigned Type; };
template <> struct OfBytes<8> { typedef uint2 Type; };
template <> struct OfBytes<16> { typedef uint4 Type; };

// COUNT neighbouring channels of a row of CHANNELS, with zeros past its end.
template <int COUNT, int CHANNELS> struct Channels {
    static constexpr int BITS = COUNT | CHANNELS | PER_16_BYTES, UNIT = BITS & -BITS;  // all starts are multiples of it
    typedef typename OfBytes<UNIT * sizeof(Element)>::Type Unit;
    union {
        Unit units[COUNT / UNIT];
        Element elements[COUNT];
        unsigned words[COUNT * sizeof(Element) / 4];
    };

    DEVICE void load(const Element* row, int first) {
        constexpr bool WHOLE = CHANNELS % (8 * COUNT) == 0;  // no lane's run can pass the end
        UNROLL for (int k = 0; k < COUNT / UNIT; k++)
            units[k] = WHOLE || first + UNIT * k < CHANNELS ? ((const Unit*)(row + first))[k] : Unit{};
    }

    DEVICE void store(Element* row, int first) const {
        UNROLL for (int k = 0; k < COUNT / UNIT; k++)
            if (first + UNIT * k < CHANNELS) ((Unit*)(row + first))[k] = units[k];
    }
};

// A lane's COUNT channels of one query's result, over the keys so far.
template <int COUNT> struct Running {
    static constexpr int WORDS = COUNT + 2;
    float greatest = -INFINITE, total = 0, sums[COUNT] = {};

    // From here on, terms are taken against a greatest logit of at least this, which must be finite.
    DEVICE void raise(float logit) {
        const float before = greatest;
        greatest = fmaxf(greatest, logit);
        const float factor = fast_exp2(before - greatest);
        total *= factor;
        UNROLL for (int c = 0; c < COUNT; c++) sums[c] *= factor;
    }

    DEVICE float take(float logit) {
        const float term = fast_exp2(logit - greatest);
        total += term;
        return term;
    }

    // Word k lies at `32 * k`.
    DEVICE void leave(float* words) const {
        UNROLL for (int c = 0; c < COUNT; c++) words[32 * c] = sums[c];
        words[32 * COUNT] = greatest;
        words[32 * (COUNT + 1)] = total;
    }

    DEVICE void merge(const float* words) {
        raise(words[32 * COUNT]);
        const float factor = fast_exp2(words[32 * COUNT] - greatest);
        total = fmaf(words[32 * (COUNT + 1)], factor, total);
        UNROLL for (int c = 0; c < COUNT; c++) sums[c] = fmaf(words[32 * c], factor, sums[c]);
    }
};

#if ROW_TILES

// As in pieces.cuh, a lane loads neighbouring channels, since the order of a sum's terms is free. So is the order of
// the values' columns: column g of product n is channel `VALUE_RUN * g + n`, so a lane's results are neighbours too.
constexpr int ROWS = 2 * ROW_TILES, KEY_STEPS = (KEY + 15) / 16, KEY_RUN = 4 * KEY_STEPS, VALUE_RUN = PART / 8;
constexpr int LANES_PER_QUERY = 4, KEYS_AT_ONCE = 32;
typedef Running<2 * VALUE_RUN> Row;
typedef Channels<KEY_RUN, KEY> Key;
typedef Channels<VALUE_RUN, VALUE> Value;

DEVICE int query_of(const Area& area, int row) { return 8 * (ROWS * area.tile + row) + threadIdx.x % 32 / 4; }

// Two neighbouring terms of an operand.
#if HALF
struct Pair {
    unsigned word;
    static DEVICE Pair of(float first, float second) { return {to_pair(first, second)}; }
    static DEVICE Pair within(const Key& key, int k) { return {key.words[k]}; }
    static DEVICE Pair across(const Value& first, const Value& second, int n) {
        return {__byte_perm(first.words[n / 2], second.words[n / 2], n % 2 ? 0x7632 : 0x5410)};
    }
};

DEVICE void multiply(float* sums, const Pair (&a)[4], Pair b0, Pair b1) {
    mma(sums, make_uint4(a[0].word, a[1].word, a[2].word, a[3].word), b0.word, b1.word);
}
#else
struct Pair {
    unsigned high, low;
    static DEVICE Pair of(float first, float second) {
        Pair pair;
        split_pair(__float_as_uint(first), __float_as_uint(second), pair.high, pair.low);
        return pair;
    }
    static DEVICE Pair within(const Key& key, int k) { return of(key.elements[2 * k], key.elements[2 * k + 1]); }
    static DEVICE Pair across(const Value& first, const Value& second, int n) {
        return of(first.elements[n], second.elements[n]);
    }
};

DEVICE void multiply(float* sums, const Pair (&a)[4], Pair b0, Pair b1) {
    const Halves halves = {make_uint4(a[0].high, a[1].high, a[2].high, a[3].high),
                           make_uint4(a[0].low, a[1].low, a[2].low, a[3].low)};
    mma(sums, halves, make_uint4(b0.high, b1.high, b0.low, b1.low));
}
#endif

DEVICE void attend(const Attention& all, const Area& area, Row (&rows)[ROWS]) {
    const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    Pair queries[ROW_TILES][KEY_STEPS][4];
    UNROLL for (int row = 0; row < ROWS; row++) {
        Key query;
        query.load(area.row(all.queries, KEY, query_of(area, row)), KEY_RUN * q);
        UNROLL for (int k = 0; k < 2 * KEY_STEPS; k++)
            queries[row / 2][k / 2][k % 2 * 2 + row % 2] = Pair::within(query, k);
    }
    // Of each eight keys, a lane loads key g, and has the logits and the values of keys 2q and 2q + 1. The next are
    // asked for as soon as their registers are free.
    Key keys[4];
    Value values[4][2];
    auto load_keys = [&](int first) {
        UNROLL for (int j = 0; j < 4; j++) keys[j].load(area.row(all.keys, KEY, first + 8 * j + g), KEY_RUN * q);
    };
    auto load_values = [&](int first) {
        UNROLL for (int j = 0; j < 4; j++) UNROLL for (int e = 0; e < 2; e++)
            values[j][e].load(area.row(all.values, VALUE, first + 8 * j + 2 * q + e), PART * area.part + VALUE_RUN * g);
    };
    const int start = area.share * KEYS_AT_ONCE, stride = all.shares.value * KEYS_AT_ONCE;
    load_keys(start);
    load_values(start);
    ROLLED for (int first = start; first < all.tokens; first += stride) {
        float logits[ROW_TILES][4][4] = {};
        UNROLL for (int k = 0; k < KEY_STEPS; k++) UNROLL for (int j = 0; j < 4; j++)
            UNROLL for (int r = 0; r < ROW_TILES; r++)
                multiply(logits[r][j], queries[r][k], Pair::within(keys[j], 2 * k), Pair::within(keys[j], 2 * k + 1));
        load_keys(first + stride);

        Pair terms[ROW_TILES][2][4];
        UNROLL for (int row = 0; row < ROWS; row++) {
            float scaled[8], greatest = -INFINITE;
            UNROLL for (int k = 0; k < 8; k++) {
                const bool real = first + k / 2 * 8 + 2 * q + k % 2 < all.tokens;
                scaled[k] = real ? logits[row / 2][k / 2][row % 2 * 2 + k % 2] * all.scale : -INFINITE;
                greatest = fmaxf(greatest, scaled[k]);
            }
            greatest = fmaxf(greatest, __shfl_xor_sync(ALL_LANES, greatest, 1));
            rows[row].raise(fmaxf(greatest, __shfl_xor_sync(ALL_LANES, greatest, 2)));
            UNROLL for (int j = 0; j < 4; j++)
                terms[row / 2][j / 2][j % 2 * 2 + row % 2] =
                    Pair::of(rows[row].take(scaled[2 * j]), rows[row].take(scaled[2 * j + 1]));
        }

        UNROLL for (int j = 0; j < 4; j += 2) UNROLL for (int n = 0; n < VALUE_RUN; n++) {
            const Pair b0 = Pair::across(values[j][0], values[j][1], n);
            const Pair b1 = Pair::across(values[j + 1][0], values[j + 1][1], n);
            UNROLL for (int r = 0; r < ROW_TILES; r++) {
                float sums[4];
                UNROLL for (int k = 0; k < 4; k++) sums[k] = rows[2 * r + k / 2].sums[k % 2 * VALUE_RUN + n];
                multiply(sums, terms[r][j / 2], b0, b1);
                UNROLL for (int k = 0; k < 4; k++) rows[2 * r + k / 2].sums[k % 2 * VALUE_RUN + n] = sums[k];
            }
        }
        load_values(first + stride);
    }
    UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int distance = 1; distance < 4; distance *= 2)
        rows[row].total += __shfl_xor_sync(ALL_LANES, rows[row].total, distance);
}

#else

// On multiply-adds a lane has one query, and the whole warp reads the same key.
constexpr int ROWS = 1, LANES_PER_QUERY = 1, KEYS_AT_ONCE = 4;
typedef Running<PART> Row;

DEVICE int query_of(const Area& area, int) { return 32 * area.tile + threadIdx.x % 32; }

DEVICE void attend(const Attention& all, const Area& area, Row (&rows)[ROWS]) {
    Channels<KEY, KEY> query;
    query.load(area.row(all.queries, KEY, query_of(area, 0)), 0);
    const int stride = all.shares.value * KEYS_AT_ONCE;
    ROLLED for (int first = area.share * KEYS_AT_ONCE; first < all.tokens; first += stride) {
        float logits[KEYS_AT_ONCE], greatest = -INFINITE;
        UNROLL for (int k = 0; k < KEYS_AT_ONCE; k++) {
            Channels<KEY, KEY> key;
            key.load(area.row(all.keys, KEY, first + k), 0);
            float sum = 0;
            UNROLL for (int c = 0; c < KEY; c++) sum = fmaf(query.elements[c], key.elements[c], sum);
            logits[k] = first + k < all.tokens ? sum * all.scale : -INFINITE;
            greatest = fmaxf(greatest, logits[k]);
        }
        rows[0].raise(greatest);
        UNROLL for (int k = 0; k < KEYS_AT_ONCE; k++) {
            Channels<PART, VALUE> value;
            value.load(area.row(all.values, VALUE, first + k), PART * area.part);
            const float term = rows[0].take(logits[k]);
            UNROLL for (int c = 0; c < PART; c++) rows[0].sums[c] = fmaf(term, value.elements[c], rows[0].sums[c]);
        }
    }
}

#endif

extern "C" __global__ void __launch_bounds__(256) attention(const IN_PLACE Attention all) {
    constexpr int COUNT = PART / LANES_PER_QUERY;
    let_next_start();
    const Area area(all);
    const int lane = threadIdx.x % 32;
    Row rows[ROWS];
    wait_for_previous();
    const bool has_queries = area.tile * ROWS * 32 / LANES_PER_QUERY < all.tokens;
    if (has_queries) attend(all, area, rows);

    auto left_by = [&](int share, int row) {
        const int slot = all.shares.divide(threadIdx.x / 32) * (all.shares.value - 1) + share - 1;
        return (float*)dynamic_shared + (slot * ROWS + row) * Row::WORDS * 32 + lane;
    };
    if (area.share) UNROLL for (int row = 0; row < ROWS; row++) rows[row].leave(left_by(area.share, row));
    __syncthreads();
    if (area.share || !has_queries) return;
    ROLLED for (int other = 1; other < all.shares.value; other++)
        UNROLL for (int row = 0; row < ROWS; row++) rows[row].merge(left_by(other, row));

    Narrower narrow;
    const int first = PART * area.part + lane % LANES_PER_QUERY * COUNT;
    UNROLL for (int row = 0; row < ROWS; row++) {
        if (query_of(area, row) >= all.tokens) continue;
        const float inverse = 1 / rows[row].total;
        Channels<COUNT, VALUE> results;
        UNROLL for (int c = 0; c < COUNT; c++) results.elements[c] = narrow(rows[row].sums[c] * inverse);
        Element* target = area.row(all.out, VALUE, query_of(area, row));
        results.store(target, first);
        if (area.head == 0 && first == 0)
            ROLLED for (int c = all.out.channels; c < all.out.padded_channels.value; c++) target[c] = 0;
    }
    if (narrow.overflowed()) all.overflow[blockIdx.y] = 1;
}
