"""The kernels that can run a convolution, each in several variants, ranked by a model of their cost."""

from functools import lru_cache

from darkserve.engines.cuda.convolutions import chain, depthwise, direct, gemm, hopper, patch
from darkserve.engines.cuda.convolutions.chain import ChainProblem
from darkserve.engines.cuda.convolutions.problem import Problem, Variant
from darkserve.engines.cuda.launch import LaunchContext
from darkserve.graph.fused import Chain
from darkserve.graph.plan import Step

AnyProblem = Problem | ChainProblem


def problem_of(step: Step, context: LaunchContext) -> AnyProblem:
    return ChainProblem.of(step, context) if isinstance(step.op, Chain) else Problem.of(step, context)


@lru_cache(maxsize=4096)
def variants(problem: AnyProblem) -> list[Variant]:
    """Every variant that accepts the problem, the likely fastest first."""
    found: list[Variant]
    if isinstance(problem, ChainProblem):
        found = list(chain.variants(problem))
    else:
        families = (depthwise,) if problem.depthwise else (patch,) if problem.first else (hopper, patch, direct, gemm)
        found = [variant for family in families for variant in family.variants(problem)]
    return sorted(found, key=lambda variant: variant.cost(problem))
