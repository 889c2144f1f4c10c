// A 3x3 convolution of few channels. Fetching every tap from L2, as the general kernels do, is what holds such
// layers back, so here the filters stay in shared memory and each input pixel goes there once.
//
// Blocks are persistent, and each of their GROUPS warp groups works through patches of its own, 8 pixels wide and
// 8 * ROW_TILES high. A patch with its halo is kept as planes of eight channels, without swizzle: eight neighbouring
// pixels are then a matrix for wgmma or ldmatrix wherever they start, and a tap is only another address.
//
// With FIRST_SIZE, the patch is not loaded but computed, by the convolution before: a 1x1, or the network's first.
//
// Constants: GROUPS, RESIDENTS, WGMMA_PRODUCTS (else mma.sync), CHANNELS, STRIDE, FIRST_SIZE (or 0), FIRST_STRIDE,
// FIRST_CHANNELS, and the epilogue's; function: first_activation.
#include "copies.cuh"
#include "epilogue.cuh"
#include "pieces.cuh"
#if WGMMA_PRODUCTS
#include "hopper.cuh"
#endif

constexpr int COLUMNS = 32 * CHUNKS, PLANES = CHANNELS / 8, FILTER_PIECES = 9 * PLANES * COLUMNS;
constexpr int HALO_WIDTH = 7 * STRIDE + 3, HALO_HEIGHT = (8 * ROW_TILES - 1) * STRIDE + 3;
constexpr int HALO = HALO_WIDTH * HALO_HEIGHT, HALO_TILES = (HALO + 15) / 16;
constexpr int SKEW = PLANES == 8 ? 1 : 2, PLANE = (HALO - SKEW + 7) / 8 * 8 + SKEW;  // spreads planes over the banks
static_assert(CHANNELS % 16 == 0, "a product takes sixteen channels at a time");
static_assert(!FIRST_SIZE || CHANNELS <= 32, "the first convolution is one chunk wide");

// The first convolution's input, pixel after pixel.
constexpr int PIECE = FIRST_CHANNELS == 4 ? 4 : 8, PIXEL_PIECES = FIRST_CHANNELS / PIECE;
constexpr int SOURCE_WIDTH = (HALO_WIDTH - 1) * FIRST_STRIDE + FIRST_SIZE;
constexpr int SOURCE_HEIGHT = (HALO_HEIGHT - 1) * FIRST_STRIDE + FIRST_SIZE;
constexpr int SOURCE_PIECES = FIRST_SIZE ? SOURCE_WIDTH * SOURCE_HEIGHT * PIXEL_PIECES : 0;
constexpr int GROUP_PIECES = PLANES * PLANE + (SOURCE_PIECES * PIECE + 7) / 8;
typedef Piece<PIECE> SourcePiece;

// Mirrors `Patches` in arguments.py.
struct Patches {
    const Element *filters, *first_filters;
    const float* first_bias;
    int filter_count, pitch, first_pitch, first_before_y, first_before_x;
    int width, height;  // of the map that the 3x3 reads
    int count, backwards;
    Divisor across, down;
};

struct Patch {
    int image, top, left;  // among the product's rows
    DEVICE Patch(const Patches& patches, int index) : image(patches.backwards ? patches.count - 1 - index : index) {
        left = 8 * patches.across.split(image);
        top = 8 * TILES_PER_LINE * patches.down.split(image);
    }
    DEVICE int halo_top(const Window& window) const { return top * LINES * STRIDE - window.before_y; }
    DEVICE int halo_left(const Window& window) const { return left * STRIDE - window.before_x; }
};

// With stride 2 a line keeps its even pixels first, so that those of one tap are neighbours.
DEVICE constexpr int slot(int y, int x) { return y * HALO_WIDTH + (STRIDE == 1 ? x : x / 2 + x % 2 * 9); }
DEVICE constexpr int slot_x(int place) { return STRIDE == 1 ? place : place < 9 ? 2 * place : 2 * place - 17; }

