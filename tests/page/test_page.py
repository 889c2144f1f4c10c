"""The page, in Chromium, against real servers."""

import itertools
import json
import os
import re
import subprocess

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from darkserve.media.drawing import class_colour
from tests.networks import encoded, scene, write_detector
from tests.page.driving import (
    HOSTILE,
    PHONE,
    RED_BOX,
    SIZE,
    TWO_CELLS,
    colour_inside,
    corners,
    expect_labels,
    pick,
    reply_shown,
)
from tests.serve.running import Server, until


def test_a_picked_photo_gets_boxes_from_this_server_alone(page, server):
    addresses = []
    page.on("request", lambda request: addresses.append(request.url.removeprefix("blob:")))
    page.goto(server.url)
    pick(page)
    expect_labels(page, "red", "green")
    assert corners(page, "red") == pytest.approx(RED_BOX, abs=0.005)
    assert corners(page, "green") == pytest.approx((0.75, 0, 1, 0.25), abs=0.005)
    assert colour_inside(page, "red") == pytest.approx((255, 0, 0), abs=8)
    expect(page.locator(".box", has_text="green")).to_have_css("border-top-color", f"rgb{class_colour(1)}")
    expect(page.locator("#results li").first).to_have_text("red 96%")
    expect(page.locator("#facts")).to_contain_text(re.compile(r"Devicereference.*Precisionfp32.*Inference[\d.]+ ms"))
    assert reply_shown(page)["detections"] == server.detect(TWO_CELLS).json()["detections"]
    assert {address.startswith(f"{server.url}/") for address in addresses} == {True}


def test_the_slider_sets_the_threshold(home):
    pick(home)
    expect_labels(home, "red", "green")
    slider = home.get_by_role("slider", name="Threshold")
    slider.click(position={"x": 0.8 * slider.bounding_box()["width"], "y": 16})
    expect_labels(home, "red")
    slider.fill("1")
    expect(home.locator("#summary")).to_have_text("Nothing found at this threshold")
    for value in ("0.9", "0.7", "0.99", "0.3"):
        slider.fill(value)
    expect(home.locator("#curl")).to_contain_text("threshold=0.3'")
    expect_labels(home, "red", "green")


def test_moving_the_slider_cancels_an_outdated_upload_and_sends_one_more(home):
    held, cancelled = [], []
    home.route("**/detect?*", lambda route: held.append(route))  # a link so slow that nothing arrives
    home.on("requestfailed", lambda request: cancelled.append(request))
    pick(home, encoded(scene({(1, 2): "red", (3, 0): (0, 160, 0)}, SIZE), "JPEG"), "photo.jpg")
    until(lambda: home.title() and held)
    home.get_by_label("Threshold").evaluate(
        """async (slider) => {
            for (let press = 0; press < 5; press++) {
                slider.stepUp(10);
                slider.dispatchEvent(new Event("input"));
                await Promise.resolve();
            }
        }"""
    )
    until(lambda: home.title() and len(held) == 2 and cancelled)
    assert cancelled == [held[0].request]
    assert held[1].request.url.endswith("threshold=0.75")
    held[1].continue_()
    expect_labels(home, "red")
    assert len(held) == 2


def test_a_warning_about_the_image_is_shown(home):
    frames = [Image.fromarray(scene({cell: "red"})) for cell in ((0, 0), (1, 1))]
    pick(home, encoded(frames[0], "GIF", save_all=True, append_images=frames[1:]), "moving.gif")
    expect(home.locator("#warnings")).to_contain_text("only the first is read")
    pick(home)
    expect(home.locator("#warnings")).to_be_hidden()


