// Every box of the heads as a row of a table; engines/box_table.py is the specification.
//
// Constants: those of heads.cuh.
#include "heads.cuh"

// A warp for each box. The rows go straight to the host's memory.
extern "C" __global__ void box_table(const IN_PLACE Detector detector, const Job* jobs, const int* overflow) {
    const int image = blockIdx.y, lane = threadIdx.x % 32, box = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    Summary* summary = jobs[image].summary;
    if (!summary || box >= detector.boxes) return;
    if (box == 0 && lane == 0) summary->overflowed = overflow[image];
    const Slot slot(detector, image, box);
    const float4 place = slot.box();
    const float confidence = slot.head->background || slot.has_distances() ? 1 : slot.squash(*slot.confidence);
    const int columns = 5 + detector.classes;
    float* row = (float*)(summary + 1) + (long long)box * columns;
    for (int k = lane; k < columns; k += 32)
        row[k] = k == 0 ? place.x : k == 1 ? place.y : k == 2 ? place.z : k == 3 ? place.w : k == 4 ? confidence : 0;
    __syncwarp();
    score_box(detector, jobs, image, box, slot.objectness(),
              [&](Key key) { row[5 + key_pair(key) % detector.classes] = key_score(key); });
}
