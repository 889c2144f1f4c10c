"""Which alerts a camera's tracks give. Objects are 40x100 boxes in a 1000x1000 picture, given by where they stand."""

from dataclasses import replace

import numpy as np
import pytest

from darkserve import OptionError
from darkserve.options import DetectOptions
from darkserve.streams.layout import Layout
from darkserve.streams.layout_drawing import LINE_COLOUR, ZONE_COLOUR, draw_layout
from darkserve.streams.tracking import Tracker
from darkserve.streams.zones import ZoneMonitor
from tests.streams.test_tracking import found

YARD = {"yard": [[0.5, 0.2], [0.8, 0.2], [0.8, 1], [0.5, 1]]}
DOOR = {"door": [[0.5, 0], [0.5, 1]]}


class Scene:
    """A real tracker and a monitor. It starts with two empty seconds, unless `empty` says otherwise."""

    def __init__(self, zones=None, lines=None, fps=30, empty=2, counts=None):
        self.monitor = ZoneMonitor("gate", Layout(zones=zones or {}, lines=lines or {}), counts)
        self.tracker = Tracker(DetectOptions())
        self.fps, self.seconds, self.connection, self.alerts = fps, 0, 1, []
        self.stay(empty)

    def show(self, *points):
        boxes = np.float32(points).reshape(-1, 2)[:, [0, 1, 0, 1]] + np.float32([-20, -100, 20, 0])
        frame = replace(found(*[(0,)] * len(points)), boxes=boxes.clip(0, 1000), image_size=(1000, 1000))
        self.seconds += 1 / self.fps
        tracked = self.tracker.update(frame, self.seconds)
        self.alerts += self.monitor.update(tracked, self.seconds, 1000 + self.seconds, self.connection)

    def stay(self, seconds, *points):
        for _ in range(round(seconds * self.fps)):
            self.show(*points)

    def walk(self, start, end, speed=100):
        for point in np.linspace(start, end, round(np.hypot(*np.subtract(end, start)) / speed * self.fps) + 1):
            self.show(point)

    def take(self):
        alerts, self.alerts = self.alerts, []
        return [alert.direction or alert.type for alert in alerts]


@pytest.mark.parametrize("fps", [1, 5, 30])
def test_a_walk_through_a_zone_and_over_a_line_and_back(fps):
    scene = Scene(YARD, DOOR, fps, empty=4)
    scene.walk((300, 600), (700, 600), 50)
    assert scene.monitor.counts()["zones"]["yard"]["inside"] == 1
    enter = scene.alerts[0].to_dict()
    assert (enter["camera"], enter["zone"], enter["track_id"], enter["confidence"]) == ("gate", "yard", 1, 0.9)
    assert 500 <= enter["box"]["x1"] + 20 <= 550 and 1008 <= enter["timestamp"] <= 1010
    assert "line" not in enter and "direction" not in enter
    assert scene.take() == ["enter", "in"]
    scene.walk((700, 600), (300, 600), 50)
    assert sorted(scene.take()) == ["leave", "out"]
    zones = {"yard": {"inside": 0, "entered": 1, "left": 1}}
    assert scene.monitor.counts() == {"zones": zones, "lines": {"door": {"in": 1, "out": 1}}}


@pytest.mark.parametrize(
    ("line", "start", "end", "expected"),
    [
        ([[0.5, 1], [0.5, 0]], (400, 600), (600, 600), ["out"]),
        ([[0, 0.5], [1, 0.5]], (500, 600), (500, 400), ["in"]),
        ([[0.5, 0], [0.5, 0.5]], (400, 600), (600, 600), []),  # past its end
        ([[0.5, 0], [0.5, 1]], (400, 1050), (600, 1050), ["in"]),  # with feet below the picture
    ],
)
def test_the_direction_turns_with_the_line_which_has_ends(line, start, end, expected):
    scene = Scene(lines={"door": line})
    scene.walk(start, end)
    assert scene.take() == expected


def test_a_zone_may_be_concave_and_reach_the_border():
    scene = Scene({"u": [[0.2, 0.2], [0.4, 0.2], [0.4, 0.8], [0.6, 0.8], [0.6, 0.2], [0.8, 0.2], [0.8, 1], [0.2, 1]]})
    scene.walk((100, 500), (700, 500))
    assert scene.take() == ["enter", "leave", "enter"]
    scene.walk((700, 500), (700, 1040))
    scene.stay(5, (700, 1040))
    assert scene.take() == []


