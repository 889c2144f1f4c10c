"""The structures that kernels take, field for field as in kernels/."""

from ctypes import Structure, c_float, c_int, c_uint, c_uint64
from functools import cache

Pointer = c_uint64


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Divisor(Structure):
    _fields_ = (("value", c_int), ("multiplier", c_uint), ("shift", c_uint))

    @staticmethod
    @cache
    def of(value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        return Divisor(value, ((1 << shift) - value << 32) // value + 1, shift)


class Map(Structure):
    _fields_ = (
        ("data", Pointer),
        *_fields(c_int, "stride channels"),
        *_fields(Divisor, "padded_channels vectors width height"),
    )


class Window(Structure):
    _fields_ = _fields(c_int, "size_y size_x stride_y stride_x before_y before_x dilation")


class Output(Structure):
    _fields_ = (
        *_fields(Pointer, "first second residual bias sum_scales overflow"),
        *_fields(c_int, "first_stride second_stride residual_stride second_start padded_channels rows"),
        *_fields(Divisor, "width height"),
        *_fields(c_int, "conv_width conv_height"),
        *_fields(c_float, "first_inverse_scale second_inverse_scale residual_scale"),
    )


class Gemm(Structure):
    _fields_ = (
        *_fields(Pointer, "filters next_filters partial_sums arrivals"),
        *_fields(c_int, "filter_count pitch_bytes next_bytes steps steps_per_share pointwise backwards"),
        *_fields(c_int, "channels_per_group step_pieces step_x step_y"),
        *_fields(Divisor, "column_tiles pieces_per_tap size_x per_group"),
    )


class Schedule(Structure):
    _fields_ = (
        ("next_filters", Pointer),
        *_fields(c_int, "next_bytes stages tiles steps tap_depth pointwise backwards"),
        *_fields(Divisor, "cluster column_tiles steps_per_tap size_x"),
    )


class Patches(Structure):
    _fields_ = (
        *_fields(Pointer, "filters first_filters first_bias"),
        *_fields(c_int, "filter_count pitch first_pitch first_before_y first_before_x width height count backwards"),
        *_fields(Divisor, "across down"),
    )


class BlockWeights(Structure):
    _fields_ = (
        *_fields(Pointer, "expand depthwise project expand_bias depthwise_bias"),
        *_fields(c_int, "expand_pitch project_pitch wide_channels"),
    )


class Pyramid(Structure):
    _fields_ = (("outputs", Map * 3), ("reaches", c_int * 3), ("levels", c_int), ("pieces", Divisor))


class Attention(Structure):
    _fields_ = (
        *_fields(Map, "queries keys values out"),
        ("overflow", Pointer),
        *_fields(Divisor, "parts areas shares"),
        ("tokens", c_int),
        ("scale", c_float),
    )


class LinkWeights(Structure):
    _fields_ = (*_fields(Pointer, "filters bias"), ("pitch", c_int))


@cache
def chain_type(inputs: int, outputs: int, links: int) -> type[Structure]:
    class Chain(Structure):
        _fields_ = (
            ("inputs", Map * inputs),
            ("outputs", Map * outputs),
            ("weights", LinkWeights * links),
            ("overflow", Pointer),
            *_fields(c_int, "tiles backwards"),
            *_fields(Divisor, "across down"),
        )

    return Chain


class Packed(Structure):
    _fields_ = (
        *_fields(Pointer, "words levels starts"),
        *_fields(c_int, "columns rows bits tap_step"),
        *_fields(Divisor, "words_per_column taps"),
    )


class Chroma(Structure):
    _fields_ = (
        ("data", Pointer),
        *_fields(c_int, "line_step pixel_step v_step left top"),
        *_fields(c_int, "black y red_v green_u green_v blue_u"),
    )


class Job(Structure):
    _fields_ = (
        *_fields(Pointer, "input allowed summary"),
        *_fields(c_int, "width height line_step pixel_step channel_step paired_lines"),
        *_fields(c_int, "placed_width placed_height left top repeat_edges"),
        *_fields(c_float, "threshold nms hier_thresh"),
        *_fields(c_int, "agnostic best_class max_detections"),
    )


class Head(Structure):
    _fields_ = (
        *_fields(Map, "map class_logits"),
        ("anchors", Pointer),
        *_fields(Divisor, "slots side"),
        *_fields(c_int, "first_box lines classes entries objectness_entry scoring"),
        *_fields(c_int, "flat activated squared gaussian background linear_xy bins"),
        *_fields(c_float, "scale_xy centre_shift least_objectness"),
    )


@cache
def detector_type(heads: int) -> type[Structure]:
    class Detector(Structure):
        _fields_ = (
            *_fields(Pointer, "class_map parents groups child_groups group_starts"),
            *_fields(c_int, "boxes classes input_width input_height halves_margins"),
            ("distance_power", c_float),
            ("heads", Head * heads),
        )

    return Detector
