"""Decodes any recording to 16 kHz mono."""

import io
from collections.abc import Iterator
from typing import Any, BinaryIO

import av
import numpy as np

from stoker.media.encoded import BadFile
from stoker.media.silence import silent_ends
from stoker.media.store import Medium

RATE = 16_000
FULL_SCALE = 32768
MAX_HOURS = 24
MOST_BROKEN = 0.01
SUFFIXES = (
    ".wav",
    ".flac",
    ".mp3",
    ".ogg",
    ".opus",
    ".oga",
    ".m4a",
    ".mp4",
    ".aac",
    ".mov",
    ".mkv",
    ".webm",
    ".aiff",
)
# Not playlists, which would make the decoder open other files and addresses.
CONTAINERS = "wav,w64,flac,mp3,ogg,mov,aac,matroska,aiff,au,caf,nistsphere"
RECORDINGS = Medium("recordings", np.int16, 1, 2, silent_ends)


def is_audio(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def decode(file: BinaryIO) -> np.ndarray:
    """int16. The channels are averaged."""
    try:
        with av.open(
            file, "r", options={"format_whitelist": CONTAINERS}, metadata_errors="ignore"
        ) as container:
            if not container.streams.audio:
                raise BadFile("it has no sound")
            return _joined(_frames(container))
    except (av.FFmpegError, ValueError, OSError) as error:
        cause = str(getattr(error, "strerror", None) or error).lower()
        raise BadFile(f"it cannot be decoded as audio: {cause}") from None


def resample(samples: np.ndarray, rate: int) -> np.ndarray:
    """Floats from -1 to 1 or int16, with any channels along the shorter side."""
    if (
        samples.ndim not in (1, 2)
        or not samples.size
        or not (samples.dtype.kind == "f" or samples.dtype == np.int16)
    ):
        raise BadFile(f"an array of {samples.dtype} and shape {samples.shape} is not a waveform")
    scaled = samples / np.float32(FULL_SCALE if samples.dtype == np.int16 else 1)
    if not np.abs(scaled).max() <= 2:
        raise BadFile("its values are not between -1 and 1")
    mono = scaled.mean(int(np.argmin(scaled.shape))) if scaled.ndim == 2 else scaled
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(mono[None], np.float32), "fltp", "mono")
    frame.sample_rate = rate
    return _joined([frame])


class Decode:
    """For the store, whose arrays have three sides."""

    def __call__(self, content: bytes) -> np.ndarray:
        return decode(io.BytesIO(content))[:, None, None]

    def __repr__(self) -> str:
        return f"{RATE} Hz"


def _frames(container: Any) -> Iterator[Any]:
    """Like a player, it passes over the odd broken packet, such as a tag between two joined files."""
    good = broken = 0
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
            good += 1
        except av.InvalidDataError:
            broken += 1
    if broken > max(2, good * MOST_BROKEN):
        raise BadFile(f"{broken:,} of its {good + broken:,} packets are damaged")


def _joined(frames: Any) -> np.ndarray:
    parts, length = [], 0
    resampler, kind = None, None

    def add(resampled: list[Any]) -> None:
        nonlocal length
        for frame in resampled:
            mono = frame.to_ndarray().reshape(frame.samples, -1).mean(1) * FULL_SCALE
            parts.append(np.nan_to_num(mono).round().clip(-FULL_SCALE, FULL_SCALE - 1).astype(np.int16))
            length += frame.samples
        if length > MAX_HOURS * 3600 * RATE:
            raise BadFile(f"it is longer than {MAX_HOURS} hours")

    for frame in frames:
        if kind != (
            now := (frame.format.name, frame.layout.name, frame.sample_rate)
        ):  # joined files may change
            add(resampler.resample(None) if resampler else [])
            resampler, kind = av.AudioResampler("flt", frame.layout, RATE, frame_size=RATE), now
        frame.pts = None
        add(resampler.resample(frame))  # type: ignore[union-attr]
    add(resampler.resample(None) if resampler else [])
    if not length:
        raise BadFile("it has no sound")
    return np.concatenate(parts)