DEVICE int source_slot(int pixel, int piece) {
    return pixel * PIXEL_PIECES + (PIXEL_PIECES % 8 ? piece : piece ^ pixel % 2 * 4);
}

// The warp group copies a rectangle of the map, with zeros outside it. `target(y, x, piece)` says where to.
template <int HEIGHT, int WIDTH, int PIECES, class Bytes, class Target>
DEVICE void copy_rectangle(const Map& in, int image, int top, int left, Target target) {
    const Element* corner = in.at(image, top, left);
#if ARCH >= 80
    // A thread that keeps to one column needs only a few instructions for each copy.
    constexpr int ACROSS = WIDTH * PIECES, DOWN = 128 / ACROSS;
    if constexpr (DOWN > 0) {
        const unsigned own = threadIdx.x % 128, piece = own % PIECES, x = own / PIECES % WIDTH, first = own / ACROSS;
        const unsigned height = (unsigned)(left + x) < in.width.value ? in.height.value : 0;
        const int line = in.width.value * in.stride;
        const Element* source = corner + (int)(first * line + x * in.stride + sizeof(Bytes) / 2 * piece);
        if (first < DOWN) UNROLL for (int step = 0; step < HEIGHT; step += DOWN, source += DOWN * line) {
            const unsigned y = first + step;
            const bool wanted = step + DOWN <= HEIGHT || y < HEIGHT;
            copy_async<sizeof(Bytes)>(shared_address(target(y, x, piece)), source, top + y < height, wanted);
        }
        return commit_copies();
    }
#endif
    copy_all<HEIGHT * WIDTH * PIECES, 128, Bytes>([&](unsigned index) {
        const int piece = index % PIECES, x = index / PIECES % WIDTH, y = index / PIECES / WIDTH;
        const Element* source = corner + ((y * in.width.value + x) * in.stride + (int)sizeof(Bytes) / 2 * piece);
        return Copy<Bytes>{target(y, x, piece), source, in.holds(top + y, left + x)};
    });
}

DEVICE void fetch(const Map& in, const Patches& patches, const Window& window, const Patch& patch, uint4* planes) {
    const int top = patch.halo_top(window), left = patch.halo_left(window);
    SourcePiece* source = (SourcePiece*)(planes + PLANES * PLANE);
    if constexpr (FIRST_SIZE > 0)
        copy_rectangle<SOURCE_HEIGHT, SOURCE_WIDTH, PIXEL_PIECES, SourcePiece>(
            in, patch.image, top * FIRST_STRIDE - patches.first_before_y, left * FIRST_STRIDE - patches.first_before_x,
            [&](int y, int x, int piece) { return source + source_slot(y * SOURCE_WIDTH + x, piece); });
    else
        copy_rectangle<HALO_HEIGHT, HALO_WIDTH, PLANES, uint4>(
            in, patch.image, top, left, [&](int y, int x, int piece) { return planes + piece * PLANE + slot(y, x); });
}

