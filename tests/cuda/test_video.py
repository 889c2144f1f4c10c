"""Video that is decoded on the GPU gives the pixels and the boxes that the CPU's decoder gives."""

import ctypes
import pickle
import platform
import threading
from functools import partial
from itertools import product

import av
import numpy as np
import pytest

import darkserve
from benchmarks.camera_rig import write_clip
from darkserve.engines.engine import DevicePixels, Frame, decoded
from darkserve.engines.resize import resize
from darkserve.graph import ops
from darkserve.media.inputs import Inputs
from darkserve.media.video import gpu_decoding
from darkserve.media.video.decoder import Decoder
from darkserve.media.video.files import read_frames
from darkserve.media.video.status import SourceStatus
from darkserve.serve.pool import counts
from darkserve.streams.frame_stream import MOST_ON_DEVICE
from darkserve.system import resources
from tests.cli.running import darkserve as command
from tests.cli.running import json_lines, on_cpu, refusal
from tests.cuda import video_rig
from tests.cuda.mock import nvdec
from tests.cuda.video_rig import CELLS, FRAMES, GROUND, HEIGHT, LETTERBOX, SIDE, WHOLE, WIDTH, mock_only, pixels_of
from tests.media.test_video_files import with_header, write

SHARES = {1: (0.2126, 0.0722), 2: (0.299, 0.114), 4: (0.3, 0.11), 5: (0.299, 0.114)}
SHARES |= {6: (0.299, 0.114), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}  # of red and blue in luma, from H.273
LEVELS = 0.001 if platform.machine() == "x86_64" else 4  # FFmpeg rounds in other ways on other processors

pytestmark = pytest.mark.filterwarnings("ignore:.*did not use these options")
card = video_rig.card
seen = video_rig.seen
model = video_rig.model


def resized(pixels, placement=WHOLE):
    return 255 * resize(Frame(pixels, placement), ops.Shape(3, SIDE, SIDE)).ravel()


def check(seen, path, placement=WHOLE):
    """Gives the network's inputs."""
    on_gpu, on_cpu = pixels_of(path, gpu=gpu_decoding.GpuDecoding(0, required=True)), pixels_of(path)
    assert all(isinstance(pixels, DevicePixels) for pixels in on_gpu)
    inputs = seen(on_gpu, placement)
    np.testing.assert_allclose(inputs, [resized(pixels, placement) for pixels in on_cpu], atol=LEVELS)
    np.testing.assert_array_equal([*map(decoded, on_gpu)], on_cpu)
    return inputs


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        *((name, "libx264", "yuv420p") for name in ("a.mp4", "a.mkv", "a.ts", "a.h264")),
        ("a.mp4", "libx264", "yuvj420p"),
        ("a.mp4", "libx265", "yuv420p"),
        ("a.mkv", "libx265", "yuv420p10le"),
        ("a.webm", "libvpx-vp9", "yuv420p"),
    ],
)
def test_every_frame_is_the_cpus(seen, tmp_path, name, codec, pix_fmt):
    assert len(check(seen, write(tmp_path / name, FRAMES, codec, pix_fmt=pix_fmt))) == len(FRAMES)


