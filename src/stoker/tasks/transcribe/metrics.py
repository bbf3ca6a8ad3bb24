"""Word and character error rates over a whole set, and its worst clips."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import jiwer

from stoker.tasks.protocol import Metrics

WORST_CLIPS = 5
ASIDES = re.compile(r"[<\[][^>\]]*[>\]]|\([^)]+\)")


def normalize(text: str) -> str:
    """Whisper's basic normaliser, but it keeps combining marks: in many scripts they are the vowels."""
    text = unicodedata.normalize("NFKC", ASIDES.sub("", text.lower())).lower()
    return "".join(" " if unicodedata.category(letter)[0] in "SP" else letter for letter in text)


def error_rates(
    references: Sequence[str],
    outputs: Sequence[str],
    names: Sequence[str],
    normalizer: Callable[[str], str] = normalize,
) -> Metrics:
    """A clip whose reference has no word counts for nothing."""
    result: dict[str, Any] = {}
    worst: list[dict[str, Any]] = []
    for suffix, clean in (("", normalizer), ("_raw", str)):
        rows = [
            (" ".join(clean(one).split()), " ".join(clean(other).split()), name)
            for one, other, name in zip(references, outputs, names, strict=True)
        ]
        if not (rows := [row for row in rows if row[0]]):
            result |= {f"wer{suffix}": 0.0, f"cer{suffix}": 0.0}
            continue
        wanted, heard, kept = map(list, zip(*rows, strict=True))
        words = jiwer.process_words(wanted, heard)
        result |= {f"wer{suffix}": float(words.wer), f"cer{suffix}": float(jiwer.cer(wanted, heard))}
        if not suffix:
            clips = zip(kept, words.references, words.hypotheses, words.alignments, strict=True)
            worst = sorted(
                (_differences(*clip) for clip in clips), key=lambda clip: (-clip["errors"], clip["input"])
            )
    return result | {
        "samples": len(references),
        "worst": [clip for clip in worst[:WORST_CLIPS] if clip["errors"]],
    }


def _differences(name: str, wanted: list[str], heard: list[str], chunks: list[Any]) -> dict[str, Any]:
    """As git shows words: [-missed-] and {+added+}."""
    parts, errors = [], 0
    for chunk in chunks:
        missed, added = (
            wanted[chunk.ref_start_idx : chunk.ref_end_idx],
            heard[chunk.hyp_start_idx : chunk.hyp_end_idx],
        )
        if chunk.type == "equal":
            parts += missed
        else:
            errors += max(len(missed), len(added))
            parts.append(f"[-{' '.join(missed)}-]" * bool(missed) + f"{{+{' '.join(added)}+}}" * bool(added))
    return {"input": name, "errors": errors, "output": " ".join(parts)}