// The first convolution, on mma.sync as in conv_direct.cu. Returns whether it overflowed. Of sixteen filters a lane
// takes four and not eight, so that no activation is spent on padding.
DEVICE bool compute_halo(const Patches& patches, int top, int left, uint4* planes) {
    constexpr int PIECES = FIRST_SIZE * FIRST_SIZE * PIXEL_PIECES, STEPS = (PIECES + 3) / 4;
    constexpr int RUN = CHANNELS == 16 ? 4 : 8;
    const SourcePiece* source = (const SourcePiece*)(planes + PLANES * PLANE);
    const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    Narrower narrow;
    SourcePiece filters[STEPS + !STEPS][RUN / 2];
    UNROLL for (int step = 0; step < STEPS; step++) UNROLL for (int j = 0; j < RUN / 2; j++) {
        const int row = RUN == 8 ? 8 * j + g : filter_row(RUN * (g / 2) + 2 * j + g % 2);
        filters[step][j] = ((const SourcePiece*)(patches.first_filters + row * patches.first_pitch))[4 * step + q];
    }
    const Bias bias(patches.first_bias + RUN * q);
    for (unsigned tile = threadIdx.x % 128 / 32; tile < HALO_TILES; tile += 4) {
        int pixels[2];
        bool real[2];
        UNROLL for (int lower = 0; lower < 2; lower++) {
            const unsigned index = min(16 * tile + 8 * lower + g, HALO - 1u);
            const int y = index / HALO_WIDTH, x = slot_x(index % HALO_WIDTH);
            pixels[lower] = (y * SOURCE_WIDTH + x) * FIRST_STRIDE;
            real[lower] = (unsigned)(top + y) < patches.height && (unsigned)(left + x) < patches.width;
        }
        float sums[16];
        bias.start(sums);
        UNROLL for (int step = 0; step < STEPS; step++) {
            // Past the last piece the filters are zero, so any finite pixel will do.
            const int piece = min(4 * step + q, PIECES - 1), tap = piece / PIXEL_PIECES;
            const int shift = tap / max(FIRST_SIZE, 1) * SOURCE_WIDTH + tap % max(FIRST_SIZE, 1);
            const SourcePiece upper = source[source_slot(pixels[0] + shift, piece % PIXEL_PIECES)];
            const SourcePiece lower = source[source_slot(pixels[1] + shift, piece % PIXEL_PIECES)];
            UNROLL for (int j = 0; j < RUN / 2; j++) multiply_pieces(sums + 4 * j, upper, lower, filters[step][j]);
        }
        UNROLL for (int lower = 0; lower < 2; lower++) {
            Piece<RUN> results;
            UNROLL for (int j = 0; j < RUN / 2; j++) {
                const float* two = sums + 4 * j + 2 * lower;
                results.words[j] = narrow.pair(first_activation(two[0]), first_activation(two[1]));
            }
            Piece<RUN>* pixel = (Piece<RUN>*)(planes + RUN * q / 8 * PLANE + 16 * tile + 8 * lower + g);
            if (16 * tile + 8 * lower + g < HALO) pixel[q % (8 / RUN)] = real[lower] ? results : Piece<RUN>{};
        }
    }
    return narrow.overflowed();
}

// The line of the halo, in strides, at which a row tile starts.
DEVICE constexpr int first_line(int tile) { return tile % TILES_PER_LINE * 8 * LINES + tile / TILES_PER_LINE; }

#if WGMMA_PRODUCTS

// Steps, in pieces of 16 bytes: to the next eight channels, and to the next eight rows.
DEVICE unsigned long long describe(const uint4* start, unsigned long long channel_step, unsigned long long row_step) {
    return row_step << 32 | channel_step << 16 | (shared_address(start) & 0x3ffff) >> 4;
}

template <class Meanwhile>
DEVICE void multiply(Accumulator& tile, const uint4* planes, const uint4* filters, Meanwhile meanwhile) {
    const unsigned long long pixels = describe(planes, PLANE, LINES * STRIDE * HALO_WIDTH);
    const unsigned long long taps = describe(filters, COLUMNS, 8);
    pin(tile.sums);
    ROLLED for (int u = 0; u < 3; u++) {  // unrolled, the descriptors are all worked out ahead, and spill
        wgmma_begin();
        UNROLL for (int v = 0; v < 3; v++) UNROLL for (int plane = 0; plane < PLANES; plane += 2)
            UNROLL for (int r = 0; r < ROW_TILES; r++)
                wgmma(tile.sums[r], pixels + u * HALO_WIDTH + (plane * PLANE + slot(first_line(r) * STRIDE, v)),
                      taps + u * 3 * PLANES * COLUMNS + (v * PLANES + plane) * COLUMNS);
        wgmma_commit();
    }
    meanwhile();
    wgmma_wait<0>();
    pin(tile.sums);
}

