"""How a run went, in plain words."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stoker import wording
from stoker.reporting.record import Record

OVERFIT_RISE = 0.1  # of the lowest validation loss
LEAST_FALL = 0.03  # of the first loss, or of that of guessing
FEWEST_STEPS_TO_JUDGE = 20
WAITING_SHARE, AFTER_BEST_SHARE = 0.1, 0.3
NOTABLE_SECONDS = 5
STATES = {
    "running": "It had not ended when this was written.",
    "stopped": "It was stopped before its end. The same command resumes it.",
}


class Problem(NamedTuple):
    title: str
    text: str


def headline(record: Record) -> str:
    best, name, steps = record.best, record.metric, record.summary.get("steps", 0)
    if name not in best:
        return f"Nothing has been validated after {wording.counted(steps, 'step')}."
    return f"Best {name}: {wording.metric(name, best[name])}, at step {best['step']:,} of {steps:,}."


def details(record: Record) -> list[str]:
    name, summary, curve = record.metric, record.summary, record.history.curve("val", record.metric)
    sentences = []
    if name in record.best and len(curve.steps) and curve.steps[0] < record.best["step"]:
        first, change = float(curve.values[0]), record.best[name] - float(curve.values[0])
        start = f"at the first validation, step {curve.steps[0]:,.0f}" if curve.steps[0] else "before tuning"
        size = wording.metric(name, abs(change)).replace("%", " points")
        sentences.append(
            f"That is {size} {'above' if change >= 0 else 'below'} the {wording.metric(name, first)} {start}."
        )
    if name in summary.get("test", {}):
        sentences.append(f"On the test data it scores {wording.metric(name, summary['test'][name])}.")
    return sentences + ([STATES[summary["status"]]] if summary["status"] in STATES else [])


def problems(record: Record) -> list[Problem]:
    return [*_of_the_run(record), *_of_the_learning(record), *_of_the_time(record)]


def _of_the_run(record: Record) -> Iterator[Problem]:
    summary = record.summary
    if summary["status"] == "failed":
        yield Problem("Failed", str(summary.get("error", "See train.log.")))
    if "val" not in summary["data"]:
        yield Problem("Not validated", "With data.val=none, nothing shows how the model does on new data.")
    if count := summary.get("skipped_steps"):
        cause = "the loss or its gradient was not finite. In fp16 a few are usual; else lower train.lr"
        yield Problem("Skipped steps", f"{wording.counted(count, 'step')} made no update: {cause}.")
    if files := summary.get("skipped_files"):
        yield Problem(
            "Skipped samples", f"{wording.counted(len(files), 'file')} went bad, such as {files[0]}."
        )


def _of_the_learning(record: Record) -> Iterator[Problem]:
    train, val = (record.history.curve(split, "loss") for split in ("train", "val"))
    if len(val.steps) and len(train.steps):
        lowest = int(val.values.argmin())
        then, now = (
            train.values[train.steps <= max(step, train.steps[0])] for step in val.steps[[lowest, -1]]
        )
        recent = max(1, min(len(then), len(now) // 10))
        has_risen = val.values[-1] - val.values[lowest] > OVERFIT_RISE * abs(val.values[lowest])
        if has_risen and now[-recent:].mean() < then[-recent:].mean():
            yield Problem(
                "Overfitting",
                f"The validation loss rose from {val.values[lowest]:.4f} at step {val.steps[lowest]:,.0f} to "
                f"{val.values[-1]:.4f}, while the training loss fell. "
                "Add data or augmentation, or train for less long.",
            )
    chance = _chance_loss(record)
    if chance and len(val.steps) and val.values.min() > (1 - LEAST_FALL) * chance:
        yield Problem(
            "Loss at chance",
            f"The validation loss has come down to {val.values.min():.4f}, "
            f"and guessing blindly gives {chance:.4f}. Check the labels and train.lr, or train longer.",
        )
    elif len(train.steps) >= FEWEST_STEPS_TO_JUDGE:
        first, *_, last = train.thinned(10).values
        has_gained = len(val.steps) > 1 and val.values.min() < (1 - LEAST_FALL) * val.values[0]
        if first - last < LEAST_FALL * abs(first) and not has_gained:
            yield Problem(
                "Not learning",
                f"The training loss went from {first:.4f} to {last:.4f}. Check the labels and train.lr.",
            )
    untuned, name = record.summary.get("untuned", {}), record.metric
    if record.summary.get("beats_untuned") is False:
        yield Problem(
            "No gain", f"The untuned model's {name} is no worse: {wording.metric(name, untuned[name])}."
        )


def _chance_loss(record: Record) -> float | None:
    """That of a model which knows only how common each class or answer is."""
    if "confusion_matrix" not in record.scores:
        return record.summary.get("findings", {}).get("chance_loss")
    counts = np.sum(record.scores["confusion_matrix"], 1)
    shares = counts[counts > 0] / counts.sum()
    return float(-shares @ np.log(shares))


def _of_the_time(record: Record) -> Iterator[Problem]:
    summary = record.summary
    waited, after = summary.get("data_seconds", 0), summary.get("seconds_after_best", 0)
    if waited > max(NOTABLE_SECONDS, WAITING_SHARE * summary.get("step_seconds", 0)):
        yield Problem(
            "Waiting on data",
            f"{waited / summary['step_seconds']:.0%} of the steps' time went to it. Raise run.workers, or "
            "run.cache_gb if the data does not fit in that.",
        )
    if after > max(NOTABLE_SECONDS, AFTER_BEST_SHARE * summary.get("seconds", 0)):
        yield Problem(
            "Time after the best",
            f"{wording.duration(after)}, or {after / summary['seconds']:.0%} of the run, "
            "followed the best model. train.patience would have stopped it sooner.",
        )
