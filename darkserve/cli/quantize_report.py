"""How `quantize` prints what it made."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from darkserve.quantization.checking import Comparison
from darkserve.system.terminal import printable


class Int8Report(NamedTuple):
    share: float  # of the FLOPs
    fp16_layers: list[int]  # that could have run in int8
    comparison: Comparison


class Report(NamedTuple):
    output: Path
    bytes: int
    weights_bytes: int
    mean_bits: float
    seen: int  # images
    unseen: int
    task: str | None
    comparison: Comparison
    int8: Int8Report | None


def print_report(report: Report, as_json: bool) -> None:
    print(json.dumps(_fields(report)) if as_json else "\n".join(map(printable, _lines(report))))
    if report.comparison.poor:
        _warn("that is", "Use more --bits" if report.seen else "Use more --bits, or --calibrate with your own images")
    elif report.int8 and report.int8.comparison.poor:
        _warn("int8 gives", "Run the file in fp16, or name more --fp16-layers")


def _warn(subject: str, cure: str) -> None:
    print(f"Warning: {subject} poor agreement. {cure}, and measure with `darkserve eval`.", file=sys.stderr)


def _fields(report: Report) -> dict[str, Any]:
    def compared(comparison: Comparison) -> dict[str, Any]:
        return {**comparison._asdict(), "poor": comparison.poor}

    int8 = report.int8
    return {
        "output": str(report.output),
        "bytes": report.bytes,
        "weights_bytes": report.weights_bytes,
        "mean_bits": report.mean_bits,
        "calibration_images": report.seen,
        **compared(report.comparison),
        "int8": int8 and {"share": int8.share, "fp16_layers": int8.fp16_layers, **compared(int8.comparison)},
    }


def _lines(report: Report) -> list[str]:
    where = "the built-in sample image"
    if report.unseen:
        where = f"{report.unseen} images kept out of calibration"
    elif report.seen:
        where = "the calibration images, which flatter it"
    lines = [
        f"{report.output}: {report.bytes:,} bytes, {report.bytes / report.weights_bytes:.1%} of the weights; "
        f"{report.mean_bits:.2f} bits a weight",
        f"Against fp32 on {where}: {_agreement(report.comparison, report.task)}",
    ]
    int8 = report.int8
    if int8:
        left = f", with --fp16-layers {','.join(map(str, int8.fp16_layers))}" if int8.fp16_layers else ""
        lines.append(f"int8 takes {int8.share:.1%} of the FLOPs{left}")
        lines.append(f"In int8, on the same images: {_agreement(int8.comparison, report.task)}")
    elif report.seen:
        lines.append("No layer is left for int8 to speed up, so this file runs in fp32 and fp16 alone")
    return lines


def _agreement(comparison: Comparison, task: str | None) -> str:
    text = f"the outputs differ by {comparison.output_error:.1%}"
    if comparison.agreement is None:
        return text
    answers = f"{comparison.answers} confident boxes" if task == "detect" else "the best classes"
    return f"{text}, and {comparison.agreement:.1%} of {answers} agree"
