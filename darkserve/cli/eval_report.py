"""What `darkserve eval` prints for people."""

from typing import Any

from darkserve.cli.tables import print_table
from darkserve.system.terminal import printable

Report = dict[str, Any]  # a line of --json
_Columns = dict[str, tuple[str, str]]  # by heading: the key, and its format

_ACCURACY = {"AP>": ("ap", ".4f"), "AP50>": ("ap50", ".4f"), "Darknet mAP>": ("darknet_map", ".4f")}
_CLASS_ACCURACY = {"AP>": ("ap", ".4f"), "AP50>": ("ap50", ".4f"), "Darknet AP>": ("darknet_ap", ".4f")}
_COUNTS = {
    **{f"{key.upper()}>": (key, ",") for key in ("tp", "fp", "fn")},
    **{f"{key.title()}>": (key, ".3f") for key in ("precision", "recall", "f1")},
    "Mean IoU>": ("mean_iou", ".3f"),
}
_BEST = {"Best threshold>": ("best_threshold", ""), "Its F1>": ("best_f1", ".3f")}
_COMPARISON = {
    "Agreement>": ("agreement", ".1%"),
    "Score change>": ("score_change", ".4f"),
    "Images/s>": ("images_per_s", ",.1f"),
}
_WORST_SHOWN = 3


def print_report(reports: list[Report], classes: int) -> None:
    """The totals come last, where a long list of classes cannot push them off the screen."""
    first = reports[0]
    comparing = "agreement" in first
    key = "weights" if "rank" in first else "precision"
    rows = first["classes"]
    if rows:
        if comparing:
            _print_compared_classes(reports)
        else:
            _print_classes(first)
        _print_worst(first)
        print()
    images = f"{first['images']:,} image{'s' * (first['images'] > 1)}"
    objects = f"{sum(row['objects'] for row in rows):,} objects" if rows else "no labels"
    print(printable(f"{first['model']} on {first['device']}: {images}, {objects}"))
    columns = (_ACCURACY if rows else {}) | (_COMPARISON if comparing else {})
    print_table([key.title(), *columns], [[report[key], *_cells(report, columns)] for report in reports])
    if not rows:
        return
    absent = classes - len(rows)
    if absent:
        print(f"Classes with no objects: {absent} of {classes}. Darknet's mAP counts each as 0; AP does not.")
    print("\nAt threshold {threshold:g} and IoU {iou:g}:".format_map(first["counts"]))
    print_table(
        ["Weights" if key == "weights" else "", *_COUNTS, *_BEST],
        [[report[key], *_cells(report["counts"], _COUNTS), *_cells(report, _BEST)] for report in reports],
    )
    if first["darknet_counts"]["undercount"]:
        print(
            "Darknet counts TP {tp:,}, FP {fp:,} and FN {fn:,}, since it loses {undercount:,} of the true detections "
            "to weaker duplicates.".format_map(first["darknet_counts"])
        )


def _cells(row: dict[str, Any], columns: _Columns) -> list[str]:
    return ["-" if row.get(key) is None else f"{row[key]:{form}}" for key, form in columns.values()]


def _class_cells(row: dict[str, Any]) -> list[str]:
    return [str(row["class_id"]), row["label"], f"{row['objects']:,}"]


def _print_classes(report: Report) -> None:
    if "rank" in report:
        print(f"The best weights, {printable(report['weights'])}:")
    print_table(
        ["Id>", "Class", "Objects>", *_CLASS_ACCURACY, *_COUNTS],
        [
            [*_class_cells(row), *_cells(row, _CLASS_ACCURACY), *_cells(row["counts"], _COUNTS)]
            for row in sorted(report["classes"] + report["absent_classes"], key=lambda row: row["class_id"])
        ],
    )


def _print_compared_classes(reports: list[Report]) -> None:
    columns = [(report, key) for key in ("ap", "ap50") for report in reports]
    print_table(
        ["Id>", "Class", "Objects>", *(f"{key.upper()} {report['precision']}>" for report, key in columns)],
        [
            [*_class_cells(row), *(f"{report['classes'][place][key]:.4f}" for report, key in columns)]
            for place, row in enumerate(reports[0]["classes"])
        ],
    )


def _print_worst(report: Report) -> None:
    worst = report["worst_images"][:_WORST_SHOWN]
    if worst:
        print()
        print_table(["Most mistakes", "FP>", "FN>"], [[row["image"], str(row["fp"]), str(row["fn"])] for row in worst])