@pytest.mark.parametrize(("codec", "pix_fmt", "bits"), [("libx264", "yuv420p", 8), ("libx265", "yuv420p10le", 10)])
def test_each_matrix_and_range(seen, tmp_path, codec, pix_fmt, bits):
    def tag(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1 + full

    for matrix, full in product(SHARES, (False, True)):
        path = write(tmp_path / "a.mkv", FRAMES[:1], codec, tag, pix_fmt)
        with av.open(path) as container:
            frame = next(container.decode())
        assert (frame.colorspace, frame.color_range == 2) == (matrix, full)
        y, u, v = (np.frombuffer(p, f"u{-(-bits // 8)}").reshape(p.height, -1)[:, : p.width] for p in frame.planes)
        (red, blue), unit = SHARES[matrix], 2.0 ** (bits - 8)
        y = y / (256 * unit - 1) if full else (y / unit - 16) / 219
        u, v = ((c.repeat(2, 0).repeat(2, 1) - 128 * unit) / (256 * unit - 1 if full else 224 * unit) for c in (u, v))
        r, b = y + 2 * (1 - red) * v, y + 2 * (1 - blue) * u
        exact = 255 * np.stack([r, (y - red * r - blue * b) / (1 - red - blue), b], -1).clip(0, 1)
        # Up to three products are rounded down. The two bits that P010 loses are worth 0.75 of Y, and of U or V.
        np.testing.assert_allclose(check(seen, path)[0], resized(exact), atol=3 if bits == 8 else 4.5)


def test_all_eight_orientations_in_a_letterbox(seen, tmp_path):
    for degrees, mirrored in product((0, 90, 180, 270), (False, True)):
        turn = partial(av.VideoStream.set_display_rotation, degrees=degrees, hflip=mirrored)
        check(seen, write(tmp_path / "a.mp4", FRAMES[:3], prepare=turn), LETTERBOX)


@pytest.mark.parametrize(("codec", "pix_fmt", "degrees"), [("libx264", "yuv420p", 0), ("libx265", "yuv420p10le", 90)])
def test_a_left_and_top_crop(seen, tmp_path, monkeypatch, codec, pix_fmt, degrees):
    monkeypatch.setattr(nvdec, "UNCROPPED", (40, 16))
    turn = partial(av.VideoStream.set_display_rotation, degrees=degrees)
    whole = write(tmp_path / "whole.mp4", FRAMES[:3], codec, turn, pix_fmt)
    cropped = with_header(whole, "crop_left=40:crop_right=24:crop_top=16:crop_bottom=8")
    assert len(check(seen, cropped)) == 3


def test_frames_and_images_share_a_batch(seen, tmp_path):
    first, second = pixels_of(write(tmp_path / "a.mp4", FRAMES[:2]), gpu=gpu_decoding.GpuDecoding(0))
    pictures = [first, GROUND[:50], second]
    np.testing.assert_allclose(seen(pictures), [*map(resized, pictures)], atol=LEVELS)


@pytest.mark.parametrize(("settings", "yuv"), [({}, True), ({"decode": "cpu"}, False)])
def test_only_frames_from_the_gpus_decoder_get_the_resize_that_reads_yuv(model, tmp_path, settings, yuv):
    list(model.stream(write(tmp_path / "a.mp4", CELLS[:2]), **settings))
    network = model._runner.engine.network
    resizes = [network.launches(request)[0][0] for request in network._cuda_graphs]
    assert any(dict(resize.module.constants)["YUV"] for resize in resizes) == yuv


def results(model, *sources, **settings):
    return [(frame.number, frame.time, frame.detections.to_dict()) for frame in model.stream(*sources, **settings)]


@pytest.mark.parametrize("settings", [{}, {"fps": 5, "track": True}, {"tile": 128}], ids=str)
def test_the_boxes_are_the_same(model, tmp_path, caplog, settings):
    path = write(tmp_path / "a.mp4", CELLS)
    found = results(model, path, decode="gpu", **settings)
    assert all(reply["detections"] for *_, reply in found)
    assert found == results(model, path, decode="cpu", **settings)
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt", "reason"),
    [
        ("a.mjpeg", "mjpeg", "yuv420p", "mjpeg is not decoded on the GPU"),
        ("a.avi", "mpeg4", "yuv420p", "mpeg4 is not decoded on the GPU"),
        ("a.mp4", "libx264", "yuv444p10le", "the GPU has no decoder for this h264 video"),
    ],
)
def test_what_the_card_lacks_goes_to_the_cpu_and_is_logged_once(model, tmp_path, caplog, name, codec, pix_fmt, reason):
    path = write(tmp_path / name, CELLS, codec, pix_fmt=pix_fmt)
    caplog.clear()
    assert results(model, path, path, decode="auto") == 2 * results(model, path, decode="cpu")
    assert [reason in message for message in caplog.messages] == [True]
    with pytest.raises(darkserve.ImageError, match=f"{name}: it cannot be decoded on the GPU: {reason}"):
        next(model.stream(path, decode="gpu"))


