import hashlib
import http.server
import socket
import threading

import pytest

import darkserve
from darkserve.cli.pull import pull
from darkserve.formats import catalogue
from darkserve.formats.darknet.network import read_network
from darkserve.formats.darknet.weights import HEADER
from darkserve.formats.locate import locate_model

WEIGHTS = HEADER + bytes(range(256)) * 4000


class Releases(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path == "/release":  # as GitHub does
            self.send_response(302)
            self.send_header("Location", "/file")
            self.end_headers()
            return
        self.send_response(self.server.status)
        self.send_header("Content-Length", self.server.promised or len(self.server.body))
        self.end_headers()
        self.wfile.write(self.server.body)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Stands in for the publisher of the catalogue's only entry."""
    with http.server.HTTPServer(("127.0.0.1", 0), Releases) as server:
        server.body, server.promised, server.status, server.requests = WEIGHTS, None, 200, []
        url = f"http://127.0.0.1:{server.server_port}/release"
        entry = catalogue.Entry(url, len(WEIGHTS), f"sha256:{hashlib.sha256(WEIGHTS).hexdigest()}")
        monkeypatch.setattr(catalogue, "CATALOGUE", {"yolov4-tiny": entry})
        monkeypatch.setattr(catalogue, "cache_folder", lambda: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def change_entry(**fields):
    catalogue.CATALOGUE["yolov4-tiny"] = catalogue.CATALOGUE["yolov4-tiny"]._replace(**fields)


def test_each_size_is_what_its_cfg_reads():
    for name, entry in catalogue.CATALOGUE.items():
        assert read_network(locate_model(name)[1], None).weights_bytes == entry.size


@pytest.mark.parametrize("checksum", [{}, {"checksum": f"md5:{hashlib.md5(WEIGHTS).hexdigest()}"}])
def test_a_file_is_downloaded_once(server, checksum):
    change_entry(**checksum)
    assert catalogue.pull("yolov4-tiny").read_bytes() == catalogue.pull("yolov4-tiny").read_bytes() == WEIGHTS
    assert server.requests == ["/release", "/file"]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"body": WEIGHTS[:500_000], "promised": len(WEIGHTS)}, "IncompleteRead"),
        ({"body": WEIGHTS[:500_000]}, "500,000 bytes"),
        ({"body": WEIGHTS + b"x"}, "more than"),
        ({"body": WEIGHTS[:-1] + b"x"}, "sha256 checksum"),
        ({"status": 404}, "404"),
    ],
)
def test_a_bad_download_leaves_nothing_behind(server, tmp_path, reply, cause):
    vars(server).update(reply)
    with pytest.raises(darkserve.ModelError, match=cause):
        catalogue.pull("yolov4-tiny")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_every_entry_has_a_whole_checksum():
    for entry in catalogue.CATALOGUE.values():
        algorithm, _, digest = entry.checksum.partition(":")
        assert len(bytes.fromhex(digest)) == hashlib.new(algorithm).digest_size


def test_a_damaged_file_in_the_cache_is_replaced(server):
    catalogue.pull("yolov4-tiny").write_bytes(WEIGHTS[:-1] + b"x")
    assert catalogue.pull("yolov4-tiny").read_bytes() == WEIGHTS


def test_with_no_network_the_message_says_how_to_do_it_by_hand(server):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/test"
        change_entry(url=url)
        with pytest.raises(darkserve.ModelError, match="refused") as failure:
            catalogue.pull("yolov4-tiny")
        fetch, _, path = str(failure.value).partition("save it as ")
        assert url in fetch
        catalogue.weights_path("yolov4-tiny").write_bytes(WEIGHTS)
        assert str(catalogue.pull("yolov4-tiny")) == path


def test_a_message_shows_each_published_address_whole():
    for entry in catalogue.CATALOGUE.values():
        assert entry.url in str(darkserve.ModelError(f"Fetch {entry.url} some other way"))


def test_a_catalogue_name_is_a_model(server):
    size = read_network(locate_model("yolov4-tiny")[1], None).weights_bytes
    server.body = HEADER.ljust(size, b"<")  # each weight is 0.0115
    change_entry(size=size, checksum=f"sha256:{hashlib.sha256(server.body).hexdigest()}")
    model = darkserve.load("yolov4-tiny", device="reference")
    assert (model.labels[16], model.version) == ("dog", hashlib.sha256(server.body).hexdigest()[:12])


def test_the_command_lists_pulls_and_refuses(server, capsys):
    pull("yolov4-tiny")
    assert capsys.readouterr().out == f"{catalogue.weights_path('yolov4-tiny')}\n"
    pull()
    assert capsys.readouterr().out.splitlines()[2].split() == ["yolov4-tiny", "1", "MB", "size", "and", "sha256", "yes"]
    with pytest.raises(darkserve.ModelError, match="holds yolov4-tiny"):
        pull("../other")
