"""Certificates, against real servers: Python's for HTTPS, and MediaMTX for RTSPS and RTMPS."""

import shutil
import ssl
import subprocess
from contextlib import ExitStack

import pytest

from benchmarks.camera_rig import Publisher, RtspServer, write_clip
from darkserve import ImageError, OptionError
from darkserve.media.video import connection
from tests.cameras.streams import hls_camera, http_server, mjpeg_camera
from tests.cli.running import refusal
from tests.networks import scene

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not on PATH")

UNTRUSTED = r"certificate is not trusted: {}.*--tls-ca FILE.*--no-tls-verify"


def make_certificate(path, *more, key="ec -pkeyopt ec_paramgen_curve:P-256"):
    command = f"openssl req -x509 -nodes -newkey {key} -keyout - -out -"
    subject = "-subj", f"/CN={path.stem}", "-addext", "subjectAltName=IP:127.0.0.1"
    path.write_bytes(subprocess.run([*command.split(), *subject, *more], check=True, capture_output=True).stdout)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    root = make_certificate(folder / "root.pem")
    make_certificate(folder / "own.pem", "-CA", root, "-addext", "basicConstraints=CA:false")
    make_certificate(folder / "other.pem")
    return folder


@pytest.fixture(scope="module")
def cameras(folder):
    with ExitStack() as stack:
        urls = {
            "https": stack.enter_context(mjpeg_camera(certificate=folder / "own.pem")),
            "hls": stack.enter_context(hls_camera(folder, folder / "own.pem")),
        }
        if shutil.which("mediamtx"):
            server = stack.enter_context(RtspServer(certificate=folder / "own.pem"))
            stack.enter_context(Publisher(server, "yard", write_clip(folder / "a.ts", [scene()] * 30, g="3"), 100))
            urls |= {scheme: f"{scheme}://127.0.0.1:{port}/yard" for scheme, port in server.tls_ports.items()}
        yield urls


@pytest.fixture(params=["https", "hls", "rtsps", "rtmps"])
def url(request, cameras, monkeypatch):
    monkeypatch.setitem(connection._OPTIONS, "analyzeduration", "100000")  # RTMP would wait that long for sound
    return cameras.get(request.param) or pytest.skip("mediamtx is not on PATH")


def test_a_trusted_camera_runs(model, url, folder, monkeypatch, recwarn):
    for settings in {"tls_ca": folder / "root.pem"}, {"tls_ca": folder / "own.pem"}, {"tls_verify": False}:
        with model.stream(url, **settings) as frames:
            assert len(next(frames).detections) == 1
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "root.pem"))  # the machine's own roots
    with model.stream(url) as frames:
        assert len(next(frames).detections) == 1
    assert not [warning for warning in recwarn if "HTTPS" in str(warning.message)]


def test_any_other_is_refused_with_the_cause(model, url, folder):
    for settings in {}, {"tls_ca": folder / "other.pem"}:
        with pytest.raises(ImageError, match=UNTRUSTED.format("unable to get local issuer")):
            next(model.stream(url, **settings))
    with pytest.raises(ImageError, match=UNTRUSTED.format("Hostname mismatch")):
        next(model.stream(url.replace("127.0.0.1", "localhost"), tls_ca=folder / "root.pem"))


def test_a_playlists_segments_are_checked_too(model, folder, tmp_path):
    requests = []
    with (
        http_server(requests.append, folder / "other.pem") as stranger,
        hls_camera(tmp_path, folder / "own.pem", stranger.removesuffix("video.mjpg")) as url,
        pytest.raises(ImageError, match=UNTRUSTED.format("self.signed")),
    ):
        next(model.stream(url, tls_ca=folder / "root.pem"))
    assert not requests


@pytest.mark.parametrize("scheme", ["https", "rtsps"])
def test_a_port_without_tls_is_named(model, impatient, scheme):
    with mjpeg_camera() as url, pytest.raises(ImageError, match="TLS failed"):
        next(model.stream(url.replace("http", scheme)))


def test_an_older_cameras_cipher_is_taken(model, tmp_path, monkeypatch):
    def older(context, certificate):
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers("AES128-SHA")
        load(context, certificate)

    load = ssl.SSLContext.load_cert_chain
    monkeypatch.setattr(ssl.SSLContext, "load_cert_chain", older)
    own = make_certificate(tmp_path / "own.pem", key="rsa:2048")
    with mjpeg_camera(certificate=own) as url, model.stream(url, tls_ca=own) as frames:
        assert next(frames).detections.labels == ["red"]


def test_bad_settings_are_refused_at_once(model, detect, unheard, folder):
    assert "--tls-ca: absent.pem: No such file" in refusal(*detect, unheard, "--tls-ca", "absent.pem")
    assert "holds no certificate in PEM form" in refusal(*detect, unheard, "--tls-ca", __file__)
    assert "choose one" in refusal(*detect, unheard, "--tls-ca", folder / "own.pem", "--no-tls-verify")
    with pytest.raises(OptionError, match="rtsp_transport must be auto, tcp or udp"):
        model.stream(unheard, rtsp_transport="http")