def test_each_model_keeps_its_own_threshold_until_the_slider_moves(page, tmp_path):
    for name, threshold in (("strict", 0.8), ("lax", 0.005)):
        write_detector(tmp_path / name).with_name("darkserve.toml").write_text(f"threshold = {threshold}\n")
    with Server(tmp_path / "strict", tmp_path / "lax") as server:
        page.goto(server.url)
        pick(page)
        expect_labels(page, "red")
        expect(page.get_by_label("Threshold")).to_have_value("0.8")
        assert "threshold" not in page.locator("#curl").text_content()
        page.get_by_label("Threshold").fill("0.5")
        expect_labels(page, "red", "green")
        page.get_by_label("Model").select_option("lax")
        expect(page.locator("#threshold-value")).to_have_text("0.005")
        expect(page.locator("#curl")).to_contain_text("model=lax")
        assert reply_shown(page)["detections"] == server.detect(TWO_CELLS, model="lax").json()["detections"]


@pytest.mark.parametrize(
    ("data", "words", "code"),
    [
        (b"Dear diary", "not a photo", "bad_image"),
        (TWO_CELLS[:200], "damaged or cut off", "bad_image"),
        (bytes(3 << 20), "too large for the server. Choose a smaller", "too_large"),
    ],
    ids=["text", "cut", "large"],
)
def test_a_bad_file_gets_words_and_leaves_no_old_boxes(home, data, words, code):
    pick(home)
    expect_labels(home, "red", "green")
    pick(home, data, "notes.txt")
    expect(home.get_by_role("alert")).to_contain_text(words)
    expect_labels(home)
    assert not re.search("--|bytes", home.get_by_role("alert").text_content())
    assert reply_shown(home)["error"]["code"] == code
    pick(home)
    expect_labels(home, "red", "green")
    expect(home.get_by_role("alert")).to_be_hidden()


def test_labels_and_names_stay_text(home):
    home.get_by_label("Model").select_option(label="<b>it's &odd")
    pick(home, name=f"{HOSTILE}.png")
    expect_labels(home, HOSTILE, "long" * 50)
    expect(home.locator("#file-name")).to_have_text(f"{HOSTILE}.png")
    assert home.locator("img[src=x], b").count() == 0
    assert home.title() == "darkserve"


def run_curl_line(page, folder, **variables):
    line = page.locator("#curl").text_content()
    done = subprocess.run(line, shell=True, cwd=folder, env={"PATH": os.defpath, **variables}, capture_output=True)
    return json.loads(done.stdout)


def test_the_curl_line_can_be_copied_and_gives_the_same_reply(home, tmp_path):
    name = 'it\'s $(touch run) `touch run`; "a".png'
    (tmp_path / name).write_bytes(TWO_CELLS)
    home.get_by_label("Model").select_option(label="<b>it's &odd")
    home.get_by_label("Threshold").fill("0.8")
    pick(home, name=name)
    expect_labels(home, HOSTILE)
    assert run_curl_line(home, tmp_path)["detections"] == reply_shown(home)["detections"]
    assert not (tmp_path / "run").exists()
    home.context.grant_permissions(["clipboard-read"])
    home.get_by_role("button", name="Copy the curl line").click()
    assert home.evaluate("navigator.clipboard.readText()") == home.locator("#curl").text_content()


def test_the_keyboard_is_enough(home):
    def tab_to(control):
        for _ in range(10):
            home.keyboard.press("Tab")
            if control.evaluate("control => control === document.activeElement"):
                return expect(control).to_have_css("outline-style", "solid")
        pytest.fail(f"Tab does not reach {control}")

    with home.expect_file_chooser() as chooser:
        tab_to(home.get_by_role("button", name="Choose a photo"))
        home.keyboard.press("Enter")
    chooser.value.set_files({"name": "photo.png", "mimeType": "image/png", "buffer": TWO_CELLS})
    expect_labels(home, "red", "green")
    tab_to(home.get_by_label("Threshold"))
    for _ in range(5):
        home.keyboard.press("PageUp")
    expect_labels(home, "red")
    home.keyboard.press("Shift+Tab")
    home.keyboard.press("ArrowDown")
    expect(home.locator("#summary")).to_have_text("Likeliest classes")
    tab_to(home.get_by_role("region", name="JSON"))


