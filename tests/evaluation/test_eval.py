"""`darkserve eval` on the three images of `scenes.py`."""

import json

import numpy as np
import pytest
from PIL import Image

from darkserve import DarkserveError, evaluate, load
from tests.cli.running import darkserve, json_lines, refusal, write_scene
from tests.evaluation.scenes import AP, EXPECTED, GREEN, OPTIONS, RED, SCENES, write_coco
from tests.networks import write_detector


def test_every_layout_gives_the_same_scores(folder, scores, tmp_path):
    (listed := folder.with_name("valid.txt")).write_text("".join(f"data/obj/{name}.png\n" for name in SCENES))
    (data := folder.with_name("obj.data")).write_text("classes= 3\r\nvalid  = /home/x/data/valid.txt # held out\r\n")
    (windows := tmp_path / "list.txt").write_text("".join(f'"C:\\set\\{name}.png"\r\n\r\n' for name in SCENES))
    assert scores(folder) == scores(listed) == scores(data) == scores(windows, "--images", folder) == EXPECTED
    assert scores(write_coco(folder / "a.json")) == scores(write_coco(tmp_path / "a.json"), "--images", folder)
    assert scores(write_coco(folder.rename(tmp_path / "images").with_name("a.json"))) == EXPECTED


@pytest.mark.parametrize("images", ["JPEGImages", "images", "images/val2017"])
def test_labels_may_be_in_a_folder_of_their_own(folder, scores, tmp_path, images):
    for path in list(folder.iterdir()):
        place = images if path.suffix == ".png" else "/".join(["labels", *images.split("/")[1:]])
        (tmp_path / "set" / place).mkdir(parents=True, exist_ok=True)
        path.rename(tmp_path / "set" / place / path.name)
    assert scores(tmp_path / "set") == EXPECTED


def test_labels_as_people_save_them(folder, scores):
    text = "\ufeff# two\r\n0.0\t.375  6.25e-1 0.25 +0.25 \r\n\r\n" + GREEN
    (folder / "a.txt").write_bytes(text.encode())
    (folder / "classes.txt").write_text("red\ngreen\nblue\n")
    assert scores(folder) == EXPECTED


def test_difficult_boxes_are_neither_sought_nor_held_against_it(folder, scores):
    folder.with_name("valid.txt").write_text("".join(f"obj/{name}.png\n" for name in SCENES))
    folder.with_name("hard.txt").write_text("".join(f"obj/hard_{name}.png\n" for name in SCENES))
    (folder / "hard_c.txt").write_text("1 0.625 0.625 0.25 0.25")
    (data := folder.with_name("obj.data")).write_text("valid=valid.txt\ndifficult=hard.txt")
    assert scores(data)[2:] == pytest.approx(((1 + 51 / 101) / 2, 1.5 / 3))


@pytest.mark.parametrize(("size", "flags"), [((64, 64), ()), ((200, 40), ("--letterbox",))])
def test_our_own_label_files_and_darknets_are_read_back(detector_cfg, scores, tmp_path, size, flags):
    cfg = detector_cfg.read_text()
    detector_cfg.write_text(cfg.replace("anchors=16,16", "anchors=30,40"))  # so that boxes pass the image's edges
    write_scene(tmp_path / "own" / "a.png", {(0, 0): "red", (3, 0): "blue"}, size=size, grid=(4, 1))
    write_scene(tmp_path / "own" / "empty.png", {}, size=size)
    darkserve("detect", "-m", detector_cfg, tmp_path / "own", "--save-labels", "--threshold", 0.3, *OPTIONS, *flags)
    assert scores(tmp_path / "own", *flags)[:3] == pytest.approx((2, 1, 1))
    model = load(detector_cfg, device="reference")
    for image in (tmp_path / "own").glob("*.png"):  # as Darknet writes them: not clipped
        found = model.detect(image, letterbox=bool(flags), threshold=0.3)
        boxes, best = np.unique(found.relative_boxes, axis=0, return_index=True)
        np.savetxt(image.with_suffix(".txt"), np.column_stack([found.class_ids[best], boxes]))
    assert any(x - width / 2 < 0 for _, x, _, width, _ in np.loadtxt(tmp_path / "own" / "a.txt"))
    assert scores(tmp_path / "own", *flags) == pytest.approx((2, 1, 1, 2 / 3))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("3 0.5 0.5 0.1 0.1", "class 3 is out of range: the model's classes are 0 to 2"),
        ("-1 0.5 0.5 0.1 0.1", "class -1 is out of range"),
        ("0.5 0.5 0.1 0.1 1", "class 0.5 is out of range"),
        ("red 0.5 0.5 0.1 0.1", "expected five numbers"),
        ("0 0.5 0.5 0.1", "expected five numbers"),
        ("0 0.9 0.5 0.5 0.1 0.1", "expected five numbers"),
        ("0 nan 0.5 0.1 0.1", "expected five numbers"),
        ("0 0,5 0,5 0,1 0,1", "points for decimals"),
        ("0 0.5 0.5 -0.1 0.1", "cannot be negative"),
        ("0 24 40 16 16", "looks like pixels"),
        ("0 0 0 16 16", "looks like pixels"),
        ("0 8 8 24 8 24 24", "no polygon in fractions"),
        ("0 0.5 0.5 0.1 0.1 0.4 0.4 2 0.6 0.6 2", "kpt_shape"),
    ],
)
def test_a_bad_label_line_is_named(folder, refused, line, complaint):
    (folder / "c.txt").write_text(f"{RED}\n{line}\n")
    message = refused(folder)
    assert message.startswith(f"{folder / 'c.txt'}, line 2: ")
    assert complaint in message


