"""Keeps a run's counters, reports them, and ends a run whose steps keep being skipped."""

import time

from stoker import wording
from stoker.engine.checkpoints import Progress
from stoker.engine.learner import Update
from stoker.engine.pace import Pace
from stoker.engine.plan import Plan
from stoker.engine.validation import numbers
from stoker.errors import Fault, InputError, StokerError
from stoker.events import Reporter, Scored, Status, Stepped
from stoker.hardware import Device
from stoker.tasks.protocol import Metrics, Samples, Task

MAX_SKIPPED_IN_A_ROW = 20  # fp16 may need 16 to find its loss scale
MAX_SKIPPED_AT_THE_END = 3
SAMPLES_NAMED = 32


class Journal:
    def __init__(
        self, progress: Progress, plan: Plan, samples: Samples, device: Device, report: Reporter
    ) -> None:
        self._progress, self._plan, self._samples = progress, plan, samples
        self._device, self._report = device, report
        self._pace = Pace(plan, samples)
        self._origin = time.monotonic() - progress.seconds

    def add_step(self, update: Update, seconds: float, waited: float) -> None:
        progress, pace = self._progress, self._pace
        for fault in update.faults:
            self.skip(fault)
        step = progress.step = progress.step + 1
        progress.samples += update.samples
        progress.step_seconds += seconds
        progress.data_seconds += waited
        progress.skipped_steps += not update.applied
        progress.skipped_in_a_row = 0 if update.applied else progress.skipped_in_a_row + 1
        pace.add_step(step, seconds, update.samples)
        figures = pace.samples_per_second(), pace.seconds_left(step), self._peak_memory()
        self._report(Stepped(step, update.loss, update.lr, update.grad_norm, update.applied, *figures))
        limit = MAX_SKIPPED_IN_A_ROW if step < self._plan.steps else min(MAX_SKIPPED_AT_THE_END, step)
        if progress.skipped_in_a_row >= limit:
            raise self._persistent_failure(update)

    def add_validation(self, seconds: float) -> None:
        self._pace.validation_seconds = seconds
        self._progress.validation_seconds += seconds
        self._progress.validated.append((self._progress.step, time.monotonic() - self._origin))

    def report_scores(self, metrics: Metrics, is_best: bool) -> None:
        step = self._progress.step
        self._report(Scored(step, "val", numbers(metrics), is_best))
        for example in metrics.get("generations", []):
            self._report.note(wording.generation(example))
        if step == 0:
            self._progress.untuned = numbers(metrics)
            self._report(Status({"untuned": metrics}))

    def skip(self, fault: Fault) -> None:
        if fault.file not in self._progress.skipped_files:
            self._progress.skipped_files.append(fault.file)
            self._report.warn(f"Skipping a sample that went bad during the run. {fault}")

    def report_status(self, best: Metrics | None) -> None:
        progress = self._progress
        progress.seconds = time.monotonic() - self._origin
        fields = {
            "steps": progress.step,
            "best": best and numbers(best),
            "seconds": progress.seconds,
            "step_seconds": progress.step_seconds,
            "data_seconds": progress.data_seconds,
            "validation_seconds": progress.validation_seconds,
            "checkpoint_seconds": progress.checkpoint_seconds,
            "samples_per_second": progress.samples / progress.step_seconds if progress.step else None,
            "peak_memory_bytes": self._peak_memory(),
            "skipped_steps": progress.skipped_steps,
            "skipped_files": progress.skipped_files,
        }
        self._report(Status(fields))

    def review(self, best: Metrics, task: Task) -> None:
        """Tells what a finished run has bought, and what it has wasted."""
        progress, best_step, name = self._progress, best["step"], task.spec.train.metric
        if name in progress.untuned and name in best:
            before, after = progress.untuned[name], best[name]
            change = f"{name} went from {wording.metric(name, before)} to {wording.metric(name, after)}"
            self._report(
                Status({"beats_untuned": (is_better := task.merit(name, after) > task.merit(name, before))})
            )
            if is_better:
                self._report.note(f"With tuning, {change}.")
            else:
                self._report.warn(f"The untuned model is no worse: {change}. Check the data and train.lr.")
        if progress.skipped_steps:
            self._report.warn(f"{wording.counted(progress.skipped_steps, 'step')} made no update.")
        if best_step < progress.step and (reached := dict(progress.validated).get(best_step)):
            after = progress.seconds - reached
            self._report(Status({"seconds_after_best": after}))
            self._report.note(
                f"The best model came at step {best_step} of {progress.step}: {wording.duration(after)}, "
                f"or {after / progress.seconds:.0%} of the run, followed it."
            )

    def _peak_memory(self) -> int:
        self._progress.peak_memory_bytes = max(self._progress.peak_memory_bytes, self._device.peak_memory())
        return self._progress.peak_memory_bytes

    def _persistent_failure(self, update: Update) -> StokerError:
        first = self._progress.step - self._progress.skipped_in_a_row + 1
        steps = f"steps {first} to {self._progress.step}"
        if not update.samples:
            return InputError(f"No sample of {steps} could be read. Restore the data, then resume.")
        indices = self._plan.order.indices(first)
        names = [self._samples.name(index) for index in indices[:SAMPLES_NAMED]]
        if len(indices) > SAMPLES_NAMED:
            names.append(f"... and {len(indices) - SAMPLES_NAMED} more")
        headline = (
            f"The loss or its gradient was not finite in {steps}. Lower train.lr, or look at step {first}:"
        )
        return StokerError("\n  ".join([headline, *names]))