@pytest.mark.parametrize("way", ["drop", "paste"])
def test_a_photo_can_be_dropped_or_pasted(home, way, tmp_path):
    home.evaluate(
        """([way, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "photo.png"));
            const options = {bubbles: true, dataTransfer: data, clipboardData: data};
            document.body.dispatchEvent(new (way === "drop" ? DragEvent : ClipboardEvent)(way, options));
        }""",
        [way, list(TWO_CELLS)],
    )
    expect_labels(home, "red", "green")
    expect(home.get_by_text("not a file on your computer")).to_be_visible(visible=way == "paste")
    if way == "paste":
        with home.expect_download() as saved:
            home.get_by_role("button", name="Save").click()
        saved.value.save_as(tmp_path / saved.value.suggested_filename)
        assert run_curl_line(home, tmp_path)["detections"] == reply_shown(home)["detections"]


def test_the_sample_names_its_model_and_its_curl_line_works_anywhere(home, tmp_path):
    home.get_by_role("button", name="Sample").click()
    expect(home.get_by_alt_text("The photo")).to_be_visible()
    expect(home.locator("#curl")).to_contain_text("sample.jpg")
    found = reply_shown(home)["detections"]
    assert found
    assert run_curl_line(home, tmp_path)["detections"] == found
    expect(home.get_by_text("for the built-in model, codes")).to_be_visible()
    pick(home)
    expect(home.get_by_text("for the built-in model, codes")).to_be_hidden()


def test_the_camera_runs_until_it_is_stopped(home):
    camera = home.get_by_role("button", name="Camera")
    home.context.grant_permissions([])
    camera.click()
    expect(home.get_by_role("alert")).to_contain_text("not allowed to use the camera")

    frames = []
    home.on("response", lambda response: "/detect" in response.url and frames.append(response.status))
    home.context.grant_permissions(["camera"])
    camera.click()
    expect(home.locator("#curl")).to_contain_text("camera.jpg")
    expect(home.get_by_text("Save it as camera.jpg")).to_be_visible()
    until(lambda: home.title() and len(frames) >= 3)  # Playwright delivers events only during its own calls
    expect(home.get_by_role("alert")).to_be_hidden()
    assert set(frames) == {200}
    home.get_by_role("button", name="Stop camera").click()
    expect(camera).to_have_text("Camera")
    expect(home.get_by_alt_text("The photo")).to_be_visible()


def test_without_https_the_camera_says_why_it_is_not_live(page, server):
    dialogs = []
    page.on("filechooser", lambda chooser: dialogs.append(chooser))
    page.goto(f"http://lan.test:{server.port}")
    page.get_by_role("button", name="Camera").click()
    expect(page.get_by_role("alert")).to_contain_text("only over HTTPS")
    expect(page.locator("#server")).to_contain_text("Ready")
    assert not dialogs


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_without_https_a_phone_takes_one_photo(page, server):
    page.goto(f"http://lan.test:{server.port}")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Camera").click()
    assert chooser.value.element.get_attribute("capture") == "environment"
    expect(page.get_by_role("alert")).to_contain_text("only over HTTPS")
    chooser.value.set_files({"name": "photo.png", "mimeType": "image/png", "buffer": TWO_CELLS})
    expect_labels(page, "red", "green")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_boxes_lie_on_their_objects_whatever_the_format_and_orientation(home, format):
    for orientation, quarter_turns in {1: 0, 3: 2, 6: 1}.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        stored = np.rot90(scene(size=SIZE), quarter_turns)
        pick(home, encoded(stored, format, exif=exif, quality=100 if format in ("JPEG", "WEBP") else None), "photo")
        expect_labels(home, "red")
        assert corners(home, "red") == pytest.approx(RED_BOX, abs=0.005)
        assert colour_inside(home, "red") == pytest.approx((255, 0, 0), abs=8), orientation


