"""Times darkserve in fp16 beside plain PyTorch, torch.compile and cuDNN's bare convolutions, on one card.

    python -m benchmarks.peers --also path/to/yolo-fastest-1.1-xl.cfg --out peers.json
    python -m benchmarks.peers yolov7-tiny pruned.cfg --batch 5 --peers compile,darkserve
    python -m benchmarks.peers yolov8n.onnx yolo11n.onnx --peers compile,darkserve
    python -m benchmarks.peers yolov4-tiny yolov3 yolov4 yolov7 --peers others --cutlass "COMMAND"

The last times fp32, int8 and the kernels of other cards. COMMAND gets the cfgs' paths and `--batch`, and prints a JSON
line with `model`, `batch` and `ms` for each row: the sum of its convolutions' times on CUTLASS's mma.sync kernels.

Each row has a process of its own. All of them load and compile side by side; then they are timed one at a time.
A cfg's weights are seeded. The table goes to standard output, and each figure to standard error as it comes.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.networks import network_of
from benchmarks.peer_table import (
    CARDS,
    EXERCISE,
    OTHERS,
    OURS,
    PEERS,
    Ceilings,
    Row,
    markdown,
    others_markdown,
    roofline_ms,
)
from darkserve.bench.checking import compare
from darkserve.engines.choose import choose_device, open_engine
from darkserve.engines.cuda.convolutions.problem import Neighbours
from darkserve.engines.cuda.schedule import problems
from darkserve.errors import DarkserveError
from darkserve.formats.locate import locate_model
from darkserve.graph.int8 import calibrated_by_peaks, candidates
from darkserve.system.resources import usable_cores

MODELS = ["yolov4-tiny", "yolov3", "yolov4", "yolov7", EXERCISE]
GREATEST_DIFFERENCE = 0.05  # of two peers' outputs, against their spread; fp16 rounding gives well under this
PEERS_HELP = f"some of {','.join(PEERS)} (the default); or `others`, which is {','.join(OTHERS)}"

ConvTimes = dict[tuple, float]
Outputs = list[np.ndarray]


def compile_contenders(engine: Any, batch: int) -> None:
    """What tuning would compile, so that the rows do it side by side."""
    from darkserve.engines.cuda.tuning import contenders

    network = engine.network
    with network.workspace.gpu.current():
        context = network.context(network.dtype, batch)
        steps = problems(network.plan(network.dtype, batch), context).items()
        launches = (
            each.launch(problem, step, context, Neighbours()) for problem, step in steps for each in contenders(problem)
        )
        network.workspace.gpu.load(launch.module for launch in launches)


def measure(row: Row, peers: list[str], args: argparse.Namespace, parent: Connection) -> None:
    """A worker's life. It sends None when it is ready, its row at each change, and last the convolutions' times."""
    graph = network_of(row.model)
    row.size = f"{graph.input_shape.width}x{graph.input_shape.height}"
    x = np.random.default_rng(0).random((row.batch, *graph.input_shape), np.float32)
    if args.image:
        photo = Image.open(args.image).convert("RGB").resize((graph.input_shape.width, graph.input_shape.height))
        x[-1] = np.asarray(photo).transpose(2, 0, 1) / 255
    first_outputs: Outputs = []

    @functools.cache
    def wait_for_turn() -> ConvTimes:
        parent.send(None)
        return parent.recv()

    on_gpu, engines = args.device.startswith("cuda"), {}
    calibrated = functools.cache(lambda: calibrated_by_peaks(graph, x[:1]))
    for peer in [peer for peer in OURS if peer in peers]:
        precision, capability = OURS[peer]
        if precision == "int8" and not candidates(graph):
            continue
        os.environ["DARKSERVE_CUDA_ARCH"] = str(capability or "")
        subject = calibrated() if precision == "int8" else graph
        engines[peer] = open_engine(subject, choose_device(args.device), precision if on_gpu else "fp32")
        if on_gpu:
            compile_contenders(engines[peer], row.batch)

    def time_darkserve(peer: str) -> tuple[float, Outputs]:
        with closing(engines.pop(peer)) as engine:
            row.hardware, milliseconds = engine.hardware, engine.time_forward(x)
            return milliseconds, [] if engine.precision == "int8" else [output[-1] for output in engine.forward(x)]

    timers: dict[str, Callable[[], tuple[float, Outputs]]] = {}
    if set(peers) - set(OURS):
        from benchmarks.torch_peers import TorchPeers

        torch = TorchPeers(graph, x, args.device, half="compile-fp32" not in peers)
        row.hardware, row.versions = torch.hardware, torch.versions
        timers["compile"] = timers["compile-fp32"] = lambda: torch.time_network(torch.compile(wait_for_turn))
        timers["torch"] = lambda: torch.time_network(torch.network)
        timers["cudnn"] = lambda: (torch.time_convolutions(wait_for_turn()), [])
    timers |= {peer: functools.partial(time_darkserve, peer) for peer in engines}

    for peer in [peer for peer in timers if peer in peers]:
        if not peer.startswith("compile"):
            wait_for_turn()
        try:
            row.milliseconds[peer], outputs = timers[peer]()
        except Exception as error:  # one peer's failure must not cost the others' figures
            traceback.print_exc()
            row.failures[peer] = f"{type(error).__name__}: {error}".splitlines()[0]
        else:
            if outputs:
                first_outputs = first_outputs or outputs
                row.differences[peer] = compare(outputs, first_outputs, "fp16").rms_error
                if not row.differences[peer] <= GREATEST_DIFFERENCE:
                    row.failures[peer] = f"its outputs differ from the first peer's by {row.differences[peer]:.1e}"
            log(row, f"{peer} {row.milliseconds[peer]:.4f} ms")
        known = [ceilings for card, ceilings in CARDS.items() if row.hardware.endswith(card)]
        if ceilings := args.ceilings or next(iter(known), None):
            row.roofline_ms = roofline_ms(graph, row.batch, Ceilings(*ceilings))
        wait_for_turn()
        parent.send(row)
    parent.send(wait_for_turn())


def log(row: Row, text: str) -> None:
    print(f"{time.strftime('%X')} {row.name}, batch {row.batch}: {text}", file=sys.stderr, flush=True)


class Worker:
    def __init__(self, row: Row, peers: list[str], args: argparse.Namespace) -> None:
        context = multiprocessing.get_context("spawn")
        self.row, self.peers = row, peers
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=measure, args=(row, peers, args, far_end))
        self.process.start()
        far_end.close()

    def wait_until_ready(self, deadline: float) -> None:
        try:
            self._receive(deadline)
            log(self.row, "ready")
        except (TimeoutError, EOFError) as error:
            self._give_up("getting ready", error)

    def take_turn(self, convolutions: ConvTimes, deadline: float) -> None:
        if not self.pipe.closed:
            try:
                self.pipe.send(convolutions)
                while isinstance(message := self._receive(deadline), Row):
                    self.row = message
                convolutions.update(message)
            except (OSError, EOFError) as error:
                self._give_up("being timed", error)
        self.stop()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def _receive(self, deadline: float):
        if not self.pipe.poll(max(deadline - time.monotonic(), 0)):
            raise TimeoutError
        return self.pipe.recv()

    def _give_up(self, stage: str, error: Exception) -> None:
        why = f"{'ran out of time' if isinstance(error, TimeoutError) else 'its process died'} while {stage}"
        self.row.failures = {peer: why for peer in self.peers if peer not in self.row.milliseconds} | self.row.failures
        log(self.row, why)
        self.stop()


def run(rows: list[Row], args: argparse.Namespace) -> list[Row]:
    end = time.monotonic() + args.total_seconds
    cores = usable_cores()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(cores, max(3, cores // len(rows)))))
    if args.device.startswith("cuda"):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    workers = [Worker(row, args.peers, args) for row in rows]
    try:
        compiled_by = min(end, time.monotonic() + args.compile_seconds)
        for worker in workers:
            worker.wait_until_ready(compiled_by)
        others = [peer for peer in args.peers if not peer.startswith("compile")]
        if others and (compiled := [peer for peer in args.peers if peer not in others]):
            failed = [k for k, worker in enumerate(workers) if worker.row.failures]
            for k in failed:
                failures = {peer: workers[k].row.failures[peer] for peer in compiled}
                workers[k] = Worker(dataclasses.replace(workers[k].row, failures=failures), others, args)
            for k in failed:
                workers[k].wait_until_ready(min(end, time.monotonic() + args.row_seconds))
        convolutions: ConvTimes = {}
        for worker in workers:
            worker.take_turn(convolutions, min(end, time.monotonic() + args.row_seconds))
            if args.out:
                args.out.write_text(json.dumps([dataclasses.asdict(worker.row) for worker in workers], indent=1))
    finally:
        for worker in workers:
            worker.stop()
    return [worker.row for worker in workers]


def time_cutlass(rows: list[Row], args: argparse.Namespace) -> None:
    cfgs = dict.fromkeys(str(locate_model(row.model)[1]) for row in rows)
    command = [*shlex.split(args.cutlass), *cfgs, "--batch", ",".join(map(str, args.batch))]
    lines = map(json.loads, subprocess.check_output(command, text=True).splitlines())
    times = {(line["model"], line["batch"]): line["ms"] for line in lines}
    for row in rows:
        row.milliseconds["cutlass"] = times[row.name, row.batch]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", default=MODELS, help=f"names, cfgs or ONNX files (default: {' '.join(MODELS)})")
    add("--also", action="append", default=[], metavar="MODEL", help="one more model, beside the default ones")
    add("--batch", type=lambda text: [int(word) for word in text.split(",")], default=[1, 32], help="default: 1,32")
    add("--peers", type=lambda text: text.split(","), default=list(PEERS), help=PEERS_HELP)
    add("--image", type=Path, help="compare the peers on this photo; on noise, some outputs vary less than fp16 rounds")
    add("--cutlass", metavar="COMMAND", help="the program that times CUTLASS; see above")
    add("--device", default="cuda", help="cuda or cuda:N; cpu or reference try the benchmark out, in fp32")
    add("--out", type=Path, metavar="FILE", help="write the figures as JSON, again after each row")
    add("--ceilings", type=float, nargs=2, metavar=("TFLOPS", "TBPS"), help="the roofline of a card but H100 or H200")
    add("--compile-seconds", type=float, default=240, help="the limit on loading and compiling (default: 240)")
    add("--row-seconds", type=float, default=120, help="the limit on timing one row (default: 120)")
    add("--total-seconds", type=float, default=560, help="the limit on the whole run (default: 560)")
    args = parser.parse_args()
    args.peers = list(OTHERS) if args.peers == ["others"] else args.peers
    if unknown := set(args.peers) - {*PEERS, *OTHERS}:
        parser.error(f"unknown peers: {', '.join(sorted(unknown))}")
    if "compile-fp32" in args.peers and set(args.peers) - {*OURS, "compile-fp32"}:
        parser.error("PyTorch is timed in one precision at a time")
    try:
        names = {model: locate_model(model)[0] for model in [*args.models, *args.also]}
    except DarkserveError as error:
        parser.error(str(error))
    models = sorted(names, key=lambda model: names[model] == EXERCISE)
    rows = run([Row(model, batch, names[model]) for model in models for batch in args.batch], args)
    if args.cutlass:
        time_cutlass(rows, args)
    if args.out:
        args.out.write_text(json.dumps([*map(dataclasses.asdict, rows)], indent=1))
    print(others_markdown(rows) if args.cutlass or set(args.peers) - set(PEERS) else markdown(rows, args.peers))
    return int(any(row.failures for row in rows))


if __name__ == "__main__":
    sys.exit(main())
