// The first half of the JPEG decoder: finding where each block's codes start, and its DC value.
//
// Each thread takes a chunk of the bits, and guesses the state in which the scan enters it. Huffman codes soon fall
// into step from a wrong start, so passing each chunk's exit on to the next makes them all right in a few rounds
// (Weissenberger and Schmidt, arXiv 2111.09219).
#pragma once
#include "jpeg_file.cuh"

constexpr int BASELINE_FRAME = 0xC0, FIRST_RESTART = 0xD0, END_OF_IMAGE = 0xD9, HOLE = 0x100;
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

    DEVICE int byte(int k) const {
        return k < 0 ? before : k < count && k < 16 ? words[k / 4] >> 8 * (k % 4) & 255 : after;
    }

    template <class OnByte, class OnRestart>
    DEVICE ByteCounts read(ByteCounts counts, OnByte on_byte, OnRestart on_restart) const {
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

    // Zeros in place of a lost part would decode. They are a flat area only if the first AC code ends a block.
    DEVICE ByteCounts counts(const File& file) const {
        const bool zeros = count == 16 && !(words[0] | words[1] | words[2] | words[3]);
        if (zeros && file.codes[AC_TABLES].symbols[0]) return {0, 0, HOLE};
        return read({}, [](auto, int) {}, [](auto, int) {});
    }

    // Whether a picture of the same size starts here, as in an MJPEG file. The host warns of that.
    DEVICE bool starts_a_frame(const File& file, int start) const {
        unsigned places = 0;
        UNROLL for (int k = 0; k < 16; k++)
            places |= (k < count && byte(k - 1) == 0xFF && byte(k) == BASELINE_FRAME) << k;
        for (int k = 0; places >> k; k++) {
            const unsigned char* size = file.scan + start + k + 4;
            if (!(places >> k & 1) || start + k + 8 > file.size) continue;
            if ((size[0] << 8 | size[1]) == file.height && (size[2] << 8 | size[3]) == file.width) return true;
        }
        return false;
    }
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
    File& file = files[blockIdx.y];
    if (!file.size) return;
    // The last blocks fill the tables, since they have no share of a small file.
    const int first_entry = (gridDim.x - 1 - blockIdx.x) * THREADS + threadIdx.x;
    for (int k = first_entry; k < TABLES * TABLE_ENTRIES; k += gridDim.x * THREADS)
        file.tables()[k] = table_symbol(file, k / TABLE_ENTRIES, k % TABLE_ENTRIES).packed;
    const Share share(file);
    ByteCounts counts = {}, step;
    for (int start = share.start; start < share.stop; start += Share::STEP) {
        const Run run(file, start + 16 * threadIdx.x, share.stop);
        if (run.starts_a_frame(file, start + 16 * threadIdx.x)) file.bad_structure = true;
        scan_block(run.counts(file), step);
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
        if (marker != FIRST_RESTART + at.restarts % 8 || !at.bytes) file.bad_structure = true;
    };
    ByteCounts counts = earlier_shares;
    for (int start = share.start; start < share.stop; start += Share::STEP) {
        const Run run(file, start + 16 * threadIdx.x, share.stop);
        run.read(counts.then(scan_block(run.counts(file), step)), on_byte, on_restart);
        counts = counts.then(step);
    }
}

// All that one chunk passes to the next. Packed as 0, it is the start of an MCU at the start of the chunk.
struct State {
    int position, block, coefficient;  // in bits from the chunk's start; within the MCU; the block's next

    DEVICE static State unpack(int packed) { return {packed >> 10, packed >> 6 & 15, packed & 63}; }
    DEVICE int for_next_chunk() const { return max(position - CHUNK_BITS, 0) << 10 | block << 6 | coefficient; }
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
        const int level = component == 0 ? counts.y : component == 1 ? counts.cb : counts.cr;
        if (block < blocks) index[block] = {position, level};
    }
    DEVICE void on_interval_end(int interval, bool tidy) {
        bad |= !tidy || counts.blocks != min((interval + 1) * interval_blocks, blocks);
        Counter::on_interval_end(interval, tidy);
    }
};

// A tile's chunks and the WARM_UP before them, in shared memory.
struct TileReader {
    // Each chunk has a copy of the words after it, since a walk reads ahead. An odd count spreads them over the banks.
    static constexpr int WORDS = CHUNK_WORDS + 3;
    SharedTables<0, TABLES> tables;
    unsigned words[THREADS][WORDS];

