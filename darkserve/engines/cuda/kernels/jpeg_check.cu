// Whether each baseline JPEG's scan codes the whole picture. Where it does not, the card's JPEG unit reports nothing,
// and leaves the pixels of an earlier file. So whatever the standard forbids counts as not whole.
//
// A block counts one file's MCUs. Each thread takes a share of the bits and guesses the state in which the scan enters
// it. Huffman codes soon fall into step from a wrong start, so a few rounds of passing states on make them all right.
// Where a file has restart markers, the state after each is known, and each thread takes whole intervals.
//
// Constant: CHECK_THREADS.

constexpr int QUICK_CODES = 2048, MOST_BLOCKS = 10, LEAST_SHARE = 512, PREFETCHED_BYTES = 128 << 10;
constexpr int RUN_ON = 16;  // the coefficients after which one lookup takes no further code
constexpr int MOST_ROUNDS = 4, MOST_SERIAL_BITS = 1 << 19;  // a file past both is left to the host

// A batch starts with one of these for each file.
struct File {
    int start, size;
};

// What a code does: the bits that it and its value take, plus 256 times the coefficients that it stands for.
// A block that ends at over 64 coefficients and under END_OF_BLOCK is bad.
typedef int Symbol;
constexpr int END_OF_BLOCK = 192;
constexpr Symbol NOT_QUICK = 0, NO_CODE = 16 + 256 * 65;

struct HuffmanTable {
    const unsigned char* counts;  // of the codes of each length from 1 to 16; their symbols follow
    bool ac;
    // By the first ten of sixteen bits; or, if they start with six ones as long codes do, by the last ten.
    unsigned short quick[QUICK_CODES];

    // For the code at the top of 16 bits, if it has at most `longest`.
    DEVICE Symbol search(int bits, int longest) const {
        int first = 0, index = 16;
        ROLLED for (int length = 1; length <= longest; length++) {
            const int count = counts[length - 1], rank = (bits >> (16 - length)) - first;
            if (rank < count) {
                const int run = counts[index + rank] >> 4, size = counts[index + rank] & 15;
                if (ac ? size > 10 || (!size && run % 15) : size > 11 || run) return NO_CODE;
                return length + size + 256 * (ac && !size && !run ? END_OF_BLOCK : run + 1);
            }
            first = (first + count) << 1;
            index += count;
        }
        return longest == 16 ? NO_CODE : NOT_QUICK;
    }

    DEVICE void fill(int place) { quick[place] = place < 1024 ? search(place << 6, 10) : search(0xF800 + place, 16); }

    // With the sum of the codes that the ten bits hold, which saves a third of the lookups.
    DEVICE void fill_with_sums(int place, const HuffmanTable& single) {
        Symbol sum = single.quick[place], next = sum;
        while (place < 1024 && next != NOT_QUICK && (sum & 255) < 10 && sum >> 8 <= RUN_ON)
            sum += next = single.search(place << (6 + (sum & 255)) & 0xFFFF, 10 - (sum & 255));
        quick[place] = sum;
    }

    DEVICE Symbol find(int bits) const {
        const Symbol known = quick[bits < 0xFC00 ? bits >> 6 : bits - 0xF800];
        return known != NOT_QUICK ? known : search(bits, 16);
    }
};

struct Scan {
    HuffmanTable tables[6];  // DC 0 and 1, AC 0 and 1, and those again with sums, for where the block cannot be full
    int choices;             // two bits for each block of an MCU: its DC table, and then its AC table
    int start, blocks, mcus, interval;  // MCUs between restart markers

    // False for anything but one baseline scan that has all its tables.
    DEVICE bool read_header(const unsigned char* data, int size) {
        const unsigned char* frame = nullptr;
        interval = 0;
        for (int k = 0; k < 4; k++) tables[k].counts = nullptr, tables[k].ac = k >= 2;
        for (start = 2; start + 4 <= size && data[start] == 0xFF;) {
            const unsigned char* fields = data + start + 4;
            const int marker = data[start + 1], length = (data[start + 2] << 8 | data[start + 3]) - 2;
            start += 4 + length;
            if (length < 0 || start > size) return false;
            if (marker == 0xC4 && !read_tables(fields, length)) return false;
            if (marker == 0xC0 && length >= 6 && length == 6 + 3 * fields[5]) frame = fields;
            if (marker == 0xDD && length == 2) interval = fields[0] << 8 | fields[1];
            if (marker == 0xDA)
                return frame && length == 4 + 2 * frame[5] && data[start - 1] != 0xFF && read_layout(frame, fields + 1);
        }
        return false;
    }

    DEVICE bool read_tables(const unsigned char* fields, int length) {
        while (length >= 17) {
            int size = 17;
            for (int k = 1; k <= 16; k++) size += fields[k];
            if (size > length || fields[0] & 0xEE) return false;
            tables[(fields[0] >> 3) + (fields[0] & 1)].counts = fields + 1;
            fields += size;
            length -= size;
        }
        return true;
    }

