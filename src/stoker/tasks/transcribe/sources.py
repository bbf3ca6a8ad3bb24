"""Lists the clips and transcripts of one source, without opening a recording."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from stoker.errors import DataError, Fault
from stoker.media import arrow, subtitles
from stoker.media.audio import is_audio
from stoker.media.encoded import Encoded, Files, walk_files
from stoker.media.records import JSON_SUFFIXES, Records
from stoker.media.tables import listed_path, plain_name, text_lines
from stoker.spec import Source

# Each by order of preference.
COLUMNS = {
    "audio": (
        "audio",
        "audiofilepath",
        "filename",
        "path",
        "file",
        "filepath",
        "audiopath",
        "audiofile",
        "wav",
        "wavfilename",
    ),
    "text": ("transcription", "sentence", "text", "transcript", "normalizedtext", "textfilepath"),
    "speaker": ("clientid", "speakerid", "speaker", "spk"),
    "language": ("language", "locale", "lang"),
    "start": ("offset",),
    "duration": ("duration",),
}
MANIFESTS = (
    "metadata.csv",
    "metadata.tsv",
    "metadata.jsonl",
    "metadata.parquet",
    "manifest.jsonl",
    "manifest.json",
)
COMMON_VOICE = {"train": "train.tsv", "val": "dev.tsv", "test": "test.tsv"}
FORMS = "Give a manifest, or a folder with metadata.csv, Kaldi's files, or recordings beside their subtitles"


class Clip(NamedTuple):
    recording: int
    text: str
    place: str  # where its transcript stands
    speaker: str = ""
    language: str = ""
    start: float = 0.0
    end: float = math.inf


@dataclass
class Listing:
    recordings: Encoded
    clips: list[Clip]
    faults: list[Fault] = field(default_factory=list)


class _Paths(dict[str, int]):
    """Numbers each recording as it is first named."""

    def __missing__(self, path: str) -> int:
        return self.setdefault(path, len(self))


def list_source(
    source: Source, role: str, audio_column: str | None = None, text_column: str | None = None
) -> Listing:
    wanted = COLUMNS | {
        key: (plain_name(name),) for key, name in (("audio", audio_column), ("text", text_column)) if name
    }
    if source.hub and (manifest := arrow.hub_manifest(source, role)):
        source = Source.model_construct(
            path=manifest
        )  # as it is: the Hub's cache links to files without a suffix
    if (path := source.path) and path.is_dir():
        names = {file.name.lower(): file for file in path.iterdir()}
        if manifest := next(
            (names[name] for name in (*MANIFESTS, COMMON_VOICE[role]) if name in names), None
        ):
            source = source.model_copy(update={"path": manifest})
        elif "wav.scp" in names:
            return _list_kaldi(path)
        elif not any(name.endswith((".parquet", ".pq")) for name in names):
            return _list_subtitled(path, list(walk_files(path)))
    elif path and path.name == "wav.scp":
        return _list_kaldi(path.parent)
    elif path and path.is_file() and (is_audio(path.name) or path.suffix.lower() in subtitles.SUFFIXES):
        # The file that is named stands alone among its kind.
        others = (
            str(file) for file in sorted(path.parent.iterdir()) if is_audio(file.name) != is_audio(path.name)
        )
        stem = path.name.partition(".")[0]
        return _list_subtitled(
            path, [str(path), *(file for file in others if Path(file).name.partition(".")[0] == stem)]
        )
    return _list_rows(source, role, wanted)


def _find(names: Any, wanted: dict[str, tuple[str, ...]]) -> dict[str, str]:
    plain = {plain_name(name): name for name in names}
    found = {key: next((plain[one] for one in usual if one in plain), None) for key, usual in wanted.items()}
    # An audio folder's text column may have any name.
    others = [name for name in names if name and name not in found.values()]
    if not found["text"] and wanted["text"] == COLUMNS["text"] and "filename" in plain and len(others) == 1:
        found["text"] = others[0]
    return {key: name for key, name in found.items() if name}


def _list_rows(source: Source, role: str, wanted: dict[str, tuple[str, ...]]) -> Listing:
    def require(names: Any, number: int | None) -> dict[str, str]:
        if not (found := _find(names, wanted)).keys() >= {"audio", "text"}:
            cause = f"no columns of recordings and transcripts (found: {', '.join(names)[:200]})"
            raise DataError(source, cause, "Name them with data.audio_column and data.text_column", number)
        return found

    records = Records(source, role, lambda names: _find(names, wanted).keys() >= {"audio", "text"})
    clips: list[Clip] = []
    table, paths, faults = records.table, _Paths(), []
    folder = source.path.parent if source.path else Path.cwd()
    if table is not None:
        in_table = require(list(table.features), None)
        records.columns = [name for key, name in in_table.items() if key != "audio"]
    for number, row, error in records:
        try:
            if error or not isinstance(row, dict):
                raise ValueError(error or "the row is not an object")
            found = (
                in_table if table is not None else _find(row, wanted) if clips else require(list(row), number)
            )
            cells = {
                key: "" if row.get(name) is None else str(row[name]).strip() for key, name in found.items()
            }
            if table is None and not cells.get("audio"):
                raise ValueError("the row names no recording")
            if plain_name(found.get("text", "")) == "textfilepath":
                cells["text"] = "".join(text_lines(Path(listed_path(cells["text"], folder))))
            start, end = _span(cells)
        except (ValueError, DataError) as problem:
            faults.append(records.fault(number, str(problem).rstrip("."), "Mend or remove the row"))
            continue
        recording = number - 1 if table is not None else paths[_locate(cells["audio"], folder, source)]
        place = f"{source}, {'line' if records.has_lines else 'row'} {number}"
        speaker, language = cells.get("speaker", ""), cells.get("language", "")
        if (
            language
            and table is not None
            and (labels := getattr(table.features[found["language"]], "names", None))
        ):
            language = labels[int(language)]
        clips.append(Clip(recording, cells.get("text", ""), place, speaker, language, start, end))
    recordings = Files(list(paths)) if table is None else arrow.EncodedColumn(table, in_table["audio"])
    return Listing(recordings, clips, faults)


def _span(cells: dict[str, str]) -> tuple[float, float]:
    """Without an offset, a duration only describes its recording, and is often rounded."""
    if not cells.get("start"):
        return 0.0, math.inf
    try:
        return float(cells["start"]), float(cells["start"]) + float(cells.get("duration") or math.inf)
    except ValueError:
        raise ValueError("its offset or duration is not a number") from None


def _locate(cell: str, folder: Path, source: Source) -> str:
    """Common Voice keeps its recordings in `clips`, and NeMo's paths often start from the current folder."""
    first = listed_path(cell, folder)
    others = [listed_path(name, folder / "clips") for name in (cell, f"{cell}.mp3")]
    others += [listed_path(cell, Path.cwd())] * str(source).lower().endswith(JSON_SUFFIXES)
    return next((path for path in (first, *others) if os.path.isfile(path)), first)  # noqa: PTH113 (Path's raises)