def test_missing_and_broken_files_are_named(folder, refused, tmp_path):
    (listed := folder / "list.txt").write_text("a.png\n" + "gone.png\n" * 12)
    assert "list.txt, line 2: the image 'gone.png' is not found" in refused(listed)
    assert refused(listed).endswith(
        "and 2 more\n  If all the images are in another folder, give it with --images DIR.\n"
    )
    (data := tmp_path / "obj.data").write_text("classes=3")
    assert "has no line `valid = LIST`" in refused(data)
    assert "no such file" in refused(tmp_path / "none")
    assert "is one image" in refused(folder / "a.png")
    (folder / "a.png").write_text("no image")
    assert "a.png" in refused(folder)


def test_doubtful_files_are_warned_of(detector_cfg, folder):
    (folder / "c.txt").rename(folder / "notes.txt")
    (folder / "gone.txt").write_text(RED)
    (folder / "a.txt").write_text("0 0.5 1.7 0.1 0.1")
    log = darkserve("eval", detector_cfg, folder, *OPTIONS).stderr
    assert f"count as images with no objects:\n  {folder / 'c.png'}\n" in log
    assert log.endswith(f"so they are left out:\n  {folder / 'gone.txt'}\n")
    assert "a.txt, line 1: this box lies outside the image" in log


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda c: c["images"][0].update(file_name="gone.png"), "the image 'gone.png' is not found"),
        (lambda c: c["images"][0].update(width=32), "measures 64x64 when upright, but its labels are for 32x64"),
        (lambda c: c["images"].append(c["images"][0]), "two images have the id 'a'"),
        (lambda c: c["annotations"][1].update(image_id=9), "annotations[1]: no image has the id 9"),
        (lambda c: c["annotations"][1].update(category_id=9), "annotations[1]: no category has the id 9"),
        (lambda c: c["annotations"][1].update(bbox=[1, 2, 3]), "annotations[1] bbox"),
        (lambda c: c.pop("images"), "is not COCO's JSON"),
    ],
)
def test_a_fault_in_coco_json_is_named(folder, refused, change, complaint):
    assert complaint in refused(write_coco(folder / "a.json", change))


def test_the_report_the_detections_and_the_plot(detector_cfg, folder, refused, tmp_path):
    coco, out, plot = write_coco(folder / "a.json"), tmp_path / "found.json", tmp_path / "curves.png"
    text = darkserve("eval", detector_cfg, coco, "--out", out, "--plot", plot, *OPTIONS).stdout
    rows = [line.split() for line in text.splitlines()]
    assert ["1", "green", "2", "0.2525", "0.2525", "0.2500", "1", "1", "1", "0.500", "0.500", "0.500", "0.500"] in rows
    assert ["fp32", "3", "1", "1", "0.750", "0.750", "0.750", "0.750", "0.5", "0.750"] in rows
    assert ["fp32", "0.6262", "0.6262", "0.4167"] in rows
    best = json.loads(out.read_text())[0]
    assert (best["image_id"], best["category_id"], best["bbox"]) == ("a", 3, [16, 32, 16, 16])
    assert Image.open(plot).convert("RGB").getpixel((535, 365)) == (0, 0x72, 0xB2)  # the mean is 0.5 at recall 0.75
    darkserve("eval", detector_cfg, coco, "--out", out, "--plot", plot, *OPTIONS)  # it replaces its own


