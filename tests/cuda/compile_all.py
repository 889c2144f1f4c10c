"""Compiles every kernel for every supported card, with each NVRTC that is installed. It needs no GPU.

Each tile shape is built with one epilogue, and each epilogue with one tile shape. Cards that get the same kernels as
another build one module of each file. With `--quick`, every card does.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from darkserve.engines.cuda import jpeg, nvrtc
from darkserve.engines.cuda.arch import arch_spec
from darkserve.engines.cuda.convolutions import variants
from darkserve.engines.cuda.pre_post import pre_post_launches
from darkserve.engines.cuda.schedule import make_plans, plan_launches
from darkserve.graph.dtype import DType
from darkserve.graph.heads import Detector, DistanceHead, GridHead
from tests.cuda.convolutions import ATTENTIONS, CHAINS, CONVOLUTIONS, every_launch, imagined_context
from tests.cuda.quantized import QUANTIZED
from tests.graph import cases
from tests.graph.cases import with_every_chain

IN_FULL, IN_PART = (75, 86, 90), (61, 80, 89, 120)


def modules(capability, dtype):
    context, half, found = imagined_context(capability, dtype, batch=3), dtype is DType.FP16, {}

    def of_layers(graph):
        launches = plan_launches(make_plans(graph)[dtype], context, lambda problem: variants(problem)[0])
        return {launch.module: None for launch in launches if not launch.function.startswith("conv_")}

    for name, make in CONVOLUTIONS.items():
        launches = [launch for _, launch in every_launch(make_plans(make())[dtype], context)]
        every_tile = name in ("3x3", "first layer", "depthwise", "block")
        found |= {launch.module: None for launch in (launches if every_tile else launches[:1])}
    for make in (cases.classifier, cases.resampling, cases.rearranging, *[*QUANTIZED.values()] * half):
        found |= of_layers(make())
    found |= of_layers(ATTENTIONS["YOLO11"]()) | of_layers(ATTENTIONS["odd sizes"]())
    if half:
        for make in CHAINS.values():
            _, launch = next(every_launch(with_every_chain(make_plans(make())[dtype]), context))
            found[launch.module] = None
        launches = every_launch(make_plans(QUANTIZED["thin, residual"]())[dtype], context)
        found |= dict.fromkeys({launch.function: launch.module for _, launch in launches}.values())
    found |= dict.fromkeys([context.module("weights"), context.module("pooling", INT8=half)])
    found[jpeg.MODULE] = None
    net = cases.Net(3, 1, 1)
    graph = net.finish(net.conv(0, 6), net.conv(0, 5), detector=Detector((GridHead(1, 1, 1), DistanceHead(1, 1))))
    for yuv in False, True:
        before, after = pre_post_launches("detect", graph, make_plans(graph)[dtype], context, 0, yuv)
        found |= {launch.module: None for launch in before + after}
    return list(found)


def lacks_tensor_cores(compiler, module, target):
    if not module.file.startswith(("conv_", "depthwise_block")) or module.file == "conv_fma":
        return False
    wgmma = module.file == "conv_hopper" or dict(module.constants).get("WGMMA_PRODUCTS")
    ptx = compiler.compile(module, target._replace(name=target.name.replace("sm_", "compute_")))
    return (b"wgmma.mma_async" if wgmma else b"mma.sync") not in ptx


def build(compiler, capability, pool):
    arch = arch_spec(capability)
    found = modules(capability, DType.FP32) + (modules(capability, DType.FP16) if arch.tensor_cores else [])
    one_of_each = [*{(module.file, module.constants[0]): module for module in found}.values()]
    found, target = (
        found if capability in IN_FULL and "--quick" not in sys.argv else one_of_each,
        compiler.target(arch, capability),
    )
    binaries = list(pool.map(lambda module: compiler.compile(module, target), found))
    lacking = pool.map(lambda module: lacks_tensor_cores(compiler, module, target), one_of_each)
    if slow := [module.file for module, lacks in zip(one_of_each, lacking, strict=True) if lacks]:
        sys.exit(f"No tensor-core instruction for {target.name} in {slow}")
    print(f"{target.name}: {len(binaries)} modules", flush=True)


def main():
    compilers = {major: compiler for major in nvrtc.WHEELS if (compiler := nvrtc.installed(major))}
    if not compilers:
        sys.exit("No NVRTC is installed")
    with ThreadPoolExecutor() as pool:
        for major, compiler in compilers.items():
            print("NVRTC {}.{}".format(*compiler.version))
            for capability in sorted(IN_FULL + IN_PART):
                if capability >= nvrtc.OLDEST_CARD[major]:
                    build(compiler, capability, pool)


if __name__ == "__main__":
    main()
