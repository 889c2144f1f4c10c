// The first half of the JPEG decoder: finding where each block's codes start, and its DC value.
//
// Each thread takes a chunk of the bits, and guesses the state in which the scan enters it. Huffman codes soon fall
// into step from a wrong start, so passing each chunk's exit on to the next makes them all right in a few rounds
// (Weissenberger and Schmidt, arXiv 2111.09219).
#pragma once
#include "jpeg_file.cuh"

constexpr int END_OF_IMAGE = 0xD9, FIRST_RESTART = 0xD0;
constexpr int MOST_WALKS = 64 * THREADS;  // in one pass over a tile, so that no file runs for long

// Sixteen bytes of a scan. A data byte of 0xFF has a zero after it, and any number of 0xFF may pad a marker.
struct Run {
    unsigned words[4];
    int before, after, count;

    DEVICE Run(const File& file, int start, int stop) : words(), before(), after(), count(min(stop - start, 16)) {
        if (count <= 0) return;
        const uint4 loaded = *(const uint4*)(file.scan + start);
        words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
        if (start) before = file.scan[start - 1];
        if (start + 16 < file.size) after = file.scan[start + 16];
    }

    DEVICE int byte(int k) const { return k < 0 ? before : k < count && k < 16 ? words[k / 4] >> 8 * (k % 4) & 255 : after; }

    template <class OnByte, class OnRestart> DEVICE ByteCounts read(ByteCounts counts, OnByte on_byte, OnRestart on_restart) const {
        UNROLL for (int k = 0; k < 16; k++) {
            if (k >= count || counts.end_marker) continue;
            const int value = byte(k);
            if (value == 0xFF ? byte(k + 1) == 0 : byte(k - 1) != 0xFF) {
                on_byte(counts, value);
                counts.bytes++;
            } else if ((value & 0xF8) == FIRST_RESTART) {
                on_restart(counts, value);
                counts.restarts++;
            } else if (value != 0xFF) {
                counts.end_marker = value;  // which is none for a stuffed zero
            }
        }
        return counts;
    }

    DEVICE ByteCounts counts() const { return read({}, [](auto, int) {}, [](auto, int) {}); }
};

// The bytes of a file's scan that this block takes. The grid is at most THREADS wide.
struct Share {
    static constexpr int STEP = 16 * THREADS;
    int start, stop;

    DEVICE Share(const File& file) {
        const int size = (file.size / (STEP * gridDim.x) + 1) * STEP;
        start = blockIdx.x * size;
        stop = min(start + size, file.size);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) jpeg_count_bytes(File* files) {
    const File& file = files[blockIdx.y];
    if (!file.size) return;
    // The last blocks fill the tables, since they have no share of a small file.
    for (int k = (gridDim.x - 1 - blockIdx.x) * THREADS + threadIdx.x; k < TABLES * TABLE_ENTRIES; k += gridDim.x * THREADS)
        file.tables()[k] = table_symbol(file, k / TABLE_ENTRIES, k % TABLE_ENTRIES).packed;
    const Share share(file);
    ByteCounts counts = {}, step;
    for (int start = share.start; start < share.stop; start += Share::STEP) {
        scan_block(Run(file, start + 16 * threadIdx.x, share.stop).counts(), step);
        counts = counts.then(step);
    }
    if (threadIdx.x == 0) file.shares()[blockIdx.x] = counts;
}

// Copies the scan without its markers and stuffed zeros, and notes where each restart lies.
extern "C" __global__ void __launch_bounds__(THREADS) jpeg_unstuff(File* files) {
    __shared__ ByteCounts earlier_shares;
    File& file = files[blockIdx.y];
    const Share share(file);
    if (share.start >= share.stop) return;
    ByteCounts all, step;
    const ByteCounts before = scan_block(threadIdx.x < gridDim.x ? file.shares()[threadIdx.x] : ByteCounts{}, all);
    if (threadIdx.x == blockIdx.x) earlier_shares = before;
    __syncthreads();
    if (all.end_marker != END_OF_IMAGE || all.restarts != file.restart_count()) return;  // the length stays 0
    if (blockIdx.x == 0 && threadIdx.x == 0) file.length = 8 * all.bytes;

    unsigned char* bytes = (unsigned char*)file.words();
    Chunk* chunks = file.chunks();
    int* restarts = file.restarts();
    auto on_byte = [&](ByteCounts at, int value) {
        bytes[at.bytes ^ 3] = value;
        if (at.bytes % CHUNK_BYTES == 0) chunks[at.bytes / CHUNK_BYTES].restarts = at.restarts;
    };
    auto on_restart = [&](ByteCounts at, int marker) {
        restarts[at.restarts] = 8 * at.bytes;
        if (marker != FIRST_RESTART + at.restarts % 8) file.bad_structure = true;
    };
    ByteCounts counts = earlier_shares;
    for (int start = share.start; start < share.stop; start += Share::STEP) {
        const Run run(file, start + 16 * threadIdx.x, share.stop);
        run.read(counts.then(scan_block(run.counts(), step)), on_byte, on_restart);
        counts = counts.then(step);
    }
}

// All that one chunk passes to the next. Packed as 0, it is the start of an MCU at the start of the chunk.
struct State {
    int position, block, coefficient;  // in bits; the block within its MCU; the next coefficient of the block

