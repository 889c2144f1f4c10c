// A chain of thin convolutions in one fp16 kernel, on mma.sync; `Chain` in graph/chains.py is the specification.
//
// Blocks are persistent, and hold all the filters in shared memory. A block takes a tile of the map through every link
// of the chain. Each segment lies in shared memory with the halo that the later links need, as planes of eight
// channels. Any sixteen pixels of two planes are an operand for ldmatrix, so a tap or a route is only another address.
//
// convolutions/chain.py lays out shared memory and the warps' work, in tables of the structures below.
//
// Constants: TILE_HEIGHT, TILE_WIDTH, WARPS, RESIDENTS, LAST_READER (the last link that reads an input); and the tables
// INPUTS, UPSAMPLES, OUTPUTS, LINKS, SOURCES, STAGES; functions, by link: activation, residual_activation.
#include "copies.cuh"

// Some planes of one segment. Offsets are bytes of shared memory.
struct Planes {
    int offset, step, count, halo;

    constexpr int width() const { return TILE_WIDTH + 2 * halo; }
    constexpr int pixels() const { return width() * (TILE_HEIGHT + 2 * halo); }
};

// A dense link's filters are rows of `pitch` pieces, of eight channels of a tap each. A depthwise link's are a row of
// pieces for each tap.
struct Link {
    int size, depthwise, source_planes, planes, pitch, filters, bias;

    constexpr int pieces() const { return size * size * source_planes; }
    constexpr int steps() const { return (pieces() + 1) / 2; }
};

// The part of a link that makes some planes of one segment. A warp takes `row_tiles` of 16 pixels by `columns` planes.
struct Stage {
    int link, first_plane, first_source, row_tiles, columns, first_warp;
    Planes target, residual;
};

constexpr Planes inputs[] = INPUTS, outputs[] = OUTPUTS, sources[] = SOURCES;
constexpr int upsamples[] = UPSAMPLES;
constexpr Link links[] = LINKS;
constexpr Stage stages[] = STAGES;
constexpr int INPUT_COUNT = sizeof(inputs) / sizeof(Planes), OUTPUT_COUNT = sizeof(outputs) / sizeof(Planes);
constexpr int LINK_COUNT = sizeof(links) / sizeof(Link), STAGE_COUNT = sizeof(stages) / sizeof(Stage);
constexpr int THREADS = 32 * WARPS;

// Mirrors `LinkWeights` in arguments.py.
struct LinkWeights {
    const Element* filters;
    const float* bias;
    int pitch;
};

// Mirrors `chain_type` in arguments.py.
struct Chain {
    Map inputs[INPUT_COUNT], outputs[OUTPUT_COUNT];
    LinkWeights weights[LINK_COUNT];
    int* overflow;
    int tiles, backwards;
    Divisor across, down;
};

struct Tile {
    int image, top, left;
    DEVICE Tile(const Chain& chain, int index) : image(chain.backwards ? chain.tiles - 1 - index : index) {
        left = TILE_WIDTH * chain.across.split(image);
        top = TILE_HEIGHT * chain.down.split(image);
    }
};

template <int N> struct Index {
    static constexpr int value = N;
};

// An unrolled loop whose index is a constant expression: `visit(Index<k>())` for each k from FIRST up to STOP.
template <int FIRST, int STOP, class Visit> DEVICE void repeat(Visit visit) {
    if constexpr (STOP - FIRST == 1) {
        visit(Index<FIRST>());
    } else if constexpr (STOP > FIRST) {
        repeat<FIRST, (FIRST + STOP) / 2>(visit);
        repeat<(FIRST + STOP) / 2, STOP>(visit);
    }
}

template <class Type> DEVICE Type& in_shared(unsigned offset) { return *(Type*)(dynamic_shared + offset); }

