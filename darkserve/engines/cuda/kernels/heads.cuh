// From what enters the detection heads to boxes and scores; engines/boxes.py is the specification.
//
// Constants: HEADS; DISTANCES, whether any is a head of distances.
#pragma once
#include "job.cuh"

enum Scoring { LOGISTIC, SOFTMAX, TREE, RAW };  // in the order of `SCORINGS` in heads.py

// Mirrors `Head` in arguments.py. A YOLOv1 head is `flat`: its map is one pixel, and `side` cells square. A head of
// distances has `bins`, and its classes in a map of their own.
struct Head {
    Map map, class_logits;
    const float* anchors;
    Divisor slots, side;  // boxes in a cell, cells in a line
    int first_box, lines, classes, entries, objectness_entry, scoring;
    int flat, activated, squared, gaussian, background, linear_xy, bins;
    float scale_xy, centre_shift, least_objectness;
};

// Mirrors `Detector` in arguments.py.
struct Detector {
    const int *class_map, *parents, *groups, *child_groups, *group_starts;  // `group_starts` ends with the node count
    int boxes, classes, input_width, input_height;
    int halves_margins;    // as Darknet does, even an odd one
    float distance_power;  // negative for plain IoU
    Head heads[HEADS];
};

DEVICE float precise_logistic(float x) { return 1 / (1 + expf(-fmaxf(x, -87))); }

// One box of one image. Boxes are numbered by head, line, column and anchor.
struct Slot {
    const Head* head;
    const Element *coords, *confidence, *logits;
    int x, y, anchor;

    DEVICE Slot(const Detector& detector, int image, int box) : head(detector.heads) {
        for (int k = 1; k < HEADS; k++) head += box >= detector.heads[k].first_box;
        const int index = box - head->first_box;
        int cell = index;
        anchor = head->slots.split(cell);
        y = cell;
        x = head->side.split(y);
        if (has_distances()) {
            coords = head->map.at(image, y, x);
            logits = head->class_logits.at(image, y, x);
        } else if (head->flat) {
            const Element* all = head->map.pixel(image);
            const int cells = head->lines * head->side.value;
            logits = all + cell * head->classes;
            confidence = all + cells * head->classes + index;
            coords = all + cells * (head->classes + head->slots.value) + 4 * index;
        } else {
            coords = head->map.at(image, y, x) + anchor * head->entries;
            confidence = coords + head->objectness_entry;
            logits = confidence + 1;
        }
    }

    DEVICE bool has_distances() const { return DISTANCES && head->bins; }

    DEVICE float squash(Element raw) const { return head->activated ? widen(raw) : precise_logistic(widen(raw)); }

    DEVICE float objectness() const {
        if (head->background || has_distances()) return 1;
        const float value = squash(*confidence);
        return !head->flat && value < head->least_objectness ? 0 : value;
    }

    DEVICE float best_logit() const {
        float best = -INFINITE;
        _Pragma("unroll 5") for (int first = 0; first < head->classes; first += 8) {
            const Vector vector = load_vector(logits + first);
            UNROLL for (int n = 0; n < 8; n++) best = first + n < head->classes ? fmaxf(best, vector[n]) : best;
        }
        return best;
    }

    // In cells, from the cell's centre to the box's left, top, right or bottom.
    DEVICE float distance(int side) const {
        const Element* bins = coords + side * head->bins;
        if (head->bins == 1) return widen(*bins);
        float greatest = -INFINITE, total = 0, moment = 0;
        _Pragma("unroll 16") for (int k = 0; k < head->bins; k++) greatest = fmaxf(greatest, widen(bins[k]));
        _Pragma("unroll 16") for (int k = 0; k < head->bins; k++) {
            const float term = expf(widen(bins[k]) - greatest);
            total += term;
            moment += k * term;
        }
        return moment / total;
    }

    DEVICE float certainty() const {
        float doubt = 0;
        if (head->gaussian) for (int k = 1; k < 8; k += 2) doubt += precise_logistic(widen(coords[k]));
        return 1 - doubt / 4;
    }

    // Centre and size, as fractions of the network's input.
    DEVICE float4 box() const {
        if (has_distances()) {
            const float left = distance(0), top = distance(1), right = distance(2), bottom = distance(3);
            const float width = head->side.value, height = head->lines;
            return make_float4((x + .5f + (right - left) / 2) / width, (y + .5f + (bottom - top) / 2) / height,
                               (left + right) / width, (top + bottom) / height);
        }
        const int step = head->gaussian ? 2 : 1;
        auto size = [&](int axis) {
            const float t = widen(coords[(2 + axis) * step]);
            if (head->flat) return head->squared ? t * t : t;
            return (head->activated ? 4 * t * t : expf(t)) * head->anchors[2 * anchor + axis];
        };
        auto centre = [&](int axis, int cell, int cells) {
            const float offset = head->linear_xy ? widen(coords[axis * step]) : squash(coords[axis * step]);
            const float middle = (cell + (head->scale_xy * offset - (head->scale_xy - 1) / 2)) / cells;
            return head->centre_shift ? middle + head->centre_shift * size(axis) : middle;
        };
        return make_float4(centre(0, x, head->side.value), centre(1, y, head->lines), size(0), size(1));
    }
};

