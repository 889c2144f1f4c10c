"""The files in deploy/ for systemd, nginx, Prometheus and Grafana, against those programs and a real server."""

import json
import re
import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from tests.networks import encoded, scene
from tests.serve.running import ROOT, Server, labels, refusal, until
from tests.view.rig import Rig

DEPLOY = ROOT / "deploy"
RULES = yaml.safe_load((DEPLOY / "prometheus-rules.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((DEPLOY / "grafana-dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"Needs {' and '.join(programs)} on PATH")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def replaced(text, changes):
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, str(new))
    return text


@pytest.fixture(scope="module")
def server():
    with Server("--root-path", "/vision", "--device", "cpu") as server:
        yield server


@needs("systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    unit = replaced((DEPLOY / "darkserve.service").read_text(), {"/opt/darkserve/bin/darkserve": sys.executable})
    (tmp_path / "darkserve.service").write_text(unit)
    assert "darkserve.service" not in run("systemd-analyze", "verify", tmp_path / "darkserve.service")  # no warning


@contextmanager
def nginx(folder, server, view):
    """The shipped configuration with a test's addresses and certificate, and a client of it."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    subject = "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *subject)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    changes = {
        "127.0.0.1:8000;": f"127.0.0.1:{server.port};",
        "127.0.0.1:8080;": f"{view.url.removeprefix('http://')};",
        "listen 443": f"listen 127.0.0.1:{port}",
        "/etc/ssl/darkserve/fullchain.pem": certificate,
        "/etc/ssl/darkserve/privkey.pem": key,
    }
    site = replaced((DEPLOY / "nginx.conf").read_text(), changes)
    temporary = "".join(f"{use}_temp_path {folder};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; {temporary} {site}}}"
    (folder / "nginx.conf").write_text(main)
    process = subprocess.Popen(["nginx", "-p", folder, "-e", "stderr", "-c", folder / "nginx.conf"])
    trust = ssl.create_default_context(cafile=certificate)
    try:
        with httpx.Client(base_url=f"https://127.0.0.1:{port}", verify=trust, trust_env=False, timeout=60) as client:

            def answers():
                assert process.poll() is None
                with suppress(httpx.ConnectError):
                    return client.get("/vision/readyz").status_code == 200

            until(answers)
            yield client
    finally:
        process.kill()
        process.wait()


@needs("nginx", "openssl")
def test_a_large_photo_the_page_and_the_live_view_pass_through_nginx(server, detector_cfg, tmp_path):
    photo = encoded(scene(size=(3000, 2300)), "BMP")
    assert len(photo) > 20_000_000
    with Rig(detector_cfg) as rig, nginx(tmp_path, server, rig.view) as client:
        assert client.post("/vision/detect", content=photo).json()["width"] == 3000
        sample = client.get("/vision/static/sample.jpg").content
        assert len(labels(client.post("/vision/detect", files={"image": sample}))) == 3
        for page in "/vision/", "/live/":
            links = re.findall(r'(?:src|href)="([^"]+)"', client.get(page).text)
            assert len(links) >= 3
            assert {client.head(page + link).status_code for link in links} == {200}
        with client.stream("GET", "/live/events") as events:
            until(lambda: rig.show(0) or rig.lines)  # once the view has this reader
            assert json.loads(next(events.iter_lines()))["frame"] == rig.statuses[0].frames
        with client.stream("GET", "/live/streams/0.mjpg") as frames:
            assert any(b"\xff\xd9" in chunk for chunk in frames.iter_raw())  # a JPEG's end
        assert refusal(client.get("/live/streams", headers={"Host": "vision.example.com"})) == (403, "forbidden")


def test_each_metric_of_the_rules_and_the_dashboard_exists(server):
    served = set()
    for name, kind in re.findall(r"^# TYPE (\S+) (\S+)", server.get("/metrics").text, re.MULTILINE):
        served |= {f"{name}_{part}" for part in ("bucket", "sum", "count")} if kind == "histogram" else {name}
    used = set(re.findall(r"darkserve_\w+", json.dumps([RULES, DASHBOARD])))
    assert len(used) >= 10
    assert used <= served


@needs("promtool")
def test_promtool_accepts_the_rules_and_the_dashboards_queries(tmp_path):
    rules = [{"record": f"q{k}", "expr": query.replace("$__rate_interval", "1m")} for k, query in enumerate(QUERIES)]
    (tmp_path / "queries.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    run("promtool", "check", "rules", DEPLOY / "prometheus-rules.yaml", tmp_path / "queries.yaml")


@needs("promtool")
def test_each_alert_fires_for_a_sick_server_and_none_for_a_sound_one(tmp_path):
    def counted(name, extra, step):
        return f'darkserve_{name}{{route="/detect", model="m", {extra}}}', f"0+{step}x30"

    sound = [
        ('up{job="darkserve"}', "1x30"),
        ('darkserve_ready{device="cpu"}', "1x30"),
        counted("requests_total", 'status="200"', 100),
        *(counted("request_seconds_bucket", f'le="{bound}"', 100) for bound in ("0.1", "2.5", "+Inf")),
        ('darkserve_restarts_total{process="engine"}', "1x30"),  # long ago
    ]
    sick = [
        ('up{job="darkserve"}', "0x30"),
        ('darkserve_ready{device="cpu"}', "0x30"),
        *(counted("requests_total", f'status="{status}"', 100) for status in (200, 429, 500)),
        *(counted("request_seconds_bucket", f'le="{bound}"', 100) for bound in ("2.5", "+Inf")),
        ('darkserve_restarts_total{process="engine"}', "_x20 1x10"),
        ('darkserve_reloads_total{outcome="refused"}', "_x20 1x10"),
    ]
    firing = 'count(count by (alertname) (ALERTS{alertstate="firing"})) or vector(0)'
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series],
            "promql_expr_test": [
                {"expr": firing, "eval_time": "25m", "exp_samples": [{"labels": "{}", "value": count}]}
            ],
        }
        for series, count in ((sound, 0), (sick, len(RULES)))
    ]
    suite = {"rule_files": [str(DEPLOY / "prometheus-rules.yaml")], "tests": tests}
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(suite))
    run("promtool", "test", "rules", tmp_path / "suite.yaml")
