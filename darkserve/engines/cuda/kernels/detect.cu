// Candidates, their ranking and non-maximum suppression; engines/postprocess.py is the specification.
//
// Constants: HEADS, DISTANCES, MAX_CANDIDATES.
#include "heads.cuh"

constexpr int CAPACITY = 2 * MAX_CANDIDATES;  // the slack lets the search for the best stop early
constexpr int THREADS = 512, SHARED_CANDIDATES = 1024, DIGIT_BITS = 11;
static_assert((CAPACITY & (CAPACITY - 1)) == 0, "a bitonic sort takes a power of two");

template <int KEYS, int BOXES> struct Candidates {
    Key keys[KEYS];
    float4 boxes[BOXES];
    int groups[BOXES];  // boxes of one group suppress each other; -1 once suppressed
};
typedef Candidates<CAPACITY, MAX_CANDIDATES> Scratch;

extern "C" __global__ void find_candidates(const IN_PLACE Detector detector, const Job* jobs, int* counts,
                                           Scratch* scratch) {
    const int image = blockIdx.y, warps = blockDim.x / 32;
    if (!jobs[image].input) return;
    for_each_candidate(detector, jobs, image, blockIdx.x * warps + threadIdx.x / 32, gridDim.x * warps, [&](Key key) {
        const int index = atomicAdd(counts + image, 1);
        if (index < CAPACITY) scratch[image].keys[index] = key;
    });
}

// When the candidates did not all fit, finds them again and keeps the best: a radix selection, a digit of the key in
// each pass. Returns how many are kept, which is from MAX_CANDIDATES to CAPACITY.
DEVICE int keep_best(const Detector& detector, const Job* jobs, int image, Key* keys) {
    __shared__ int histogram[1 << DIGIT_BITS], above, kept;
    __shared__ Key floor;
    auto visit = [&](auto emit) { for_each_candidate(detector, jobs, image, threadIdx.x / 32, THREADS / 32, emit); };
    if (threadIdx.x == 0) floor = 0, above = 0, kept = CAPACITY + 1;
    __syncthreads();
    for (int known = 63; kept > CAPACITY;) {  // the bits of `floor` from `known` up are settled
        const int shift = max(known - DIGIT_BITS, 0);
        for (int k = threadIdx.x; k < 1 << DIGIT_BITS; k += THREADS) histogram[k] = 0;
        __syncthreads();
        visit([&](Key key) {
            if (key >> known == floor >> known) atomicAdd(histogram + ((key - floor) >> shift), 1);
        });
        __syncthreads();
        if (threadIdx.x == 0) {
            int digit = (1 << DIGIT_BITS) - 1;
            while (above + histogram[digit] < MAX_CANDIDATES) above += histogram[digit--];
            floor += (Key)digit << shift;
            kept = above + histogram[digit];
        }
        __syncthreads();
        known = shift;
    }
    if (threadIdx.x == 0) above = 0;
    __syncthreads();
    visit([&](Key key) {
        if (key >= floor) keys[atomicAdd(&above, 1)] = key;
    });
    __syncthreads();
    return kept;
}

DEVICE void sort_descending(Key* keys, int size) {
    for (int span = 2; span <= size; span *= 2)
        for (int distance = span / 2; distance; distance /= 2) {
            __syncthreads();
            for (int pair = threadIdx.x; pair < size / 2; pair += THREADS) {
                const int low = 2 * pair - (pair & (distance - 1));
                const Key a = keys[low], b = keys[low + distance];
                if ((a < b) == !(low & span)) keys[low] = b, keys[low + distance] = a;
            }
        }
    __syncthreads();
}

DEVICE float4 to_image(float4 box, const Detector& detector, const Job& job) {
    const float outer_x = detector.input_width, outer_y = detector.input_height;
    const float zoom_x = outer_x / job.placed_width, zoom_y = outer_y / job.placed_height;
    const float left = detector.halves_margins ? (outer_x - job.placed_width) / 2 : job.left;
    const float top = detector.halves_margins ? (outer_y - job.placed_height) / 2 : job.top;
    return make_float4(box.x * zoom_x - left / job.placed_width, box.y * zoom_y - top / job.placed_height,
                       box.z * zoom_x, box.w * zoom_y);
}

DEVICE float overlap(float4 a, float4 b, float distance_power) {
    const float width = fminf(a.x + a.z / 2, b.x + b.z / 2) - fmaxf(a.x - a.z / 2, b.x - b.z / 2);
    const float height = fminf(a.y + a.w / 2, b.y + b.w / 2) - fmaxf(a.y - a.w / 2, b.y - b.w / 2);
    if (!(width > 0 && height > 0)) return 0;
    const float common = width * height, iou = common / (a.z * a.w + b.z * b.w - common);
    if (distance_power < 0) return iou;
    const float hull_x = a.z + b.z - width, hull_y = a.w + b.w - height, dx = a.x - b.x, dy = a.y - b.y;
    return iou - powf((dx * dx + dy * dy) / (hull_x * hull_x + hull_y * hull_y), distance_power);
}

// A block for each image. A row of the result is a box, and then its score and class.
extern "C" __global__ void __launch_bounds__(THREADS)
suppress(const IN_PLACE Detector detector, const Job* jobs, const int* counts, Scratch* scratch, const int* overflow) {
    __shared__ Candidates<SHARED_CANDIDATES, SHARED_CANDIDATES> near;
    const int image = blockIdx.x, found = counts[image];
    const Job job = jobs[image];
    if (!job.input) return;
    Scratch& far = scratch[image];
    const int held = found > CAPACITY ? keep_best(detector, jobs, image, far.keys) : found;
    const int count = min(held, MAX_CANDIDATES), padded = held > 1 ? 1 << (32 - __clz(held - 1)) : held;
    const bool few = held <= SHARED_CANDIDATES;
    Key* keys = few ? near.keys : far.keys;
    float4* boxes = few ? near.boxes : far.boxes;
    int* groups = few ? near.groups : far.groups;

    for (int k = threadIdx.x; k < padded; k += THREADS) keys[k] = k < held ? far.keys[k] : 0;
    sort_descending(keys, padded);
    for (int k = threadIdx.x; k < count; k += THREADS) {
        const unsigned pair = key_pair(keys[k]);
        boxes[k] = to_image(Slot(detector, image, pair / detector.classes).box(), detector, job);
        groups[k] = job.agnostic ? 0 : pair % detector.classes;
    }
    __syncthreads();

    int kept = 0;
    bool truncated = found > MAX_CANDIDATES;
    for (int best = 0; best < count; best++) {
        const int group = groups[best];
        if (group < 0) continue;
        if (kept == job.max_detections) {
            truncated = true;
            break;
        }
        const float4 box = boxes[best];
        if (threadIdx.x == THREADS - 1) {
            float4* row = (float4*)(job.summary + 1) + 2 * kept;
            row[0] = box;
            row[1] = make_float4(key_score(keys[best]), key_pair(keys[best]) % detector.classes, 0, 0);
        }
        kept++;
        if (job.nms == 0) continue;
        for (int other = best + 1 + threadIdx.x; other < count; other += THREADS)
            if (groups[other] == group && overlap(box, boxes[other], detector.distance_power) > job.nms)
                groups[other] = -1;
        __syncthreads();
    }
    if (threadIdx.x == 0) *job.summary = {overflow[image], kept, truncated};
}
