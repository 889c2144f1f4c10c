// One baseline JPEG as the decoder's kernels see it: what the host read from its header, its Huffman lookup tables,
// and the memory between the kernels.
//
// Constants: THREADS, of every kernel; WARM_UP, in chunks; PASSES; and the three that give the size of the scratch.
#pragma once

constexpr int CHUNK_BITS = 512, CHUNK_WORDS = CHUNK_BITS / 32, CHUNK_BYTES = CHUNK_BITS / 8;  // one thread's share
constexpr int TILE_CHUNKS = THREADS - WARM_UP;                                                // one block's share
constexpr int TABLE_ENTRIES = 2048;
constexpr int DC_TABLES = 0, AC_TABLES = 2, SUM_TABLES = 4, TABLES = 6;  // two of each

// What a code does, in 16 bits: the bits that it and its value take, the value's size, and the coefficients it covers.
struct Symbol {
    static constexpr int END_OF_BLOCK = 64, INVALID_SIZE = 15;
    int packed;  // 0 where a lookup does not settle it

    DEVICE static Symbol of(int bits, int size, int coefficients) { return {bits | size << 5 | coefficients << 9}; }
    DEVICE static Symbol invalid() { return of(16, INVALID_SIZE, END_OF_BLOCK); }
    DEVICE int bits() const { return packed & 31; }
    DEVICE int size() const { return packed >> 5 & 15; }
    DEVICE int coefficients() const { return packed >> 9; }

    // `window` has the code at its top.
    DEVICE int value(unsigned window) const {
        const int raw = window >> (32 - bits()) & ((1 << size()) - 1);
        return 2 * raw >> size() ? raw : raw - (1 << size()) + 1;
    }
};

// As the file has it. The host has checked that the codes fit their lengths.
struct HuffmanCodes {
    unsigned char counts[16], symbols[256];

    // For the code at the top of `window`, if it has at most `longest` bits.
    DEVICE Symbol search(unsigned window, int longest, bool ac) const {
        int first_code = 0, first_symbol = 0;
        ROLLED for (int length = 1; length <= longest; length++) {
            const int count = counts[length - 1], rank = (window >> (32 - length)) - first_code;
            if (rank < count) {
                const int run = symbols[first_symbol + rank] >> 4, size = symbols[first_symbol + rank] & 15;
                if (ac ? size > 10 || (!size && run % 15) : size > 11 || run) return Symbol::invalid();
                return Symbol::of(length + size, size, ac && !size && !run ? Symbol::END_OF_BLOCK : run + 1);
            }
            first_code = (first_code + count) << 1;
            first_symbol += count;
        }
        return longest == 16 ? Symbol::invalid() : Symbol{};
    }
};

// A lookup goes by the first ten of sixteen bits or, if they are near the top as long codes are, by the last eleven.
constexpr int FIRST_LONG_ENTRY = 1008, LONG_ENTRY_BASE = 0xF800;
DEVICE int table_entry(unsigned window) { return max((int)(window >> 22), (int)(window >> 16) - LONG_ENTRY_BASE); }

// The sum tables skip all the AC codes that ten bits hold, up to this many coefficients and one more code.
constexpr int SUMMED_COEFFICIENTS = 16;

struct Component {
    int across, down;          // its blocks in an MCU
    int first_block;           // of those of an MCU
    int ac_table;              // 0 or 1
    unsigned char quantization[64];  // in zigzag order
};

// What the bytes of a scan hold, up to the marker that ends it.
struct ByteCounts {
    int bytes, restarts, end_marker;

    DEVICE ByteCounts then(const ByteCounts& next) const {
        return end_marker ? *this : ByteCounts{bytes + next.bytes, restarts + next.restarts, next.end_marker};
    }
};

// The blocks that start in some chunks, and the sums of their DC differences since the last restart.
struct BlockCounts {
    int blocks, restarted, y, cb, cr;

    DEVICE BlockCounts then(const BlockCounts& next) const {
        if (next.restarted) return {blocks + next.blocks, true, next.y, next.cb, next.cr};
        return {blocks + next.blocks, restarted, y + next.y, cb + next.cb, cr + next.cr};
    }
};

struct Chunk {
    int restarts;        // up to its start
    int entry;           // a packed `State`
    BlockCounts before;  // within its tile
};

struct Tile {
    BlockCounts counts;
    int settled, exits[PASSES];  // each pass reads what the one before wrote
};

struct __align__(8) Block {
    int position, dc;  // where its AC codes start
};

// Mirrors `_HEADER` and `_PLACES` in jpeg.py.
struct File {
    int width, height, mcus_across, mcus_down, mcu_blocks, component_count;
    int interval;  // in MCUs; all of them if the file has no restart markers
    int dc_choices, ac_choices;  // a bit for each block of an MCU: which table it has
    int pitch;     // of `pixels`
    Component components[3];
    HuffmanCodes codes[4];  // DC and then AC
    int size;               // of the scan and what follows it; 0 where a batch has no file
    int length;             // the kernels fill in these three: the scan's bits, without markers and stuffing
    int bad_structure, bad_block;
    const unsigned char* scan;
    unsigned char *scratch, *pixels;
    int* verdict;  // in the host's memory

