"""How `bench` prints its measurements."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

from darkserve.bench.timing import Check, Measurement
from darkserve.cli.tables import print_table
from darkserve.engines.engine import KernelTime


def _rate(amount: int, kernel: KernelTime) -> float:
    """Thousands of millions a second."""
    return amount / kernel.milliseconds / 1e6 if kernel.milliseconds > 0 else 0.0


def _kernel_fields(kernel: KernelTime) -> dict[str, Any]:
    rates = {"tflops": _rate(kernel.flops, kernel) / 1000, "gb_per_s": _rate(kernel.bytes, kernel)}
    return {"layer": kernel.layer, "kernel": kernel.name, "ms": kernel.milliseconds, **rates}


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None  # a failed check's error can be NaN
    return value


def print_json(measurements: Sequence[Measurement]) -> None:
    for row in measurements:
        layers = None if row.layers is None else [_kernel_fields(kernel) for kernel in row.layers]
        print(json.dumps(_for_json({**dataclasses.asdict(row), "layers": layers})))


def _figure(value: float | None, unit: str = "") -> str:
    """At least three significant digits, and no exponent."""
    if value is None:
        return "-"
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:,.{decimals}f}{unit}"


def _print_kernels(row: Measurement, kernels: Sequence[KernelTime]) -> None:
    total = sum(kernel.milliseconds for kernel in kernels)
    print(f"{row.precision}, batch {row.batch}: {len(kernels)} kernels, {_figure(total)} ms when timed one by one")
    print_table(
        ["Layer>", "Kernel", "ms>", "Share>", "TFLOP/s>", "GB/s>"],
        [
            [
                str(kernel.layer),
                kernel.name,
                f"{kernel.milliseconds:.4f}",
                f"{kernel.milliseconds / (total or 1):.1%}",
                _figure(_rate(kernel.flops, kernel) / 1000 or None),
                _figure(_rate(kernel.bytes, kernel)),
            ]
            for kernel in kernels
        ],
    )
    print()


def _check_line(row: Measurement, check: Check) -> str:
    return (
        f"{'PASS' if check.passed else 'FAIL'}  {row.precision}, batch {row.batch}: "
        f"largest error {check.largest_error:.1e} of the output's spread. "
        f"An image takes {_figure(check.cpu_ms_per_image)} ms in NumPy on the CPU and "
        f"{_figure(row.forward_ms / row.batch)} ms on {row.device}: a speed-up of {_figure(check.speed_up, 'x')}"
    )


def print_text(measurements: Sequence[Measurement], title: str) -> None:
    for row in measurements:
        if row.layers is not None:
            _print_kernels(row, row.layers)
    print(f"{title}, on {measurements[0].device} ({measurements[0].hardware})")
    columns = {
        "Precision": [row.precision for row in measurements],
        "Batch>": [str(row.batch) for row in measurements],
        "Forward ms>": [_figure(row.forward_ms) for row in measurements],
        "From file ms>": [_figure(row.from_file_ms) for row in measurements],
        "Speed-up>": [_figure(row.speed_up, "x") for row in measurements],
        "FLOPs in int8>": ["-" if row.int8_share is None else f"{row.int8_share:.1%}" for row in measurements],
        "TFLOP/s>": [_figure(row.tflops) for row in measurements],
        "End to end ms>": [_figure(row.end_to_end_ms) for row in measurements],
        "Images/s>": [_figure(row.images_per_s) for row in measurements],
        "Boxes>": ["-" if row.boxes is None else str(row.boxes) for row in measurements],
        "Workspace>": [_figure(row.workspace_bytes / 1e6, " MB") for row in measurements],
    }
    shown = {heading: cells for heading, cells in columns.items() if set(cells) != {"-"}}
    print_table(list(shown), zip(*shown.values(), strict=True))
    for row in measurements:
        if row.check:
            print(_check_line(row, row.check))
