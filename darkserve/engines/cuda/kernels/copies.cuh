// Many small copies from global to shared memory, shared among threads.
#pragma once
#include "common.cuh"

template <class Bytes> struct Copy {
    Bytes* target;
    const void* source;
    bool real;  // or zeros
};

// THREADS threads make the copies `describe(0)` to `describe(COUNT - 1)`. Before Ampere they go through registers,
// several at a time, and are done on return.
template <int COUNT, int THREADS, class Bytes, class Describe> DEVICE void copy_all(Describe describe) {
#if ARCH >= 80
    ROLLED for (unsigned index = threadIdx.x % THREADS; index < COUNT; index += THREADS) {
        const Copy<Bytes> copy = describe(index);
        copy_async<sizeof(Bytes)>(shared_address(copy.target), copy.source, copy.real);
    }
    commit_copies();
#else
    constexpr int TURNS = (COUNT + THREADS - 1) / THREADS, ROUNDS = (TURNS + 7) / 8;
    constexpr int RUN = (TURNS + ROUNDS - 1) / ROUNDS;
    ROLLED for (unsigned first = threadIdx.x % THREADS; first < COUNT; first += RUN * THREADS) {
        Bytes staged[RUN];
        UNROLL for (int k = 0; k < RUN; k++) {
            const Copy<Bytes> copy = describe(first + k * THREADS);
            staged[k] = load_or_zeros<Bytes>(copy.source, copy.real && first + k * THREADS < COUNT);
        }
        UNROLL for (int k = 0; k < RUN; k++)
            if (first + k * THREADS < COUNT) *describe(first + k * THREADS).target = staged[k];
    }
#endif
}
