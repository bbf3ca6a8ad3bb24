"""The one training loop."""

import signal
import time
from contextlib import closing

from stoker import wording
from stoker.engine.best import BestModel
from stoker.engine.checkpoints import Checkpoints, Progress
from stoker.engine.learner import Learner, Update
from stoker.engine.loading import TrainingPasses, load
from stoker.engine.pace import Pace
from stoker.engine.plan import Plan
from stoker.engine.signals import StopSignals
from stoker.engine.validation import numbers, validate
from stoker.errors import Fault, InputError, StokerError, Stopped
from stoker.events import Reporter, Scored, Started, Status, Stepped
from stoker.tasks.protocol import Samples, Step, Task

MAX_SKIPPED_IN_A_ROW = 20  # fp16 may need 16 to find its loss scale


class Loop:
    def __init__(
        self,
        task: Task,
        splits: dict[str, Samples],
        plan: Plan,
        learner: Learner,
        best: BestModel,
        checkpoints: Checkpoints,
        report: Reporter,
        progress: Progress,
    ) -> None:
        self.task, self.splits, self.plan, self.learner = task, splits, plan, learner
        self.best, self.checkpoints, self.report, self.progress = best, checkpoints, report, progress
        self.pace = Pace(plan, splits["train"])
        self._origin = time.monotonic() - progress.seconds

    def run(self) -> None:
        plan, progress = self.plan, self.progress
        self.report(Started(progress.step, plan.steps, plan.order.steps_per_epoch))
        remaining = range(progress.step + 1, plan.steps + 1)
        loader = load(TrainingPasses(self.splits["train"], plan), remaining, plan.workers, plan.device)
        with StopSignals() as signals, closing(loader):
            while not self._is_over():
                began = time.monotonic()
                passes = next(loader)
                for batch in passes:
                    for fault in batch.skipped:
                        self._skip(fault)
                update = self.learner.step(Step(progress.step + 1, plan.steps), passes)
                self._record(update, time.monotonic() - began)

                if plan.validates_at(progress.step):
                    self._validate()
                stop = signals.received
                if stop or self._is_over() or self.checkpoints.due(progress.step):
                    self._save()
                if stop and not self._is_over():
                    name = signal.Signals(stop).name
                    raise Stopped(f"Saved at step {progress.step} on {name}. The same command resumes.", stop)
        self._conclude()

    def _is_over(self) -> bool:
        if self.progress.step >= self.plan.steps:
            return True
        patience, best = self.task.spec.train.patience, self.best.scores
        if not (patience and best):
            return False
        return sum(step > best["step"] for step, _ in self.progress.validated[-patience:]) >= patience

    def _record(self, update: Update, seconds: float) -> None:
        progress = self.progress
        progress.step += 1
        progress.samples += update.samples
        progress.step_seconds += seconds
        progress.skipped_steps += not update.applied
        progress.skipped_in_a_row = 0 if update.applied else progress.skipped_in_a_row + 1
        self.pace.add_step(progress.step, seconds, update.samples)
        speed, left = self.pace.samples_per_second(), self.pace.seconds_left(progress.step)
        memory = progress.peak_memory_bytes = max(progress.peak_memory_bytes, self.plan.device.peak_memory())
        self.report(
            Stepped(
                progress.step, update.loss, update.lr, update.grad_norm, update.applied, speed, left, memory
            )
        )
        if progress.skipped_in_a_row >= min(MAX_SKIPPED_IN_A_ROW, self.plan.steps):
            steps = f"steps {progress.step - progress.skipped_in_a_row + 1} to {progress.step}"
            if not update.samples:
                raise InputError(f"No sample of {steps} could be read. Restore the data, then resume.")
            raise StokerError(f"The loss or its gradient was not finite in {steps}. Lower train.lr.")

    def _skip(self, fault: Fault) -> None:
        if fault.file not in self.progress.skipped_files:
            self.progress.skipped_files.append(fault.file)
            self.report.warn(f"Skipping a sample that went bad during the run. {fault}")

    def _validate(self) -> None:
        began, step, model = time.monotonic(), self.progress.step, self.learner.model
        with self.learner.average.applied():
            metrics = validate(self.task, model, self.splits["val"], self.plan.device, self._skip)
            self.best.offer(model, step, metrics)
        self.plan.device.release_memory()
        self.pace.validation_seconds = time.monotonic() - began
        self.progress.validated.append((step, time.monotonic() - self._origin))
        self.report(
            Scored(step, "val", numbers(metrics), is_best=(self.best.scores or {}).get("step") == step)
        )
        self._report_status()

    def _save(self) -> None:
        if "val" not in self.splits and not self.progress.skipped_in_a_row:
            with self.learner.average.applied():
                self.best.offer(self.learner.model, self.progress.step, {})
        self._report_status()
        self.checkpoints.save(self.progress, self.learner.state())

    def _report_status(self) -> None:
        progress = self.progress
        progress.seconds = time.monotonic() - self._origin
        fields = {
            "steps": progress.step,
            "best": self.best.scores and numbers(self.best.scores),
            "seconds": progress.seconds,
            "samples_per_second": progress.samples / progress.step_seconds,
            "peak_memory_bytes": max(progress.peak_memory_bytes, self.plan.device.peak_memory()),
            "skipped_steps": progress.skipped_steps,
            "skipped_files": progress.skipped_files,
        }
        self.report(Status(fields))

    def _conclude(self) -> None:
        progress, best = self.progress, self.best.scores
        if best is None:
            raise StokerError("No model with finite outputs came of this run. Lower train.lr.")
        if progress.step < self.plan.steps:
            waited = wording.counted(self.task.spec.train.patience or 0, "validation")
            self.report.note(f"Stopped early at step {progress.step}: no better model in {waited}.")
        if progress.skipped_steps:
            self.report.warn(f"{wording.counted(progress.skipped_steps, 'step')} made no update.")
        if best["step"] < progress.step and (reached := dict(progress.validated).get(best["step"])):
            after = progress.seconds - reached
            self.report(Status({"seconds_after_best": after}))
            self.report.note(
                f"The best model came at step {best['step']} of {progress.step}: {wording.duration(after)}, "
                f"or {after / progress.seconds:.0%} of the run, followed it."
            )
        if "test" in self.splits:
            model = self.learner.model
            model.load_state_dict(self.best.load().state_dict())
            metrics = numbers(validate(self.task, model, self.splits["test"], self.plan.device, self._skip))
            self.report(Scored(best["step"], "test", metrics, is_best=False))
            self.report(Status({"test": metrics}))
        self._report_status()
