// From bytes to the network's input by the model's rule; engines/resize.py is the specification.
//
// Constants: CHANNELS; HALF_PIXEL, which rule; YUV, whether the batch holds video frames from the GPU's decoder.
#include "job.cuh"

struct Taps {
    int first, second;
    float share;  // of the second

    DEVICE Taps(int step, int source, int resized, bool paired = false) {
        step = min(max(step, 0), resized - 1);
#if HALF_PIXEL
        const long long position = max((2ll * step + 1) * source - resized, 0ll), unit = 2ll * resized;
        first = position / unit;
        share = first < source - 1 ? (float)(position - first * unit) / unit : 0;
#else
        const float ratio = (float)(source - 1) / max(resized - 1, 1);
        const float position = step == resized - 1 ? source - 1 : __fmul_rn(step, ratio);
        first = min((int)position, source - 1);
        share = position - floorf(position);
#endif
        second = paired ? 2 * step + 1 : min(first + 1, source - 1);
        first = paired ? 2 * step : first;
    }

    DEVICE float mix(float a, float b) const { return (1 - share) * a + share * b; }
};

DEVICE float to_fraction(float level) { return (HALF_PIXEL ? rintf(level) : level) * (1.f / 255); }

// The colour of a video frame: a U and a V byte for each 2x2 pixels. engines/engine.py defines the arithmetic.
// Mirrors `Chroma` in arguments.py.
struct Chroma {
    const unsigned char* data;  // where there is any, the job's `input` is the frame's Y
    int line_step, pixel_step, v_step;
    int left, top;  // of the job's pixels in the frame
    int black, y, red_v, green_u, green_v, blue_u;
};

struct Rgb {
    float channels[3];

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
    auto line = [&](int index, int channel) {
        const unsigned char* start = (const unsigned char*)job.input + (long long)index * job.line_step;
        start += (long long)channel * job.channel_step;
        return columns.mix(__ldg(start + (long long)columns.first * job.pixel_step),
                           __ldg(start + (long long)columns.second * job.pixel_step));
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
            auto along = [&](int k, int c) { return columns.mix(corners[k].channels[c], corners[k + 1].channels[c]); };
            UNROLL for (int c = 0; c < 3; c++) values[c] = to_fraction(lines.mix(along(0, c), along(2, c)));
        } else {
            UNROLL for (int c = first; c < min(first + 8, CHANNELS); c++)
                values[c - first] =
                    covered ? to_fraction(lines.mix(line(lines.first, c), line(lines.second, c))) : padding;
        }
        const Vector vector = Narrower()(values);
        target[first / 4] = ((const Four*)&vector)[0];
        if (out.padded_channels.value > 4) target[first / 4 + 1] = ((const Four*)&vector)[1];
    }
}