    DEVICE static State unpack(int packed, int chunk) {
        return {chunk * CHUNK_BITS + (packed >> 10), packed >> 6 & 15, packed & 63};
    }
    DEVICE int pack(int chunk) const { return max(position - chunk * CHUNK_BITS, 0) << 10 | block << 6 | coefficient; }
    DEVICE bool between_mcus() const { return !block && !coefficient; }
};

// What a walk tells of: each block's DC code, and the end of each restart interval. This one listens to neither.
struct Skipper {
    DEVICE void on_block(int component, int position, Symbol dc, unsigned window) {}
    DEVICE void on_interval_end(int interval, bool tidy) {}
};

struct Counter {
    BlockCounts counts;

    DEVICE void on_block(int component, int position, Symbol dc, unsigned window) {
        const int difference = dc.value(window);
        counts.blocks++;
        counts.y += component == 0 ? difference : 0;
        counts.cb += component == 1 ? difference : 0;
        counts.cr += component == 2 ? difference : 0;
    }
    DEVICE void on_interval_end(int interval, bool tidy) { counts = {counts.blocks, true}; }
};

// Writes the index, and checks that each interval holds exactly its blocks.
struct Indexer : Counter {
    Block* index;
    int blocks, interval_blocks;
    bool bad;

    DEVICE void on_block(int component, int position, Symbol dc, unsigned window) {
        const int block = counts.blocks;
        Counter::on_block(component, position, dc, window);
        bad |= dc.size() == Symbol::INVALID_SIZE;
        if (block < blocks) index[block] = {position, component == 0 ? counts.y : component == 1 ? counts.cb : counts.cr};
    }
    DEVICE void on_interval_end(int interval, bool tidy) {
        bad |= !tidy || counts.blocks != min((interval + 1) * interval_blocks, blocks);
        Counter::on_interval_end(interval, tidy);
    }
};

// A tile's chunks and the WARM_UP before them, in shared memory.
struct TileReader {
    static constexpr int WORDS = THREADS * CHUNK_WORDS + 4;  // a walk reads ahead
    SharedTables<0, TABLES> tables;
    unsigned words[WORDS + WORDS / CHUNK_WORDS + 1];  // padded, or the chunks would start in two banks

    DEVICE static int first_chunk(int tile) { return tile * TILE_CHUNKS - WARM_UP; }

    DEVICE void load(const File& file, int tile) {
        const unsigned* source = file.words();
        const int first = first_chunk(tile) * CHUNK_WORDS, count = (file.length + 31) / 32;
        __syncthreads();
        tables.load(file);
        _Pragma("unroll 8") for (int k = threadIdx.x; k < WORDS; k += THREADS)
            words[k + k / CHUNK_WORDS] = first + k >= 0 && first + k < count ? source[first + k] : 0;
        __syncthreads();
    }

