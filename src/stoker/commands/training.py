"""Wires a task, the engine and a run folder together, in each process of a run."""

import platform
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker import wording
from stoker.commands.scan import earlier, own_hardware, require_clean
from stoker.engine import starting
from stoker.engine.background import Background
from stoker.engine.best import BestModel
from stoker.engine.checkpoints import Checkpoint, Checkpoints, Progress, find_latest
from stoker.engine.doubts import doubts
from stoker.engine.fitting import Fitted, shortage
from stoker.engine.learner import Learner
from stoker.engine.loading import Feed, Share
from stoker.engine.loop import Loop
from stoker.engine.plan import Layout, make_plan, worker_count
from stoker.engine.planner import PINS, planner_for
from stoker.engine.team import Team
from stoker.errors import Failure, InputError, Stopped
from stoker.events import Reporter, Sink, Status
from stoker.files import full_disk_explained
from stoker.hardware import choose_device, is_out_of_memory
from stoker.reporting.writing import Report
from stoker.runs import opening
from stoker.runs.display import screen
from stoker.runs.records import failure_fields
from stoker.runs.resuming import WAYS_OUT, Job, lengthening, require_same_data
from stoker.runs.trackers import TRACKERS
from stoker.tasks.registry import build_task

ESTIMATE_TOLERANCE = 1.25  # a plan within this much of the memory gets its try


def train(job: Job, team: Team) -> None:
    """Nothing is written, or moved aside, before the data and the model have proved sound."""
    with full_disk_explained(job.run), ExitStack() as stack:
        stop = _Attempt(job, team, stack).run()
        # No process leaves before the first has written all, or torchrun would end that one.
        team.meet()
    if stop:
        raise stop


