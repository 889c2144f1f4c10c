"""Many models on one device, and new weights while serving."""

import hashlib
import random
import shutil
from types import SimpleNamespace

import numpy as np

import darkserve
from darkserve.formats import loader
from darkserve.serve.engine import on_disk
from tests import networks
from tests.networks import detector_arrays, encoded, scene, write_weights
from tests.serve.running import RED, Server, labels, refusal, until

WEIGHT_BYTES = 4 * sum(array.size for array in detector_arrays())
WORKSPACE_BYTES = 4 * (3 * 64 * 64 + 8 * 4 * 4)


def budget_for(models):
    return WORKSPACE_BYTES + models * WEIGHT_BYTES


def write_models(folder, count):
    """m0, m1, ...: each gives its own score."""
    return {f"m{k}": networks.write_detector(folder / f"m{k}", gain=4 + k / 4) for k in range(count)}


def score(reply):
    assert reply.status_code == 200, reply.text
    (detection,) = reply.json()["detections"]
    return detection["confidence"]


def true_score(cfg):
    with darkserve.load(cfg, device="reference") as model:
        return round(float(model.detect(RED).scores[0]), 6)


def version_of(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]


def most_resident(server):
    assert "parked while in use" not in server.journal
    return max(int(line.split()[1]) for line in server.journal if line.startswith("resident"))


def test_twenty_models_under_a_budget_for_five(tmp_path):
    scores = {name: true_score(cfg) for name, cfg in write_models(tmp_path, 20).items()}
    assert len(set(scores.values())) == 20
    flags = "--gpu-memory", budget_for(5), "--shadow-memory", 10 * WEIGHT_BYTES
    with Server("--models", tmp_path, *flags, workers=2, rigged=True) as server:
        names = random.Random(0).choices(list(scores), k=200)
        futures = [server.detect_soon(model=name) for name in names]
        assert [score(future.result()) for future in futures] == [scores[name] for name in names]
        assert most_resident(server) == 5
        states = list(server.states().values())
        assert set(states) == {"ready", "shadow", "disk"}
        assert server.metric("memory_bytes", use="shadow") == states.count("shadow") * WEIGHT_BYTES <= 10 * WEIGHT_BYTES
        held = server.metric("memory_bytes", use="shadow") + server.metric("memory_bytes", use="standby")
        assert held <= 10 * WEIGHT_BYTES
        assert server.metric("memory_bytes", use="weights") == 5 * WEIGHT_BYTES
        assert server.log.count("--shadow-memory") == 1
        assert refusal(server.detect()) == (400, "bad_option")  # there is no default among several


def test_the_least_recently_used_leaves_and_returns_without_its_files(tmp_path):
    scores = {name: true_score(cfg) for name, cfg in write_models(tmp_path, 3).items()}
    with Server("--models", tmp_path, "--gpu-memory", budget_for(2), rigged=True) as server:
        assert server.states() == {"m0": "shadow", "m1": "ready", "m2": "ready"}
        for name in scores:
            shutil.rmtree(tmp_path / name)
        assert [score(server.detect(model=name)) for name in ("m1", "m0")] == [scores["m1"], scores["m0"]]
        assert server.states() == {"m0": "ready", "m1": "ready", "m2": "shadow"}
        assert server.metric("move_seconds_count", move="eviction") == 2
        assert server.metric("move_seconds_count", move="return") == 1
        assert server.metric("moved_bytes_total", move="return") == WEIGHT_BYTES

        with server.stalled(executors=1, model="m1") as running:
            for name in "m0", "m2", "m0":  # m1 is now the least recently used, but it is in use
                assert score(server.detect(model=name)) == scores[name]
                assert server.states()["m1"] == "ready"
        assert labels(running[0].result()) == ["red"]
        assert most_resident(server) == 2


def test_a_return_never_waits_for_pinning(tmp_path):
    write_models(tmp_path, 3)
    with Server("--models", tmp_path, "--gpu-memory", budget_for(2), rigged=True) as server:
        assert server.journal.count("pinned") == 3
        assert [labels(server.detect(model=f"m{k % 3}")) for k in range(6)] == [["red"]] * 6
        assert server.metric("move_seconds_count", move="return") == 6
        assert (server.journal.count("pinned"), server.journal.count("unpinned")) == (3, 0)
        assert server.metric("memory_bytes", use="standby") == 2 * WEIGHT_BYTES


def test_a_busy_model_makes_way_when_there_is_room_for_one(tmp_path):
    write_models(tmp_path, 2)
    with Server("--models", tmp_path, "--gpu-memory", budget_for(1), rigged=True) as server:
        with server.under_load(8, model="m0") as replies:
            assert [labels(server.detect(model="m1")) for _ in range(5)] == [["red"]] * 5
        assert {reply.status_code for reply in replies} == {200}
        assert most_resident(server) == 1


