"""Reads and writes SRT and WebVTT."""

import html
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stoker.errors import DataError
from stoker.media.tables import text_lines

SUFFIXES = (".srt", ".vtt")
TIME = r"(?:(\d{1,3}):)?(\d{1,2}):(\d{1,2})(?:[,.](\d{1,3}))?"
TIMING = re.compile(rf"{TIME}\s*-->\s*{TIME}")
MARKUP = re.compile(r"</?[a-zA-Z\d][^<>]*>|\{\\[^{}]*\}")


class Cue(NamedTuple):
    start: float
    end: float
    text: str
    line: int = 0


def read_cues(path: Path) -> Iterator[Cue]:
    timing: Cue | None = None
    words: list[str] = []
    lines = [*(line.strip("\r\n") for line in text_lines(path)), ""]
    # Automatic captions roll: each cue shows the line before it again.
    is_rolling, last = any("><c>" in line for line in lines), ""
    for number, whole in enumerate(lines, 1):
        line = whole.strip()
        if timing and (not (line if words else whole) or "-->" in line):
            if line and words[-1:] and words[-1].isdigit():  # the next cue's number, with no gap before it
                words.pop()
            shown = [text for one in words if (text := " ".join(html.unescape(MARKUP.sub("", one)).split()))]
            if new := shown[is_rolling and shown[:1] == [last] :]:
                yield timing._replace(text=" ".join(new))
                last = new[-1]
            timing = None
        if "-->" in line:
            if not (match := TIMING.match(line)):
                raise DataError(
                    path, "its times cannot be read", "Write 00:01:02,500 --> 00:01:04,000", number
                )
            timing, words = Cue(_seconds(match.groups()[:4]), _seconds(match.groups()[4:]), "", number), []
        elif timing:
            words.append(line)


def _seconds(parts: Sequence[str | None]) -> float:
    hours, minutes, seconds, fraction = (part or "0" for part in parts)
    return int(hours) * 3600 + int(minutes) * 60 + float(f"{seconds}.{fraction}")


def as_srt(cues: Sequence[Cue]) -> str:
    # SRT has no escapes. A zero-width space keeps a player from taking text for a tag or a timing.
    inert = (re.sub(r"(<|\{|--(?=>))", "\\1\u200b", " ".join(cue.text.split())) for cue in cues)
    blocks = (
        f"{number}\n{_timing(cue, ',')}\n{text}\n"
        for number, (cue, text) in enumerate(zip(cues, inert, strict=True), 1)
    )
    return "\n".join(blocks)


def as_vtt(cues: Sequence[Cue]) -> str:
    blocks = (
        f"{_timing(cue, '.')}\n{html.escape(' '.join(cue.text.split()), quote=False)}\n" for cue in cues
    )
    return "\n".join(["WEBVTT\n", *blocks])


def _timing(cue: Cue, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02d}:{whole // 60 % 60:02d}:{whole % 60:02d}{point}{thousandths:03d}"

    return f"{clock(cue.start)} --> {clock(cue.end)}"
