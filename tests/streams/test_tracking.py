"""Which boxes share an id."""

import numpy as np
import pytest

import darkserve
from darkserve.options import DetectOptions
from darkserve.results import Detections
from darkserve.streams.tracking import Tracker, with_low_scores
from tests.networks import scene


def found(*rows):
    """Each row is the left edge of a 40x100 box, then its score and class if they matter."""
    table = np.array([(*row, 0.9, 0)[:3] if len(row) == 1 else (*row, 0)[:3] for row in rows], np.float32)
    left, scores, class_ids = table.reshape(-1, 3).T
    return Detections(
        labels=[str(class_id) for class_id in class_ids],
        scores=scores,
        class_ids=class_ids.astype(np.int32),
        boxes=left[:, None] * np.float32([1, 0, 1, 0]) + np.float32([0, 0, 40, 100]),
        relative_boxes=np.zeros((len(rows), 4), np.float32),
        paths=None,
        truncated=False,
        image_size=(1920, 1080),
        model="",
        model_version="",
        device="cpu",
        precision="fp32",
    )


def ids(frames, times=None):
    tracker = Tracker(DetectOptions())
    times = np.arange(len(frames)) / 30 if times is None else times
    return [tracker.update(found(*rows), time).track_ids.tolist() for rows, time in zip(frames, times, strict=True)]


def test_ids_count_from_1_and_follow_the_objects_not_the_rows():
    frames = [[], [(0,), (500,)], [(502,), (2,)], [(900,), (4,), (504,)], []]
    assert ids(frames) == [[], [1, 2], [2, 1], [3, 1, 2], []]


def test_objects_that_cross_keep_their_ids():
    assert ids([[(8 * k,), (320 - 8 * k,)] for k in range(41)])[-1] == [1, 2]


def test_low_scores_carry_a_track_but_are_not_given():
    before, after = [[(5 * k,)] for k in range(10)], [[(45,)]]
    assert ids([*before, *[[(45, 0.15)]] * 60, *after]) == [[1]] * 10 + [[]] * 60 + [[1]]
    assert ids([*before, *[[]] * 60, *after])[-1] == [2]


def test_low_scores_start_no_track_and_take_none_from_a_high_one():
    assert ids([[(0, 0.2)], [(0, 0.2)], [(500,)]]) == [[], [], [1]]
    assert ids([[(0,)], [(0,)], [(15,), (0, 0.2)]]) == [[1]] * 3


@pytest.mark.parametrize(("hidden", "last_id"), [(25, 1), (35, 2)])
def test_a_hidden_object_is_found_where_it_was_heading_for_a_second(hidden, last_id):
    frames = [[] if 20 <= k < 20 + hidden else [(6 * k,)] for k in range(21 + hidden)]
    assert ids(frames)[-1] == [last_id]


def test_dropped_frames_break_no_track():
    """After each gap, an object is where the other would be if only frames were counted."""
    numbers = np.array([*range(10), 20, 21, 31, 41, 42, 102])
    assert ids([[(10 * k,), (10 * k - 90,)] for k in numbers], numbers / 30) == [[1, 2]] * len(numbers)


def test_at_a_low_frame_rate_a_track_survives_a_miss():
    assert ids([[(0,)], [(30,)], [], [(90,)]], [0, 2, 4, 6]) == [[1], [1], [], [1]]


def test_times_may_repeat_jump_back_or_be_unix_times():
    times = 1.8e9 + np.array([0, 0, 0.03, -500, -499.97, -499.97])
    assert ids([[(k,)] for k in range(6)], times) == [[1]] * 6


def test_a_new_label_keeps_the_id_and_a_neighbour_of_another_class_does_not():
    assert ids([[(0, 0.9, 2)], [(0, 0.9, 2)], [(1, 0.9, 7)], [(20, 0.9, 0)]]) == [[1], [1], [1], [2]]


def test_a_box_with_two_labels_is_one_object_with_the_better_one():
    tracker = Tracker(DetectOptions())
    frames = [[(0, 0.9, 2), (3, 0.5, 7)], [(1, 0.9, 7), (1, 0.5, 2), (15, 0.4, 0)], [(2, 0.6, 2), (2, 0.2, 7)]]
    tracked = [tracker.update(found(*rows), k / 30) for k, rows in enumerate(frames)]
    assert [each.track_ids.tolist() for each in tracked] == [[1], [1, 2], [1]]
    assert [each.class_ids.tolist() for each in tracked] == [[2], [7, 0], [2]]


