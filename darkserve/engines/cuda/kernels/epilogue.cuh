// What every dense convolution does with its sums: bias, activation, residual, pooling or upsampling, and the store.
//
// A convolution is a matrix product whose rows are output pixels and whose columns are filters. A warp holds
// ROW_TILES tiles of 16 rows by CHUNKS chunks of 32 columns, in the tensor cores' layout: lane 4g + q has rows g and
// g + 8, and columns 2q and 2q + 1 of every eight. The filters of a chunk are stored in an order (layout.py) that
// makes those eight columns eight neighbouring channels, so results go from registers to memory 16 bytes at a time.
//
// With POOL, the rows run over every other line of the map: the first half of a warp's tiles hold the even lines and
// the second half the same rows one line lower, so a window lies in two registers of two lanes.
//
// The input, the residual and the output may each be int8. Integer sums become floats first, and results are
// quantized last.
//
// Constants: ROW_TILES, CHUNKS, RESIDUAL, RESIDUAL_UPSAMPLE, POOL, UPSAMPLE, INT8, INT8_RESIDUAL, INT8_OUTPUT;
// functions: activation, residual_activation.
#pragma once
#include "int8.cuh"

static_assert(!POOL || RESIDUAL_UPSAMPLE == 1, "a small residual is found by the rows' own width");
static_assert(!POOL || ROW_TILES % 2 == 0, "pooling pairs each tile with the one a line below");

// Mirrors `Output` in arguments.py.
struct Output {
    Element *first, *second;  // channels from `second_start` on go to the second
    const Element* residual;
    const float *bias, *sum_scales;  // what one unit of each filter's integer sum stands for
    int* overflow;  // a flag for each image
    int first_stride, second_stride, residual_stride;
    int second_start, padded_channels, rows;
    Divisor width, height;        // of the rows: with POOL, twice the pooled width, and the pooled height
    int conv_width, conv_height;  // of the map before any pooling
    float first_inverse_scale, second_inverse_scale, residual_scale;

    // For a patch of one image: its lines past the map's end are not the next image's.
    DEVICE Output up_to(int image) const {
        Output out = *this;
        out.rows = (image + 1) * height.value * width.value;
        return out;
    }
};

// A lane's g and q, and the bit of its number that leads to the next row. Multiply-adds are free to pair the lanes
// otherwise, so that 16-byte loads of either operand from shared memory take two cycles and not four.
#if MULTIPLY_ADDS
DEVICE int lane_row() { return threadIdx.x / 2 % 2 + threadIdx.x % 32 / 8 * 2; }
DEVICE int lane_column() { return threadIdx.x % 2 + threadIdx.x / 4 % 2 * 2; }
constexpr int NEXT_ROW = 2;
#else
DEVICE int lane_row() { return threadIdx.x % 32 / 4; }
DEVICE int lane_column() { return threadIdx.x % 4; }
constexpr int NEXT_ROW = 4;
#endif

constexpr int LINES = POOL ? 2 : 1;
constexpr int TILES_PER_LINE = ROW_TILES / LINES;

DEVICE void add(FourSums& sums, FourSums more) {
    sums.x += more.x, sums.y += more.y, sums.z += more.z, sums.w += more.w;
}

// Once rescaled, an integer sum's register holds a float.
DEVICE float as_float(float sum) { return sum; }
DEVICE float as_float(int sum) { return __int_as_float(sum); }

struct Residual {
#if INT8_RESIDUAL
    Quantized stored;
    DEVICE void load(const Element* source, bool real) { stored = real ? *(const Quantized*)source : Quantized{}; }
    DEVICE float added_to(float x, int n, float scale) const { return fmaf(stored[n], scale, x); }
#else
    Vector stored;
    DEVICE void load(const Element* source, bool real) { stored = real ? load_vector(source) : Vector{}; }
    DEVICE float added_to(float x, int n, float) const { return x + stored[n]; }
#endif
    static constexpr int PER_ELEMENT = 1 + INT8_RESIDUAL;
};

struct Position {
    int image, y, x;
    DEVICE Position(const Output& out, int row, int line) {
        x = out.width.split(row);
        y = out.height.split(row) * LINES + line;
        image = row;
    }
};

