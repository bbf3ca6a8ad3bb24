"""Keeps a run within its memory: probes before the first step, and shrinks the layout when it runs out."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from stoker.engine.learner import Learner, Update
from stoker.engine.loading import Feed, largest_pass
from stoker.engine.plan import Layout
from stoker.engine.planner import Planner
from stoker.errors import OutOfMemory, StokerError
from stoker.events import Reporter, Status
from stoker.hardware import is_out_of_memory
from stoker.tasks.protocol import Step

Result = TypeVar("Result")

PROBED_SHARE = 0.5  # of the host's memory. Below it a probe would only cost a step.


def shortage(planner: Planner, layout: Layout, moment: str) -> StokerError:
    """The error for a layout that ran out of memory and cannot be changed on the spot."""
    if (successor := planner.smaller(layout)) is None:
        return StokerError(f"Out of memory {moment}. {planner.advice(layout, ran_out=True)}")
    plan = successor.described(planner.hardware.processes)
    return OutOfMemory(
        f"Out of memory {moment}. The next start takes a smaller plan: {plan}.", successor._asdict()
    )


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()  # cuBLAS and cuDNN take theirs from outside torch's cache


class Fitted:
    """The learner's steps under the current layout. Their samples never change with it."""

    def __init__(
        self, learner: Learner, feed: Feed, planner: Planner, layout: Layout, report: Reporter
    ) -> None:
        self.learner, self.layout = learner, layout
        self.feed, self._planner, self._report, self._network = feed, planner, report, learner.network

    def probe(self) -> None:
        hardware, estimator = self._planner.hardware, self._planner.estimator
        share = 1 if estimator.footprint.unknown else estimator.memory(self.layout).device / hardware.memory

        def largest_step() -> None:
            batch = largest_pass(self.feed.samples, self.feed.plan, self.layout.micro_batch)
            if all(self._network.team.gather(batch.samples)):
                self.learner.probe(batch, accumulates=estimator.passes(self.layout) > 1)

        if hardware.kind != "cpu" or share > PROBED_SHARE:
            self.retried(largest_step, "on the largest batch")

    def step(self, step: Step) -> Update:
        return self.retried(
            lambda: self.learner.step(step, self.feed.passes(step.number, self.layout.micro_batch)),
            f"in step {step.number}",
        )

    def retried(self, action: Callable[[], Result], moment: str) -> Result:
        while True:
            try:
                return action()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self._shrink(moment)  # out here, where no traceback holds the pass's tensors

    def _shrink(self, moment: str) -> None:
        successor, network = self._planner.smaller(self.layout), self._network
        # Other processes, and FSDP's own state, are left in the middle of the pass.
        is_local = network.team.size == 1 and not self.layout.sharded and not self.learner.is_torn
        if not (successor and is_local and not successor.sharded):
            raise shortage(self._planner, self.layout, moment)
        self.layout = successor
        network.recompute(successor.recompute)
        free_memory()
        self._report.warn(f"Out of memory {moment}. Doing it again with: {successor.described(1)}.")
        self._report(Status(dict.fromkeys(("layout", "shrunk_to"), successor._asdict())))