@pytest.mark.parametrize("fps", [2, 30])
@pytest.mark.parametrize("seed", range(3))
def test_an_object_that_lingers_on_an_edge_gives_one_alert(seed, fps):
    scene = Scene(YARD, DOOR, fps)
    scene.walk((400, 600), (498, 600), 50)
    for jitter in np.random.default_rng(seed).uniform(-8, 8, (30 * fps, 2)):
        scene.show(jitter + np.array([500, 600]))
    scene.walk((502, 600), (600, 600), 50)
    assert scene.take() == ["enter", "in"]


@pytest.mark.parametrize("fps", [1, 5, 30])
def test_one_wild_box_or_one_false_detection_gives_none(fps):
    scene = Scene(YARD, DOOR, fps, empty=4)
    scene.stay(3, (485, 600))
    scene.show((512, 600), (700, 900))
    scene.stay(5, (485, 600))
    assert scene.take() == []


@pytest.mark.parametrize("seed", range(5))
def test_dropped_frames_and_missed_boxes_change_nothing(seed):
    scene = Scene(YARD, DOOR)
    rng = np.random.default_rng(seed)
    for x in np.arange(300, 950, 2):
        chance = rng.random()
        if chance < 0.6:
            scene.seconds += 1 / 30
        else:
            scene.show(*[(x, 600)] * (chance < 0.9))
    assert scene.take() == ["enter", "in", "leave"]


def test_an_object_that_is_hidden_keeps_its_place_and_one_that_is_gone_leaves():
    scene = Scene(YARD)
    scene.stay(1, (600, 600))
    scene.stay(2)  # the tracker forgets it
    scene.stay(1, (605, 600))
    assert scene.take() == ["enter"]
    scene.stay(3.2)
    assert [(alert.type, alert.detection["track_id"]) for alert in scene.alerts] == [("leave", 2)]


def test_a_false_detection_does_not_keep_an_object_whose_own_track_returns():
    monitor = ZoneMonitor("gate", Layout(zones=YARD, lines={"door": [[0.65, 0], [0.65, 1]]}))
    sightings = [None] * 60 + [(1, 600)] * 30 + [(2, 605), (3, 600)] + [None] * 15 + [(1, 700)] * 150
    alerts = []
    for number, sighting in enumerate(sightings):
        track_id, x = sighting or (0, 0)
        boxes = np.float32([[x - 20, 500, x + 20, 600]])
        frame = replace(found((0,)), boxes=boxes, track_ids=np.array([track_id]), image_size=(1000, 1000))
        alerts += monitor.update(frame[: bool(sighting)], number / 30, 0)
    assert [alert.direction or alert.type for alert in alerts] == ["enter", "in"]


def test_a_parked_car_may_be_missed_for_longer():
    scene = Scene(YARD, fps=2)
    for _ in range(3):
        scene.stay(100, (600, 600))
        scene.stay(20)
    assert scene.take() == ["enter"]
    scene.stay(41)
    assert scene.take() == ["leave"]


def test_an_object_that_is_last_seen_just_over_a_line_has_crossed():
    scene = Scene(lines=DOOR)
    scene.walk((400, 600), (505, 600))
    scene.stay(4)
    assert scene.take() == ["in"]


@pytest.mark.parametrize("fps", [0.2, 30])
def test_a_restart_gives_no_alert_and_keeps_the_totals(fps):
    counts = {"zones": {"yard": {"inside": 1, "entered": 7, "left": 6}}, "lines": {"gone": {"in": 1, "out": 0}}}
    scene = Scene(YARD, DOOR, fps, empty=0, counts=counts)
    scene.show()
    scene.stay(30, (600, 600))
    assert scene.take() == []
    assert scene.monitor.counts() == counts | {"lines": {"door": {"in": 0, "out": 0}}}


