"""Transcribes recordings of any length, window by window, each from where the last left off."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stoker.files import write_text
from stoker.hardware import Device
from stoker.media import audio, subtitles
from stoker.media.audio import RATE
from stoker.media.encoded import BadFile, walk_files
from stoker.media.subtitles import Cue
from stoker.tasks.protocol import Predictor
from stoker.tasks.transcribe import decoding, network
from stoker.tasks.transcribe.vocabulary import NO_LANGUAGE, SAMPLES_PER_POSITION, UNSPACED, Vocabulary

SILENCE = 4  # of 32,768. Whisper invents words for a window that is no louder.
MOST_HELD_SAMPLES = 4 * 3600 * RATE
LEAST_REST = RATE // 5  # of a recording, that is worth another window


@dataclass
class _Recording:
    name: str
    samples: np.ndarray | None = None
    error: str | None = None
    language: int | None = None
    done: int = 0
    cues: list[Cue] = field(default_factory=list)


class Transcriber(Predictor):
    """Takes a path, a folder, a 16 kHz array, or `{"array": ..., "sampling_rate": ...}`."""

    def __init__(
        self, model: Any, vocabulary: Vocabulary, language: str | None, device: Device, rows: int
    ) -> None:
        self._model, self._vocabulary, self._device, self._rows = model, vocabulary, device, rows
        self._language = None if vocabulary.is_multilingual else NO_LANGUAGE
        self._timestamps, self._folder, self._written = False, None, set[str]()
        self.configure(language=language)

    def configure(self, language: str | None = None, timestamps: bool | None = None, **options: Any) -> None:
        super().configure(**options)
        if language:
            self._language = self._vocabulary.language_id(self._vocabulary.language_code(language))
        self._timestamps = self._timestamps if timestamps is None else timestamps

    def write_to(self, folder: Path) -> None:
        self._folder, self._timestamps = folder, True  # type: ignore[assignment]
        self._written = {
            file.stem.casefold() for file in folder.iterdir() if file.suffix in (".txt", ".srt", ".vtt")
        }

    def is_several(self, inputs: Any) -> bool:
        return isinstance(inputs, Iterable) and not (
            isinstance(inputs, str | bytes | dict) or hasattr(inputs, "shape")
        )

    def __call__(self, inputs: Any) -> Any:
        results = self.predict_all(inputs if self.is_several(inputs) else [inputs])
        is_folder = isinstance(inputs, str | os.PathLike) and Path(inputs).is_dir()
        return results if self.is_several(inputs) or is_folder else results[0]

    def stream(self, inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
        group: list[_Recording] = []
        for number, given in enumerate(inputs):
            for recording in self._read(given, number):
                group.append(recording)
                held = sum(len(one.samples) for one in group if one.samples is not None)
                if len(group) == self._rows or held > MOST_HELD_SAMPLES:
                    yield from self._finished(group)
                    group = []
        yield from self._finished(group)

    def _read(self, given: Any, number: int) -> Iterator[_Recording]:
        is_path = isinstance(given, str | os.PathLike)
        name = os.fspath(given) if is_path else f"input {number + 1}"
        try:
            if is_path and (path := Path(given).expanduser()).is_dir():
                if not (files := list(filter(audio.is_audio, walk_files(path)))):
                    raise BadFile("the folder holds no recording")
                yield from (recording for file in files for recording in self._read(file, number))
                return
            if is_path:
                with path.open("rb") as file:
                    samples = audio.decode(file)
            elif isinstance(given, dict):
                samples = audio.resample(
                    np.asarray(given.get("array")), int(given.get("sampling_rate", RATE))
                )
            else:
                samples = audio.resample(np.asarray(given), RATE)
        except (BadFile, OSError) as error:
            yield _Recording(name, error=str(getattr(error, "strerror", error)).lower())
        else:
            yield _Recording(name, samples, language=self._language)

    def _finished(self, group: list[_Recording]) -> Iterator[dict[str, Any]]:
        window = self._vocabulary.window
        lengths = {id(one): len(one.samples) for one in group if one.samples is not None}
        for timed in (False, True):
            going = [
                one
                for one in group
                if id(one) in lengths and timed == (self._timestamps or lengths[id(one)] > window)
            ]
            while going:
                self._advance(going, timed)
                going = [one for one in going if lengths[id(one)] - one.done >= LEAST_REST]
        for one in group:
            if one.error:
                yield {"input": one.name, "error": one.error}
                continue
            yield {
                "input": one.name,
                "text": " ".join(cue.text for cue in one.cues)
                if self._is_spaced(one)
                else "".join(cue.text for cue in one.cues),
                "language": self._vocabulary.code_of(one.language or NO_LANGUAGE),
                "seconds": lengths[id(one)] / RATE,
                "segments": [{"start": cue.start, "end": cue.end, "text": cue.text} for cue in one.cues],
            } | self._write(one)

    def _is_spaced(self, recording: _Recording) -> bool:
        vocabulary = self._vocabulary
        return vocabulary.translates or vocabulary.code_of(recording.language or NO_LANGUAGE) not in UNSPACED

    def _advance(self, recordings: list[_Recording], timed: bool) -> None:
        model, vocabulary, place = self._model, self._vocabulary, self._device.place
        windows, lengths = np.zeros((len(recordings), vocabulary.window), np.int16), []
        for window, one in zip(windows, recordings, strict=True):
            assert one.samples is not None
            lengths.append(len(part := one.samples[one.done : one.done + vocabulary.window]))
            window[: len(part)] = part
        with torch.no_grad(), self._device.autocast():
            heard = network.hear(model, {"audio": torch.from_numpy(windows).to(place)})
            if any(one.language is None for one in recordings):
                ids = list(vocabulary.languages.values())
                for one, best in zip(
                    recordings, decoding.detect_languages(model, heard, vocabulary).argmax(1), strict=True
                ):
                    one.language = ids[best] if one.language is None else one.language
            prefixes = torch.tensor(
                [vocabulary.prefix(one.language or 0, timed) for one in recordings], device=place
            )
            decoded = decoding.greedy(model, heard, prefixes, vocabulary, vocabulary.most_labels)
        for one, tokens, length, window in zip(recordings, decoded, lengths, windows, strict=True):
            tokens = [] if -SILENCE <= window.min() <= window.max() <= SILENCE else tokens
            spans, covered = segments(tokens, vocabulary.first_timestamp, length)
            for start, end, words in spans:
                if text := vocabulary.decode(words):
                    one.cues.append(
                        Cue(round((one.done + start) / RATE, 3), round((one.done + end) / RATE, 3), text)
                    )
            one.done += covered

    def _write(self, recording: _Recording) -> dict[str, Any]:
        if self._folder is None:
            return {}
        stem = name = Path(recording.name).stem
        for number in count(2):
            if name.casefold() not in self._written:
                break
            name = f"{stem}-{number}"
        self._written.add(name.casefold())
        cues = recording.cues
        texts = {
            "txt": "".join(f"{cue.text}\n" for cue in cues),
            "srt": subtitles.as_srt(cues),
            "vtt": subtitles.as_vtt(cues),
        }
        for suffix, text in texts.items():
            write_text(self._folder / f"{name}.{suffix}", text)
        return {"files": [str(self._folder / f"{name}.{suffix}") for suffix in texts]}


def segments(
    tokens: list[int], first_timestamp: int, length: int
) -> tuple[list[tuple[int, int, list[int]]], int]:
    """Each finished segment's span and tokens, and how many of the window's `length` samples are done.

    A segment that is cut off is left to the next window, which begins where the last whole one ends.
    """
    spans: list[tuple[int, int, list[int]]] = []
    start, words, is_open = 0, [], False
    for token in tokens:
        if token < first_timestamp:
            words.append(token)
            continue
        time = min((token - first_timestamp) * SAMPLES_PER_POSITION, length)
        if words:
            spans.append((start, time, words))
        start, words, is_open = time, [], not words
    if is_open and spans and spans[-1][1] >= LEAST_REST:
        return spans, spans[-1][1]
    return ([*spans, (start, length, words)] if words else spans), length