def test_a_classifier_gives_a_list_and_no_boxes(home):
    pick(home)
    expect_labels(home, "red", "green")
    home.get_by_label("Model").select_option("hues")
    expect(home.locator("#results .label")).to_have_text(["red", "green", "blue"])
    expect(home.locator(".box")).to_have_count(0)
    expect(home.get_by_label("Threshold")).to_be_hidden()
    expect(home.locator("#curl")).to_contain_text("/classify?model=hues")


def test_a_format_that_nothing_can_show_is_still_classified(page, classifier_cfg):
    with Server(classifier_cfg) as server:
        page.goto(server.url)
        pick(page, encoded(scene({(0, 0): "blue"}), "TIFF"), "photo.tiff")
        expect(page.locator("#results .label").first).to_have_text("blue")
        expect(page.locator("#picture")).to_contain_text("cannot show the photo")


@pytest.mark.parametrize("width", [320, 1280])
def test_nothing_is_wider_than_the_window_and_labels_stay_on_the_photo(home, width):
    home.set_viewport_size({"width": width, "height": 700})
    home.get_by_label("Model").select_option(label="<b>it's &odd")
    pick(home, encoded(scene({(0, 0): "green", (3, 0): "white", (2, 3): "green"}, SIZE)), "long" * 50)
    expect(home.locator(".tag")).to_have_count(5)
    expect(home.locator(".box")).to_have_count(3)
    assert home.evaluate("document.documentElement.scrollWidth") <= width
    stage = home.locator("#stage").bounding_box()
    for tag in (tag.bounding_box() for tag in home.locator(".tag").all()):
        for start, length in (("x", "width"), ("y", "height")):
            assert stage[start] - 1 <= tag[start] <= stage[start] + stage[length] - tag[length] + 1


@pytest.mark.parametrize("width", [320, 1280])
def test_no_label_covers_another(home, width):
    home.get_by_label("Model").select_option(label="<b>it's &odd")
    pick(home, encoded(scene({(x, y): "green" if y % 2 else "red" for x in range(4) for y in range(4)}, SIZE)))
    expect(home.locator(".tag")).to_have_count(16)
    home.set_viewport_size({"width": width, "height": 700})
    home.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    shown = [tag.bounding_box() for tag in home.locator(".tag:visible").all()]
    assert len(shown) >= (16 if width == 1280 else 8)
    for pair in itertools.combinations(shown, 2):
        shared = [
            min(tag[start] + tag[length] for tag in pair) - max(tag[start] for tag in pair)
            for start, length in (("x", "width"), ("y", "height"))
        ]
        assert min(shared) < 0.5, pair
    home.locator("#results li").last.hover()
    expect(home.locator(".pointed .tag")).to_be_visible()


