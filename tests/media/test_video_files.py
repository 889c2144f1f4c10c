"""Video files as recorders write them, and as a failed copy leaves them."""

import io
import os
from contextlib import nullcontext
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from darkserve import ImageError
from darkserve.media.inputs import is_video
from darkserve.media.video.files import read_frames
from darkserve.media.video.timing import CameraClock, FileClock
from tests.cli.running import darkserve, on_cpu
from tests.networks import encoded, scene

pytestmark = pytest.mark.filterwarnings("ignore:.*did not use these options")

COUNT = 40
GROUND = np.asarray(Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)).resize((128, 96)))
FRAMES = [np.roll(GROUND, 7 * k, axis=k % 2) for k in range(COUNT)]
CODECS = {
    "a.mkv": "libx264",
    "hevc.mkv": "libx265",
    "a.webm": "libvpx",
    "live.webm": "libvpx",
    "a.wmv": "wmv2",
    "a.flv": "flv",
    "h264.flv": "libx264",
    "a.ogv": "libvpx",
    "a.avi": "mpeg4",
    "h264.avi": "libx264",
    "a.mpg": "mpeg2video",
    "a.3gp": "h263",
    "a.mp4": "libx264",
    "a.ts": "libx264",
    "a.h264": "libx264",
    "a.h265": "libx265",
    "a.mjpeg": "mjpeg",
    "av1.mp4": "av1",
    "av1.mkv": "av1",
    "vp9.avi": "libvpx-vp9",
    "wmv2.avi": "wmv2",
    "divx3.avi": "msmpeg4",
}


def write_av1(path, frames):
    """With Pillow's encoder: each ten frames are an animated AVIF."""
    with av.open(path, "w", options={"movflags": "faststart"}) as container:
        for start in range(0, len(frames), 10):
            first, *rest = map(Image.fromarray, frames[start : start + 10])
            first.save(avif := io.BytesIO(), "AVIF", save_all=True, append_images=rest, duration=40, speed=9)
            with av.open(io.BytesIO(avif.getvalue())) as source:
                track = source.streams.video[-1]
                if not start:
                    stream = container.add_stream_from_template(track, opaque=True)
                for number, packet in enumerate(filter(lambda packet: packet.size, source.demux(track)), start):
                    copy = av.Packet(bytes(packet))
                    copy.pts, copy.dts, copy.duration, copy.time_base = number, number, 1, Fraction(1, 25)
                    copy.is_keyframe, copy.stream = packet.is_keyframe, stream
                    container.mux(copy)
    return path


def write(path, frames=FRAMES, codec=None, prepare=None, pix_fmt="yuv420p", sound_seconds=0):
    if (codec := codec or CODECS[path.name]) == "av1":
        return write_av1(path, frames)
    options = {"live": "1"} if path.stem == "live" else {"movflags": "faststart"}
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"g": "10", "x265-params": "log-level=none", "auto-alt-ref": "0"})
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.thread_count = 1 if "vpx" in codec else 0  # its threads spin while they wait
        encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else pix_fmt
        sound = container.add_stream("pcm_s16le", 8000, layout="mono") if sound_seconds else None
        container.metadata["title"] = "cafe"
        if prepare:
            prepare(stream)
        for pixels in frames:
            layout = "rgba" if pixels.shape[2] == 4 else "rgb24"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format=layout)))
        container.mux(stream.encode(None))
        for second in range(sound_seconds):
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, 8000 * second
            container.mux(sound.encode(silence))
    return path


def with_header(path, settings):
    """A copy whose H.264 or H.265 header has those settings."""
    with av.open(path) as source, av.open(edited := path.with_stem("edited"), "w") as target:
        stream = target.add_stream_from_template(original := source.streams.video[0])
        editor = av.BitStreamFilterContext(f"{original.codec_context.name}_metadata={settings}", original, stream)
        for packet in filter(lambda packet: packet.size, source.demux(original)):
            for copy in editor.filter(packet):
                copy.stream = stream
                target.mux(copy)
    return edited