@pytest.mark.parametrize(
    "text", ["[]", '[{"id": 1}]', '[\n{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 0.5}\n]\n']
)
def test_another_programs_file_is_replaced_only_on_request(detector_cfg, folder, refused, tmp_path, text):
    (out := tmp_path / "theirs.json").write_text(text)
    photo = (plot := write_scene(tmp_path / "photo.png")).read_bytes()
    assert "--overwrite" in refused(folder, "--out", out)
    assert "--overwrite" in refused(folder, "--plot", plot)
    assert (out.read_text(), plot.read_bytes()) == (text, photo)
    darkserve("eval", detector_cfg, folder, "--out", out, "--plot", plot, "--overwrite", *OPTIONS)
    assert json.loads(out.read_text())[0]["file_name"] == str(folder / "a.png")
    assert plot.read_bytes() != photo


def test_an_input_is_never_replaced(folder, refused, tmp_path):
    coco = write_coco(folder / "a.json")
    (link := tmp_path / "link.json").symlink_to(folder / "a.txt")
    for source, flag, path in ((coco, "--out", coco), (folder, "--plot", folder / "a.png"), (folder, "--out", link)):
        before = path.read_bytes()
        assert "would overwrite the input" in refused(source, flag, path, "--overwrite")
        assert path.read_bytes() == before


def test_precisions_side_by_side_with_and_without_labels(detector_cfg, folder, refused):
    full, half = json_lines("eval", detector_cfg, folder, "--compare", "fp16", *OPTIONS)
    assert (full["precision"], half["precision"]) == ("fp32", "fp16")
    assert half["ap"] == pytest.approx(AP)
    assert full["score_change"] == 0 < half["score_change"] < 1e-3
    assert "AP50 fp16" in darkserve("eval", detector_cfg, folder, "--compare", "fp32,fp16", *OPTIONS).stdout
    for labels in folder.glob("*.txt"):
        labels.unlink()
    _, half = json_lines("eval", detector_cfg, folder, "--compare", "fp32,fp16", *OPTIONS)
    assert (half["ap"], half["agreement"], half["agreement_boxes"]) == (None, 1, 8)
    assert half["images_per_s"] > 0
    assert "no labelled objects" in refused(folder)
    assert "darkserve quantize MODEL --calibrate DIR" in refused(folder, "--compare", "fp32,fp16,int8")


def test_scoring_uses_its_own_threshold_and_all_classes(detector_cfg, folder):
    detector_cfg.with_name("darkserve.toml").write_text('threshold = 0.99\nclasses = ["blue"]\n')
    assert json_lines("eval", detector_cfg, folder, "--device", "cpu")[0]["ap"] == pytest.approx(AP)


def test_the_threshold_changes_the_counts_and_never_the_ap(detector_cfg, folder, refused):
    (report,) = json_lines("eval", detector_cfg, folder, "--threshold", 0.99, *OPTIONS)
    assert (report["images"], report["ap"], report["ap50"], report["darknet_map"]) == EXPECTED
    assert [report["counts"][key] for key in ("threshold", "tp", "fp", "fn")] == [0.99, 0, 0, 4]
    for flag, value in (("--threshold", 25), ("--iou", 50), ("--points", 1)):
        assert refused(folder, flag, value).startswith(f"{flag[2:]} must be")


