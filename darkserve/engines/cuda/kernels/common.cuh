// Elements, vectors of eight channels, maps, and the activations' helpers. HALF chooses the storage type.
#pragma once
#include "ptx.cuh"

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define INFINITE __int_as_float(0x7f800000)

constexpr unsigned ALL_LANES = 0xffffffff;

// Division by a number that is known only at launch, as a multiplication. Dividends are under 2^31.
struct Divisor {
    int value;
    unsigned multiplier, shift;
    DEVICE int divide(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }
    // Returns the remainder and leaves the quotient in n.
    DEVICE int split(int& n) const {
        const int quotient = divide(n), remainder = n - quotient * value;
        n = quotient;
        return remainder;
    }
};

DEVICE float clamp(float x, float low, float high) { return -max_keeping_nan(-max_keeping_nan(x, low), -high); }
DEVICE float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }
DEVICE float logistic(float x) { return fast_reciprocal(1 + fast_exp(-x)); }

// x q / (q + 2) with q = e^x (e^x + 2), written so that an infinite e^x gives x.
DEVICE float mish(float x) {
    const float e = fast_exp(x);
    return x * fmaf(fast_reciprocal(fmaf(e, e + 2, 2)), -2, 1);
}

#if HALF
typedef unsigned short Element;
DEVICE float widen(Element value) { return from_pair(value).x; }
// One special-function instruction and not two; its error is below fp16's rounding of x.
DEVICE float swish(float x) { return fmaf(x / 2, fast_tanh(x / 2), x / 2); }
#else
typedef float Element;
DEVICE float widen(Element value) { return value; }
DEVICE float swish(float x) { return x * logistic(x); }
#endif

constexpr int PER_16_BYTES = 16 / sizeof(Element);

// Eight channels of one pixel, as they are stored.
struct __align__(16) Vector {
    unsigned words[2 * sizeof(Element)];

    DEVICE float operator[](int n) const {
#if HALF
        const float2 pair = from_pair(words[n / 2]);
        return n % 2 ? pair.y : pair.x;
#else
        return __uint_as_float(words[n]);
#endif
    }
};

DEVICE Vector load_vector(const Element* source) {
    Vector vector;
    UNROLL for (int k = 0; k < 8 / PER_16_BYTES; k++) ((uint4*)vector.words)[k] = ((const uint4*)source)[k];
    return vector;
}

DEVICE void store_vector(Element* target, const Vector& vector) {
    UNROLL for (int k = 0; k < 8 / PER_16_BYTES; k++) ((uint4*)target)[k] = ((const uint4*)vector.words)[k];
}

DEVICE unsigned word_max(unsigned a, unsigned b) {
#if INT8
    return __vmaxs4(a, b);
#elif HALF
    return pair_max(a, b);
#else
    return __float_as_uint(max_keeping_nan(__uint_as_float(a), __uint_as_float(b)));
#endif
}

// Every value that is stored as fp16 passes through one of these, because a later ReLU or logistic would hide an
// overflow. Anything finite times zero is zero, so the probe stays zero until it meets an infinity or a NaN.
struct Narrower {
    unsigned probe = 0;

    DEVICE Vector operator()(const float (&values)[8]) {
        Vector vector;
#if HALF
        UNROLL for (int k = 0; k < 4; k++) vector.words[k] = pair(values[2 * k], values[2 * k + 1]);
#else
        UNROLL for (int k = 0; k < 8; k++) vector.words[k] = __float_as_uint(values[k]);
#endif
        return vector;
    }

#if HALF
    DEVICE unsigned pair(float first, float second) {
        const unsigned word = to_pair(first, second);
        probe = pair_fma(word, 0, probe);
        return word;
    }
    DEVICE Element operator()(float value) { return pair(value, 0); }
#else
    DEVICE Element operator()(float value) { return value; }
#endif

    DEVICE bool overflowed() const { return probe != 0; }
};

// A value in the arena, channels last. Mirrors `Map` in arguments.py.
struct Map {
    Element* data;
    int stride, channels;
    Divisor padded_channels, vectors, width, height;

    DEVICE Element* pixel(int index) const { return data + (long long)index * stride; }
    DEVICE Element* at(int image, int y, int x) const { return pixel((image * height.value + y) * width.value + x); }
    DEVICE bool holds(int y, int x) const { return (unsigned)y < height.value && (unsigned)x < width.value; }
    DEVICE int pixels() const { return height.value * width.value; }
    // By Darknet's flat index, (c * H + y) * W + x.
    DEVICE Element* flat(int image, int index) const {
        const int x = width.split(index), y = height.split(index);
        return at(image, y, x) + index;
    }
};

// The row at which a dense convolution's filter is stored; see epilogue.cuh.
DEVICE int filter_row(int filter) { return filter & ~30 | filter >> 2 & 6 | filter << 2 & 24; }

// The geometry of a sliding window. Mirrors `Window` in arguments.py.
struct Window {
    int size_y, size_x, stride_y, stride_x, before_y, before_x, dilation;
};

DEVICE float warp_sum(float x) {
    UNROLL for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
    return x;
}

DEVICE float warp_max(float x) {
    UNROLL for (int distance = 16; distance; distance /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
}

// The softmax of the `count` values that `read(k)` gives, found by a whole warp.
struct Softmax {
    float greatest = -INFINITE, total = 0;

    template <class Read> DEVICE Softmax(int count, Read read) {
        for (int k = threadIdx.x % 32; k < count; k += 32) greatest = fmaxf(greatest, read(k));
        greatest = warp_max(greatest);
        for (int k = threadIdx.x % 32; k < count; k += 32) total += expf(read(k) - greatest);
        total = warp_sum(total);
    }

    DEVICE float operator()(float x) const { return expf(x - greatest) / total; }
};