// A lane's eight biases of one chunk, or its eight of any other figure for each filter.
struct Bias {
    float4 values[2] = {};
    DEVICE Bias(const float* source, bool real = true) {
        if (real) UNROLL for (int k = 0; k < 2; k++) values[k] = __ldg((const float4*)source + k);
    }
    DEVICE float of_sum(int k) const { return ((const float*)values)[k / 4 * 2 + k % 2]; }
    template <class Total> DEVICE void start(Total* sums) const {
        UNROLL for (int k = 0; k < 16; k++) sums[k] = of_sum(k);
    }
};

struct Accumulator {
    Sum sums[ROW_TILES][CHUNKS * 16];
    Residual residuals[RESIDUAL ? ROW_TILES : 1][2][CHUNKS];
    int first_row, tile_step, first_channel;
    int half_step = 8;  // from a tile's upper eight rows to its lower eight

    // The warp's tiles start at `row`, `step` rows apart.
    DEVICE Accumulator(const Output& out, int row, int step, int column, bool with_bias = true)
        : first_row(row + lane_row()), tile_step(step), first_channel(column + 8 * lane_column()) {
        UNROLL for (int c = 0; c < CHUNKS; c++) {
            const Bias bias(out.bias + first_channel + 32 * c, with_bias && !INT8);
            UNROLL for (int tile = 0; tile < ROW_TILES; tile++) bias.start(sums[tile] + 16 * c);
        }
    }

    // A tile is two lines of eight pixels, and the warp's tiles are `lines` apart. `out` must end with the image.
    static DEVICE Accumulator in_patch(const Output& out, int image, int top, int left, int lines,
                                       bool with_bias = true) {
        const int width = out.width.value;
        Accumulator tile(out, (image * out.height.value + top) * width + left, lines * width, 0, with_bias);
        tile.half_step = width;
        if (left + lane_row() >= width) tile.first_row = out.rows;
        return tile;
    }

    DEVICE Sum& sum(int tile, int lower, int chunk, int n) {
        return sums[tile][16 * chunk + 4 * (n / 2) + 2 * lower + n % 2];
    }

    // For adding up warps that each summed a share of the depth. `visit(four sums, their number)` may change the sums.
    template <class Visit> DEVICE void for_each_four(unsigned chunks, Visit visit) {
        UNROLL for (int c = 0; c < CHUNKS; c++) if (chunks >> c & 1)
            UNROLL for (int tile = 0; tile < ROW_TILES; tile++) UNROLL for (int k = 4 * c; k < 4 * c + 4; k++) {
                Sum* s = &sums[tile][4 * k];
                FourSums four = {s[0], s[1], s[2], s[3]};
                visit(four, tile * 4 * CHUNKS + k);
                s[0] = four.x, s[1] = four.y, s[2] = four.z, s[3] = four.w;
            }
    }

    DEVICE int row(int tile, int lower) const {
        return first_row + tile % TILES_PER_LINE * tile_step + half_step * lower;
    }

    // The row's pixel in the map before pooling, or -1 where there is none.
    DEVICE int pixel(const Output& out, int tile, int lower) const {
        const int index = row(tile, lower);
        if (index >= out.rows) return -1;
        if (!POOL) return index;
        const Position at(out, index, tile / TILES_PER_LINE);
        const bool inside = at.y < out.conv_height && at.x < out.conv_width;
        return inside ? (at.image * out.conv_height + at.y) * out.conv_width + at.x : -1;
    }

    // Apart from `finish`, so that a kernel can multiply while the loads are under way.
    DEVICE void fetch_residual(const Output& out, unsigned chunks = ~0u) {
        if (!RESIDUAL) return;
        UNROLL for (int tile = 0; tile < ROW_TILES; tile++) UNROLL for (int lower = 0; lower < 2; lower++) {
            const int index = pixel(out, tile, lower);
            int place = index;
            if (RESIDUAL_UPSAMPLE > 1) {
                const unsigned x = out.width.split(place), line = place;
                place = line / RESIDUAL_UPSAMPLE * (out.width.value / RESIDUAL_UPSAMPLE) + x / RESIDUAL_UPSAMPLE;
            }
            const Element* source =
                out.residual + (long long)place * out.residual_stride + first_channel / Residual::PER_ELEMENT;
            UNROLL for (int c = 0; c < CHUNKS; c++) {
                const bool real = index >= 0 && first_channel + 32 * c < out.padded_channels && chunks >> c & 1;
                residuals[tile][lower][c].load(source + 32 * c / Residual::PER_ELEMENT, real);
            }
        }
    }