    DEVICE int mcus() const { return mcus_across * mcus_down; }
    DEVICE int blocks() const { return mcus() * mcu_blocks; }
    DEVICE int restart_count() const { return (mcus() - 1) / interval; }
    DEVICE int chunk_count() const { return (length + CHUNK_BITS - 1) / CHUNK_BITS; }
    DEVICE int tile_count() const { return (chunk_count() + TILE_CHUNKS - 1) / TILE_CHUNKS; }

    // The parts of the scratch, in their order.
    DEVICE int padded_size() const { return (size + 511) / 256 * 256; }
    DEVICE unsigned short* tables() const { return (unsigned short*)scratch; }
    DEVICE ByteCounts* shares() const { return (ByteCounts*)(tables() + TABLES * TABLE_ENTRIES); }
    DEVICE unsigned* words() const { return (unsigned*)(scratch + FIXED_SCRATCH); }  // the first bit is on top
    DEVICE Chunk* chunks() const { return (Chunk*)(words() + padded_size() / 4); }
    DEVICE Tile* tiles() const { return (Tile*)(chunks() + padded_size() / CHUNK_BYTES); }
    DEVICE unsigned char* planes() const { return scratch + FIXED_SCRATCH + SCRATCH_PER_BYTE * padded_size(); }
    DEVICE Block* index() const { return (Block*)(planes() + 64 * blocks()); }
    DEVICE int* restarts() const { return (int*)(index() + blocks()); }  // their positions

    DEVICE unsigned char* plane(int component) const {
        return planes() + 64 * mcus() * components[component].first_block;
    }

    DEVICE Symbol search(int table, unsigned window, int longest) const {
        return codes[table < SUM_TABLES ? table : table - 2].search(window, longest, table >= AC_TABLES);
    }
};

static_assert(sizeof(File) == 1416);
static_assert(2 * TABLES * TABLE_ENTRIES + THREADS * sizeof(ByteCounts) <= FIXED_SCRATCH);
static_assert(256 + 256 / CHUNK_BYTES * sizeof(Chunk) + sizeof(Tile) <= 256 * SCRATCH_PER_BYTE);
static_assert(64 + sizeof(Block) + sizeof(int) <= SCRATCH_PER_BLOCK);

DEVICE Symbol table_symbol(const File& file, int table, int entry) {
    if (entry >= FIRST_LONG_ENTRY) return file.search(table, (unsigned)(LONG_ENTRY_BASE + entry) << 16, 16);
    const unsigned window = (unsigned)entry << 22;
    Symbol sum = file.search(table, window, 10);
    while (table >= SUM_TABLES && sum.packed && sum.bits() < 10 && sum.coefficients() <= SUMMED_COEFFICIENTS) {
        const Symbol next = file.search(table, window << sum.bits(), 10 - sum.bits());
        if (!next.packed) break;
        sum = Symbol::of(sum.bits() + next.bits(), 0, sum.coefficients() + next.coefficients());
    }
    return sum;
}

// Some of a file's tables, in shared memory.
template <int FIRST, int COUNT> struct __align__(16) SharedTables {
    unsigned short entries[COUNT * TABLE_ENTRIES];

    DEVICE void load(const File& file) {
        const uint4* source = (const uint4*)(file.tables() + FIRST * TABLE_ENTRIES);
        for (int k = threadIdx.x; k < sizeof(entries) / 16; k += blockDim.x) ((uint4*)entries)[k] = source[k];
    }

    // `table` is its number times TABLE_ENTRIES.
    DEVICE Symbol look_up(int table, unsigned window) const {
        return {entries[table - FIRST * TABLE_ENTRIES + table_entry(window)]};
    }
};

// Joins the values of a block's threads, in order, by their `then`. Gives that of the threads before this one.
template <class Counts> DEVICE Counts scan_block(Counts own, Counts& total) {
    __shared__ Counts of_warp[THREADS / 32];
    const int lane = threadIdx.x % 32;
    auto from_lane_before = [](Counts value, int distance) {
        UNROLL for (int k = 0; k < sizeof(Counts) / 4; k++)
            ((int*)&value)[k] = __shfl_up_sync(ALL_LANES, ((int*)&value)[k], distance);
        return value;
    };
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const Counts earlier = from_lane_before(own, distance);
        if (lane >= distance) own = earlier.then(own);
    }
    if (lane == 31) of_warp[threadIdx.x / 32] = own;
    const Counts in_warp = from_lane_before(own, 1);
    __syncthreads();
    Counts before = {};
    total = {};
    UNROLL for (int warp = 0; warp < THREADS / 32; warp++) {
        if (warp == threadIdx.x / 32) before = total;
        total = total.then(of_warp[warp]);
    }
    __syncthreads();
    return lane ? before.then(in_warp) : before;
}
