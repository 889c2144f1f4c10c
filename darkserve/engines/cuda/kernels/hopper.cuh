// Hopper's instructions: transaction barriers, the tensor memory accelerator (TMA), clusters and wgmma.
// Shared memory is named by its 32-bit address throughout.
#pragma once
#include "ptx.cuh"

struct __align__(64) TensorMap {
    unsigned long long opaque[16];
};

// True in one lane of the warp. Unlike a test of the lane's number, it lets the compiler use uniform registers.
DEVICE bool elect_one() {
    int elected;
    asm volatile("{.reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.b32 %0, 1, 0, chosen;}" : "=r"(elected));
    return elected;
}

DEVICE void barrier_init(unsigned barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void barrier_arrive(unsigned barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_arrive_expecting(unsigned barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Returns once the phase of this parity is over. On a new barrier, parity 1 counts as over.
DEVICE void barrier_wait(unsigned barrier, int parity) {
    asm volatile("{.reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again;}"
                 ::"r"(barrier), "r"(parity) : "memory");
}

// Comes between this thread's plain writes to shared memory and the barrier before wgmma reads them.
DEVICE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place in another block of the cluster.
DEVICE unsigned in_block(unsigned address, int rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

DEVICE FourSums load_remote(unsigned address) {
    FourSums v;
    asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : SUM_OUT(v.x), SUM_OUT(v.y), SUM_OUT(v.z), SUM_OUT(v.w) : "r"(address) : "memory");
    return v;
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

DEVICE void prefetch_to_l2(const void* start, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes) : "memory");
}

DEVICE void load_box(unsigned target, const TensorMap& map, unsigned barrier, int column, int row) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4}], [%2];"
                 ::"r"(target), "l"(&map), "r"(barrier), "r"(column), "r"(row) : "memory");
}

// One tap (dx, dy) of a run of windows, the first of which has its corner at (x, y).
// The run wraps over lines and images.
DEVICE void load_windows(unsigned target, const TensorMap& map, unsigned barrier, int channel, int x, int y, int image,
                         unsigned short dx, unsigned short dy) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
                 ::"r"(target), "l"(&map), "r"(barrier), "r"(channel), "r"(x), "r"(y), "r"(image), "h"(dx), "h"(dy)
                 : "memory");
}

template <int COUNT> DEVICE void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the sums across the asynchronous products that write them.
template <int TILES, int COUNT> DEVICE void pin(Sum (&sums)[TILES][COUNT]) {
    UNROLL for (int tile = 0; tile < TILES; tile++) UNROLL for (int k = 0; k < COUNT; k++)
        asm volatile("" : SUM_IN_OUT(sums[tile][k])::"memory");
}

#define SUMS_4(k) SUM_IN_OUT(sums[k]), SUM_IN_OUT(sums[k + 1]), SUM_IN_OUT(sums[k + 2]), SUM_IN_OUT(sums[k + 3])
#define SUMS_16(k) SUMS_4(k), SUMS_4(k + 4), SUMS_4(k + 8), SUMS_4(k + 12)
#define SUMS_32(k) SUMS_16(k), SUMS_16(k + 16)
#define SUMS_64(k) SUMS_32(k), SUMS_32(k + 32)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_48 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64 NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128 NAMES_64 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#if BF16X3

// sums (64 x N, over the warpgroup) = a (64 x 16, in registers) * b (16 x N, by descriptor), plus sums if ADD.
#define WGMMA(N, NAMES, OPERANDS, ...)                                                                         \
    template <bool ADD> DEVICE void wgmma(float (&sums)[N / 2], uint4 a, unsigned long long b) {               \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" NAMES "}, " OPERANDS         \
                     ", 1, 1, 0;" : __VA_ARGS__ : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"((int)ADD)); \
    }
WGMMA(32, NAMES_16, "{%16, %17, %18, %19}, %20, %21", SUMS_16(0))
WGMMA(64, NAMES_32, "{%32, %33, %34, %35}, %36, %37", SUMS_32(0))
WGMMA(128, NAMES_64, "{%64, %65, %66, %67}, %68, %69", SUMS_64(0))

#else

#if INT8
#define WGMMA_TYPES "k32.s32.s8.s8"
#define WGMMA_FLAGS ", 1;"
#else
#define WGMMA_TYPES "k16.f32.f16.f16"
#define WGMMA_FLAGS ", 1, 1, 1, 0, 0;"
#endif

// sums (64 x N, over the warpgroup) += a (64 x 32 bytes) * b (32 bytes x N), both given by descriptors.
#define WGMMA(N, NAMES, DESCRIPTORS, ...)                                                                      \
    DEVICE void wgmma(Sum (&sums)[N / 2], unsigned long long a, unsigned long long b) {                        \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N WGMMA_TYPES " {" NAMES "}, " DESCRIPTORS           \
                     WGMMA_FLAGS : __VA_ARGS__ : "l"(a), "l"(b));                                              \
    }
WGMMA(32, NAMES_16, "%16, %17", SUMS_16(0))
WGMMA(64, NAMES_32, "%32, %33", SUMS_32(0))
WGMMA(96, NAMES_48, "%48, %49", SUMS_32(0), SUMS_16(32))
WGMMA(128, NAMES_64, "%64, %65", SUMS_64(0))
WGMMA(256, NAMES_128, "%128, %129", SUMS_64(0), SUMS_64(64))

#endif
