// From bytes to the network's input by the model's rule; engines/resize.py is the specification.
//
// Constants: CHANNELS; RULE; YUV, whether the batch holds video frames from the GPU's decoder.
#include "job.cuh"

#define ALIGN_CORNERS 0  // in the order of `RESIZE_RULES` in pre_post.py
#define HALF_PIXEL 1
#define OPENCV 2

struct Taps {
    int first, second;
    float share;  // of the second

    DEVICE Taps(int step, int source, int resized, bool paired = false) {
        step = min(max(step, 0), resized - 1);
#if RULE != ALIGN_CORNERS
        const float position = (float)((2ll * step + 1) * source - resized) / (float)(2ll * resized);
#else
        const float ratio = (float)(source - 1) / max(resized - 1, 1);
        const float position = step == resized - 1 ? source - 1 : __fmul_rn(step, ratio);
#endif
        const int whole = floorf(position);
        first = paired ? 2 * step : min(max(whole, 0), source - 1);
        second = paired ? 2 * step + 1 : min(whole + 1, source - 1);
        share = position - floorf(position);
    }

    DEVICE float mix(float a, float b) const { return (1 - share) * a + share * b; }
    DEVICE int2 in_2048ths() const { return {__float2int_rn(2048 * (1 - share)), __float2int_rn(2048 * share)}; }
};

// From four levels, by line and then column, to a value from 0 to 1.
DEVICE float blend(const Taps& lines, const Taps& columns, int a, int b, int c, int d) {
#if RULE == OPENCV
    const int2 across = columns.in_2048ths(), down = lines.in_2048ths();
    const int upper = (a * across.x + b * across.y) >> 4, lower = (c * across.x + d * across.y) >> 4;
    return (((upper * down.x >> 16) + (lower * down.y >> 16) + 2) >> 2) * (1.f / 255);
#else
    const float level = lines.mix(columns.mix(a, b), columns.mix(c, d));
    return (RULE == HALF_PIXEL ? rintf(level) : level) * (1.f / 255);
#endif
}

// The colour of a video frame: a U and a V byte for each 2x2 pixels. engines/engine.py defines the arithmetic.
// Mirrors `Chroma` in arguments.py.
struct Chroma {
    const unsigned char* data;  // where there is any, the job's `input` is the frame's Y
    int line_step, pixel_step, v_step;
    int left, top;  // of the job's pixels in the frame
    int black, y, red_v, green_u, green_v, blue_u;
};

struct Rgb {
    int channels[3];

    // One pixel of a video frame.
    DEVICE Rgb(const Job& job, const Chroma& c, int line, int column) {
        const unsigned char* luma = (const unsigned char*)job.input + (long long)line * job.line_step;
        const unsigned char* pair = c.data + (long long)((c.top + line) >> 1) * c.line_step;
        pair += ((c.left + column) >> 1) * c.pixel_step;
        const int y = (__ldg(luma + column * job.pixel_step) - c.black) * c.y >> 13;
        const int u = __ldg(pair) - 128, v = __ldg(pair + c.v_step) - 128;
        const int colours[3] = {v * c.red_v >> 13, (u * c.green_u >> 13) + (v * c.green_v >> 13), u * c.blue_u >> 13};
        UNROLL for (int k = 0; k < 3; k++) channels[k] = min(max(y + colours[k], 0), 255);
    }
};

extern "C" __global__ void resize(const Job* __restrict__ jobs, const Map out, float padding) {
    let_next_start();
    int y = blockIdx.x * blockDim.x + threadIdx.x;
    const int x = out.width.split(y);
    const Job& job = jobs[blockIdx.y];
    if (y >= out.height.value || !job.input) return;
    const int across = x - job.left, down = y - job.top;
    const bool covered =
        job.repeat_edges || ((unsigned)across < job.placed_width && (unsigned)down < job.placed_height);
    const Taps columns(across, job.width, job.placed_width);
    const Taps lines(down, job.height, job.placed_height, job.paired_lines);
    auto level = [&](int line, int column, int channel) {
        const unsigned char* start = (const unsigned char*)job.input + (long long)line * job.line_step;
        return __ldg(start + (long long)channel * job.channel_step + (long long)column * job.pixel_step);
    };
    auto value = [&](int c) {
        return blend(lines, columns, level(lines.first, columns.first, c), level(lines.first, columns.second, c),
                     level(lines.second, columns.first, c), level(lines.second, columns.second, c));
    };
    struct __align__(4 * sizeof(Element)) Four {
        Element channels[4];
    };
    const Chroma& chroma = ((const Chroma*)(jobs + gridDim.y))[blockIdx.y];  // see `Header` in pre_post.py
    Four* target = (Four*)out.at(blockIdx.y, y, x);
    UNROLL for (int first = 0; first < CHANNELS; first += 8) {
        float values[8] = {};
        if (YUV && covered && chroma.data) {
            auto at = [&](int line, int column) { return Rgb(job, chroma, line, column); };
            const Rgb corners[4] = {at(lines.first, columns.first), at(lines.first, columns.second),
                                    at(lines.second, columns.first), at(lines.second, columns.second)};
            UNROLL for (int c = 0; c < 3; c++)
                values[c] = blend(lines, columns, corners[0].channels[c], corners[1].channels[c],
                                  corners[2].channels[c], corners[3].channels[c]);
        } else {
            UNROLL for (int c = first; c < min(first + 8, CHANNELS); c++)
                values[c - first] = covered ? value(c) : padding;
        }
        const Vector vector = Narrower()(values);
        target[first / 4] = ((const Four*)&vector)[0];
        if (out.padded_channels.value > 4) target[first / 4 + 1] = ((const Four*)&vector)[1];
    }
}