    DEVICE bool read_layout(const unsigned char* frame, const unsigned char* components) {
        int widest = 1, tallest = 1;
        blocks = choices = 0;
        for (int c = 0; c < frame[5]; c++) {
            const int sampling = frame[5] == 1 ? 0x11 : frame[7 + 3 * c], across = sampling >> 4, down = sampling & 15;
            const int choice = components[2 * c + 1], dc = choice >> 4, ac = 2 + (choice & 15);
            if (components[2 * c] != frame[6 + 3 * c] || choice & 0xEE || blocks + across * down > MOST_BLOCKS)
                return false;
            if (!tables[dc].counts || !tables[ac].counts) return false;
            for (int k = 0; k < across * down; k++, blocks++) choices |= (dc | ac % 2 << 1) << 2 * blocks;
            widest = max(widest, across);
            tallest = max(tallest, down);
        }
        const int height = frame[1] << 8 | frame[2], width = frame[3] << 8 | frame[4];
        mcus = ((width + 8 * widest - 1) / (8 * widest)) * ((height + 8 * tallest - 1) / (8 * tallest));
        if (interval >= mcus) interval = 0;
        return blocks && mcus;
    }
};

// All that one share of the bits passes to the next.
struct State {
    int position, block, coefficient;  // in bits; the block within its MCU; the next coefficient of the block

    DEVICE bool operator!=(const State& other) const {
        return position != other.position || block != other.block || coefficient != other.coefficient;
    }
};

struct Reader {
    State state;
    int mcus, bad_codes, mcu_end;  // the position after the last MCU

    // Takes the codes that start before `stop` and end by `length`. It loads words up to three past that.
    // Each code waits for the one before, so whatever need not wait stands before the lookup or after the loop.
    DEVICE void read(const Scan& scan, const unsigned* words, int stop, int length) {
        auto& [position, block, coefficient] = state;
        const int choices = scan.choices, blocks = scan.blocks;
        unsigned high = words[position / 32], low = words[position / 32 + 1], ahead = words[position / 32 + 2];
        auto dc_table = [&](int block) { return &scan.tables[choices >> 2 * block & 1]; };
        auto ac_table = [&](int block, int coefficient) {
            return &scan.tables[2 + (choices >> (2 * block + 1) & 1)] + (coefficient + RUN_ON < 64 ? 2 : 0);
        };
        const HuffmanTable* table = coefficient ? ac_table(block, coefficient) : dc_table(block);
        bool was_bad = false;
        ROLLED for (stop = min(stop, length); position < stop;) {
            const int next_block = block + 1 == blocks ? 0 : block + 1;
            const HuffmanTable* new_block = dc_table(next_block);
            const Symbol symbol = table->find(__funnelshift_l(low, high, position) >> 16);
            const int next = position + (symbol & 255);
            if ((next ^ position) & 32) high = low, low = ahead, ahead = words[(next >> 5) + 2];
            position = next, coefficient += symbol >> 8;
            const bool ended = coefficient >= 64;
            bad_codes += was_bad = coefficient > 64 && coefficient < END_OF_BLOCK;
            table = ended ? new_block : ac_table(block, coefficient);
            block = ended ? next_block : block, coefficient *= !ended;
            if (ended && !next_block && position <= length) mcus++, mcu_end = position;
        }
        if (position > length) bad_codes -= was_bad;
    }
};

// Or each of the block's many small reads would wait for memory in turn.
DEVICE void prefetch_into_l1(const void* start, int size) {
    for (int k = 32 * threadIdx.x; k < min(size, PREFETCHED_BYTES); k += 32 * CHECK_THREADS)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global((const char*)start + k)));
}

constexpr int WARPS = CHECK_THREADS / 32;

struct Totals {
    int bytes, restarts;
};

// Copies the bytes without the markers and the zero that follows each 0xFF, into words that have their first bit on
// top. `restarts` gets the position in bits of each of the first `room` markers, or -1 for one that is out of order.
DEVICE Totals unstuff(const unsigned char* data, int start, int end, unsigned char* target, int* restarts, int room) {
    __shared__ Totals of_warp[WARPS];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, share = (end - start) / (32 * WARPS) * 32 + 32;
    auto visit = [&](Totals sum, bool store) {
        _Pragma("unroll 4") for (int row = 0; row < share; row += 32) {
            const int k = start + warp * share + row + lane, byte = k < end ? data[k] : 0;
            const int marker = byte == 0xFF ? data[k + 1] : 0;
            const bool keep = k < end && !marker && data[k - 1] != 0xFF;
            const unsigned keepers = __ballot_sync(ALL_LANES, keep), markers = __ballot_sync(ALL_LANES, marker);
            const unsigned earlier = (1u << lane) - 1;
            const int place = sum.bytes + __popc(keepers & earlier), number = sum.restarts + __popc(markers & earlier);
            if (store && keep) target[place ^ 3] = byte;
            if (store && marker && number < room) restarts[number] = marker == 0xD0 + number % 8 ? 8 * place : -1;
            sum.bytes += __popc(keepers), sum.restarts += __popc(markers);
        }
        return sum;
    };
    const Totals own = visit({}, false);
    if (lane == 0) of_warp[warp] = own;
    __syncthreads();
    Totals before = {}, all = {};
    for (int other = 0; other < WARPS; other++) {
        if (other == warp) before = all;
        all.bytes += of_warp[other].bytes, all.restarts += of_warp[other].restarts;
    }
    visit(before, true);
    __syncthreads();
    return all;
}