template <int NUMBER> DEVICE void fetch_weights(const LinkWeights& weights) {
    constexpr Link link = links[NUMBER];
    uint4* filters = &in_shared<uint4>(link.filters);
    if constexpr (link.depthwise) {
        copy_all<link.pieces(), THREADS, uint4>([&](unsigned index) {
            return Copy<uint4>{filters + index, weights.filters + 8 * index, true};
        });
    } else {
        constexpr int PIECES = 2 * link.steps(), PITCH = link.pitch;
        copy_all<8 * link.planes * PIECES, THREADS, uint4>([&](unsigned index) {
            const unsigned piece = index % PIECES, filter = index / PIECES;
            const Element* source = weights.filters + filter_row(filter) * weights.pitch + 8 * piece;
            return Copy<uint4>{filters + filter * PITCH + piece, source, true};
        });
    }
    uint4* bias = &in_shared<uint4>(link.bias);
    copy_all<2 * link.planes, THREADS, uint4>([&](unsigned index) {
        return Copy<uint4>{bias + index, weights.bias + 4 * index, true};
    });
}

template <int NUMBER> DEVICE void fetch_input(const Chain& chain, const Tile& tile) {
    constexpr Planes to = inputs[NUMBER];
    constexpr unsigned COUNT = to.count, WIDTH = to.width(), OFFSET = to.offset, STEP = to.step;
    constexpr unsigned UPSAMPLE = upsamples[NUMBER];
    const int top = tile.top - to.halo, left = tile.left - to.halo;
    copy_all<to.pixels() * COUNT, THREADS, uint4>([&](unsigned index) {
        const unsigned plane = index % COUNT, pixel = index / COUNT, y = top + pixel / WIDTH, x = left + pixel % WIDTH;
        const bool real = chain.outputs[0].holds(y, x);
        const Element* source = chain.inputs[NUMBER].at(tile.image, real ? y / UPSAMPLE : 0, real ? x / UPSAMPLE : 0);
        return Copy<uint4>{&in_shared<uint4>(OFFSET + plane * STEP + 16 * pixel), source + 8 * plane, real};
    });
}

DEVICE void fetch_inputs(const Chain& chain, int index) {
    const Tile tile(chain, index);
    repeat<0, INPUT_COUNT>([&](auto k) { fetch_input<k.value>(chain, tile); });
}

template <int NUMBER> DEVICE void store_output(const Map& out, const Tile& tile) {
    constexpr Planes from = outputs[NUMBER];
    constexpr unsigned PIECES = TILE_HEIGHT * TILE_WIDTH * from.count, WIDTH = from.width();
    _Pragma("unroll 4") for (unsigned first = 0; first < PIECES; first += THREADS) {
        const unsigned index = first + threadIdx.x, plane = index % from.count, pixel = index / from.count;
        const unsigned y = pixel / TILE_WIDTH, x = pixel % TILE_WIDTH;
        if (index < PIECES && out.holds(tile.top + y, tile.left + x))
            ((uint4*)out.at(tile.image, tile.top + y, tile.left + x))[plane] =
                in_shared<uint4>(from.offset + plane * from.step + 16 * ((y + from.halo) * WIDTH + x + from.halo));
    }
}

// Where one tap of one plane lies, for the first pixel that a stage makes.
struct Place {
    int offset, width;
};

constexpr Place place_of(Stage stage, int tap, int plane) {
    int source = stage.first_source;
    while (plane >= sources[source].count) plane -= sources[source++].count;
    const Planes planes = sources[source];
    const int size = links[stage.link].size, margin = planes.halo - stage.target.halo - size / 2;
    const int pixel = (margin + tap / size) * planes.width() + margin + tap % size;
    return {planes.offset + plane * planes.step + 16 * pixel, planes.width()};
}

