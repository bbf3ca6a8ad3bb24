"""Runs stoker and Seq2SeqTrainer side by side, each as a whole command, and prints Markdown tables.

Both have the same batch, rate, schedule and epochs, validate before and after, and save the model and the
optimizer. Each of stoker's models also transcribes the validation clips joined into one recording.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from statistics import mean

import numpy as np
from runs import print_table
from side_by_side import HUGE_PAGES, KEPT_HEAP, Peer, cells, run_stoker

import stoker
from stoker.media import audio
from stoker.spec import Source
from stoker.tasks.transcribe.metrics import error_rates
from stoker.tasks.transcribe.sources import list_source

TRAINER = Peer("trainer_whisper.py")
SETS = {
    "twi": (
        "common-voice-tw/train.tsv",
        "common-voice-tw/test.tsv",
        ["data.language=yoruba", "train.lr=2e-4", "train.epochs=4"],
    ),
    "librispeech": ("train", "val", ["data.language=english", "train.lr=2e-5", "train.epochs=4"]),
}
START = {"attention": "sdpa", "rows": 4, "environment": KEPT_HEAP}
CHANGES = [{"attention": "eager"}, {"rows": 1}, {"rows": 16}, {"environment": KEPT_HEAP | HUGE_PAGES}]


def clips(path: Path) -> list[tuple[str, str]]:
    listing = list_source(Source(path=path), "train")
    return [(listing.recordings.name(clip.recording), clip.text) for clip in listing.clips]


def for_the_peer(spec: dict, folder: Path) -> dict:
    for split in ("train", "val"):
        (folder / f"{split}.json").write_text(json.dumps(clips(Path(spec["data"][split]))))
        spec["data"][split] = str(folder / f"{split}.json")
    return spec


def long_form_wer(run: Path, val: Path) -> float:
    paths, texts = zip(*clips(val), strict=True)
    recording = np.concatenate([audio.Decode()(Path(path).read_bytes()).ravel() for path in paths])
    return error_rates([" ".join(texts)], [stoker.load(run)(recording)["text"]], ["joined"])["wer"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("STOKER_TEST_DATA"), help="holds transcribe/"
    )
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--peer-runs", type=int, default=3, help="for how many of the seeds the peer runs")
    parser.add_argument("--peer-switches", type=json.loads, help="JSON, in place of the search for the best")
    args = parser.parse_args()
    if args.data is None:
        parser.error("give --data, or set STOKER_TEST_DATA")
    tuned = args.peer_switches and START | args.peer_switches
    for name in args.sets:
        train, val = (args.data.resolve() / "transcribe" / part for part in SETS[name][:2])
        keys = [f"model.name={args.model}", f"data.train={train}", f"data.val={val}", *SETS[name][2]]
        keys += ["train.batch_size=16", "train.eval_every=1000000", "run.processes=1"]
        own, theirs, scores = [], [], []
        for seed in args.seeds:
            with tempfile.TemporaryDirectory() as folder:
                result, spec = run_stoker("transcribe", [*keys, f"train.seed={seed}"], Path(folder) / "run")
                own.append(result)
                scores.append(result.figures["best"] | {"long": long_form_wer(Path(folder) / "run", val)})
                spec = for_the_peer(spec, Path(folder))
                tuned = tuned or TRAINER.tune(spec, START, CHANGES)
                theirs += [TRAINER.run(spec, tuned)] if len(theirs) < args.peer_runs else []
        ratio = mean(one.seconds for one in theirs) / mean(one.seconds for one in own)
        print(f"\n{name}: stoker is {ratio:.2f} times as fast. Trainer's switches: {tuned}\n")
        rows = [
            ["Trainer", *cells(theirs, [one.figures for one in theirs], ("wer", "cer")), ""],
            ["stoker", *cells(own, scores, ("wer", "cer", "long"))],
        ]
        print_table([name, "seconds (range)", "peak GB", "WER (by seed)", "CER", "WER, joined"], rows)


if __name__ == "__main__":
    main()
