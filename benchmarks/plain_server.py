"""The server that one would write in an afternoon: FastAPI, Pillow and eager PyTorch, one request at a time in each
uvicorn worker. It borrows darkserve's NumPy box decoding and NMS. `benchmarks.server` starts it.
"""

import io
import os
from pathlib import Path

import numpy as np
import torch
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from PIL import Image

from benchmarks.torch_network import TorchNetwork
from darkserve.engines.engine import Placement, Selection
from darkserve.engines.nms import corners
from darkserve.engines.postprocess import postprocess
from darkserve.formats.darknet.network import read_network
from darkserve.formats.locate import locate


def create_app() -> FastAPI:
    files, device = locate(os.environ["PLAIN_MODEL"]), os.environ["PLAIN_DEVICE"]
    graph = read_network(files.path, files.weights).graph
    size = graph.input_shape.width, graph.input_shape.height
    dtype = torch.float32 if device == "cpu" else torch.float16
    torch.set_num_threads(1)
    network = TorchNetwork(graph).to(device, dtype, memory_format=torch.channels_last).eval()

    @torch.inference_mode()
    def run(image: Image.Image) -> list[dict[str, object]]:
        pixels = torch.from_numpy(np.array(image.resize(size, Image.Resampling.BILINEAR))).to(device)
        heads = [head[0].float().cpu().numpy() for head in network(pixels[None].permute(0, 3, 1, 2).to(dtype) / 255)]
        found = postprocess(graph, heads, Placement(*size), Selection())
        boxes = corners(found.boxes).clip(0, 1) * (image.size * 2)
        rows = zip(found.class_ids.tolist(), found.scores.tolist(), boxes.tolist(), strict=True)
        return [{"class_id": class_id, "confidence": score, "box": box} for class_id, score, box in rows]

    app = FastAPI()

    @app.post("/detect")
    async def detect(request: Request) -> JSONResponse:
        return JSONResponse({"detections": run(Image.open(io.BytesIO(await request.body())).convert("RGB"))})

    run(Image.new("RGB", size))
    Path(os.environ["PLAIN_READY"], str(os.getpid())).touch()
    return app
