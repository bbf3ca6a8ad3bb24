"""Scores transcripts that any tool wrote."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.errors import Fault, InputError, list_faults
from stoker.media import subtitles
from stoker.media.encoded import walk_files
from stoker.media.records import Records
from stoker.media.tables import listed_path, plain_name, text_lines
from stoker.spec import Source
from stoker.tasks.protocol import Metrics
from stoker.tasks.transcribe.metrics import error_rates
from stoker.tasks.transcribe.sources import COLUMNS, list_source

NAME_KEYS = ("input", *COLUMNS["audio"])
TEXT_KEYS = ("predtext", "prediction", "hypothesis", "output", *COLUMNS["text"])


def score(truth: Path, predicted: Path, _keys: dict[str, Any]) -> Metrics:
    """Recording by recording. A prediction names one by any ending of its path that no other has."""
    listing = list_source(Source(path=truth), "val")
    references, recordings_of = defaultdict(list), defaultdict(set)
    for clip in sorted(listing.clips, key=lambda clip: (clip.recording, clip.start)):
        references[clip.recording].append(clip.text)
    for recording in references:
        for ending in _endings(listing.recordings.path(recording)):
            recordings_of[ending].add(recording)

    outputs, faults = defaultdict(list), list(listing.faults)
    for name, text in _predictions(predicted):
        found = next((recordings_of[ending] for ending in _endings(name) if ending in recordings_of), set())
        if len(found) == 1:
            outputs[min(found)].append(text)
        else:
            faults.append(
                Fault(
                    str(predicted), f"{name} matches {len(found)} recordings of {truth}", "Name exactly one"
                )
            )
    for recording, texts in references.items():
        if (count := len(outputs[recording])) not in (1, len(texts)):
            faults.append(
                Fault(
                    listing.recordings.name(recording),
                    f"it has {count} predictions",
                    f"Give one in {predicted}",
                )
            )
    if faults or not references:
        raise InputError(f"The predictions and the truth do not pair up:\n{list_faults(faults)}")
    wanted, heard = (
        [" ".join(texts[recording]) for recording in references] for texts in (references, outputs)
    )
    return error_rates(wanted, heard, list(map(listing.recordings.name, references)))


def _endings(name: str) -> list[tuple[str, ...]]:
    """Longest first, and without a suffix, which a transcript's own file does not share."""
    path = Path(listed_path(name, Path()))
    parts = (*path.parent.parts, path.stem if path.suffix[1:2].isalpha() else path.name)
    return [parts[start:] for start in range(len(parts))]


def _predictions(path: Path) -> Iterator[tuple[str, str]]:
    if path.is_dir() and not (path / "predictions.jsonl").is_file():
        texts = {}
        for file in map(Path, walk_files(path)):
            if file.suffix.lower() == ".txt":
                texts[file.with_suffix(".txt")] = "".join(text_lines(file))
            elif file.suffix.lower() in subtitles.SUFFIXES:
                texts.setdefault(
                    file.with_suffix(".txt"), " ".join(cue.text for cue in subtitles.read_cues(file))
                )
        yield from ((str(file), text) for file, text in texts.items())
        return

    def pick(names: list[str], keys: tuple[str, ...]) -> str | None:
        return next((name for key in keys for name in names if plain_name(name) == key), None)

    source = Source(path=path / "predictions.jsonl" if path.is_dir() else path)
    records = Records(source, "val", lambda names: bool(pick(names, NAME_KEYS) and pick(names, TEXT_KEYS)))
    for number, row, error in records:
        name, text = (
            pick(list(row) if isinstance(row, dict) else [], keys) for keys in (NAME_KEYS, TEXT_KEYS)
        )
        if not (name and text):
            raise InputError(
                str(records.fault(number, error or "not a prediction", 'Write {"input": PATH, "text": TEXT}'))
            )
        yield str(row[name]), "" if row[text] is None else str(row[text])
