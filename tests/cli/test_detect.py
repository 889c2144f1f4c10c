import json
import os

import numpy as np
import pytest
from PIL import Image

import darkserve as api
from darkserve.errors import OptionError
from darkserve.media.inputs import find_inputs
from tests import networks
from tests.cli.running import darkserve, disk_of, json_lines, labels, on_cpu, refusal, write_scene


@pytest.fixture
def detect(detector_cfg):
    return on_cpu("detect", detector_cfg)


def test_a_json_line_is_the_reply_and_its_source(detect, detector_cfg, tmp_path):
    image = write_scene(tmp_path / "a photo é.png", {(1, 2): "red", (3, 0): "blue"}, size=(128, 96))
    (line,) = json_lines(*detect, image)
    assert set(line.pop("timing_ms")) == {"decode", "queue", "infer"}
    assert line == {"source": str(image), **api.load(detector_cfg, device="cpu").detect(image).to_dict()}
    assert sorted(labels(line)) == ["blue", "red"]


def test_plain_output_and_options(detect, tmp_path):
    image = write_scene(tmp_path / "a.png", {(1, 2): "white"})
    assert darkserve(*detect, image, "--classes", "green").stdout.splitlines() == [
        f"{image}: 1 object",
        "  green   98%  (16, 32) to (32, 48)",
    ]
    assert darkserve(*detect, image, "--threshold", 0.99).stdout == f"{image}: 0 objects\n"


def test_flags_win_over_the_models_own_defaults(detect, detector_cfg, tmp_path):
    detector_cfg.with_name("darkserve.toml").write_text("agnostic = true\n")
    image = write_scene(tmp_path / "a.png", {(1, 2): "white"})
    assert [len(labels(json_lines(*detect, image, *flag)[0])) for flag in ([], ["--no-agnostic"])] == [1, 3]


def test_a_folder_keeps_its_order_and_bad_files_are_skipped(detect, tmp_path):
    colours = [networks.LABELS[k * k % 3] for k in range(60)]
    paths = [write_scene(tmp_path / "in" / f"{k:02}.png", {(0, 0): colour}) for k, colour in enumerate(colours)]
    (tmp_path / "in" / "30-cut.png").write_bytes(paths[0].read_bytes()[:60])
    done = darkserve(*detect, tmp_path / "in", tmp_path / "absent.jpg", "--json", status=2)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(line["source"], labels(line)) for line in lines] == [
        (str(p), [c]) for p, c in zip(paths, colours, strict=True)
    ]
    assert "30-cut.png: The image is cut off" in done.stderr
    assert "absent.jpg: no such file or folder" in done.stderr


def test_folders_patterns_and_lists_name_their_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "set/a.png",
        "set/B.JPG",
        "set/deep/c d.png",
        "set/._a.png",
        "set/.git/x.png",
        "set/out/a.png",
        "[1].png",
    ):
        write_scene(tmp_path / name)
    (tmp_path / "set/notes.md").write_text("no image")
    (tmp_path / "set/list.txt").write_bytes('\ufeffset/a.png\r\n\r\n  "deep/c d.png" \r\nlost.png'.encode())

    assert find_inputs(["set/"], [tmp_path / "set/out"]).files == ["set/B.JPG", "set/a.png", "set/deep/c d.png"]
    assert find_inputs(["set/**/*.png"]).files == ["set/a.png", "set/deep/c d.png", "set/out/a.png"]
    assert find_inputs(["[1].png"]).files == ["[1].png"]
    assert find_inputs(["set/list.txt"]).files == ["set/a.png", "set/deep/c d.png", "lost.png"]