    DEVICE static int first_chunk(int tile) { return tile * TILE_CHUNKS - WARM_UP; }

    DEVICE void load(const File& file, int tile) {
        const unsigned* source = file.words();
        const int first = first_chunk(tile) * CHUNK_WORDS, count = (file.length + 31) / 32;
        __syncthreads();
        tables.load(file);
        UNROLL for (int k = threadIdx.x; k < THREADS * WORDS; k += THREADS) {
            const int word = first + k / WORDS * CHUNK_WORDS + k % WORDS;
            words[k / WORDS][k % WORDS] = word >= 0 && word < count ? __ldg(source + word) : 0;
        }
        __syncthreads();
    }

    // Reads the codes that start in one chunk, and gives the next chunk's entry.
    // Each code waits for the one before, so the inner loop has no branch, and whatever is rare stands outside it.
    template <class Listener>
    DEVICE int walk(const File& file, int tile, int chunk, int entry, Listener& listener) const {
        const unsigned* own = words[chunk - first_chunk(tile)];
        const int origin = chunk * CHUNK_BITS, length = file.length - origin, stop = min(CHUNK_BITS, length);
        const int last_block = file.mcu_blocks - 1, restart_count = file.restart_count();
        const int cb_block = file.components[1].first_block, cr_block = file.components[2].first_block;
        const int dc_choices = file.dc_choices * TABLE_ENTRIES, ac_choices = file.ac_choices * TABLE_ENTRIES;
        auto dc_table = [&](int block) { return dc_choices >> block & TABLE_ENTRIES; };
        auto ac_table = [&](int block, int coefficient) {
            const int kind = coefficient + SUMMED_COEFFICIENTS < 64 ? SUM_TABLES : AC_TABLES;
            return kind * TABLE_ENTRIES + (ac_choices >> block & TABLE_ENTRIES);
        };
        auto bits_at = [&](int position) {
            return __funnelshift_l(own[(position >> 5) + 1], own[position >> 5], position);
        };
        auto interval_end = [&](int number) {
            return number < restart_count ? file.restarts()[number] - origin : length;
        };

        State state = State::unpack(entry), before;
        int interval = restart_count ? file.chunks()[chunk].restarts : 0;
        while (interval < restart_count && interval_end(interval) <= state.position) interval++;
        int end = interval_end(interval);
        ROLLED while (state.position < stop) {
            const int limit = min(stop, end);
            int table = state.coefficient ? ac_table(state.block, state.coefficient) : dc_table(state.block);
            unsigned window = bits_at(state.position), following = bits_at(state.position + 32);
            Symbol symbol = tables.look_up(table, window);
            if (!symbol.packed) symbol = file.search(table / TABLE_ENTRIES, window, 16);
            ROLLED do {
                before = state;
                state.position += symbol.bits();
                state.coefficient += symbol.coefficients();
                if (!before.coefficient && state.position <= end) {
                    const int component = (before.block >= cb_block) + (before.block >= cr_block);
                    listener.on_block(component, origin + state.position, symbol, window);
                }
                const int next_block = before.block == last_block ? 0 : before.block + 1;
                const bool block_ended = state.coefficient >= 64;
                table = block_ended ? dc_table(next_block) : ac_table(before.block, state.coefficient);
                window = __funnelshift_l(following, window, symbol.packed);
                symbol = tables.look_up(table, window);
                following = bits_at(state.position + 32);
                state.block = block_ended ? next_block : before.block;
                state.coefficient = block_ended ? 0 : state.coefficient;
            } while (state.position < limit && symbol.packed);

            if (state.position < end) continue;
            // No code is all ones, so one that starts in the padding runs past the interval's end.
            const bool padded = before.between_mcus() && end - before.position < 8;
            const bool tidy = state.position == end ? state.between_mcus() : padded;
            state = {end};
            end = interval_end(interval + 1);
            listener.on_interval_end(interval, tidy && (interval == restart_count || end > state.position));
            interval++;
        }
        return state.for_next_chunk();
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
        const Counter so_far = {earlier_tiles.then(own->before)};
        Indexer indexer = {so_far, file.index(), file.blocks(), file.interval * file.mcu_blocks};
        const int exit = reader.walk(file, number, chunk, own->entry, indexer);
        if (indexer.bad || (chunk + 1 < file.chunk_count() && exit != own[1].entry)) file.bad_structure = true;
    }
}
