// Decodes a batch of baseline JPEGs to libjpeg-turbo's pixels, to the bit. Each row of the grid takes one file.
//
// jpeg_scan.cuh finds each block. Here a thread decodes one, and then the planes are upsampled and turned into RGB.
// A file with any flaw gets no verdict and no pixels, and is left to the host.
//
// Constants: BLOCK_THREADS, and those of jpeg_file.cuh.
#include "jpeg_scan.cuh"

// Past this, libjpeg-turbo's 16-bit sums may wrap, and its pixels depend on the processor. No picture comes near it.
constexpr int LARGEST_TERM = 1 << 14;

// Where the k-th coefficient of the zigzag lies in its block.
DEVICE int natural_order(int k) {
    const bool second_half = k >= 32;
    int rest = second_half ? 63 - k : k, diagonal = 0;
    while (rest > diagonal) rest -= ++diagonal;
    const int row = diagonal % 2 ? rest : diagonal - rest, place = 8 * row + diagonal - row;
    return second_half ? 63 - place : place;
}

// The inverse DCT of Loeffler, Ligtenberg and Moschytz, with factors in 8192ths, as in libjpeg's accurate method.
template <int STEP, int SHIFT> DEVICE void inverse_dct(int* x) {
    const int rounding = 1 << (SHIFT - 1);
    const int sum = (x[0] + x[4 * STEP]) * 8192 + rounding, difference = (x[0] - x[4 * STEP]) * 8192 + rounding;
    const int major = x[2 * STEP] * 10703 + x[6 * STEP] * 4433, minor = x[2 * STEP] * 4433 - x[6 * STEP] * 10704;
    const int even[4] = {sum + major, difference + minor, difference - minor, sum - major};

    const int a = x[STEP], b = x[3 * STEP], c = x[5 * STEP], d = x[7 * STEP];
    const int all = (a + b + c + d) * 9633, ac = all - (a + c) * 3196, bd = all - (b + d) * 16069;
    const int ad = (a + d) * -7373, bc = (b + c) * -20995;
    const int odd[4] = {a * 12299 + ad + ac, b * 25172 + bc + bd, c * 16819 + bc + ac, d * 2446 + ad + bd};
    UNROLL for (int k = 0; k < 4; k++) {
        x[k * STEP] = (even[k] + odd[k]) >> SHIFT;
        x[(7 - k) * STEP] = (even[k] - odd[k]) >> SHIFT;
    }
}

DEVICE unsigned to_byte(int value) { return min(max(value, 0), 255); }

// Threads go along the rows of each plane, so that their stores join up.
extern "C" __global__ void __launch_bounds__(BLOCK_THREADS) jpeg_blocks(File* files) {
    __shared__ SharedTables<AC_TABLES, 2> tables;
    __shared__ unsigned pairs[32][BLOCK_THREADS];  // each thread's coefficients, in a bank of its own
    __shared__ unsigned short steps[3][64];        // along the zigzag: the quantization step, and 256 times the place
    File& file = files[blockIdx.y];
    const int blocks = file.blocks(), mcus = file.mcus();
    if (!file.length || file.bad_structure || blockIdx.x * BLOCK_THREADS >= blocks) return;
    tables.load(file);
    for (int k = threadIdx.x; k < 3 * 64; k += BLOCK_THREADS)
        steps[k / 64][k % 64] = file.components[k / 64].quantization[k % 64] | natural_order(k % 64) << 8;
    __syncthreads();

    const int first_cb = mcus * file.components[1].first_block, first_cr = mcus * file.components[2].first_block;
    for (int number = blockIdx.x * BLOCK_THREADS + threadIdx.x; number < blocks; number += gridDim.x * BLOCK_THREADS) {
        const int c = (number >= first_cb) + (number >= first_cr);
        const Component& component = file.components[c];
        const int across = component.across, down = component.down, width = file.mcus_across * across;
        const int in_plane = number - mcus * component.first_block, row = in_plane / width, column = in_plane % width;
        const int mcu = row / down * file.mcus_across + column / across;
        const int in_mcu = component.first_block + row % down * across + column % across;
        const Block block = file.index()[mcu * file.mcu_blocks + in_mcu];

        unsigned spread = 0;  // of the terms, each moved up by LARGEST_TERM
        auto store = [&](int k, int value) {
            const int step = steps[c][k], place = step >> 8, term = value * (step & 255);
            spread |= term + LARGEST_TERM;
            ((short*)&pairs[place / 2][threadIdx.x])[place % 2] = term;
        };
        UNROLL for (int k = 0; k < 32; k++) pairs[k][threadIdx.x] = 0;
        store(0, (short)block.dc);
        const unsigned* words = file.words() + block.position / 32;
        unsigned high = __ldg(words), low = __ldg(words + 1), ahead = __ldg(words + 2);
        const int table = AC_TABLES + component.ac_table;
        bool bad = false;
        ROLLED for (int k = 1, offset = block.position % 32; k < 64;) {
            const unsigned window = __funnelshift_l(low, high, offset);
            Symbol symbol = tables.look_up(table * TABLE_ENTRIES, window);
            if (!symbol.packed) symbol = file.search(table, window, 16);
            k += symbol.coefficients();
            if (k > 64) bad = symbol.size() || symbol.coefficients() != Symbol::END_OF_BLOCK;
            else store(k - 1, symbol.value(window));
            offset += symbol.bits();
            if (offset >= 32) {
                offset -= 32;
                high = low;
                low = ahead;
                ahead = __ldg(++words + 2);
            }
        }

        int x[64];
        UNROLL for (int k = 0; k < 64; k++) x[k] = ((const short*)&pairs[k / 2][threadIdx.x])[k % 2];
        UNROLL for (int k = 0; k < 8; k++) inverse_dct<8, 11>(x + k);
        UNROLL for (int k = 0; k < 64; k++) spread |= x[k] + LARGEST_TERM;
        if (bad || spread >= 2 * LARGEST_TERM) file.bad_block = true;
        uint2* target = (uint2*)file.plane(c) + 8 * row * width + column;
        UNROLL for (int y = 0; y < 8; y++) {
            inverse_dct<1, 18>(x + 8 * y);
            unsigned bytes[2] = {};
            UNROLL for (int k = 0; k < 8; k++) bytes[k / 4] |= to_byte(x[8 * y + k] + 128) << 8 * (k % 4);
            target[y * width] = {bytes[0], bytes[1]};
        }
    }
}

