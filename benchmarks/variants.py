"""Times every kernel variant on every convolution of some networks, to show what the cost model's choices lose.

python -m benchmarks.variants yolov4 yolov7-tiny --batch 1,32 --out variants.json
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.networks import network_of
from darkserve.engines.cuda.convolutions import AnyProblem, problem_of, variants
from darkserve.engines.cuda.convolutions.problem import Neighbours
from darkserve.engines.cuda.engine import CudaEngine
from darkserve.engines.cuda.schedule import problems
from darkserve.engines.cuda.tuning import contenders, time_launches
from darkserve.engines.cuda.workspace import shared_workspace
from darkserve.formats.locate import locate_model
from darkserve.graph.fused import convolutions

HOPELESS = 3  # times the least cost


def sweep(engine: CudaEngine, batch: int, times: dict[AnyProblem, dict]) -> Counter:
    """Adds the network's problems to `times`, and returns how often each occurs."""
    network, workspace = engine.network, engine.network.workspace
    dtype = network.dtype
    engine.forward(np.random.default_rng(0).random((batch, *network.graph.input_shape), np.float32))
    plan, context = network.plan(dtype, batch), network.context(dtype, batch)
    launches = {
        problem: {
            variant: variant.launch(problem, step, context, Neighbours())
            for variant in variants(problem)
            if variant.cost(problem) < HOPELESS * variants(problem)[0].cost(problem)
        }
        for problem, step in problems(plan, context).items()
        if problem not in times
    }
    workspace.gpu.load(launch.module for each in launches.values() for launch in each.values())
    for problem, each in launches.items():
        times[problem] = dict(zip(each, time_launches(workspace.gpu, [*each.values()], workspace.stream), strict=True))
    return Counter(problem_of(step, context) for step in plan.steps if convolutions(step.op))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--batch", type=lambda text: [int(word) for word in text.split(",")], default=[1, 32])
    parser.add_argument("--precision", default="fp16", choices=["fp32", "fp16"])
    parser.add_argument("--out", type=Path, help="write every time as JSON")
    args = parser.parse_args()
    workspace, times, records = shared_workspace(0), {}, []
    print("network, batch: the convolutions' ms by the cost model, by tuning, and by the best of all variants")
    for model in args.models:
        name, _ = locate_model(model)
        engine = CudaEngine(network_of(model), args.precision, workspace)
        for batch in args.batch:
            counts = sweep(engine, batch, times)
            totals = (
                sum(
                    count * min(times[problem][variant] for variant in among(problem))
                    for problem, count in counts.items()
                )
                for among in (lambda problem: variants(problem)[:1], contenders, times.get)
            )
            print(f"{name}, {batch}:", *(f"{total:.3f}" for total in totals), flush=True)
            for problem, count in counts.items():
                measured = {repr(variant): time for variant, time in times[problem].items()}
                records.append({"model": name, "count": count, "problem": repr(problem), "ms": measured})
            if args.out:
                args.out.write_text(json.dumps(records))


if __name__ == "__main__":
    main()