@mock_only
@pytest.mark.parametrize("fault", ["no unit", "other pixels", "no memory"])
def test_a_decoder_that_does_not_work_loses_no_frame(seen, card, tmp_path, caplog, monkeypatch, fault):
    path, gpu = write(tmp_path / "a.mp4", FRAMES), gpu_decoding.GpuDecoding(0)
    caplog.clear()
    if fault == "no unit":
        card.video_codecs = ()
    elif fault == "no memory":
        card.taken = card.memory - card.used
    else:
        monkeypatch.setattr(nvdec.Frame, "reformat", lambda *_, format: av.VideoFrame.from_ndarray(GROUND))
    np.testing.assert_array_equal(pixels_of(path, gpu=gpu, status=(status := SourceStatus("a"))), pixels_of(path))
    assert (status.decoder, len(caplog.messages)) == ("cpu", 1)


@mock_only
def test_a_damaged_first_key_frame_does_not_keep_a_stream_off_the_gpu(seen, tmp_path, monkeypatch):
    def hides_damage_otherwise(frame, format):
        return av.VideoFrame.from_ndarray(GROUND) if frame.is_corrupt else reformat(frame, format)

    reformat, status = nvdec.Frame.reformat, SourceStatus("a")
    monkeypatch.setattr(nvdec.Frame, "reformat", hides_damage_otherwise)
    with av.open(write_clip(tmp_path / "a.ts", FRAMES[:6], g="3", sc_threshold="0")) as clip:
        decoder = Decoder(clip.streams.video[0], "SLICE", 1, status, gpu_decoding.GpuDecoding(0, required=True))
        first, *rest = clip.demux()
        packets = av.Packet(bytes(first)[:-500]), *rest
        packets[0].is_keyframe = True
        on_gpu = [bool(frame.sw_format) for packet in packets for frame in decoder.decode(packet)]
    assert on_gpu == [False] * 3 + [True] * 3


@mock_only
def test_frames_to_save_come_down_on_the_drawing_threads(card, detector_cfg, tmp_path, monkeypatch):
    def noting(frame, format):
        threads.append(threading.current_thread().name.partition("_")[0])
        return reformat(frame, format)

    reformat, threads = nvdec.Frame.reformat, []
    monkeypatch.setattr(nvdec.Frame, "reformat", noting)
    path = write(tmp_path / "a.mp4", CELLS[:3])
    json_lines("detect", "-m", detector_cfg, "--device", "cuda", path, "--save", tmp_path / "drawn")
    assert threads[1:] == ["draw"] * 3  # after the check against the CPU's first frame


@mock_only
def test_one_decoder_too_many_goes_to_the_cpu_until_another_ends(seen, card, tmp_path, caplog):
    path, card.taken = (
        str(write(tmp_path / "a.mp4", FRAMES)),
        card.memory - card.used - 3 * 24 * WIDTH * HEIGHT * 3 // 2,
    )
    gpu = gpu_decoding.GpuDecoding(0)
    first, second, third = (read_frames(path, gpu=gpu) for _ in range(3))
    assert [isinstance(next(frames).pixels, DevicePixels) for frames in (first, second)] == [True, False]
    assert "no memory for another decoder" in caplog.text
    first.close()
    assert isinstance(next(third).pixels, DevicePixels)


@mock_only
def test_a_decoder_that_fails_in_a_file_is_an_error_that_names_it(seen, card, tmp_path):
    frames = read_frames(str(write(tmp_path / "a.mp4", FRAMES)), gpu=gpu_decoding.GpuDecoding(0))
    next(frames)
    card.failing = card.allocations + 1
    with pytest.raises(darkserve.ImageError, match=r"the GPU's decoder failed \(Cannot allocate memory\)"):
        list(frames)


@mock_only
def test_only_frames_that_are_asked_for_or_kept_come_down(model, card, tmp_path):
    path = write(tmp_path / "a.mp4", CELLS * 2)
    checked = 1  # the first frame, against the CPU's
    images = [frame.image for frame in model.stream(path, decode="gpu") if frame.number == 5]
    assert card.downloads == checked + 1
    card.downloads = 0
    kept = list(model.stream(path, decode="gpu"))
    assert card.downloads == checked + len(kept) - MOST_ON_DEVICE
    np.testing.assert_array_equal([images[0]] + [frame.image for frame in kept], [pixels_of(path)[5], *pixels_of(path)])


