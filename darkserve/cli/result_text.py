"""A result as `detect` and `classify` print it."""

from darkserve.formats.darknet.output import console_text
from darkserve.results import Classification, Detections
from darkserve.streams.pictures import Picture, PictureResult
from darkserve.system.terminal import printable


def detections_text(answer: PictureResult[Detections]) -> str:
    found = answer.result
    count = f"{len(found)} object{'s' * (len(found) != 1)}" + (", and more left out" if found.truncated else "")
    return "\n".join([f"{_heading(answer.picture)}: {count}", *_detection_lines(found)])


def _detection_lines(found: Detections) -> list[str]:
    """A line for each, with its children under it."""
    labels = list(map(printable, found.labels))
    if found.track_ids is not None:
        labels = [f"{label} #{track_id}" for label, track_id in zip(labels, found.track_ids.tolist(), strict=True)]
    width = max(map(len, labels), default=0)
    rows = zip(labels, found.scores.tolist(), found.boxes.tolist(), strict=True)
    lines = [
        f"  {label:{width}}  {score:4.0%}  ({x1:.0f}, {y1:.0f}) to ({x2:.0f}, {y2:.0f})"
        for label, score, (x1, y1, x2, y2) in rows
    ]
    if found.children is None:
        return lines
    nested = []
    for line, children in zip(lines, found.children, strict=True):
        nested.append(line)
        if children:
            below = _detection_lines(children) if isinstance(children, Detections) else _class_lines(children)
            nested += [f"  {child}" for child in below]
    return nested


def darknet_text(answer: PictureResult[Detections]) -> str:
    return console_text(answer.result, _heading(answer.picture), answer.timing_ms["infer"])


def classification_text(answer: PictureResult[Classification]) -> str:
    return "\n".join([f"{_heading(answer.picture)}:", *_class_lines(answer.result)])


def _class_lines(ranking: Classification) -> list[str]:
    return [f"  {one.score:7.2%}  {printable(one.label)}" for one in ranking]


def _heading(picture: Picture) -> str:
    place = "" if picture.frame is None else f", frame {picture.frame} at {picture.seconds:.2f} s"
    return printable(picture.source) + place