    DEVICE void rescale(const Output& out, int c) {
        const Bias bias(out.bias + first_channel + 32 * c), scale(out.sum_scales + first_channel + 32 * c);
        UNROLL for (int tile = 0; tile < ROW_TILES; tile++) UNROLL for (int k = 0; k < 16; k++)
            sums[tile][16 * c + k] = __float_as_int(fmaf(sums[tile][16 * c + k], scale.of_sum(k), bias.of_sum(k)));
    }

    DEVICE float result(const Output& out, int tile, int lower, int chunk, int n) {
        const float x = activation(as_float(sum(tile, lower, chunk, n)));
        const Residual& residual = residuals[RESIDUAL ? tile : 0][lower][chunk];
        return RESIDUAL ? residual_activation(residual.added_to(x, n, out.residual_scale)) : x;
    }

    // Stores the chunks whose bits are set. The whole warp must call it.
    DEVICE void finish(const Output& out, unsigned chunks = ~0u) {
        if (!INT8) return store(out, chunks);
        // A chunk at a time: with all their factors loaded at once, the sums would spill.
        UNROLL for (int c = 0; c < CHUNKS; c++)
            if (chunks >> c & 1 && (first_channel & ~31) + 32 * c < out.padded_channels)
                rescale(out, c), store(out, 1 << c);
    }

    DEVICE void store(const Output& out, unsigned chunks) {
        constexpr int PER_ELEMENT = Results::PER_ELEMENT;
        UNROLL for (int tile = 0; tile < TILES_PER_LINE; tile++) UNROLL for (int lower = 0; lower < 2; lower++) {
            const int index = row(tile, lower);
            const bool stores = index < out.rows && !(POOL && lane_row() % 2);
            const bool upper_real = pixel(out, tile, lower) >= 0;
            const bool lower_real = POOL && pixel(out, tile + TILES_PER_LINE, lower) >= 0;
            int target = index / LINES;
            if (UPSAMPLE > 1) {
                const int x = out.width.split(target);
                target = (target * UPSAMPLE * out.width.value + x) * UPSAMPLE;
            }
            Element* first = out.first + (long long)target * out.first_stride + first_channel / PER_ELEMENT;
            Element* second =
                out.second + (long long)target * out.second_stride + (first_channel - out.second_start) / PER_ELEMENT;
            Narrower narrow;
            UNROLL for (int c = 0; c < CHUNKS; c++) {
                if (!(chunks >> c & 1)) continue;
                float values[8];
                UNROLL for (int n = 0; n < 8; n++) {
                    values[n] = result(out, tile, lower, c, n);
                    if (POOL) {
                        const float below = result(out, (tile + TILES_PER_LINE) % ROW_TILES, lower, c, n);
                        float best = lower_real ? max_keeping_nan(values[n], below) : values[n];
                        best = upper_real ? best : -INFINITE;
                        values[n] = max_keeping_nan(best, __shfl_xor_sync(ALL_LANES, best, NEXT_ROW));
                    }
                }
                const int channel = first_channel + 32 * c;
                const bool in_first = channel < out.second_start;
                const Results results(values, in_first ? out.first_inverse_scale : out.second_inverse_scale, narrow);
                if (!stores || channel >= out.padded_channels) continue;
                Element* place = (in_first ? first : second) + 32 * c / PER_ELEMENT;
                const long long stride = in_first ? out.first_stride : out.second_stride;
                UNROLL for (int y = 0; y < UPSAMPLE; y++) UNROLL for (int x = 0; x < UPSAMPLE; x++)
                    results.store(place + (y * UPSAMPLE * out.width.value + x) * stride);
            }
            if (narrow.overflowed() && stores) out.overflow[out.height.divide(out.width.divide(index))] = 1;
        }
    }
};
