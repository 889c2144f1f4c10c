#pragma once
#include "common.cuh"

// What comes back for an image: this, and then its rows or planes. Mirrors `SUMMARY_WORDS` in staging.py.
struct __align__(32) Summary {
    int overflowed, count, truncated;
};

// One image of a batch. A CUDA graph fixes its kernels' arguments, so whatever differs between calls is here.
// Mirrors `Job` in arguments.py.
struct Job {
    const void* input;    // bytes, or fp32 planes; null where a batch does not fill its bucket
    const char* allowed;  // for each class; null allows all
    Summary* summary;     // in the host's memory
    int width, height, line_step, pixel_step, channel_step;  // the steps are in bytes, and may turn the image
    int paired_lines;  // the input holds only the two lines that each resized line reads, one pair after another
    int placed_width, placed_height, left, top, repeat_edges;
    float threshold, nms, hier_thresh;
    int agnostic, best_class, max_detections;
};