    // Reads the codes that start in one chunk, and gives the next chunk's entry.
    // Each code waits for the one before, so whatever need not wait is kept out of that chain.
    template <class Listener> DEVICE int walk(const File& file, int tile, int chunk, int entry, Listener& listener) const {
        const int roles = file.roles, mcu_blocks = file.mcu_blocks, cr_block = file.cr_block, length = file.length;
        const int restart_count = file.restart_count(), first_word = first_chunk(tile) * CHUNK_WORDS;
        const int stop = min((chunk + 1) * CHUNK_BITS, length);
        State state = State::unpack(entry, chunk);
        auto interval_end = [&](int interval) { return interval < restart_count ? file.restarts()[interval] : length; };
        auto word = [&](int position, int ahead) {
            const unsigned k = (position >> 5) - first_word + ahead;
            return words[k + k / CHUNK_WORDS];
        };
        auto dc_table = [&](int block) { return DC_TABLES + (roles >> 3 * block & 1); };
        auto ac_table = [&](int block, int coefficient) {
            return (coefficient + SUMMED_COEFFICIENTS < 64 ? SUM_TABLES : AC_TABLES) + (roles >> (3 * block + 1) & 1);
        };

        int interval = restart_count ? file.chunks()[chunk].restarts : 0;
        while (interval < restart_count && interval_end(interval) <= state.position) interval++;
        int end = interval_end(interval);
        unsigned high = word(state.position, 0), low = word(state.position, 1), ahead = word(state.position, 2);
        int table = state.coefficient ? ac_table(state.block, state.coefficient) : dc_table(state.block);
        ROLLED while (state.position < stop) {
            const State before = state;
            const int next_block = state.block + 1 == mcu_blocks ? 0 : state.block + 1;
            const unsigned window = __funnelshift_l(low, high, state.position);
            const Symbol symbol = tables.find(file, table, window);
            state.position += symbol.bits();
            state.coefficient += symbol.coefficients();
            const bool block_ended = state.coefficient >= 64;
            table = block_ended ? dc_table(next_block) : ac_table(state.block, state.coefficient);
            state.block = block_ended ? next_block : state.block;
            state.coefficient *= !block_ended;
            if (!before.coefficient && state.position <= end) {
                const int component = (roles >> (3 * before.block + 2) & 1) + (before.block >= cr_block);
                listener.on_block(component, state.position, symbol, window);
            }
            if (state.position >= end) {  // no code is all ones, so one that starts in the padding runs past it
                const bool tidy = state.position == end ? state.between_mcus() : before.between_mcus() && end - before.position < 8;
                state = {end};
                table = dc_table(0);
                end = interval_end(interval + 1);
                listener.on_interval_end(interval, tidy && (interval == restart_count || end > state.position));
                interval++;
            }
            if ((state.position ^ before.position) & 32) {
                high = low;
                low = ahead;
                ahead = word(state.position, 2);
            }
        }
        return state.pack(chunk + 1);
    }
};

// Finds each chunk's entry. In pass 0 a tile starts early, so that it is nearly always in step by its own first chunk.
// A later pass mends the tiles that were not.
extern "C" __global__ void __launch_bounds__(THREADS) jpeg_synchronize(File* files, int pass) {
    __shared__ TileReader reader;
    __shared__ unsigned short entries[THREADS], exits[THREADS], stale[THREADS];
    __shared__ int listed;
    const File& file = files[blockIdx.y];
    const int thread = threadIdx.x;
    for (int number = blockIdx.x; number < file.tile_count(); number += gridDim.x) {
        Tile& tile = file.tiles()[number];
        const int first_chunk = TileReader::first_chunk(number), chunk = first_chunk + thread;
        const int first = pass || !number ? WARM_UP : 0, stop = min(THREADS, file.chunk_count() - first_chunk);
        const bool own = thread >= WARM_UP && thread < stop;
        int entry = 0;
        if (pass) {
            const int given = number ? file.tiles()[number - 1].exits[pass - 1] : 0;
            if (tile.settled && given == file.chunks()[first_chunk + WARM_UP].entry) {
                if (thread == 0) tile.exits[pass] = tile.exits[pass - 1];
                continue;
            }
            if (own) entry = thread == WARM_UP ? given : file.chunks()[chunk].entry;
        }
        reader.load(file, number);
        entries[thread] = entry;
        stale[thread] = first + thread;
        if (thread == 0) listed = stop - first;
        __syncthreads();

        // The chunks to read again are handed to the first threads, so that few warps compete for the processor.
        int walked = 0;
        while (walked < listed && walked < MOST_WALKS) {
            if (thread < listed - walked) {
                const int k = stale[thread];
                Skipper skipper;
                exits[k] = reader.walk(file, number, first_chunk + k, entries[k], skipper);
            }
            walked = listed;
            __syncthreads();
            if (thread > first && thread < stop && entries[thread] != exits[thread - 1]) {
                entries[thread] = exits[thread - 1];
                stale[atomicAdd(&listed, 1) - walked] = thread;
            }
            __syncthreads();
        }

        Counter counter = {};
        if (own) reader.walk(file, number, chunk, entries[thread], counter);
        BlockCounts counts;
        const BlockCounts before = scan_block(counter.counts, counts);
        if (own) {
            file.chunks()[chunk].entry = entries[thread];
            file.chunks()[chunk].before = before;
        }
        if (thread == 0) {
            tile.counts = counts;
            tile.settled = walked == listed;
            tile.exits[pass] = exits[stop - 1];
        }
    }
}

// This also proves the entries: each chunk must leave in the state in which the next was entered.
extern "C" __global__ void __launch_bounds__(THREADS) jpeg_index(File* files) {
    __shared__ TileReader reader;
    File& file = files[blockIdx.y];
    for (int number = blockIdx.x; number < file.tile_count(); number += gridDim.x) {
        BlockCounts earlier_tiles = {}, some;
        for (int start = 0; start < number; start += THREADS) {
            const int other = start + threadIdx.x;
            scan_block(other < number ? file.tiles()[other].counts : BlockCounts{}, some);
            earlier_tiles = earlier_tiles.then(some);
        }
        reader.load(file, number);
        const int chunk = TileReader::first_chunk(number) + threadIdx.x;
        if (threadIdx.x < WARM_UP || chunk >= file.chunk_count()) continue;
        const Chunk* own = file.chunks() + chunk;
        Indexer indexer = {{earlier_tiles.then(own->before)}, file.index(), file.blocks(), file.interval * file.mcu_blocks};
        const int exit = reader.walk(file, number, chunk, own->entry, indexer);
        if (indexer.bad || (chunk + 1 < file.chunk_count() && exit != own[1].entry)) file.bad_structure = true;
    }
}
