#include "pointwise.cuh"

template <class Visit> DEVICE void for_each_tap(const Map& in, const Window& window, Cell at, Visit visit) {
    const int top = at.y * window.stride_y - window.before_y, left = at.x * window.stride_x - window.before_x;
    for (int y = max(top, 0); y < min(top + window.size_y, in.height.value); y++)
        for (int x = max(left, 0); x < min(left + window.size_x, in.width.value); x++)
            visit(load_vector(in.at(at.image, y, x) + at.channel));
}

// The maxima take int8 too, with INT8.
extern "C" __global__ void max_pool(const Map in, const Map out, int* overflow, const Window window) {
#if INT8
    Cell at;
    if (!find_cell(out, out.vectors, 8, at)) return;
    Vector best = {{0x80808080, 0x80808080, 0x80808080, 0x80808080}};
    for_each_tap(in, window, at, [&](const Vector& tap) {
        UNROLL for (int w = 0; w < 4; w++) best.words[w] = word_max(best.words[w], tap.words[w]);
    });
    store_vector(out.at(at.image, at.y, at.x) + at.channel, best);
#else
    for_each_vector(out, overflow, [&](Cell at, float (&values)[8]) {
        UNROLL for (int n = 0; n < 8; n++) values[n] = -INFINITE;
        for_each_tap(in, window, at, [&](const Vector& tap) {
            UNROLL for (int n = 0; n < 8; n++) values[n] = max_keeping_nan(values[n], tap[n]);
        });
    });
#endif
}

// The common 2x2 of stride 2, with its four loads in flight together. At an odd edge a cell counts twice.
extern "C" __global__ void halving_pool(const Map in, const Map out, int* overflow) {
    Cell at;
    if (!find_cell(out, out.vectors, 8, at)) return;
    Vector taps[4];
    UNROLL for (int k = 0; k < 4; k++) {
        const int y = min(2 * at.y + k / 2, in.height.value - 1), x = min(2 * at.x + k % 2, in.width.value - 1);
        taps[k] = load_vector(in.at(at.image, y, x) + at.channel);
    }
    UNROLL for (int k = 1; k < 4; k++) UNROLL for (int w = 0; w < sizeof(Vector) / 4; w++)
        taps[0].words[w] = word_max(taps[0].words[w], taps[k].words[w]);
    store_vector(out.at(at.image, at.y, at.x) + at.channel, taps[0]);
}

extern "C" __global__ void mean_pool(const Map in, const Map out, int* overflow, const Window window) {
    for_each_vector(out, overflow, [&](Cell at, float (&values)[8]) {
        int count = 0;
        for_each_tap(in, window, at, [&](const Vector& tap) {
            UNROLL for (int n = 0; n < 8; n++) values[n] += tap[n];
            count++;
        });
        UNROLL for (int n = 0; n < 8; n++) values[n] /= count;
    });
}

// The 2x2 mean of stride 1 with no padding, which YOLOv9 takes before each strided convolution. A thread makes
// SMOOTHED_LINES lines, so that it loads most pixels once and has them all in flight together.
constexpr int SMOOTHED_LINES = 4;  // as in layers.py

extern "C" __global__ void smoothing_pool(const Map in, const Map out) {
    Cell at;
    find_cell(out, out.vectors, 8, at);
    const int top = SMOOTHED_LINES * at.y;
    if (top >= out.height.value) return;
    Vector taps[SMOOTHED_LINES + 1][2];
    UNROLL for (int y = 0; y <= SMOOTHED_LINES; y++) UNROLL for (int x = 0; x < 2; x++)
        taps[y][x] = load_vector(in.at(at.image, min(top + y, in.height.value - 1), at.x + x) + at.channel);
    UNROLL for (int y = 0; y < SMOOTHED_LINES; y++) {
        float means[8];
        UNROLL for (int n = 0; n < 8; n++)
            means[n] = (taps[y][0][n] + taps[y][1][n] + (taps[y + 1][0][n] + taps[y + 1][1][n])) / 4;
        if (top + y < out.height.value)  // a mean cannot overflow
            store_vector(out.at(at.image, top + y, at.x) + at.channel, Narrower()(means));
    }
}

// The mean of a whole map: a block of 256 threads for each vector of each image.
extern "C" __global__ void global_mean(const Map in, const Map out) {
    __shared__ float partial[8][8];
    let_next_start();
    wait_for_previous();
    float sums[8] = {};
    for (int pixel = threadIdx.x; pixel < in.pixels(); pixel += blockDim.x) {
        const Vector tap = load_vector(in.pixel(blockIdx.y * in.pixels() + pixel) + 8 * blockIdx.x);
        UNROLL for (int n = 0; n < 8; n++) sums[n] += tap[n];
    }
    UNROLL for (int n = 0; n < 8; n++) {
        const float sum = warp_sum(sums[n]);
        if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32][n] = sum;
    }
    __syncthreads();
    if (threadIdx.x >= 8) return;
    float sum = 0;
    UNROLL for (int warp = 0; warp < 8; warp++) sum += partial[warp][threadIdx.x];
    out.pixel(blockIdx.y)[8 * blockIdx.x + threadIdx.x] = Narrower()(sum / in.pixels());  // a mean cannot overflow
}

// Mirrors `Pyramid` in arguments.py.
struct Pyramid {
    Map outputs[3];
    int reaches[3];  // how much further each level looks than the one before
    int levels;
    Divisor pieces;  // of 16 bytes, that a block takes from each pixel
};

// Spatial pyramid pooling in one pass. A block holds a few channels of a whole map in shared memory. Each level pools
// the level before, along the lines and then down the columns.
extern "C" __global__ void pool_pyramid(const Map in, const Pyramid pyramid) {
    let_next_start();
    const int pieces = pyramid.pieces.value, count = in.pixels() * pieces, width = in.width.value;
    uint4 *map = (uint4*)dynamic_shared, *lines = map + count;
    auto place = [&](const Map& of, int index) {
        const int piece = pyramid.pieces.split(index);
        return (uint4*)of.pixel(blockIdx.y * in.pixels() + index) + blockIdx.x * pieces + piece;
    };
    auto greatest = [](const uint4* centre, int step, int position, int length, int reach) {
        uint4 best = *centre;
        // Four loads are in flight together. Past the map's edge or the reach, a cell counts twice.
        ROLLED for (int near = 1; near <= reach; near += 2) UNROLL for (int k = 0; k < 4; k++) {
            const int distance = min(near + k / 2, reach);
            const int to = k % 2 ? min(position + distance, length - 1) : max(position - distance, 0);
            const uint4 tap = centre[(to - position) * step];
            best = make_uint4(word_max(best.x, tap.x), word_max(best.y, tap.y), word_max(best.z, tap.z),
                              word_max(best.w, tap.w));
        }
        return best;
    };
    wait_for_previous();
    for (int index = threadIdx.x; index < count; index += blockDim.x) map[index] = *place(in, index);
    UNROLL for (int level = 0; level < 3; level++) {
        if (level == pyramid.levels) break;
        const int reach = pyramid.reaches[level];
        __syncthreads();
        for (int index = threadIdx.x; index < count; index += blockDim.x) {
            int pixel = pyramid.pieces.divide(index);
            lines[index] = greatest(map + index, pieces, in.width.split(pixel), width, reach);
        }
        __syncthreads();
        for (int index = threadIdx.x; index < count; index += blockDim.x) {
            const int y = in.width.divide(pyramid.pieces.divide(index));
            *place(pyramid.outputs[level], index) = map[index] =
                greatest(lines + index, width * pieces, y, in.height.value, reach);
        }
    }
}
