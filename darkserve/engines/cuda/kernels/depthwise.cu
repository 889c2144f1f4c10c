// A depthwise convolution. A thread makes eight channels of RUN neighbouring pixels, so each load serves several taps.
//
// Constants: SIZE_Y, SIZE_X, STRIDE_X, DILATION, RUN, RESIDUAL, INT8_OUTPUT;
// functions: activation, residual_activation.
#include "int8.cuh"

constexpr int SPAN = (RUN - 1) * STRIDE_X + (SIZE_X - 1) * DILATION + 1;

extern "C" __global__ void __launch_bounds__(128)
depthwise(const Map in, const Map out, const Element* weights, const float* bias, const Window window,
          const Divisor runs, int* overflow, float inverse_scale, const Map residual) {
    let_next_start();
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    const int image = blockIdx.y, channel = 8 * in.vectors.split(index), x = RUN * runs.split(index), y = index;
    float sums[RUN][8];
    UNROLL for (int n = 0; n < 8; n++) UNROLL for (int r = 0; r < RUN; r++)
        sums[r][n] = __ldg(bias + channel + n);
    wait_for_previous();
    if (y >= out.height.value) return;

    UNROLL for (int u = 0; u < SIZE_Y; u++) {
        const int line = y * window.stride_y - window.before_y + u * DILATION, left = x * STRIDE_X - window.before_x;
        Vector pixels[SPAN];
        UNROLL for (int k = 0; k < SPAN; k++)
            pixels[k] = in.holds(line, left + k) ? load_vector(in.at(image, line, left + k) + channel) : Vector{};
        UNROLL for (int v = 0; v < SIZE_X; v++) {
            const Vector tap = load_vector(weights + (u * SIZE_X + v) * in.padded_channels.value + channel);
            UNROLL for (int r = 0; r < RUN; r++) UNROLL for (int n = 0; n < 8; n++)
                sums[r][n] = fmaf(pixels[r * STRIDE_X + v * DILATION][n], tap[n], sums[r][n]);
        }
    }
    Narrower narrow;
    UNROLL for (int r = 0; r < RUN; r++) {
        UNROLL for (int n = 0; n < 8; n++) sums[r][n] = activation(sums[r][n]);
        if (x + r >= out.width.value) continue;
        if (RESIDUAL) {
            const Vector other = load_vector(residual.at(image, y, x + r) + channel);
            UNROLL for (int n = 0; n < 8; n++) sums[r][n] = residual_activation(sums[r][n] + other[n]);
        }
        Results(sums[r], inverse_scale, narrow).store(out.at(image, y, x + r) + channel / Results::PER_ELEMENT);
    }
    if (narrow.overflowed()) overflow[image] = 1;
}