def _kaldi_table(path: Path) -> Iterator[tuple[int, str, str]]:
    for number, line in enumerate(text_lines(path), 1):
        if words := line.split(None, 1):
            yield number, words[0], "".join(words[1:]).strip()


def _list_kaldi(folder: Path) -> Listing:
    def optional(name: str) -> dict[str, str]:
        return (
            {key: value for _, key, value in _kaldi_table(folder / name)} if (folder / name).exists() else {}
        )

    files = {}
    for number, key, value in _kaldi_table(folder / "wav.scp"):
        if value.endswith("|"):
            cause = "it is a shell command, which stoker does not run"
            raise DataError(
                folder / "wav.scp", cause, "Give the recording's path: any format will do", number
            )
        # Kaldi's paths start from the recipe's folder, which is above the data's.
        places = [listed_path(value, start) for start in (folder, Path.cwd(), *folder.parents[:2])]
        files[key] = next(filter(os.path.isfile, places), places[0])
    segments, speakers, paths, clips, faults = optional("segments"), optional("utt2spk"), _Paths(), [], []
    for number, key, text in _kaldi_table(folder / "text"):
        try:
            name, start, end = segments[key].split()[:3] if segments else (key, "0", "-1")
            span = float(start), math.inf if float(end) < 0 else float(end)
            clips.append(
                Clip(
                    paths[files[name]],
                    text,
                    f"{folder / 'text'}, line {number}",
                    speakers.get(key, ""),
                    "",
                    *span,
                )
            )
        except (KeyError, ValueError):
            cause = f"{key} has no usable line in {'segments, or its recording in ' * bool(segments)}wav.scp"
            faults.append(Fault(str(folder / "text"), cause, "Add one", number))
    return Listing(Files(list(paths)), clips, faults)


def _list_subtitled(place: Path, files: list[str]) -> Listing:
    """Each cue is a clip, and each recording counts as a speaker."""
    recordings: dict[Path, str] = {}
    for file in filter(is_audio, files):
        recordings.setdefault(Path(file).with_suffix(""), file)  # a video and its sound track are one
    texts = defaultdict(list)
    for text in (Path(file) for file in files if file.lower().endswith(subtitles.SUFFIXES)):
        stem = text.with_suffix("")
        texts[stem if stem in recordings else stem.with_suffix("")].append(text)  # as in talk.en.vtt
    if not texts or not recordings:
        raise DataError(place, "holds no manifest, and no recording with subtitles", FORMS)
    paths, clips, faults = _Paths(), [], []
    for stem, recording in recordings.items():
        if not (found := texts[stem]):
            faults.append(Fault(recording, "it has no subtitles", "Add an SRT or VTT file of the same name"))
        elif len({text.stem for text in found}) > 1:
            cause = f"it has several subtitles ({', '.join(text.name for text in found)})"
            faults.append(Fault(recording, cause, "Keep one, or name it as the source"))
        else:
            speaker = os.path.relpath(stem, place if place.is_dir() else place.parent)  # the data may move
            for cue in subtitles.read_cues(found[0]):
                clips.append(
                    Clip(
                        paths[recording],
                        cue.text,
                        f"{found[0]}, line {cue.line}",
                        speaker,
                        "",
                        cue.start,
                        cue.end,
                    )
                )
    return Listing(Files(list(paths)), clips, faults)
