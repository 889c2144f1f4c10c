"""Which runs of a plan's convolutions become one kernel, by the cost model."""

from collections.abc import Iterator
from typing import NamedTuple

from darkserve.engines.cuda.convolutions import problem_of, variants
from darkserve.engines.cuda.launch import LaunchContext
from darkserve.graph.chains import Linker, can_link
from darkserve.graph.plan import Plan, Step

LONGEST_CHAIN = 7  # links; longer ones were measured to lose more to their halos than they gain


class Choice(NamedTuple):
    """The best way to run the steps so far."""

    cost: float
    spans: tuple[range, ...]


def typical_batch(batch: int) -> int:
    """Batches of about one size get the same chains, so that few are chosen and compiled."""
    return 1 if batch <= 2 else 4 if batch < 12 else 32


def with_chains(plan: Plan, context: LaunchContext) -> Plan:
    """It reads no address of the context's."""
    linker = Linker(plan)
    best = [Choice(0, ())]
    for number, step in enumerate(plan.steps):
        alone = _least_cost(step, context) if can_link(step) else 0
        choices = [Choice(best[-1].cost + alone, best[-1].spans)]
        for span in _spans_to(plan, number):
            cost = _least_cost(linker.step(span), context)
            if cost == float("inf"):  # no longer one fits shared memory either
                break
            before = best[span.start]
            choices.append(Choice(before.cost + cost, (*before.spans, span)))
        best.append(min(choices, key=lambda choice: choice.cost))
    return linker.linked(best[-1].spans) if best[-1].spans else plan


def _spans_to(plan: Plan, last: int) -> Iterator[range]:
    """Those that end with this step and could be a chain, shortest first."""
    end = plan.steps[last]
    for first in range(last, max(last - LONGEST_CHAIN, -1), -1):
        step = plan.steps[first]
        if not can_link(step) or step.branch != end.branch or step.inputs[0].shape[1:] != end.inputs[0].shape[1:]:
            return
        yield range(first, last + 1)


def _least_cost(step: Step, context: LaunchContext) -> float:
    problem = problem_of(step, context)
    ranked = variants(problem)
    return ranked[0].cost(problem) if ranked else float("inf")
