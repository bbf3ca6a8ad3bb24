"""The one training loop."""

import signal
import time
from collections.abc import Callable

from stoker import wording
from stoker.engine.best import BestModel
from stoker.engine.checkpoints import Checkpoints, Progress
from stoker.engine.fitting import Fitted
from stoker.engine.heap import HeapWatch
from stoker.engine.journal import Journal
from stoker.engine.loading import largest_pass
from stoker.engine.plan import Plan
from stoker.engine.shards import State
from stoker.engine.signals import StopSignals
from stoker.engine.validation import Validated, numbers, validate
from stoker.engine.weights import frozen_names, require_finite
from stoker.errors import OutOfMemory, StokerError, Stopped
from stoker.events import Exhibited, Reporter, Scored, Started, Status
from stoker.tasks.protocol import Samples, Step


class Loop:
    def __init__(
        self,
        splits: dict[str, Samples],
        plan: Plan,
        fitted: Fitted,
        best: BestModel,
        checkpoints: Checkpoints,
        report: Reporter,
        progress: Progress,
    ) -> None:
        self.splits, self.plan, self.fitted, self.best = splits, plan, fitted, best
        self.checkpoints, self.report, self.progress = checkpoints, report, progress
        self.learner, self.network = fitted.learner, fitted.learner.network
        self.team = self.network.team
        self.journal = Journal(progress, plan, splits["train"], self.network.device, report)
        self.heap = HeapWatch(self.network.device)
        self.signals = StopSignals(self.team.launched)

    def run(self) -> None:
        plan, progress = self.plan, self.progress
        self.report(Started(progress.step, plan.steps, plan.order.steps_per_epoch, self._owes_validation()))
        with self.signals:
            self.fitted.probe()
            while not self._is_over():
                if not self._owes_validation():
                    self._step()
                if self._owes_validation():
                    self._validate()
                self.checkpoints.background.check()
                stop, is_due = self._agree()
                goes_on = not (stop or self._is_over())
                if is_due or not goes_on:
                    self._save(goes_on)
                else:
                    self.checkpoints.prepare(plan.steps, self._state)
                if stop and not self._is_over():
                    name = signal.Signals(stop).name
                    raise Stopped(f"Saved at step {progress.step} on {name}. The same command resumes.", stop)
        self._conclude()

    def _owes_validation(self) -> bool:
        """A signal cuts a validation short, and leaves it to the next start."""
        step, validated = self.progress.step, self.progress.validated
        latest = validated[-1][0] if validated else -1 if self.network.task.scores_untuned else 0
        return step > latest and self.plan.validates_at(step)

    def _is_over(self) -> bool:
        if self._owes_validation():
            return False
        if self.progress.step >= self.plan.steps:
            return True
        patience, best = self.network.task.spec.train.patience, self.best.scores
        if not (patience and best):
            return False
        return sum(step > best["step"] for step, _ in self.progress.validated[-patience:]) >= patience

    def _step(self) -> None:
        began = time.monotonic()
        try:
            update = self.fitted.step(Step(self.progress.step + 1, self.plan.steps))
        except OutOfMemory:
            if self.team.size == 1 and self.progress.step and not self.learner.is_torn:
                self._checkpoint(goes_on=False)  # so that the new start does only this step again
            raise
        self.heap.after_step()
        self.journal.add_step(update, time.monotonic() - began, self.fitted.feed.waited)

    def _agree(self) -> tuple[int, bool]:
        """Signals reach the processes at different moments, and their clocks differ."""
        progress = self.progress
        is_due = self.team.leads and self.checkpoints.due(progress.step)
        stop, due, memory = self.team.highest(self.signals.received or 0, is_due, progress.peak_memory_bytes)
        progress.peak_memory_bytes = int(memory)
        return int(stop), bool(due)

    def _validate(self) -> None:
        began, step = time.monotonic(), self.progress.step
        self.network.agree_on_buffers()
        with self.learner.average.applied():
            metrics, totals = self._score(
                "val", lambda: bool(self.team.highest(self.signals.received or 0)[0])
            )
            if not metrics:
                return
            if step:
                self.best.offer(step, metrics)
        self.network.device.release_memory()
        is_best = (self.best.scores or {}).get("step") == step
        if is_best:
            self.report(Exhibited(metrics, lambda: self.network.task.pictures(totals, self.splits["val"])))
        self.journal.add_validation(time.monotonic() - began)
        self.journal.report_scores(metrics, is_best)
        self.journal.report_status(self.best.scores)

    def _score(self, split: str, is_stopped: Callable[[], bool] = bool) -> Validated:
        samples, fitted = self.splits[split], self.fitted
        return fitted.retried(
            lambda: validate(self.network, samples, fitted.layout.micro_batch, self.journal.skip, is_stopped),
            f"on the {split} data",
        )

    def _save(self, goes_on: bool) -> None:
        began = time.monotonic()
        self.network.agree_on_buffers()
        if "val" not in self.splits:
            with self.learner.average.applied():
                if self._gives_finite_outputs():
                    self.best.offer(self.progress.step, {})
        self._checkpoint(goes_on)
        self.progress.checkpoint_seconds += (time.monotonic() - began) * goes_on

    def _checkpoint(self, goes_on: bool) -> None:
        require_finite(self.network, self.progress.step)
        self.journal.report_status(self.best.scores)
        self.checkpoints.save(self.progress, self._state(), goes_on)

    def _state(self) -> State:
        left_out = {f"model.{name}" for name in frozen_names(self.learner.model) if self.progress.base}
        return {name: piece for name, piece in self.learner.state().items() if name not in left_out}

    def _gives_finite_outputs(self) -> bool:
        batch = largest_pass(self.splits["train"], self.plan, micro_batch=1)
        if not all(self.team.gather(batch.samples)):
            return True
        with self.network.evaluating():
            terms = self.network.evaluate(self.network.task.loss, batch)
        return all(self.team.gather(all(term.isfinite() for term in terms.values())))

    def _conclude(self) -> None:
        progress, best = self.progress, self.best.scores
        if best is None:
            raise StokerError("No model with finite outputs came of this run. Lower train.lr.")
        if progress.step < self.plan.steps:
            waited = wording.counted(self.network.task.spec.train.patience or 0, "validation")
            self.report.note(f"Stopped early at step {progress.step}: no better model in {waited}.")
        self.journal.review(best, self.network.task)
        if "test" in self.splits:
            self.best.restore()
            metrics = numbers(self._score("test").metrics)
            self.report(Scored(best["step"], "test", metrics, is_best=False))
            self.report(Status({"test": metrics}))
        self.journal.report_status(best)