// A warp's share of a stage.
template <int NUMBER> struct Work {
    static constexpr Stage stage = stages[NUMBER];
    static constexpr Link link = links[stage.link];
    static constexpr int ROW_TILES = stage.row_tiles, COLUMNS = stage.columns;
    static constexpr unsigned WIDTH = stage.target.width(), PIXELS = stage.target.pixels();
    static constexpr unsigned ROW_GROUPS = (PIXELS + 16 * ROW_TILES - 1) / (16 * ROW_TILES);
    static constexpr unsigned COUNT = ROW_GROUPS * (stage.target.count / COLUMNS);

    const unsigned lane = threadIdx.x % 32, first_pixel, plane;  // the first of the target's
    unsigned y[ROW_TILES], x[ROW_TILES];                         // of the pixel that the lane names to ldmatrix
    float sums[ROW_TILES][COLUMNS][4];

    DEVICE Work(unsigned index)
        : first_pixel(index % ROW_GROUPS * 16 * ROW_TILES), plane(index / ROW_GROUPS * COLUMNS) {
        UNROLL for (int r = 0; r < ROW_TILES; r++) {
            const unsigned pixel = min(first_pixel + 16 * r + lane % 16, PIXELS - 1);
            y[r] = pixel / WIDTH;
            x[r] = pixel % WIDTH;
        }
        UNROLL for (int j = 0; j < COLUMNS; j++) {
            const float2 bias = in_shared<float2>(link.bias + 32 * (stage.first_plane + plane + j) + 8 * (lane % 4));
            UNROLL for (int r = 0; r < ROW_TILES; r++) UNROLL for (int k = 0; k < 4; k++)
                sums[r][j][k] = k % 2 ? bias.y : bias.x;
        }
    }

    // A row tile of two places, `lines` further down and `shift` bytes on.
    DEVICE uint4 load_pixels(int r, Place near, Place far, unsigned lines, unsigned shift) const {
        const unsigned width = lane < 16 ? near.width : far.width;
        const unsigned own = 16 * ((y[r] + lines) * width + x[r]) + lane / 16 * (far.offset - near.offset);
        return load_matrices(shared_address(dynamic_shared) + own + shift + near.offset);
    }

    DEVICE void multiply_dense() {
        // A long filter takes a turn for each line of taps, which saves compiling and fetching instructions.
        constexpr int DEPTH = link.source_planes, TURNS = DEPTH % 2 == 0 && DEPTH > 2 ? link.size : 1;
        constexpr int STEPS = link.steps() / TURNS;
        const unsigned row = 8 * (stage.first_plane + plane) + lane % 8;
        unsigned filters = shared_address(dynamic_shared) + link.filters + 16 * (row * link.pitch + lane / 8 % 2);
        ROLLED for (int turn = 0; turn < TURNS; turn++, filters += 32 * STEPS) repeat<0, STEPS>([&](auto step) {
            // Past the last piece the filters are zero, so any finite pixel will do.
            constexpr int first = 2 * step.value, second = first + (first + 1 < link.pieces());
            constexpr Place near = place_of(stage, first / DEPTH, first % DEPTH);
            constexpr Place far = place_of(stage, second / DEPTH, second % DEPTH);
            uint4 a[ROW_TILES];
            UNROLL for (int r = 0; r < ROW_TILES; r++) a[r] = load_pixels(r, near, far, turn, 0);
            UNROLL for (int j = 0; j < COLUMNS; j += 2) {
                const bool both = j + 1 < COLUMNS;
                const uint4 b = load_matrices(filters + 128 * link.pitch * (j + both * (lane / 16)) + 16 * first);
                UNROLL for (int r = 0; r < ROW_TILES; r++) {
                    mma(sums[r][j], a[r], b.x, b.y);
                    if (both) mma(sums[r][j + both], a[r], b.z, b.w);
                }
            }
        });
    }

    // Two taps at a time, as a product with two diagonal matrices. The stage has one source.
    DEVICE void multiply_depthwise() {
        constexpr int TAPS = link.size * link.size, STEP = sources[stage.first_source].step;
        const unsigned g = lane / 4, q = lane % 4, diagonal = g / 2 != q ? 0 : g % 2 ? 0xffff0000 : 0xffff;
        const unsigned taps = link.filters + 16 * (stage.first_plane + plane) + 4 * q;
        repeat<0, (TAPS + 1) / 2>([&](auto step) {
            constexpr int first = 2 * step.value, second = first + (first + 1 < TAPS);
            constexpr Place near = place_of(stage, first, 0), far = place_of(stage, second, 0);
            UNROLL for (int j = 0; j < COLUMNS; j++) {
                const unsigned b0 = in_shared<unsigned>(taps + 16 * (first * link.planes + j)) & diagonal;
                const unsigned b1 = in_shared<unsigned>(taps + 16 * (second * link.planes + j)) & diagonal;
                UNROLL for (int r = 0; r < ROW_TILES; r++)
                    mma(sums[r][j], load_pixels(r, near, far, 0, (plane + j) * STEP), b0, second > first ? b1 : 0);
            }
        });
    }

    DEVICE void finish(const Map& map, const Tile& tile, Narrower& narrow) {
        constexpr Planes target = stage.target, residual = stage.residual;
        constexpr int MARGIN = residual.halo - target.halo, RESIDUAL_WIDTH = residual.width();
        UNROLL for (int r = 0; r < ROW_TILES; r++) UNROLL for (int lower = 0; lower < 2; lower++) {
            const unsigned pixel = first_pixel + 16 * r + 8 * lower + lane / 4, real = min(pixel, PIXELS - 1);
            const unsigned y = real / WIDTH, x = real % WIDTH;
            unsigned words[COLUMNS];
            UNROLL for (int j = 0; j < COLUMNS; j++) {
                float first = activation<stage.link>(sums[r][j][2 * lower]);
                float second = activation<stage.link>(sums[r][j][2 * lower + 1]);
                if (residual.count) {
                    const unsigned start = residual.offset + (plane + j) * residual.step;
                    const unsigned place = 16 * ((y + MARGIN) * RESIDUAL_WIDTH + x + MARGIN) + 4 * (lane % 4);
                    const float2 other = from_pair(in_shared<unsigned>(start + place));
                    first = residual_activation<stage.link>(first + other.x);
                    second = residual_activation<stage.link>(second + other.y);
                }
                words[j] = narrow.pair(first, second);
            }
            // Whatever has a halo is padded with zeros outside the map.
            const bool inside = !target.halo || map.holds(tile.top - target.halo + y, tile.left - target.halo + x);
            if (PIXELS % (16 * ROW_TILES) == 0 || pixel < PIXELS) UNROLL for (int j = 0; j < COLUMNS; j++)
                in_shared<unsigned>(target.offset + (plane + j) * target.step + 16 * pixel + 4 * (lane % 4)) =
                    inside ? words[j] : 0;
        }
    }
};