def test_a_cut_file_is_still_reported(seen, tmp_path):
    data = write(path := tmp_path / "a.mkv", FRAMES).read_bytes()
    path.write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(darkserve.ImageError, match="cut off"):
        pixels_of(path, gpu=gpu_decoding.GpuDecoding(0, required=True))


def test_a_recording_that_starts_between_key_frames(seen, tmp_path):
    data = write(path := tmp_path / "a.ts", FRAMES).read_bytes()
    path.write_bytes(data[len(data) // 188 // 4 * 188 :])
    assert 10 < len(check(seen, path)) < len(FRAMES)


def test_a_trimmed_file_moves_to_the_gpu_at_its_first_frame(seen, tmp_path):
    with (
        av.open(write(tmp_path / "whole.mp4", FRAMES[:9], "libx264")) as whole,
        av.open(path := tmp_path / "a.mp4", "w") as trimmed,
    ):
        stream = trimmed.add_stream_from_template(source := whole.streams.video[0])
        for packet in filter(lambda packet: packet.size, whole.demux()):
            shift = round(3 / 25 / source.time_base)  # an edit list then hides the frames before time 0
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            trimmed.mux(packet)
    assert len(check(seen, path)) == 6


@pytest.mark.parametrize(("codec", "option"), [("libx264", "x264-params"), ("libx265", "x265-params")])
def test_a_recording_that_starts_in_an_open_gop(seen, tmp_path, codec, option):
    def prepare(stream):
        stream.codec_context.options[option] = "open-gop=1:bframes=3:b-adapt=0:scenecut=0:repeat-headers=1:log-level=0"

    data = write(path := tmp_path / "a.ts", FRAMES * 2, codec, prepare).read_bytes()
    path.write_bytes(data[len(data) // 188 // 4 * 188 :])
    assert len(check(seen, path)) > 20


def test_the_gpus_decoder_knows_how_far_frames_are_reordered(seen, tmp_path):
    """Some encoders do not state it, and FFmpeg then learns it as it probes the file."""
    with av.open(write(tmp_path / "a.mp4", FRAMES)) as container:
        probed = container.streams.video[0].codec_context
        assert gpu_decoding.GpuDecoding(0).open(probed, owner=seen).reorder_depth == probed.reorder_depth > 0


def test_a_frame_can_be_pickled_before_and_after_its_image_is_read(model, tmp_path):
    path = write(tmp_path / "a.mp4", CELLS[:1])
    for where in "cpu", "gpu":
        (frame,) = model.stream(path, decode=where)
        for _ in range(2):
            np.testing.assert_array_equal(pickle.loads(pickle.dumps(frame)).image, frame.image)


def test_forms_that_the_kernel_does_not_read_come_down(seen, tmp_path):
    def interlace(stream):
        stream.codec_context.options["flags"] = "+ildct"

    for path in (
        write(tmp_path / "fields.mp4", FRAMES[:3], "libx264", interlace),
        write(tmp_path / "full.mp4", FRAMES[:3], "libx265", pix_fmt="yuv444p"),
        write(tmp_path / "odd.webm", [GROUND[1:, 1:]] * 3, "libvpx-vp9"),
    ):
        np.testing.assert_array_equal(pixels_of(path, gpu=gpu_decoding.GpuDecoding(0)), pixels_of(path))


def test_the_command_draws_and_crops_frames_from_the_gpu(card, detector_cfg, tmp_path):
    path = write(tmp_path / "a.mp4", CELLS[:3])
    for where in "cpu", "gpu":
        outputs = "--save", tmp_path / where, "--save-crops", tmp_path / where / "crops"
        assert len(json_lines("detect", "-m", detector_cfg, "--device", "cuda", "--decode", where, path, *outputs)) == 3
    on_gpu, ours = (
        [file.read_bytes() for file in sorted(tmp_path.glob(f"{where}/**/*.*"))] for where in ("gpu", "cpu")
    )
    assert len(on_gpu) == 4
    assert on_gpu == ours


@pytest.mark.gpu
def test_several_processes_give_the_same_boxes_and_pixels_and_one_log_line(detector_cfg, tmp_path):
    files = [write(tmp_path / f"{k}.mp4", CELLS, "libx264") for k in range(2)]
    files += [write(tmp_path / f"{k}.avi", CELLS, "mpeg4") for k in range(2)]

    def run(processes):
        out = tmp_path / str(processes)
        flags = "--track", "--save", out, "--processes", processes
        done = command("detect", "-m", detector_cfg, *files, *flags, timeout=300)  # this process has used the GPU
        assert done.stderr.count("mpeg4 is not decoded on the GPU") == 1
        return done.stdout, [file.read_bytes() for file in sorted(out.iterdir())]

    assert run(2) == run(1)


@mock_only
@pytest.mark.parametrize(
    ("streams", "videos", "megabytes", "track", "cores", "free_gigabytes", "expected"),
    [
        (24, 7, 1000, False, 16, 70, 1),
        (96, 0, 0, False, 16, 70, 4),
        (48, 0, 0, True, 16, 70, 4),
        (0, 40, 45, False, 16, 70, 4),
        (0, 16, 5, False, 16, 70, 1),
        (96, 0, 0, False, 4, 70, 2),
        (96, 0, 0, False, 16, 3, 1),
    ],
)
def test_the_number_of_processes(
    model, card, tmp_path, monkeypatch, streams, videos, megabytes, track, cores, free_gigabytes, expected
):
    with (video := tmp_path / "a.mp4").open("wb") as file:
        file.truncate(megabytes << 20)
    monkeypatch.setattr(counts, "usable_cores", lambda: cores)
    card.taken = card.free - (free_gigabytes << 30)
    inputs = Inputs([str(video)] * videos + ["absent.mp4", "-"], ["rtsp://camera"] * streams)
    assert counts.engines_that_fit(counts.wanted_engines(inputs, track), model._runner) == expected


@mock_only
@pytest.mark.parametrize(("missing", "named"), [("library", "libnvcuvid-absent.so.1 is missing"), ("build", "PyAV 19")])
def test_missing_software_is_named_and_the_card_is_not_blamed(missing, named, model, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert "ok    GPU video decoding: libnvcuvid.so.1" in command("doctor").stdout
    if missing == "library":
        monkeypatch.setattr(gpu_decoding, "CDLL", ctypes.CDLL)
        monkeypatch.setattr(gpu_decoding, "_LIBRARY", "libnvcuvid-absent.so.1")
    else:
        monkeypatch.setattr(av.codec.hwaccel, "hwdevices_available", lambda: ["drm"])
    frames = model.stream(write(tmp_path / "a.mp4", CELLS[:2], "libx264"))
    assert [frame.detections.labels for frame in frames] == [["red"]] * 2
    assert named in caplog.text
    assert named in command("doctor").stdout.partition("note  GPU video decoding")[2]


@mock_only
def test_an_integrated_gpu_grants_a_decoder_from_the_file_cache(model, card, tmp_path, monkeypatch):
    card.integrated = card.pages = True
    card.taken = card.free
    (tmp_path / "meminfo").write_text("MemAvailable:    4000000 kB\n")
    monkeypatch.setattr(resources, "MEMINFO", tmp_path / "meminfo")
    frames = model.stream(write(tmp_path / "a.mp4", CELLS[:2], "libx264"), decode="gpu")
    assert [frame.detections.labels for frame in frames] == [["red"]] * 2


def test_with_no_gpu_only_gpu_is_refused(detector_cfg, tmp_path):
    command = *on_cpu("detect", detector_cfg), write(tmp_path / "a.mp4", CELLS[:2]), "--decode"
    assert len(json_lines(*command, "auto")) == 2
    assert "needs a model on a GPU, and this one is on cpu" in refusal(*command, "gpu")
    assert "--decode must be auto, cpu or gpu, not 'nvdec'" in refusal(*command, "nvdec")
