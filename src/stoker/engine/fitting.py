"""Keeps a run within its memory: probes before the first step, and shrinks the layout when it runs out."""

import gc
from collections.abc import Callable, Generator
from typing import TypeVar

from stoker.engine.learner import Learner, Update
from stoker.engine.loading import Share, TrainingPasses, largest_pass, load
from stoker.engine.plan import Layout, Plan, worker_count
from stoker.engine.planner import Planner
from stoker.errors import OutOfMemory, StokerError
from stoker.events import Reporter, Status
from stoker.hardware import is_out_of_memory
from stoker.tasks.protocol import Batch, Samples, Step

Result = TypeVar("Result")

PROBED_SHARE = 0.5  # of the host's memory. Below it a probe would only cost a step.
GRAPHED_SHARE = 0.25  # of a GPU's memory. Graphs keep theirs, beside that of validation.


def shortage(planner: Planner, layout: Layout, moment: str) -> StokerError:
    """The error for a layout that ran out of memory and cannot be changed on the spot."""
    if (successor := planner.smaller(layout)) is None:
        return StokerError(f"Out of memory {moment}. {planner.advice(layout, ran_out=True)}")
    plan = successor[0].described(planner.hardware.processes)
    return OutOfMemory(f"Out of memory {moment}. The next start takes a smaller plan: {plan}.", successor[1])


class Fitted:
    """The learner's steps under the current layout. Their samples never change with it."""

    def __init__(
        self,
        learner: Learner,
        samples: Samples,
        plan: Plan,
        planner: Planner,
        layout: Layout,
        report: Reporter,
    ) -> None:
        self.layout = layout
        self._learner, self._samples, self._plan = learner, samples, plan
        self._planner, self._report, self._network = planner, report, learner.network
        self._loader: Generator[list[Batch], None, None] | None = None

    def start(self) -> None:
        hardware, estimator, layout = self._planner.hardware, self._planner.estimator, self.layout
        share = estimator.memory(layout).device / hardware.memory

        def largest_step() -> None:
            batch = largest_pass(self._samples, self._plan, self.layout.micro_batch)
            if all(self._network.team.gather(batch.samples)):
                self._learner.probe(batch, accumulates=estimator.passes(self.layout) > 1)

        if hardware.kind != "cpu" or share > PROBED_SHARE:
            self.retried(largest_step, "on the largest batch")
        is_plain = hardware.processes == 1 and self.layout == Layout("ddp", "none", estimator.share, 0)
        is_wanted = hardware.kind == "cuda" and self._network.task.spec.run.cuda_graphs
        self._network.use_graphs(is_wanted and is_plain and share < GRAPHED_SHARE)

    def step(self, number: int) -> Update:
        def attempt() -> Update:
            self._loader = self._loader or self._load_from(number)
            return self._learner.step(Step(number, self._plan.steps), next(self._loader))

        return self.retried(attempt, f"in step {number}")

    def retried(self, action: Callable[[], Result], moment: str) -> Result:
        while True:
            try:
                return action()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self._shrink(moment)  # out here, where no traceback holds the pass's tensors

    def close(self) -> None:
        if self._loader:
            self._loader.close()
        self._loader = None

    def _shrink(self, moment: str) -> None:
        successor, network = self._planner.smaller(self.layout), self._network
        # Other processes, and FSDP's own state, are left in the middle of the pass.
        is_local = network.team.size == 1 and not self.layout.sharded and not self._learner.is_torn
        if not (successor and is_local and successor[0][:2] == self.layout[:2]):
            raise shortage(self._planner, self.layout, moment)
        self.close()
        self.layout = successor[0]
        network.use_graphs(False)
        network.recompute(self.layout.recompute)
        gc.collect()
        network.device.release_memory()
        self._report.warn(f"Out of memory {moment}. Doing it again with: {self.layout.described(1)}.")
        self._report(Status({"layout": self.layout._asdict()}))

    def _load_from(self, number: int) -> Generator[list[Batch], None, None]:
        network, team = self._network, self._network.team
        passes = TrainingPasses(
            self._samples, self._plan, Share(self.layout.micro_batch, team.rank, team.size)
        )
        workers = worker_count(network.task.spec, network.device, team.local_size)
        return load(passes, range(number, self._plan.steps + 1), workers, network.device)