template <int NUMBER> DEVICE void run_stage(const Map& map, const Tile& tile, Narrower& narrow) {
    constexpr int SKIPPED = WARPS - stages[NUMBER].first_warp;
    ROLLED for (unsigned index = (threadIdx.x / 32 + SKIPPED) % WARPS; index < Work<NUMBER>::COUNT; index += WARPS) {
        Work<NUMBER> work(index);
        if constexpr (Work<NUMBER>::link.depthwise) work.multiply_depthwise();
        else work.multiply_dense();
        work.finish(map, tile, narrow);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENTS) conv_chain(const IN_PLACE Chain chain) {
    let_next_start();
    repeat<0, LINK_COUNT>([&](auto k) { fetch_weights<k.value>(chain.weights[k.value]); });
    wait_for_previous();
    fetch_inputs(chain, blockIdx.x);
    ROLLED for (int index = blockIdx.x; index < chain.tiles; index += gridDim.x) {
        const Tile tile(chain, index);
        Narrower narrow;
        wait_for_copies<0>();
        __syncthreads();
        repeat<0, STAGE_COUNT>([&](auto k) {
            run_stage<k.value>(chain.outputs[0], tile, narrow);
            constexpr int link = stages[k.value].link;
            if constexpr (k.value + 1 == STAGE_COUNT || stages[(k.value + 1) % STAGE_COUNT].link != link) {
                __syncthreads();
                if (link == LAST_READER && index + gridDim.x < chain.tiles) fetch_inputs(chain, index + gridDim.x);
            }
        });
        repeat<0, OUTPUT_COUNT>([&](auto k) { store_output<k.value>(chain.outputs[k.value], tile); });
        if (narrow.overflowed()) chain.overflow[tile.image] = 1;
    }
}