// The node at which the walk down the likeliest children stops being sure. A whole warp takes the softmax of each
// group on the way, and of no other.
DEVICE int descend(const Detector& detector, const Element* logits, float hier_thresh) {
    int node = -1;
    float probability = 1, sureness = 1;
    for (int group = 0; group >= 0; group = detector.child_groups[node]) {
        const int start = detector.group_starts[group], count = detector.group_starts[group + 1] - start;
        auto read = [&](int k) { return widen(logits[start + k]); };
        const Softmax share(count, read);
        int first = count - 1;
        for (int k = threadIdx.x % 32; k < count; k += 32)
            if (read(k) == share.greatest) first = min(first, k);
        const int best = start - (int)warp_max(-first);
        probability /= share.total;
        sureness *= probability;
        if (!(sureness > hier_thresh)) return node < 0 ? best : node;
        node = best;
    }
    return node;
}

// The product of the probabilities from the root down to a node, found by one thread.
DEVICE float path_probability(const Detector& detector, const Element* logits, int node) {
    float probability = 1;
    for (; node >= 0; node = detector.parents[node]) {
        const int* bounds = detector.group_starts + detector.groups[node];
        float total = 0;
        for (int k = bounds[0]; k < bounds[1]; k++) total += expf(widen(logits[k]) - widen(logits[node]));
        probability /= total;
    }
    return probability;
}

// A candidate: its score above its (box, class) number, inverted, so that the greatest key is the first in rank.
typedef unsigned long long Key;

DEVICE Key make_key(float score, unsigned pair) { return (Key)__float_as_uint(score) << 32 | ~pair; }
DEVICE float key_score(Key key) { return __uint_as_float(key >> 32); }
DEVICE unsigned key_pair(Key key) { return ~(unsigned)key; }

// A whole warp scores the classes of one box.
template <class Emit>
DEVICE void score_box(const Detector& detector, const Job* jobs, int image, int box, float objectness, Emit emit) {
    const Job& job = jobs[image];
    const Slot slot(detector, image, box);
    const int lane = threadIdx.x % 32, scoring = slot.head->scoring, background = slot.head->background;
    const float certainty = slot.certainty();
    const bool one_class = job.agnostic || job.best_class;
    auto is_allowed = [&](int id) { return !job.allowed || job.allowed[id]; };
    Key best = 0;
    auto offer = [&](int id, float probability) {
        const float score = objectness * probability * certainty;
        if (!(score > job.threshold) || !(job.best_class || is_allowed(id))) return;
        const Key key = make_key(score, (unsigned)box * detector.classes + id);
        if (one_class) best = max(best, key);
        else emit(key);
    };
    if (scoring == TREE && !detector.class_map) {
        const int node = descend(detector, slot.logits, job.hier_thresh);
        if (lane == 0) offer(node, 1);
    } else {
        const int shared = scoring == SOFTMAX ? slot.head->classes + background : 0;
        const Softmax share(shared, [&](int k) { return widen(slot.logits[k - background]); });
        for (int id = lane; id < detector.classes; id += 32) {
            const int k = detector.class_map ? detector.class_map[id] : id;
            const float logit = widen(slot.logits[k]);
            offer(id, scoring == TREE      ? path_probability(detector, slot.logits, k)
                      : scoring == SOFTMAX ? share(logit)
                      : scoring == RAW     ? logit
                                           : precise_logistic(logit));
        }
    }
    if (!one_class) return;
    UNROLL for (int distance = 16; distance; distance /= 2)
        best = max(best, __shfl_xor_sync(ALL_LANES, best, distance));
    if (lane == 0 && best && is_allowed(key_pair(best) % detector.classes)) emit(best);
}

// Shares an image's boxes among `warps` warps. Only those that can pass have their classes scored. They
// come in clumps, so neighbours go to different warps.
template <class Emit>
DEVICE void for_each_candidate(const Detector& detector, const Job* jobs, int image, int warp, int warps, Emit emit) {
    const int lane = threadIdx.x % 32;
    for (int first = warp; first < detector.boxes; first += 32 * warps) {
        float objectness = 0;
        bool passes = false;
        if (first + lane * warps < detector.boxes) {
            const Slot slot(detector, image, first + lane * warps);
            objectness = slot.objectness();
            const float ceiling = slot.has_distances() ? precise_logistic(slot.best_logit()) : objectness;
            passes = ceiling > jobs[image].threshold || slot.head->flat;  // YOLOv1's class values may exceed 1
        }
        for (unsigned rest = __ballot_sync(ALL_LANES, passes); rest; rest &= rest - 1) {
            const int owner = __ffs(rest) - 1;
            score_box(detector, jobs, image, first + owner * warps, __shfl_sync(ALL_LANES, objectness, owner), emit);
        }
    }
}
