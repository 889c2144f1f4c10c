"""The kinds of ONNX file that darkserve knows and cannot run, each with its cause and its cure."""

from collections.abc import Sequence

from darkserve.errors import ModelError
from darkserve.formats.onnx.file import OnnxFile
from darkserve.formats.onnx.heads import levels_of
from darkserve.formats.onnx.program import Program
from darkserve.formats.onnx.tail import CutMap
from darkserve.formats.text import quoted

_OTHER_RESULTS = {"segment": "masks", "pose": "keypoints", "obb": "turned boxes"}
_TRANSFORMER_OPERATORS = {"GridSample", "LayerNormalization"}


def refuse_other_models(file: OnnxFile) -> None:
    """What shows before any node is followed."""
    if file.producer == "darkserve":
        raise ModelError(
            "`darkserve export` wrote it, for other programs. Give darkserve the model that it was exported from."
        )
    task = file.metadata.get("task", "detect")
    if task in _OTHER_RESULTS:
        raise _gives(_OTHER_RESULTS[task])
    if task not in ("detect", "classify"):
        raise ModelError(f"its task is {quoted(task)}, and darkserve only detects and classifies. Use such a model.")
    if _TRANSFORMER_OPERATORS.intersection(node.op for node in file.program.nodes):
        raise ModelError(
            "it is a transformer, such as RT-DETR, which darkserve does not run. Use a YOLO, or run this file with "
            "ONNX Runtime."
        )
    ranks = sorted(map(len, file.output_shapes))
    if ranks == [3, 4] and max(file.output_shapes, key=len)[2] != 1:  # the boxes, and maps to mix the masks from
        raise _gives("masks")
    if len(file.inputs) != 1:
        raise ModelError(f"it has {len(file.inputs)} inputs. Export it with the image as its only input.")
    shape, floats = file.inputs[0]
    if not floats or len(shape) != 4 or (shape[1] or 3) > 16:
        raise ModelError(
            "its input is not floats of the shape (batch, channels, height, width). Export it with no pre-processing."
        )


def refuse_own_preprocessing(program: Program) -> None:
    if any(node.op in ("Add", "Sub", "Mul", "Div") and program.input in node.inputs for node in program.nodes):
        raise ModelError("it scales or shifts the image itself. Export it with no pre-processing.")


def unproven(maps: Sequence[CutMap]) -> ModelError:
    """Why no reading of the maps at the cut gave the file's own results."""
    levels = levels_of(maps)
    widths = [each.channels for each in levels[0]] if levels else []
    if len(widths) == 3 and widths[0] % 4 == 0 and widths[:2] != [4, 1]:
        return _gives("turned boxes" if 1 in widths[2:] else "keypoints or masks")
    return ModelError(
        "it does not decode its boxes as any YOLO that darkserve knows, so darkserve's boxes would differ from its "
        "own. Export it as its makers do, with no added post-processing, or run this file with ONNX Runtime."
    )


def _gives(results: str) -> ModelError:
    return ModelError(
        f"it gives {results}, and darkserve gives only upright boxes. Export a model that was trained for detection."
    )
