"""`darkserve bench --url`: a running server's rate and latency, with each connection posting as fast as it can."""

import asyncio
import io
import json
import time
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, quote, urlsplit

import httptools
import numpy as np
from PIL import Image

from darkserve.bench.subject import bench_pixels
from darkserve.errors import DarkserveError, OptionError
from darkserve.serve.settings import api_key

PATIENCE = 65  # seconds for one reply: longer than a server's default deadline and upload time together


class _Connection:
    """Sends one prepared request again and again. A general client would be slower than the server that it measures."""

    _parser: httptools.HttpResponseParser

    def __init__(self, address: SplitResult, request: bytes) -> None:
        self._address = address
        self._request = request
        self._stream: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    def on_body(self, chunk: bytes) -> None:
        self.body += chunk

    def on_message_complete(self) -> None:
        self._done = True
        self._keep = self._parser.should_keep_alive()

    async def post(self) -> int:
        self.body = bytearray()
        self._done = False
        self._keep = False
        self._parser = httptools.HttpResponseParser(self)
        try:
            async with asyncio.timeout(PATIENCE):
                if self._stream is None:
                    secure = self._address.scheme == "https"
                    port = self._address.port or (443 if secure else 80)
                    self._stream = await asyncio.open_connection(self._address.hostname, port, ssl=secure)
                reader, writer = self._stream
                writer.write(self._request)
                while not self._done:
                    data = await reader.read(1 << 16)
                    if not data:
                        raise ConnectionError("the server closed the connection")
                    self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            raise ConnectionError("the reply is not HTTP") from error
        finally:
            if not self._keep:
                self.close()
        return self._parser.get_status_code()

    def close(self) -> None:
        if self._stream:
            self._stream[1].close()
        self._stream = None


def _parse_url(url: str) -> SplitResult:
    try:
        address = urlsplit(url if "://" in url else f"http://{url}")
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return address._replace(path=address.path.rstrip("/") or "/detect")
    except ValueError:
        pass
    raise OptionError(f"--url takes an address such as http://127.0.0.1:8000/detect, not {url!r}")


def _request(address: SplitResult, image: bytes) -> bytes:
    target = quote(f"{address.path}?{address.query}".rstrip("?"), safe="/?=&%,+")
    headers = {"Host": address.netloc, "Content-Type": "application/octet-stream", "Content-Length": len(image)}
    key = api_key()
    if key:
        headers["Authorization"] = f"Bearer {key}"
    lines = [f"POST {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode() + image


def _sample_jpeg() -> bytes:
    file = io.BytesIO()
    Image.fromarray(bench_pixels(None, 3)).save(file, "JPEG", quality=90)
    return file.getvalue()


async def _measure(address: SplitResult, request: bytes, connections: int, seconds: float) -> dict[str, Any]:
    first = _Connection(address, request)
    try:
        status = await first.post()
    except OSError as error:
        raise DarkserveError(f"No answer from {address.geturl()}: {error or 'it timed out'}") from None
    first.close()
    if status != 200:
        raise DarkserveError(f"{address.geturl()} answers {status}: {first.body[:500].decode(errors='replace')!r}")

    outcomes: Counter[str] = Counter()
    latencies: list[float] = []

    async def keep_posting() -> None:
        connection = _Connection(address, request)
        while time.perf_counter() < start + seconds:
            sent = time.perf_counter()
            try:
                outcome = str(await connection.post())
            except OSError:
                outcome = "no reply"
                await asyncio.sleep(0.05)
            outcomes[outcome] += 1
            if outcome == "200":
                latencies.append(1000 * (time.perf_counter() - sent))
        connection.close()

    start = time.perf_counter()
    await asyncio.gather(*(keep_posting() for _ in range(connections)))
    elapsed = time.perf_counter() - start
    shares = {"p50_ms": 50, "p90_ms": 90, "p99_ms": 99, "max_ms": 100}
    return {
        "url": address.geturl(),
        "connections": connections,
        "seconds": round(elapsed, 3),
        "requests": outcomes.total(),
        "errors": outcomes.total() - len(latencies),
        "requests_per_s": round(len(latencies) / elapsed, 1),
        **{name: round(float(np.percentile(latencies, q)), 3) if latencies else None for name, q in shares.items()},
        "statuses": dict(outcomes),
    }


def bench_url(url: str, image: Path | None, connections: int, seconds: float, as_json: bool = False) -> dict[str, Any]:
    """Prints the figures, and returns them. The rate and the latencies count replies of status 200 alone."""
    address = _parse_url(url)
    request = _request(address, image.read_bytes() if image else _sample_jpeg())
    figures = asyncio.run(_measure(address, request, connections, seconds))
    if as_json:
        print(json.dumps(figures))
    else:
        print("{url}: {requests_per_s:,} requests a second over {connections} connections".format(**figures))
        print("Latency in ms: median {p50_ms}, p90 {p90_ms}, p99 {p99_ms}, worst {max_ms}".format(**figures))
        print("Replies:", ", ".join(f"{count:,} x {outcome}" for outcome, count in figures["statuses"].items()))
    return figures