def test_linked_folders_are_followed_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "set/real/a.png", "other/b.png", "other/deep/c.png", "neighbour/d.png":
        write_scene(tmp_path / name)
    links = {
        "set/alias": "real",
        "set/one": "../other",
        "set/two": "../other/deep",
        "set/up": "..",
        "other/back": "../set",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    inputs = find_inputs(["set"])
    assert (inputs.files, inputs.problems) == (["set/one/b.png", "set/one/deep/c.png", "set/real/a.png"], [])
    assert find_inputs(["set/*/a.png"]).files == ["set/alias/a.png"]
    (tmp_path / "set/drive").symlink_to("../not mounted")
    assert find_inputs(["set"]).problems == ["set/drive: the link's target is missing"]


def test_the_summary_counts_what_a_folder_left_out(detect, tmp_path):
    for name in "a.ppm", "b.pgm", "c.tga", "d.tga", "e.pdf":
        write_scene(tmp_path / "in" / name)
    done = darkserve(*detect, tmp_path / "in", "--json")
    assert [labels(json.loads(line)) for line in done.stdout.splitlines()] == [["red"]] * 2
    assert "Left out 3 other files (.tga, .pdf)" in done.stderr
    assert "no image or video found, only 2 other files (.tga)" in refusal(*detect, tmp_path / "in/*.tga")


def test_arguments_that_give_nothing_say_why(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "wide.txt").write_text("a.png\n", encoding="utf-16")
    problems = find_inputs(["empty", "*.jpg", "wide.txt", "", "ftp://me:secret@127.0.0.1/a.jpg", "x" * 5000]).problems
    causes = [
        "no image or video",
        "no image or video",
        "UTF-16",
        "no such file",
        "rtsp://, rtsps://",
        "too long",
    ]
    assert [cause in problem for cause, problem in zip(causes, problems, strict=True)] == [True] * 6
    assert "secret" not in str(problems)


def test_no_input_at_a_terminal_is_refused_rather_than_awaited(monkeypatch):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    with pytest.raises(OptionError, match="name an image"):
        find_inputs([])


def test_a_list_on_standard_input(detect, tmp_path):
    paths = [str(write_scene(tmp_path / name)) for name in ("b.png", "a.png")]
    assert [line["source"] for line in json_lines(*detect, input="\r\n".join(paths))] == paths


def test_a_name_that_is_not_utf8_is_printed(detect, tmp_path):
    write_scene(tmp_path / "in" / os.fsdecode(b"caf\xe9.png"))
    done = darkserve(*detect, tmp_path / "in", env={**os.environ, "PYTHONIOENCODING": "utf-8:strict"})
    assert "caf\\udce9.png: 1 object" in done.stdout
    assert os.fsencode(json_lines(*detect, tmp_path / "in")[0]["source"]).endswith(b"caf\xe9.png")


def test_saved_images_of_one_name_are_all_kept(detect, tmp_path):
    cells = {"a/x.png": (0, 3), "b/x.png": (1, 3), "b/x-2.png": (2, 3), "c/X.png": (3, 3)}
    for name, cell in cells.items():
        write_scene(tmp_path / "in" / name, {cell: "red"}, size=(256, 256))
    for _ in range(2):  # the second run must not take the first one's output for input
        darkserve(*detect, tmp_path / "in", "--save", tmp_path / "in/out")
    saved = {path.name: np.asarray(Image.open(path)) for path in (tmp_path / "in/out").iterdir()}
    red_column = {name: int(pixels[240, 32::64, 0].argmax()) for name, pixels in saved.items()}
    assert red_column == {"x.png": 0, "x-3.png": 1, "x-2.png": 2, "X-4.png": 3}
    assert all(pixels[..., 1].any() for pixels in saved.values())  # the scenes have no green; the drawing has


def test_each_format_is_saved_and_a_failure_spares_the_rest(detect, tmp_path):
    for suffix in ("jpg", "png", "webp", "bmp", "tif", "gif"):
        write_scene(tmp_path / "in" / f"{suffix}.{suffix}", size=(64, 64) if suffix == "bmp" else (32, 32))
    done = darkserve(*detect, tmp_path / "in", "--save", tmp_path / "out", status=2, **disk_of(10_000))
    assert "bmp.bmp: File too large" in done.stderr
    formats = {path.name: Image.open(path).format for path in (tmp_path / "out").iterdir() if path.is_file()}
    assert formats == {"jpg.jpg": "JPEG", "png.png": "PNG", "webp.webp": "WEBP", "tif.tif": "TIFF", "gif.jpg": "JPEG"}


def test_inputs_are_never_overwritten(detect, tmp_path):
    image, other = write_scene(tmp_path / "in/a.png"), write_scene(tmp_path / "in/b.png")
    before = image.read_bytes()
    (tmp_path / "link").symlink_to(tmp_path / "in")
    assert "would overwrite the input" in refusal(*detect, image, "--save", tmp_path / "link")
    assert "would overwrite the input" in refusal(*detect, image, "--out", image)
    assert "--overwrite" in refusal(*detect, "--out", image, other)
    assert image.read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--threshold", "25"], "from 0 to 1"),
        (["--classes", "rde"], "Did you mean 'red'"),
        (["--size", "big"], "a width and a height"),
        (["--half", "--precision", "fp32"], "--half means fp16"),
        (["--weights", "absent.weights"], "absent.weights"),
        (["--json", "--ext-output"], "choose one"),
    ],
)
def test_a_bad_flag_gets_one_message_and_spares_the_old_results(detect, tmp_path, flags, cause):
    out = tmp_path / "result.json"
    images = write_scene(tmp_path / "a.png"), write_scene(tmp_path / "b.png")
    out.write_text("[1]")
    assert cause in refusal(*detect, *images, "--out", out, "--overwrite", *flags)
    assert out.read_text() == "[1]"


def test_classify(classifier_cfg, tmp_path):
    image = write_scene(tmp_path / "a.png", {(0, 0): "blue"}, grid=(1, 1))
    (line,) = json_lines(*on_cpu("classify", classifier_cfg), image, "--top", 2)
    assert line["source"] == str(image)
    assert [(best["label"], round(best["confidence"], 3)) for best in line["classes"]] == [
        ("blue", 0.965),
        ("red", 0.018),
    ]
    assert darkserve(*on_cpu("classify", classifier_cfg), image, "--top", 1).stdout == f"{image}:\n   96.47%  blue\n"
    assert "Use classify" in refusal(*on_cpu("detect", classifier_cfg), image)