@pytest.mark.parametrize(("gap", "connections"), [(0.5, 1), (30, 0), (30, 1)])
def test_a_reconnection_gives_no_false_alert(gap, connections):
    scene = Scene(YARD, {"door": [[0.2, 0], [0.2, 1]]})
    scene.stay(1, (600, 600), (170, 600))
    assert scene.take() == ["enter"]
    scene.seconds += gap
    scene.connection += connections
    scene.stay(10, (750, 900), (230, 600))  # one has moved in the zone, and nobody saw who is now over the line
    assert scene.take() == []
    assert scene.monitor.counts()["zones"]["yard"]["inside"] == 1


def test_a_reconnection_just_after_the_start_gives_no_alert():
    scene = Scene(YARD, empty=0)
    for _ in range(3):
        scene.stay(0.07, (600, 600))
        scene.connection += 1
    scene.stay(5, (600, 600))
    assert scene.take() == []
    assert scene.monitor.counts()["zones"]["yard"]["inside"] == 1


def test_what_changed_in_a_zone_during_a_break_is_told():
    scene = Scene(YARD)
    scene.connection += 1
    scene.stay(2, (600, 600))
    scene.connection += 1
    scene.stay(4)
    assert scene.take() == ["enter", "leave"]


def test_an_alert_has_the_children_of_its_box():
    monitor = ZoneMonitor("gate", Layout(zones={"all": [[0, 0], [1, 0], [1, 1], [0, 1]]}))
    frame = replace(found((0,), (500,)), track_ids=np.array([1, 2]), children=[None, found((510, 0.5))])
    alerts = [a for k in range(9) for a in monitor.update(frame[: 2 * (k > 4)], k, 0)]
    assert [alert.to_dict().get("children") for alert in alerts] == [None, found((510, 0.5)).to_dict()["detections"]]


def test_a_crowd_leaves_nothing_behind():
    scene = Scene(YARD, DOOR, fps=2)
    for points in np.random.default_rng(0).uniform(100, 900, (100, 5, 2)):
        scene.stay(1, *points)
    scene.stay(10)
    yard = scene.monitor.counts()["zones"]["yard"]
    assert yard["entered"] == yard["left"] > 50
    assert yard["inside"] == 0 and not scene.monitor._objects


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"zones": [[0, 0], [1, 0], [1, 1]]}, "zones must be a table of names"),
        ({"zones": {"a": [[0, 0], [1, 1]]}}, "zones.a must be a list of 3 to 100 corners"),
        ({"zones": {"a": [[0, 0], [640, 0], [1, 1]]}}, r"zones.a has the point \[640, 0\]; write fractions"),
        ({"zones": {"a": [[0, 0], [float("nan"), 0], [1, 1]]}}, "write fractions"),
        ({"zones": {"a": [0, 0, 1, 0, 1, 1]}}, "zones.a has 0 where a point"),
        ({"zones": {"a": [[0, 0], [1, 1], [1, 0], [0, 1]]}}, "edges that cross"),
        ({"zones": {"a": [[0, 0], [0.5, 0.5], [1, 1]]}}, "no area"),
        ({"zones": {"a": [[0, 0]] * 3}}, "no area"),
        ({"lines": {"a\x1b": [[0, 0], [1, 1]]}}, r"visible characters, not 'a\\x1b'"),
        ({"lines": {"a": [["0", 0], [1, 1]]}}, "where a point"),
        ({"lines": {"a": [[0.5, 0], [0.5, 0]]}}, "the same point"),
        ({"lines": {"a": [[0, 1], [1, 1]]}}, "on the picture's border"),
    ],
)
def test_a_bad_layout_is_refused(table, message):
    with pytest.raises(OptionError, match=message):
        Layout(**table)


def test_a_repeated_first_corner_is_the_same_zone():
    assert Layout(zones={"yard": YARD["yard"] + YARD["yard"][:1]}) == Layout(zones=YARD)


def test_zones_and_lines_are_drawn_with_the_arrow_on_the_in_side():
    layout = Layout(zones={"вход": YARD["yard"]}, lines={"door": [[0.25, 0], [0.25, 1]]})
    pixels = np.zeros((201, 401, 3), np.uint8)
    draw_layout(pixels, layout, ZoneMonitor("gate", layout).counts())
    colours = [tuple(pixels[y, x]) for x, y in [(320, 150), (260, 150), (100, 150), (106, 100), (94, 100)]]
    assert colours == [ZONE_COLOUR, (0, 0, 0), LINE_COLOUR, LINE_COLOUR, (0, 0, 0)]