def read(path, error=None):
    frames = []
    with pytest.raises(ImageError, match=error) if error else nullcontext():
        frames.extend(read_frames(str(path)))
    return frames


@pytest.mark.parametrize("name", CODECS)
def test_each_format_gives_every_frame(tmp_path, name):
    frames = read(write(tmp_path / name))
    assert is_video(name)
    assert [frame.seconds for frame in frames] == pytest.approx(np.arange(COUNT) / 25)
    nearest = [np.abs(frame.pixels - np.array(FRAMES[:12], int)).mean(axis=(1, 2, 3)).argmin() for frame in frames[:12]]
    assert nearest == list(range(12))


# These state no duration, so a cut shows only if the decoder trips over it.
OPEN_ENDED = {"live.webm", "a.ogv", "a.ts", "a.mpg", "a.h264", "a.h265"}


@pytest.mark.parametrize("name", sorted(CODECS.keys() - OPEN_ENDED))
def test_a_cut_gives_the_frames_that_are_left_and_then_the_cause(tmp_path, name):
    data = write(path := tmp_path / name).read_bytes()
    half = len(data) // 2 + 1
    for damaged in data[:half], data[:half].ljust(len(data), b"\0"), data[: len(data) * 4 // 5]:
        path.write_bytes(damaged)
        assert 5 < len(read(path, "cut off|damaged")) < COUNT


@pytest.mark.parametrize("name", ["a.mkv", "a.wmv", "a.avi"])
def test_a_cut_is_found_beside_sound(tmp_path, name):
    data = write(path := tmp_path / name, sound_seconds=1).read_bytes()
    path.write_bytes(data[: len(data) * 2 // 3])
    read(path, r"it ends at \d.\d\d s of 1.60 s")


@pytest.mark.parametrize("name", sorted(CODECS.keys() - {"a.wmv", "a.ogv", "a.h264", "a.h265", "h264.flv"}))
def test_a_part_that_is_missing_from_the_middle_is_damage(tmp_path, name):
    data = write(path := tmp_path / name).read_bytes()
    half = len(data) // 2 + 1
    path.write_bytes(data[:half] + data[half + len(data) // 10 :])
    assert 5 < len(read(path, "cut off|damaged")) < COUNT


@pytest.mark.parametrize("name", ["a.mkv", "a.wmv", "a.flv", "a.mp4"])
def test_one_frame_is_a_whole_video(tmp_path, name):
    assert len(read(write(tmp_path / name, FRAMES[:1]))) == 1


@pytest.mark.parametrize("name", ["a.ts", "a.flv", "h264.flv", "a.mpg", "a.mkv", "a.mp4", "a.wmv", "a.h264"])
def test_zeros_after_a_whole_file_are_no_damage(tmp_path, name):
    data = write(path := tmp_path / name).read_bytes()
    for count in 100, 4096, 300_000:
        path.write_bytes(data + bytes(count))
        assert len(read(path)) == COUNT


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.webm", "a.wmv", "a.mjpeg", "av1.mp4", "divx3.avi"])
def test_a_large_still_picture_is_no_damage(tmp_path, name):
    page = np.full((1080, 1920, 3), 255, np.uint8)
    page[:96, :128] = GROUND
    assert len(read(write(tmp_path / name, [page, page, 255 - page]))) == 3


@pytest.mark.parametrize("name", ["a.mp4", "av1.mp4", "a.avi", "vp9.avi", "wmv2.avi"])
def test_zeros_from_the_start_of_a_frame_on_are_damage(tmp_path, name):
    """No frame is left half whole, for the decoder to trip over."""
    data = write(path := tmp_path / name).read_bytes()
    with av.open(path) as container:
        packet = list(container.demux())[COUNT // 2 - 1]
    path.write_bytes(data[: packet.pos + packet.size].ljust(len(data), b"\0"))
    assert COUNT // 2 - 2 <= len(read(path, "damaged")) <= COUNT // 2  # a decoder may lose the two that it holds


def test_an_avi_with_no_index_or_with_zeros_after_it_is_no_damage(tmp_path):
    data = write(path := tmp_path / "a.avi").read_bytes()
    for kept in data, data[: data.rindex(b"idx1")]:
        for spare in 0, 4096:
            path.write_bytes(b"RIFF" + (len(kept) + spare - 8).to_bytes(4, "little") + kept[8:] + bytes(spare))
            assert len(read(path)) == COUNT


def test_a_video_cds_empty_sectors_are_no_damage(tmp_path):
    data = write(path := tmp_path / "a.mpg", codec="mpeg1video").read_bytes()
    at = data.rindex(b"\0\0\1\xba")
    path.write_bytes(data[:at] + bytes(2324) + data[at:] + bytes(2324))
    assert len(read(path)) == COUNT


def test_frames_after_a_hole_keep_their_times(tmp_path):
    data = write(path := tmp_path / "a.webm").read_bytes()
    path.write_bytes(data[: len(data) // 3] + bytes(4096) + data[len(data) // 3 + 4096 :])
    frames = read(path, "damaged")
    assert len(frames) < COUNT
    assert frames[-1].seconds == pytest.approx((COUNT - 1) / 25)


@pytest.mark.parametrize("name", ["a.mkv", "a.wmv", "a.avi"])
def test_sound_that_outlasts_the_picture_is_no_damage(tmp_path, name):
    assert len(read(write(tmp_path / name, sound_seconds=5))) == COUNT


@pytest.mark.parametrize("start", [1, 3600])
def test_a_cut_is_found_in_a_saved_stream_that_starts_late(tmp_path, start):
    with av.open(write(tmp_path / "h264.flv")) as source, av.open(path := tmp_path / "late.flv", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.pts += 1000 * start
            packet.dts += 1000 * start
            packet.stream = stream
            target.mux(packet)
    assert len(read(path)) == COUNT
    with av.open(path) as container:
        cut = list(container.demux())[COUNT - 8].pos
    os.truncate(path, cut)
    assert len(read(path, "cut off")) == COUNT - 8


def test_a_long_subtitle_is_no_damage_and_hides_no_cut(tmp_path):
    (tmp_path / "a.srt").write_text("1\n00:00:00,100 --> 00:00:09,000\nGate\n")
    path = tmp_path / "titled.mkv"
    with av.open(write(tmp_path / "a.mkv")) as video, av.open(tmp_path / "a.srt") as text, av.open(path, "w") as target:
        streams = [target.add_stream_from_template(source.streams[0]) for source in (text, video)]
        for source, stream in zip((text, video), streams, strict=True):
            for packet in filter(lambda packet: packet.size, source.demux()):
                packet.stream = stream
                target.mux(packet)
    assert len(read(path)) == COUNT
    os.truncate(path, path.stat().st_size // 2)
    read(path, r"it ends at \d.\d\d s of 1.6")


def test_an_avi_that_was_saved_from_a_pipe_is_no_damage(tmp_path):
    with (
        (path := tmp_path / "a.avi").open("wb") as file,
        av.open(SimpleNamespace(write=file.write), "w", "avi") as pipe,
    ):
        stream = pipe.add_stream("mpeg4", 25, width=128, height=96)
        for pixels in FRAMES:
            pipe.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        pipe.mux(stream.encode(None))
    assert len(read(path)) == COUNT


@pytest.mark.parametrize("rate", [8000, 32000])
def test_the_delay_of_wma_sound_is_no_damage(tmp_path, rate):
    with av.open(path := tmp_path / "a.wmv", "w") as container:
        video = container.add_stream("wmv2", 120, width=128, height=96)
        sound = container.add_stream("wmav2", rate, layout="mono", bit_rate=32000)
        for pixels in FRAMES:
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels)))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, rate), np.float32), "fltp", "mono")
        silence.sample_rate = rate
        silence.pts = 0
        container.mux(sound.encode(silence) + sound.encode(None))
    assert len(read(path)) == COUNT


def test_sound_with_cover_art_is_no_video(tmp_path):
    def as_cover(stream):
        stream.disposition = av.stream.Disposition.attached_pic

    read(write(tmp_path / "a.mp4", FRAMES[:1], "mjpeg", as_cover, sound_seconds=3), "it holds no video")


@pytest.mark.parametrize("open_gop", [0, 1])
def test_h265_that_starts_between_key_frames_is_no_damage(tmp_path, monkeypatch, open_gop):
    def prepare(stream):
        stream.codec_context.options["x265-params"] += f":open-gop={open_gop}:bframes=3:b-adapt=0:scenecut=0"

    monkeypatch.setattr("darkserve.media.video.files.thread_share", lambda *_: 4)
    data = write(path := tmp_path / "a.ts", codec="libx265", prepare=prepare).read_bytes()
    path.write_bytes(data[len(data) // 188 // 10 * 188 :])
    assert len(read(path)) == COUNT - 10


def test_joined_and_late_transport_streams_are_no_damage(tmp_path):
    data = write(path := tmp_path / "a.ts").read_bytes()
    path.write_bytes(data + data)
    assert [frame.seconds for frame in read(path)] == pytest.approx(np.arange(2 * COUNT) / 25)
    path.write_bytes(data[len(data) // 8 :])
    assert COUNT // 2 < len(read(path)) < COUNT


@pytest.mark.parametrize("between", [b"", b"\r\n--frame\r\nContent-Type: image/jpeg\r\n\r\n"])
def test_a_few_jpegs_in_a_row_are_a_video(tmp_path, between):
    colours = ["red", "green", "blue"]
    jpegs = [between + encoded(scene({(0, 0): colour}, grid=(1, 1)), "JPEG") for colour in colours]
    (path := tmp_path / "a.mjpeg").write_bytes(b"".join(jpegs))
    assert [frame.pixels[0, 0].argmax() for frame in read(path)] == [0, 1, 2]


def test_a_saved_multipart_stream_ends_with_its_last_boundary(tmp_path):
    jpeg = encoded(GROUND, "JPEG")
    part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg)
    (path := tmp_path / "a.mjpg").write_bytes(part * 3 + b"--frame\r\n")
    assert len(read(path)) == 3
    path.write_bytes(part * 3 + bytes(600) + part[600:] + part)
    assert len(read(path, "damaged")) == 4


def test_a_name_and_a_tag_that_are_not_utf8(tmp_path):
    data = write(tmp_path / "a.avi").read_bytes()
    assert b"cafe" in data
    (path := tmp_path / os.fsdecode(b"caf\xe9 %d.avi")).write_bytes(data.replace(b"cafe", b"caf\xe9"))
    assert len(read(path)) == COUNT


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_all_eight_orientations(tmp_path, degrees, mirrored):
    """FFmpeg's matrix turns the picture to the left, and then mirrors it."""
    upright = scene({(0, 0): "red", (1, 0): "green"}, size=(64, 128))
    stored = np.rot90(upright[:, ::-1] if mirrored else upright, -degrees // 90)
    path = write(tmp_path / "a.mp4", [stored] * 2, prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    assert [np.abs(frame.pixels.astype(int) - upright).mean() < 2 for frame in read(path)] == [True] * 2


def test_ten_bits_give_the_colours_of_eight(tmp_path):
    pixels = scene({(0, 0): "red", (1, 0): "green", (2, 2): (40, 90, 200)}, size=(128, 96))
    (frame,) = read(write(tmp_path / "hevc.mkv", [pixels], pix_fmt="yuv420p10le"))
    np.testing.assert_allclose(frame.pixels[12::24, 16::32], pixels[12::24, 16::32], atol=5)


@pytest.mark.parametrize(("degrees", "shape"), [(0, Fraction(8, 3)), (90, Fraction(3, 8))])
def test_a_saved_anamorphic_video_keeps_its_shape(detector_cfg, tmp_path, degrees, shape):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(degrees)

    video = write(tmp_path / "a.mp4", FRAMES[:2], prepare=prepare)
    darkserve(*on_cpu("detect", detector_cfg), video, "--save", tmp_path / "out")
    with av.open(tmp_path / "out/a.mp4") as saved:
        assert saved.streams.video[0].display_aspect_ratio == shape


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"), [("a.mov", "qtrle", "argb"), ("a.webm", "libvpx-vp9", "yuva420p")]
)
def test_a_clear_ground_is_white(tmp_path, name, codec, pix_fmt):
    clear = np.zeros((32, 32, 4), np.uint8)
    clear[:16, :, 3] = 255
    (frame,) = read(write(tmp_path / name, [clear], codec, pix_fmt=pix_fmt))
    assert frame.pixels[:12].max() < 8
    assert frame.pixels[20:].min() > 247


@pytest.mark.parametrize(
    ("stamps", "times"),
    [
        ([7, 8, 9, 2, 3, 5], [0, 1, 2, 3, 4, 6]),  # a clock that goes back
        ([0, 1, 25200, 25201], [0, 1, 25200, 25201]),  # a gap is real
        ([5, 6, 0, 8, 9], [0, 1, 2, 3, 4]),  # one wrong stamp
        ([3, 3, 3, None, None], [0, 1, 2, 3, 4]),
        ([None, 4, 6, None, 8], [0, 1, 3, 4, 5]),
    ],
)
def test_a_files_times_rise_whatever_its_stamps(stamps, times):
    assert list(map(FileClock(1).time_of, stamps)) == times


def test_any_stamps_give_times_that_rise():
    rng = np.random.default_rng(0)
    stamps = [None if stamp == 5 else stamp for stamp in rng.integers(0, 20, 2000).tolist()]
    arrivals = np.cumsum(rng.choice([0, 0.03, 3], 2000))
    assert np.diff([*map(FileClock(0.04).time_of, stamps)]).min() > 1e-6
    live = np.array([*map(CameraClock(0).time_of, stamps, arrivals)])
    assert np.diff(live).min() > 1e-6
    assert np.abs(live - arrivals).max() < 1.1


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_crop_in_the_header_is_applied_on_every_side(tmp_path, codec):
    whole = write(tmp_path / "a.mp4", FRAMES[:1], codec)
    (frame,) = read(with_header(whole, "crop_left=40:crop_right=24:crop_top=6:crop_bottom=10"))
    np.testing.assert_array_equal(frame.pixels, read(whole)[0].pixels[6:-10, 40:-24])


@pytest.mark.parametrize("tag", [0, 3, 8, 10, 14, 99])
def test_a_colour_tag_that_ffmpeg_cannot_convert_is_read_as_bt601(tmp_path, caplog, tag):
    plain = write(tmp_path / "a.mp4", FRAMES[:2])
    tagged = with_header(plain, f"matrix_coefficients={tag}:colour_primaries={tag}:transfer_characteristics={tag}")
    np.testing.assert_array_equal(read(tagged)[1].pixels, read(plain)[1].pixels)
    assert caplog.text.count("read as BT.601") == (tag in (8, 10, 14))  # FFmpeg itself drops the others


def test_a_jpeg_with_a_harmless_oddity_is_no_damage(tmp_path):
    jpeg = bytearray(encoded(scene(), "JPEG"))
    jpeg[jpeg.index(b"\xff\xdb") + 68] = 0  # the last step of a quantization table
    (path := tmp_path / "a.mjpeg").write_bytes(jpeg * 3)
    assert [np.abs(frame.pixels - scene().astype(int)).mean() < 3 for frame in read(path)] == [True] * 3