def small_boxes(route):
    """The server's reply, with small objects at the photo's corners and in a tight crowd."""
    reply = route.fetch().json()
    corners = [(0, 0), (300, 0), (0, 178), (300, 178), *((100 + 22 * (k % 5), 70 + 16 * (k // 5)) for k in range(15))]
    reply["detections"] = [
        {"label": f"thing {k}", "class_id": k, "confidence": 0.9, "box": {"x1": x, "y1": y, "x2": x + 20, "y2": y + 14}}
        for k, (x, y) in enumerate(corners)
    ]
    route.fulfill(json=reply)


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_on_a_phone_no_label_hides_its_box_and_each_can_be_reached(home):
    home.route("**/detect?model=colours", small_boxes)
    pick(home)
    expect(home.locator(".box")).to_have_count(19)
    for box in home.locator(".box").all():
        own, tag = box.bounding_box(), box.locator(".tags").evaluate("tags => tags.getBoundingClientRect().toJSON()")
        shared = [
            max(0, min(own[start] + own[length], tag[start] + tag[length]) - max(own[start], tag[start]))
            for start, length in (("x", "width"), ("y", "height"))
        ]
        assert shared[0] * shared[1] <= 0.25 * own["width"] * own["height"]

    first, second, third, *_ = home.locator(".crowded .label").all_text_contents()

    def tag(label):
        return home.locator(".box").get_by_text(label, exact=True)

    def row(label):
        return home.locator("#results li").filter(has=home.get_by_text(label, exact=True))

    row(first).tap()
    expect(tag(first)).to_be_visible()
    expect(tag(first)).to_be_in_viewport()
    place = home.locator(".box").filter(has=home.get_by_text(second, exact=True)).bounding_box()
    home.touchscreen.tap(place["x"] + place["width"] / 2, place["y"] + place["height"] / 2)
    expect(tag(second)).to_be_visible()
    expect(tag(first)).to_be_hidden()
    home.get_by_label("Then, on each box").focus()
    for _ in range(1 + int(third.split()[1])):
        home.keyboard.press("Tab")
    expect(tag(third)).to_be_visible()


def test_a_second_models_children_are_listed_and_drawn(home):
    then = home.get_by_label("Then, on each box")
    expect(then.locator("option")).to_have_text(["Nothing", "hues", "<b>it's &odd"])
    pick(home)
    then.select_option("hues")
    expect_labels(home, "red", "red", "green", "green")
    expect(home.locator("#results .child .label")).to_have_text(["red", "green"])
    expect(home.locator(".box")).to_have_count(2)
    assert "then=hues" in home.locator("#curl").text_content()

    then.select_option(label="<b>it's &odd")
    expect(home.locator("#results .child .label").first).to_have_text(HOSTILE)
    boxes = {str(child["box"]) for row in reply_shown(home)["detections"] for child in row["children"]}
    expect(home.locator(".box")).to_have_count(2 + len(boxes))
    assert home.title() == "darkserve"

    then.select_option(label="Nothing")
    expect_labels(home, "red", "green")
    assert "then" not in home.locator("#curl").text_content()
    home.get_by_label("Model").select_option("hues")
    expect(then).to_be_hidden()


def test_a_key_is_asked_for_once_and_never_shown(page, detector_cfg, tmp_path):
    key = "s3cret-ключ"
    with Server(detector_cfg, env={"DARKSERVE_API_KEY": key}) as server:
        page.goto(server.url)
        field = page.get_by_label("API key")
        expect(field).to_be_focused()
        pick(page)
        hint = page.locator("#key-hint")
        looks = "hint => ['color', 'backgroundColor'].map((name) => getComputedStyle(hint)[name])"
        asking = hint.evaluate(looks)
        field.fill("guess")
        field.press("Enter")
        expect(hint).to_have_text("That is not this server's key.")
        expect(field).to_have_attribute("aria-invalid", "true")
        assert not set(hint.evaluate(looks)) & set(asking)
        field.fill(key)
        field.press("Enter")
        expect_labels(page, "red", "green")
        expect(field).to_be_hidden()
        assert key not in page.content()
        (tmp_path / "photo.png").write_bytes(TWO_CELLS)
        assert run_curl_line(page, tmp_path, DARKSERVE_API_KEY=key)["detections"] == reply_shown(page)["detections"]
        page.reload()
        page.get_by_role("button", name="Sample").click()
        expect(page.locator("#curl")).to_contain_text("sample.jpg")
        expect(field).to_be_hidden()
        assert run_curl_line(page, tmp_path, DARKSERVE_API_KEY=key)["detections"] == reply_shown(page)["detections"]
        assert page.context.storage_state() == {"cookies": [], "origins": []}  # nothing that outlasts the tab


def test_a_broken_model_says_why_and_the_others_work(page, tmp_path):
    write_detector(tmp_path / "bad").with_suffix(".weights").write_bytes(bytes(30))
    write_detector(tmp_path / "good")
    with Server("--models", tmp_path) as server:
        page.goto(server.url)
        pick(page)
        expect_labels(page, "red", "green")
        page.get_by_label("Model").select_option(label="bad (failed)")
        expect(page.get_by_role("alert")).to_contain_text("bad could not be loaded")
        page.get_by_label("Model").select_option("good")
        expect_labels(page, "red", "green")
