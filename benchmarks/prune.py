"""Prunes runs. The first is also trained on unpruned for as many steps, and its ONNX files are timed."""

import argparse
import tempfile
from pathlib import Path
from statistics import mean, median

from runs import print_table
from side_by_side import spread

import stoker
from stoker.runs.folder import Run

ROUNDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="such as those that segment.py --keep leaves")
    parser.add_argument("--ratio", type=float, default=0.8)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        results = [
            stoker.prune(run, ratio=args.ratio, out=folder / f"small-{n}") for n, run in enumerate(args.runs)
        ]
        # At the pruned run's sizes and rate, with no layer frozen.
        retraining = Run(folder / "small-0").read_spec({}).computed()
        same = {key: value for key, value in retraining.items() if not key.startswith("model.prune")}
        longer = stoker.train(same, {"run.dir": folder / "longer"}).summary["best"]
        metric, before = results[0]["metric"], [result["before"] for result in results]
        models = {
            "original": before,
            "pruned and retrained": [result["after"] for result in results],
            "the first, unpruned, trained as long again": [before[0] | longer],
        }
        rows = [
            [
                label,
                f"{own[0]['parameters']:,}",
                f"{own[0]['operations'] / 1e9:.1f}",
                f"{mean(one['latency_ms'] for one in own):.1f}",
                spread([one[metric] for one in own]),
            ]
            for label, own in models.items()
        ]
        print_table(["model", "parameters", "GFLOP", "ms in torch", f"{metric} (by run)"], rows)

        files = {}
        for label, run in (("original", args.runs[0]), ("pruned", folder / "small-0")):
            for dtype in ("fp32", "int8"):
                files[f"{label}, {dtype}"] = stoker.export(
                    run, out=folder / f"{label}-{dtype}.onnx", dtype=dtype
                )
        rounds = [[stoker.latency(file["path"])["p50_ms"] for file in files.values()] for _ in range(ROUNDS)]
        times = list(map(median, zip(*rounds, strict=True)))
        rows = [
            [
                label,
                f"{Path(file['path']).stat().st_size / 1e6:.1f}",
                f"{time:.1f}",
                f"{times[0] / time:.2f}",
                f"{file['file_metric']:.1%}",
            ]
            for (label, file), time in zip(files.items(), times, strict=True)
        ]
        print_table(["ONNX file", "MB", "ms in onnxruntime", "speed ratio", metric], rows)


if __name__ == "__main__":
    main()