def test_a_second_label_takes_no_place_of_max_detections():
    tracked = Tracker(DetectOptions(max_detections=2)).update(found((0, 0.9, 2), (0, 0.8, 7), (500, 0.7, 2)), 0)
    assert (tracked.boxes[:, 0].tolist(), tracked.truncated) == ([0, 500], False)


@pytest.mark.parametrize("class_id", [0, 7])
def test_a_weak_duplicate_that_fits_better_does_not_take_the_id(class_id):
    """Nor later, once it has a track of its own and the two boxes change places."""
    frames = [[(0,)]] * 3 + [[(16,), (0, 0.3, class_id)], [(0,), (16, 0.3, class_id)]] * 3
    assert [row[0] for row in ids(frames)] == [1] * 9


@pytest.mark.parametrize(("rate", "step"), [(0.5, 150), (1, 120), (2, 46), (2, 75), (5, 50), (30, 50)])
def test_objects_that_move_more_than_their_width_keep_their_ids(rate, step):
    frames = [[(step * k,), (3000 - step * k,)] for k in range(8)]
    frames[4] = []
    assert ids(frames, np.arange(8) / rate) == [[1, 2]] * 4 + [[]] + [[1, 2]] * 3


def test_at_a_low_frame_rate_an_object_may_start_and_stop():
    assert ids([[(x,)] for x in (0, 0, 0, 60, 120, 180, 180, 180)], np.arange(8) / 2) == [[1]] * 8


@pytest.mark.parametrize(("rate", "newcomer"), [(2, (200,)), (2, (50, 0.9, 7)), (30, (50,))])
def test_a_box_too_far_away_or_of_another_class_is_another_object(rate, newcomer):
    assert ids([[(0,)], [(0,)], [newcomer]], np.arange(3) / rate)[-1] == [2]


def test_boxes_with_no_area_or_no_number_disturb_no_other():
    tracker, odd = Tracker(DetectOptions()), found((0,), (100,), (200,), (300,))
    odd.boxes[1:] = [[100, 0, 100, 0], [np.nan] * 4, [340, 100, 300, 0]]
    results = [tracker.update(odd, k / 30).track_ids.tolist() for k in range(3)]
    assert [(row[0], row[3], len(set(row))) for row in results] == [(1, 4, 4)] * 3


def test_a_box_of_any_size_is_found_beside_others():
    tracker, sizes = Tracker(DetectOptions()), found((0,), (0,), (0,))
    sizes.boxes[:] = [[0, 0, 1900, 1000], [900, 500, 904, 504], [1800, 0, 1900, 1000]]
    assert [tracker.update(sizes, k / 30).track_ids.tolist() for k in range(3)] == [[1, 2, 3]] * 3


def test_a_crowd_keeps_its_ids_through_noise_misses_and_dropped_frames():
    rng, tracker, seen = np.random.default_rng(0), Tracker(DetectOptions()), set()
    for number in np.flatnonzero((rng.random(200) < 0.6) | (np.arange(200) < 5)):
        people = rng.permutation(50)[: 50 if number < 5 else 47]  # five whole frames give each its velocity
        lefts = 60 * people + 4 * number + rng.normal(0, 1.5, len(people))
        tracked = tracker.update(found(*zip(lefts)), number / 30)
        seen |= set(zip(people.tolist(), tracked.track_ids.tolist(), strict=True))
    assert len(seen) == len({track for _, track in seen}) == 50


@pytest.mark.parametrize(
    "chosen", [{}, {"threshold": 0.7}, {"threshold": 0.02}, *({"max_detections": n} for n in (1, 2, 3))]
)
def test_tracking_only_adds_ids_to_what_the_options_give(detector_cfg, chosen):
    pixels = scene({(0, 0): "red", (1, 1): (0, 160, 0), (2, 2): (0, 0, 117), (3, 3): (0, 0, 116), (0, 3): (90, 0, 0)})
    options = DetectOptions(**chosen)
    with darkserve.load(detector_cfg, device="cpu") as model:
        plain = model.detect(pixels, **vars(options))
        wide = model.detect(pixels, **with_low_scores(options).model_dump(include=set(vars(options))))
    assert (len(wide) > len(plain)) == (options.threshold > 0.1)
    tracked = Tracker(options).update(wide, 0).to_dict()
    assert [row.pop("track_id") for row in tracked["detections"]] == list(range(1, len(plain) + 1))
    assert tracked == plain.to_dict()
