"""How fast a run goes, and how long it has left."""

from collections import deque

import numpy as np

from stoker.engine.plan import Plan
from stoker.tasks.protocol import Samples, Step

RECENT_STEPS = 20
COST_POINTS = 200
VALIDATION_SPEEDUP = 3  # a backward pass costs two forward passes


class Workload:
    """The cost of a run's steps, in units of its largest."""

    def __init__(self, plan: Plan, samples: Samples) -> None:
        self._steps = np.linspace(0, plan.steps, min(plan.steps, COST_POINTS) + 1).round()
        costs = np.array([samples.cost(Step(int(number), plan.steps)) for number in self._steps[1:]])
        self._done = np.concatenate([[0], np.cumsum(costs * np.diff(self._steps))])
        self.validation = plan.validation_samples / plan.order.batch_size / VALIDATION_SPEEDUP * costs[-1]

    def after(self, step: int) -> float:
        return float(self._done[-1] - np.interp(step, self._steps, self._done))


class Pace:
    def __init__(self, plan: Plan, samples: Samples) -> None:
        self._plan, self._workload = plan, Workload(plan, samples)
        self._recent: deque[tuple[float, float, int]] = deque(maxlen=RECENT_STEPS)
        self._started = False
        self.validation_seconds: float | None = None

    def add_step(self, step: int, seconds: float, samples: int) -> None:
        # The first step also starts workers and picks kernels.
        if self._started:
            self._recent.append(
                (seconds, self._workload.after(step - 1) - self._workload.after(step), samples)
            )
        self._started = True

    def samples_per_second(self) -> float | None:
        if not self._recent:
            return None
        seconds, _, samples = np.sum(self._recent, axis=0)
        return float(samples / seconds)

    def seconds_left(self, step: int) -> float | None:
        """From the end of this step, before its own validation."""
        if not self._recent:
            return None
        seconds, cost, _ = np.sum(self._recent, axis=0)
        validation = self.validation_seconds or self._workload.validation * seconds / cost
        return float(
            self._workload.after(step) * seconds / cost + self._plan.validations_after(step - 1) * validation
        )