// One colour plane, seen at the picture's size through libjpeg's "fancy" upsampling: 3/4 of the nearest sample and
// 1/4 of the next, on each axis that was halved. It rounds up and down in turn.
struct ChromaPlane {
    const unsigned char* samples;
    int pitch, width, height;
    bool half_across, half_down;

    DEVICE ChromaPlane(const File& file, int c) {
        samples = file.plane(c);
        pitch = 8 * file.mcus_across * file.components[c].across;
        half_across = file.components[c].across < file.components[0].across;
        half_down = file.components[c].down < file.components[0].down;
        width = (file.width + half_across) >> half_across;
        height = (file.height + half_down) >> half_down;
    }

    // Eight pixels from (x, y), less 128.
    DEVICE void read(int x, int y, int (&values)[8]) const {
        const bool repeats = half_across && width <= 2;  // libjpeg does not blend so narrow a plane
        const int near_row = y >> half_down, blends_down = half_down && !repeats;
        const int far_row = blends_down ? min(max(near_row + 2 * (y & 1) - 1, 0), height - 1) : near_row;
        const unsigned char *near = samples + near_row * pitch, *far = samples + far_row * pitch;
        auto four_times = [&](int column) { return 3 * __ldg(near + column) + __ldg(far + column); };
        if (!half_across) {
            UNROLL for (int k = 0; k < 8; k++) values[k] = ((four_times(x + k) + 1 + (y & 1)) >> 2) - 128;
            return;
        }
        int columns[6];
        UNROLL for (int k = 0; k < 6; k++) columns[k] = four_times(min(max(x / 2 + k - 1, 0), width - 1));
        UNROLL for (int k = 0; k < 8; k++) {
            const int nearest = columns[k / 2 + 1], next = repeats ? nearest : columns[k / 2 + k % 2 * 2];
            const int rounding = blends_down ? 8 - k % 2 : 4 + 4 * (k % 2);
            values[k] = ((3 * nearest + next + rounding) >> 4) - 128;
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) jpeg_pixels(File* files) {
    const File& file = files[blockIdx.y];
    if (!file.length || file.bad_structure || file.bad_block) return;
    if (blockIdx.x == 0 && threadIdx.x == 0) *file.verdict = true;
    const ChromaPlane blue(file, 1), red(file, 2);
    const int runs = (file.width + 7) / 8, luma_runs = file.mcus_across * file.components[0].across;
    const int count = runs * file.height, pitch = file.pitch;
    const bool grey = file.component_count == 1;
    const uint2* lumas = (const uint2*)file.plane(0);
    unsigned char* pixels = file.pixels;
    for (int number = blockIdx.x * THREADS + threadIdx.x; number < count; number += gridDim.x * THREADS) {
        const int y = number / runs, run = number % runs;
        const uint2 luma = __ldg(lumas + y * luma_runs + run);
        int cb[8] = {}, cr[8] = {};
        if (!grey) {
            blue.read(8 * run, y, cb);
            red.read(8 * run, y, cr);
        }
        unsigned words[6] = {};
        UNROLL for (int k = 0; k < 8; k++) {
            const int level = (k < 4 ? luma.x : luma.y) >> 8 * (k % 4) & 255;
            const int colours[3] = {91881 * cr[k], -22554 * cb[k] - 46802 * cr[k], 116130 * cb[k]};  // in 65536ths
            UNROLL for (int c = 0; c < 3; c++)
                words[(3 * k + c) / 4] |= to_byte(level + ((colours[c] + 32768) >> 16)) << 8 * ((3 * k + c) % 4);
        }
        uint2* target = (uint2*)(pixels + y * pitch) + 3 * run;
        UNROLL for (int k = 0; k < 3; k++) target[k] = {words[2 * k], words[2 * k + 1]};
    }
}