// Each interval but the last must end with its last MCU, or within the byte after it.
DEVICE bool intervals_are_whole(const Scan& scan, const unsigned* words, int length, const int* restarts, int count) {
    const int last = (scan.mcus - 1) / scan.interval;
    bool whole = count >= last;
    for (int k = threadIdx.x; whole && k <= last; k += CHECK_THREADS) {
        const int start = k ? restarts[k - 1] : 0, stop = k < count ? restarts[k] : length;
        whole = start >= 0 && stop >= 0 && stop - start <= MOST_SERIAL_BITS;
        Reader reader = {{start}};
        if (whole) reader.read(scan, words, stop, stop);
        const bool exact = reader.mcus == scan.interval && stop - reader.mcu_end < 8;
        whole &= !reader.bad_codes && (k < last ? exact : reader.mcus >= scan.mcus - last * scan.interval);
    }
    return __syncthreads_and(whole);
}

// The shares that must be read again are handed to the first threads, so that few warps compete for the processor.
DEVICE bool scan_is_whole(const Scan& scan, const unsigned* words, int length) {
    __shared__ State entries[CHECK_THREADS];
    __shared__ Reader readers[CHECK_THREADS];
    __shared__ short stale[CHECK_THREADS];
    __shared__ int ever_stale, mcus;
    const int thread = threadIdx.x, share = max(LEAST_SHARE, length / CHECK_THREADS + 1);
    const int shares = (length + share - 1) / share;
    entries[thread] = {thread * share}, readers[thread] = {}, stale[thread] = thread;
    if (thread == 0) ever_stale = shares, mcus = 0;
    __syncthreads();
    for (int round = 0, done = 0; done < ever_stale; round++) {
        if (round >= max(MOST_ROUNDS, MOST_SERIAL_BITS / share)) return false;
        const int count = ever_stale - done;
        if (thread < count) {
            const int own = stale[thread];
            Reader reader = {entries[own]};
            reader.read(scan, words, (own + 1) * share, length);
            readers[own] = reader;
        }
        done += count;
        __syncthreads();
        if (thread && thread < shares && readers[thread - 1].state != entries[thread])
            entries[thread] = readers[thread - 1].state, stale[atomicAdd(&ever_stale, 1) - done] = thread;
        __syncthreads();
    }
    atomicAdd(&mcus, readers[thread].mcus);
    return !__syncthreads_or(readers[thread].bad_codes) && mcus >= scan.mcus;
}

// `bits` and `positions` are each as large as the batch. A file's scan is shorter than the file by its header, which
// leaves room to read.
extern "C" __global__ void __launch_bounds__(CHECK_THREADS)
check_jpegs(const unsigned char* __restrict__ batch, unsigned* bits, int* positions, int* verdicts) {
    __shared__ Scan scan;
    __shared__ int end;
    const int thread = threadIdx.x;
    const File file = ((const File*)batch)[blockIdx.x];
    const unsigned char* data = batch + file.start;
    prefetch_into_l1(data, file.size);
    if (thread == 0) verdicts[blockIdx.x] = 0, end = file.size;
    if (!__syncthreads_or(thread == 0 && scan.read_header(data, file.size))) return;

    for (int k = thread; k < 4 * QUICK_CODES; k += CHECK_THREADS)
        if (HuffmanTable& table = scan.tables[k / QUICK_CODES]; table.counts) table.fill(k % QUICK_CODES);
    _Pragma("unroll 4") for (int k = scan.start + thread; k + 1 < file.size; k += CHECK_THREADS) {
        const int next = data[k + 1];  // the scan ends at any marker but a restart
        if (data[k] == 0xFF && next && !(scan.interval && (next & 0xF8) == 0xD0)) atomicMin(&end, k);
    }
    __syncthreads();
    for (int k = thread; k < 2 * QUICK_CODES; k += CHECK_THREADS) {
        const HuffmanTable& single = scan.tables[2 + k / QUICK_CODES];
        HuffmanTable& sums = scan.tables[4 + k / QUICK_CODES];
        if (k % QUICK_CODES == 0) sums.counts = single.counts, sums.ac = true;
        if (single.counts) sums.fill_with_sums(k % QUICK_CODES, single);
    }

    const int first_word = (file.start + 3) / 4, room = file.size / 4 - 1;
    unsigned* words = bits + first_word;
    int* restarts = positions + first_word;
    const auto [bytes, count] = unstuff(data, scan.start, end, (unsigned char*)words, restarts, room);
    prefetch_into_l1(words, bytes);
    const bool whole = scan.interval ? count <= room && intervals_are_whole(scan, words, 8 * bytes, restarts, count)
                                     : scan_is_whole(scan, words, 8 * bytes);
    if (thread == 0) verdicts[blockIdx.x] = whole;
}