def test_a_device_that_fills_before_the_budget_evicts_too(tmp_path):
    scores = {name: true_score(cfg) for name, cfg in write_models(tmp_path, 3).items()}
    with Server("--models", tmp_path, "--shadow-memory", 0, rigged=True, env={"RIG_MODELS": "2"}) as server:
        assert server.states() == {"m0": "disk", "m1": "ready", "m2": "ready"}
        assert {name: score(server.detect(model=name)) for name in scores} == scores
        assert server.metric("memory_bytes", use="shadow") == 0
        shutil.rmtree(tmp_path / "m0")
        reply = server.detect(model="m0")
        assert refusal(reply) == (503, "not_ready")
        assert "could not be loaded" in reply.text


def test_an_overflow_after_a_return_gives_the_fp32_answer(tmp_path):
    write_models(tmp_path, 1)
    networks.write_detector(tmp_path / "hot", gain=60_000)  # a white cell sums to 150,000
    white = encoded(scene({(1, 2): "white"}))
    with Server("--models", tmp_path, "--half", "--gpu-memory", budget_for(1) + WEIGHT_BYTES // 2) as server:
        assert server.states() == {"hot": "shadow", "m0": "ready"}
        assert server.detect(model="hot").json()["precision"] == "fp16"
        reply = server.detect(white, model="hot")
        assert (reply.json()["precision"], sorted(labels(reply))) == ("fp32", ["blue", "green", "red"])
        assert server.metric("fp16_overflows_total", model="hot") == 1


def test_broken_and_oversized_folders_do_not_hold_back_the_rest(tmp_path):
    write_models(tmp_path, 1)
    networks.write_detector(tmp_path / "cut").with_suffix(".weights").write_bytes(bytes(100))
    networks.write_detector(tmp_path / "large", size=(256, 256))
    (tmp_path / "empty").mkdir()
    with Server("--models", tmp_path, "--gpu-memory", budget_for(2)) as server:
        assert server.states() == {"cut": "failed", "empty": "failed", "large": "failed", "m0": "ready"}
        assert labels(server.detect()) == ["red"]
        for name, cause in {"cut": "colours.weights", "empty": "no .cfg", "large": "--gpu-memory"}.items():
            reply = server.detect(model=name)
            assert refusal(reply) == (503, "not_ready")
            assert cause in reply.text
            assert cause in server.models()[name]["error"]


def test_reloading_under_load(detector_cfg):
    weights = detector_cfg.with_suffix(".weights")
    expected = {version_of(weights): ("red", true_score(detector_cfg))}
    with Server(detector_cfg, "--watch", workers=2, rigged=True) as server:
        with server.under_load() as replies:
            for gain, order, label in (6, (1, 0, 2), "green"), (5, (2, 1, 0), "blue"):
                write_weights(weights, *detector_arrays(gain, order))
                expected[version_of(weights)] = label, true_score(detector_cfg)
                until(lambda: replies[-1].json()["model_version"] == version_of(weights))
        seen = {(reply.json()["model_version"], (*labels(reply), score(reply))) for reply in replies}
        assert seen == set(expected.items())
        assert most_resident(server) == 2  # the old versions were closed
        until(lambda: server.metric("reloads_total", outcome="taken") == 2)


def test_bad_files_leave_the_old_model_serving_and_new_folders_are_found(tmp_path):
    weights = write_models(tmp_path, 1)["m0"].with_suffix(".weights")
    good, version = weights.read_bytes(), version_of(weights)
    with Server("--models", tmp_path, "--watch", "--gpu-memory", budget_for(1)) as server:
        not_numbers = good[:40] + np.full((len(good) - 40) // 4, np.nan, "<f4").tobytes()
        for count, bad in enumerate([good[: len(good) // 2], not_numbers], 1):
            weights.write_bytes(bad)
            server.wait_for_log(f"m0 stays at version {version}: .*colours.weights", count)
            assert server.detect().json()["model_version"] == version
            assert "colours.weights" in server.models()["m0"]["error"]

        networks.write_detector(tmp_path / "new", labels=("rot", "grün", "blau"))
        until(lambda: server.states() == {"m0": "shadow", "new": "ready"})
        assert labels(server.detect(model="new")) == ["rot"]

        write_weights(weights.with_stem("colours_best"), *detector_arrays(order=(2, 1, 0)))  # the first choice holds
        write_weights(weights, *detector_arrays(order=(1, 0, 2)))
        until(lambda: server.models()["m0"]["model_version"] == version_of(weights))
        assert server.models()["m0"]["error"] is None
        assert labels(server.detect()) == ["green"]  # and it is still the default
        assert server.metric("memory_bytes", use="shadow") == WEIGHT_BYTES


def test_weights_that_change_while_they_are_read_are_read_again(detector_cfg, monkeypatch):
    weights, read_weights, gains = detector_cfg.with_suffix(".weights"), loader.read_weights, [5]

    def read_and_meddle(*arguments, **options):
        read = read_weights(*arguments, **options)
        if gains:
            write_weights(weights.with_suffix(".new"), *detector_arrays(gains.pop())).rename(weights)
        return read

    monkeypatch.setattr(loader, "read_weights", read_and_meddle)
    settings = SimpleNamespace(weights=None, names=None, class_map=None, size=None, precision=None)
    runner = on_disk.ModelOnDisk("colours", str(detector_cfg), settings, required=True).read().open("reference")
    assert runner.version == version_of(weights)