#else

DEVICE void publish_to_wgmma() {}

template <class Meanwhile>
DEVICE void multiply(Accumulator& tile, const uint4* planes, const uint4* filters, Meanwhile meanwhile) {
    meanwhile();
    const int lane = threadIdx.x % 32, line = threadIdx.x % 128 / 32 * 2 + lane / 8 % 2;
    unsigned pixels = shared_address(planes + lane / 16 * PLANE + line * LINES * STRIDE * HALO_WIDTH + lane % 8);
    unsigned taps = shared_address(filters + lane / 8 % 2 * COLUMNS + lane / 16 * 8 + lane % 8);
    ROLLED for (int u = 0; u < 3; u++, pixels += 16 * HALO_WIDTH, taps += 16 * 3 * PLANES * COLUMNS)
        UNROLL for (int v = 0; v < 3; v++) UNROLL for (int plane = 0; plane < PLANES; plane += 2) {
            uint4 a[ROW_TILES];
            UNROLL for (int r = 0; r < ROW_TILES; r++)
                a[r] = load_matrices(pixels + 16 * (plane * PLANE + slot(first_line(r) * STRIDE, v)));
            UNROLL for (int j = 0; j < 2 * CHUNKS; j++) {
                const uint4 b = load_matrices(taps + 16 * ((v * PLANES + plane) * COLUMNS + 16 * j));
                UNROLL for (int r = 0; r < ROW_TILES; r++) {
                    mma(&tile.sums[r][8 * j], a[r], b.x, b.y);
                    mma(&tile.sums[r][8 * j + 4], a[r], b.z, b.w);
                }
            }
        }
}

#endif

extern "C" __global__ void __launch_bounds__(128 * GROUPS, RESIDENTS)
conv_patch(const IN_PLACE Map in, const IN_PLACE Patches patches, const IN_PLACE Window window,
           const IN_PLACE Output whole) {
    let_next_start();
    const int group = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0), warp = threadIdx.x % 128 / 32;
    uint4 *filters = (uint4*)dynamic_shared, *planes = filters + FILTER_PIECES + group * GROUP_PIECES;
    copy_all<FILTER_PIECES, 128 * GROUPS, uint4>([&](unsigned index) {
        const int piece = index / (2 * COLUMNS) * 2 + index % 2, filter = index / 2 % COLUMNS;
        const Element* source = patches.filters + min(filter, patches.filter_count - 1) * patches.pitch + 8 * piece;
        return Copy<uint4>{filters + piece * COLUMNS + filter, source, true};
    });
    const int first_patch = group * gridDim.x + blockIdx.x, patch_step = GROUPS * gridDim.x;
    wait_for_previous();
    if (first_patch < patches.count) fetch(in, patches, window, Patch(patches, first_patch), planes);
    wait_for_copies<0>();
    publish_to_wgmma();
    __syncthreads();

    for (int index = first_patch; index < patches.count; index += patch_step) {
        const Patch patch(patches, index);
        auto fetch_next = [&] {
            if (index + patch_step < patches.count)
                fetch(in, patches, window, Patch(patches, index + patch_step), planes);
        };
        wait_for_copies<0>();
        if (FIRST_SIZE) {
            sync_threads<128>(1 + group);
            if (compute_halo(patches, patch.halo_top(window), patch.halo_left(window), planes))
                whole.overflow[patch.image] = 1;
        }
        publish_to_wgmma();
        sync_threads<128>(1 + group);

        const Output out = whole.up_to(patch.image);
        Accumulator tile = Accumulator::in_patch(out, patch.image, patch.top + 2 * warp, patch.left, 8);
        tile.fetch_residual(out);
        multiply(tile, planes, filters, [&] { if (FIRST_SIZE) fetch_next(); });
        if (!FIRST_SIZE) sync_threads<128>(1 + group), fetch_next();
        tile.finish(out);
    }
}
