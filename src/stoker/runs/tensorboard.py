"""Writes the run's curves for TensorBoard."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from stoker.events import Event, Scored, Sink, Started, Stepped


class TensorBoard(Sink):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: SummaryWriter | None = None

    def handle(self, event: Event) -> None:
        match event:
            case Started(step):
                # The purge hides what an earlier process logged after the checkpoint.
                self._writer = SummaryWriter(str(self._folder), purge_step=step + 1, flush_secs=5)
            case Stepped(step, loss, lr, grad_norm, applied=True):
                values = {"loss": loss, "lr": lr, "grad_norm": grad_norm}
                self._add("train", step, values | {"samples_per_second": event.samples_per_second})
            case Scored(step, split, metrics):
                self._add(split, step, {name: value for name, value in metrics.items() if name != "samples"})

    def _add(self, split: str, step: int, values: dict[str, float | None]) -> None:
        assert self._writer
        for name, value in values.items():
            if value is not None:
                self._writer.add_scalar(f"{split}/{name}", value, step)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