class _Attempt:
    def __init__(self, job: Job, team: Team, stack: ExitStack) -> None:
        self._job, self._run, self._team, self._stack = job, job.run, team, stack
        self._resuming, self._spec = job.resumes(), job.spec()
        run = self._spec.run
        among = (team.local_rank, team.local_size) if team.size > 1 else None
        self._device = choose_device(run.device, run.precision, among)
        if team.size > 1:
            stack.enter_context(team.connected(self._device))
        self._task = build_task(self._spec, earlier(job.run) if self._resuming else None, job.module)
        with team.pulse.resting():
            self._data = self._task.prepare()
            require_clean(self._data, self._spec)
            self._identity = {
                name: {"samples": len(split), "fingerprint": split.fingerprint}
                for name, split in self._data.splits.items()
            }
            self._require_agreement()
        self._plan = make_plan(self._spec, self._data.splits, self._device.precision)
        self._screens = [stack.enter_context(closing(screen(self._spec.train.metric)))] if team.leads else []
        self._summary: dict[str, Any] = {"steps": 0, "best": None}
        self._damaged: list[Path] = []

    def run(self) -> Stopped | None:
        run, team, stack, splits = self._run, self._team, self._stack, self._data.splits
        checkpoint = None
        if self._resuming:
            if team.leads:
                stack.enter_context(run.locked())
                self._summary = run.summary
            require_same_data(run, self._identity)
            change = lengthening(run, self._spec, self._plan.order.steps_per_epoch)
            if team.from_leader(lambda: self._summary["status"]) == "finished" and not change:
                Reporter(self._screens).note(f"{run} is already finished. Pass --fresh to train it again.")
                return None
            checkpoint = self._reopen(change)

        own = own_hardware(self._spec, self._device, team)
        memory, host = (-most for most in team.highest(-own.memory, -own.host_memory))
        hardware = replace(own, memory=memory, host_memory=host)
        self._planner = planner_for(self._task, splits["train"], self._plan, hardware)
        layout = team.from_leader(self._choose_layout)
        stack.enter_context(self._device.session(self._spec.run.memory_gb, lean=layout.sharded))
        feed = self._start_feed(layout, checkpoint)
        learner, progress = self._start_learner(layout, checkpoint)
        report = Reporter([*self._screens, *(self._open_folder(learner, layout) if team.leads else [])])
        self._require_shared_folder()
        self._introduce(report, layout)

        with _outcome_recorded(report), full_disk_explained(run), _saving(team) as background:
            fitted = Fitted(learner, feed, self._planner, layout, report)
            best = BestModel(learner.network, run.model_folder, background)
            copies = self._planner.has_room_for_a_copy(layout)
            checkpoints = Checkpoints(
                run.checkpoints_folder, self._spec.run, team, background, self._damaged, copies
            )
            try:
                Loop(splits, self._plan, fitted, best, checkpoints, report, progress).run()
            except Stopped as stop:
                report(Status({"status": "stopped"}))
                return stop
        with team.pulse.resting():  # a last upload may take long
            report(Status({"status": "finished"}))
        return None

    def _require_agreement(self) -> None:
        paths = self._spec.places()
        own = {key: value for key, value in self._spec.computed().items() if key not in paths}
        own |= {"the data": self._identity, "the precision": self._device.precision}
        own |= {"run.dir, which must be on storage that all share": self._resuming}
        first, *others = self._team.gather(own)
        for rank, other in enumerate(others, 1):
            if different := [key for key in first if first[key] != other.get(key)]:
                raise InputError(
                    f"Ranks 0 and {rank} differ in {different[0]}. Give all the same command and files."
                )

    def _require_shared_folder(self) -> None:
        self._team.meet()
        if not self._run.path.is_dir():
            raise InputError(
                f"Rank {self._team.rank} does not see {self._run}. Put it on storage that all share."
            )

    def _reopen(self, change: dict[str, Any] | None) -> Checkpoint | None:
        def note_damage(path: Path, message: str) -> None:
            self._damaged.append(path)
            self._data.warnings.append(message)

        checkpoint = find_latest(self._run.checkpoints_folder, self._team, note_damage)
        step = checkpoint.progress.step if checkpoint else 0
        if checkpoint:
            self._data.notes.append(f"Resuming after step {step}.")
        elif self._summary.get("status") == "finished":
            raise InputError(
                f"{self._run} is finished and has no checkpoint to go on from. To start from its best model, "
                f"give model.name={self._run} and another run.dir. Or: {WAYS_OUT}"
            )
        elif self._damaged:
            self._data.warnings.append("No checkpoint can be used, so the run starts again from step 1.")
        if change:
            changes, change = self._summary.setdefault("changes", []), {"step": step} | change
            changes += [] if change in changes else [change]
            self._data.notes.append(
                f"Going on to {change['steps']:,} steps instead of {change['steps_before']:,}, "
                "on the longer run's schedule."
            )
        return checkpoint

    def _choose_layout(self) -> Layout:
        """One that a shortage has forced stays, until the hardware or the keys that shape it change."""
        if "shrunk_to" in self._summary:
            specs, keys = (self._run.read_spec({}), self._spec), {*PINS, "memory_gb"}
            then, now = (spec.run.model_dump(include=keys) for spec in specs)
            if then != now or self._summary["hardware"] != self._hardware():
                del self._summary["shrunk_to"]
        if forced := self._job.layout or self._summary.get("shrunk_to"):
            self._summary["shrunk_to"] = forced
            return Layout(**forced)
        layout = self._planner.choose()
        if not self._planner.fits(layout, ESTIMATE_TOLERANCE):
            raise InputError(self._planner.advice(layout))
        return layout

    def _start_feed(self, layout: Layout, checkpoint: Checkpoint | None) -> Feed:
        team, device = self._team, self._device
        share = Share(layout.micro_batch, team.rank, team.size)
        workers = worker_count(self._spec, device, team.local_size)
        feed = Feed(self._data.splits["train"], self._plan, share, workers, device)
        self._stack.enter_context(closing(feed)).start(checkpoint.progress.step + 1 if checkpoint else 1)
        return feed

    def _start_learner(self, layout: Layout, checkpoint: Checkpoint | None) -> tuple[Learner, Progress]:
        if layout.sharded:
            self._stack.enter_context(self._team.connected(self._device))
        arguments = self._task, self._device, self._team, layout
        try:
            if checkpoint:
                return starting.resume(*arguments, checkpoint), checkpoint.progress
            learner, base = starting.begin(*arguments)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise shortage(self._planner, layout, "while building the model") from None
        return learner, Progress(base=base)

    def _open_folder(self, learner: Learner, layout: Layout) -> list[Sink]:
        run, spec = self._run, self._spec
        self._summary |= {"task": spec.task, "data": self._identity} | self._task.count_parameters(
            learner.model
        )
        self._summary |= {"layout": layout._asdict(), "hardware": self._hardware()}
        if not re.fullmatch(r"[0-9a-f]{16}", str(self._summary.get("id"))):
            self._summary["id"] = secrets.token_hex(8)
        if self._resuming:
            opening.go_on(run, spec, self._summary)
        elif moved := opening.begin(self._job, spec, self._data.digests, self._stack):
            self._data.notes.append(f"Moved the earlier run to {moved}.")
        return [
            *opening.open_sinks(run, spec, self._summary, self._stack),
            Report(run, Reporter(self._screens).warn),
            *self._open_uploads(),
        ]

    def _open_uploads(self) -> Iterator[Sink]:
        """They tell of failures on the screen only: a client's message may hold a token."""
        run, spec, report = self._run, self._spec, Reporter(self._screens)
        for name in dict.fromkeys(spec.run.log_to):
            yield self._stack.enter_context(
                closing(TRACKERS[name](spec, run.path.name, self._summary["id"], report.warn))
            )
        if spec.run.push_to:
            from stoker.deploy.pushing import Pusher

            yield self._stack.enter_context(closing(Pusher(run, spec, report)))

    def _hardware(self) -> dict[str, Any]:
        device = self._device
        return {
            "system": platform.platform(),
            "device": device.name,
            "memory_bytes": device.total_memory(),
            "precision": device.precision,
            "processes": self._team.size,
        }

    def _introduce(self, report: Reporter, layout: Layout) -> None:
        if not self._team.leads:
            return
        spec, data, plan, planner = self._spec, self._data, self._plan, self._planner
        report.note(f"Run    {self._run}")
        report.note(
            f"Model  {spec.model.name}: {self._summary['parameters']:,} parameters, "
            f"{self._summary['trainable_parameters']:,} trained"
        )
        report.note("Data   " + ", ".join(f"{len(split):,} {name}" for name, split in data.splits.items()))
        report.note(
            f"Plan   {wording.counted(plan.steps, 'step')} of {plan.order.batch_size} samples, "
            f"lr {spec.train.lr:g}, {spec.train.recipe} recipe, "
            f"{self._device.precision} on {self._device.name}"
        )
        reason = (
            "A larger plan ran out of memory." if "shrunk_to" in self._summary else planner.reason(layout)
        )
        need = planner.estimator.memory(layout, planner.has_room_for_a_copy(layout)).device
        report.note(
            f"Layout {layout.described(self._team.size)}, in up to {wording.gigabytes(need)} "
            f"of {wording.gigabytes(planner.hardware.memory)}. {reason}"
        )
        for note in data.notes:
            report.note(note)
        for warning in (warnings := [*data.warnings, *doubts(spec.train, plan, planner, layout)]):
            report.warn(warning)
        findings = {name: value for name, value in data.findings.items() if name != "example"}
        report(Status({"findings": findings | {"notes": data.notes, "warnings": warnings}}))


@contextmanager
def _outcome_recorded(report: Reporter) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with suppress(OSError):  # a full disk may be the very cause
            report(Status(failure_fields(Failure.of(error, "Training"))))
        raise


@contextmanager
def _saving(team: Team) -> Iterator[Background]:
    """A save that is under way ends before the folder is let go, unless that needs a failed team."""
    background = Background()
    try:
        yield background
    except KeyboardInterrupt:
        background.abandoned.set()
        raise
    finally:
        background.close(wait=team.size == 1)