@pytest.mark.parametrize(("blue", "undercount"), [(0, 0), (100, 1)])
def test_only_darknets_counts_follow_its_order(detector_cfg, tmp_path, blue, undercount):
    """Two cells' boxes claim one object. Darknet lists the weak one first if it has the better score for blue."""
    detector_cfg.write_text(detector_cfg.read_text().replace("anchors=16,16", "anchors=40,16"))
    image = write_scene(tmp_path / "set" / "a.png", {(1, 2): "red", (2, 2): (100, 0, blue)})
    image.with_suffix(".txt").write_text("0 0.5 0.625 0.625 0.25")
    (report,) = json_lines("eval", detector_cfg, image.parent, "--threshold", 0.5, *OPTIONS)
    keys = "tp", "fp", "fn", "undercount"
    for row in report, report["classes"][0]:
        assert [row["counts"][key] for key in keys] == [1, 0, 0, 0]
        assert [row["darknet_counts"][key] for key in keys] == [1 - undercount, undercount, undercount, undercount]
    assert report["best_f1"] == 1
    printed = darkserve("eval", detector_cfg, image.parent, "--threshold", 0.5, *OPTIONS).stdout
    assert ("Darknet counts TP 0, FP 1 and FN 1" in printed) == bool(undercount)
    assert (report["darknet_map"], report["worst_images"]) == (pytest.approx(1 / 3), [])


def test_the_boxes_are_those_of_detect(detector_cfg, tmp_path):
    detector_cfg.write_text(detector_cfg.read_text().replace("anchors=16,16", "anchors=60,50") + "nms_kind=diounms\n")
    colours = np.random.default_rng(0).integers(256, size=(4, 4, 3))
    image = write_scene(tmp_path / "set" / "a.png", {cell: tuple(colours[cell]) for cell in np.ndindex(4, 4)})
    image.with_suffix(".txt").write_text(RED)
    darkserve("eval", detector_cfg, image.parent, "--out", tmp_path / "found.json", *OPTIONS)
    model = load(detector_cfg, device="reference")
    found = model.detect(image, threshold=0.005)
    assert 3 < len(found) < len(model.detect(image, threshold=0.005, nms=0))
    rows = [
        (row["category_id"], *row["bbox"][:2], row["score"])
        for row in json.loads((tmp_path / "found.json").read_text())
    ]
    np.testing.assert_allclose(rows, np.column_stack([found.class_ids, found.boxes[:, :2], found.scores]), atol=1e-3)


def test_python_gives_what_the_command_prints(detector_cfg, folder):
    with load(detector_cfg, device="reference") as model:
        result = evaluate(model, str(folder), threshold=0.5, iou=0.75)
        assert [result.to_dict()] == json_lines(
            "eval", detector_cfg, folder, "--threshold", 0.5, "--iou", 0.75, *OPTIONS
        )
        assert (result.ap, result.counts["tp"]) == (pytest.approx(AP), 3)
        with pytest.raises(DarkserveError, match="no such file"):
            evaluate(model, folder / "none")
    with pytest.raises(DarkserveError, match="takes a model"):
        evaluate(detector_cfg, folder)


def test_a_linked_subfolder_is_scored_once(folder, scores, tmp_path):
    (other := tmp_path / "other").mkdir()
    for path in list(folder.glob("a.*")):
        path.rename(other / path.name)
    for name, target in (("linked", other), ("again", other), ("loop", folder)):
        (folder / name).symlink_to(target)
    assert scores(folder) == EXPECTED


def test_escape_codes_do_not_reach_the_terminal(folder, tmp_path):
    cfg = write_detector(tmp_path / "m\x1b[2J", labels=("r\x1b[31m", "g\x07", "b"))
    for path in list(folder.glob("c.*")):
        path.rename(path.with_stem("c\x1b[H"))
    pictures = "--plot", tmp_path / "p.png", "--confusion", tmp_path / "c.png", "--mistakes", tmp_path / "drawn"
    for words in (("eval", cfg.parent, folder, "--weights", cfg.parent, *pictures, *OPTIONS), ("inspect", cfg.parent)):
        done = darkserve(*words)
        assert "m\\x1b[2J" in done.stdout
        assert not {"\x1b", "\x07"} & set(done.stdout + done.stderr)


def test_a_classifier_is_refused(classifier_cfg, folder):
    assert "cannot detect" in refusal("eval", classifier_cfg, folder, *OPTIONS)


def test_every_class_of_a_box_is_scored_though_the_model_gives_only_its_best(detector_cfg, tmp_path):
    (detector_cfg.parent / "darkserve.toml").write_text("best_class = true")
    image = write_scene(tmp_path / "set" / "a.png", {(1, 2): (255, 0, 200)})
    image.with_suffix(".txt").write_text("2 0.375 0.625 0.25 0.25")
    (report,) = json_lines("eval", detector_cfg, image.parent, *OPTIONS)
    assert (report["counts"]["tp"], report["ap50"]) == (1, pytest.approx(1))
