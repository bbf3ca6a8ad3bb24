"""The command line: parse, call, print."""

import atexit
import gc
import glob
import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import stoker
from stoker import api, printing
from stoker.commands.launching import is_first_process
from stoker.errors import InputError, StokerError, Stopped
from stoker.files import to_json
from stoker.spec_schema import keys_of, reference
from stoker.tasks.registry import TASKS
from stoker.wording import printable

app = typer.Typer(
    help="Train, validate and export PyTorch models from one small spec. Start with: stoker demo",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _paths(incomplete: str) -> list[str]:
    found = glob.glob(f"{glob.escape(incomplete)}*")  # noqa: PTH207 (a Path would drop a typed ./)
    return sorted(path + "/" * Path(path).is_dir() for path in found)


def _tasks(incomplete: str) -> list[str]:
    return [*TASKS, *_paths(incomplete)]


def _settings(context: typer.Context, incomplete: str) -> list[str]:
    key, is_set, value = incomplete.partition("=")
    if is_set:
        return [f"{key}={path}" for path in _paths(value)]
    named = context.params.get("spec") or context.params.get("task")
    return sorted({f"{key}=" for task in ([named] if named in TASKS else TASKS) for key in keys_of(task)})


SpecArgument = Annotated[
    str,
    typer.Argument(
        metavar="SPEC",
        help="A task's name, a YAML file, a run folder or another tool's config.",
        autocompletion=_tasks,
    ),
]
TaskArgument = Annotated[str, typer.Argument(help=", ".join(TASKS), autocompletion=lambda: list(TASKS))]
OldGpus = Annotated[int | None, typer.Option(help="The GPUs that another tool's config ran on.")]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.lr=1e-3.", autocompletion=_settings),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Move an earlier run aside and start again.")]
Trust = Annotated[bool, typer.Option("--trust", help="Let a run or a model run its own code, and upload.")]


def _keys(overrides: list[str] | None, trust: bool) -> list[str]:
    return [*(overrides or []), *(["run.trust=true"] if trust else [])]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stoker {stoker.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(task: TaskArgument = "classify") -> None:
    """Generate a small data set, train, validate and predict, with no network.

    \b
    Example: stoker demo segment
    """
    run, predictions = api.demo(task)
    print(printing.outcome(run))
    for prediction in predictions:
        print(to_json(prediction))


@app.command()
def train(
    spec: SpecArgument,
    overrides: Overrides = None,
    fresh: Fresh = False,
    gpus: OldGpus = None,
    trust: Trust = False,
) -> None:
    """Train a model. The same command again resumes.

    \b
    Example: stoker train classify data.train=photos/train data.val=photos/val run.dir=runs/leaves
    """
    run = api.train(spec, _keys(overrides, trust), fresh=fresh, gpus=gpus)
    if is_first_process():
        print(printing.outcome(run))


@app.command()
def check(
    spec: SpecArgument,
    overrides: Overrides = None,
    gpus: Annotated[int | None, typer.Option(help="Plan for this many GPUs, not for this machine.")] = None,
    gpu_memory: Annotated[float | None, typer.Option(help="The GB of each of those GPUs.")] = None,
    json: AsJson = False,
    trust: Trust = False,
) -> None:
    """Read all the data, list its faults, and print the plan. Leaves no run.

    \b
    Example: stoker check leaves.yaml --gpus 4 --gpu-memory 24
    """
    result = api.check(spec, _keys(overrides, trust), gpus=gpus, gpu_memory=gpu_memory)
    print(to_json(result) if json else printing.check(result))
    if result["plan"] and not result["plan"]["fits"]:
        raise InputError(result["plan"]["reason"])
    if not result["ok"]:
        raise InputError("The data has faults, so training would not start.")


@app.command("eval")
def evaluate(
    run: RunArgument,
    overrides: Overrides = None,
    checkpoint: Annotated[str, typer.Option(help="best or last.")] = "best",
    json: AsJson = False,
    trust: Trust = False,
) -> None:
    """Score a run's model on its validation data, or on data.val=...

    \b
    Example: stoker eval runs/leaves data.val=photos/new
    """
    _print_metrics(api.eval(run, _keys(overrides, trust), checkpoint=checkpoint), json)


@app.command()
def predict(
    run: RunArgument,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INPUT]...", help="Files, folders or prompts, and run.KEY=VALUE."),
    ] = None,
    out: Annotated[
        str | None, typer.Option(help="A folder for predictions.jsonl, masks, boxes or subtitles.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="chat: sample, if above 0.")] = None,
    top_p: Annotated[float | None, typer.Option(help="chat: sample among this share of the odds.")] = None,
    seed: Annotated[int | None, typer.Option(help="chat: of the sampling.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="chat: the longest answer.")] = None,
    system: Annotated[str | None, typer.Option(help="chat: a system prompt.")] = None,
    language: Annotated[str | None, typer.Option(help="transcribe: the one that is spoken.")] = None,
    calib: Annotated[
        str | None, typer.Option(help="detect3d: a calibration file, or a folder of them.")
    ] = None,
    min_score: Annotated[float | None, typer.Option(help="detect3d: to print and draw a box.")] = None,
    trust: Trust = False,
) -> None:
    """Print one JSON line per input. Without inputs, hold a conversation with a chat model.

    \b
    Example: stoker predict runs/roads street.jpg --out predicted
    """
    overrides = [word for word in inputs or [] if re.match(r"(run|data|model)\.[\w.]+=|task=[\w.]+:", word)]
    inputs = [word for word in inputs or [] if word not in overrides]
    if out and not inputs:
        raise InputError("--out needs inputs. Give files or prompts.")
    options = {
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
        "max_new_tokens": max_new_tokens,
        "system": system,
        "language": language,
        "calib": calib,
        "min_score": min_score,
    }
    given = {name: value for name, value in options.items() if value is not None}
    unreadable = []
    with api.copied_to(out) as copied:
        predictor = api.load(run, _keys(overrides, trust), **given)
        if out:
            predictor.write_to(Path(out).expanduser())
        if not inputs:
            predictor.converse(_typed_lines(), lambda text: print(printable(text), end="", flush=True))
        for result in map(copied, predictor.stream(inputs)):
            print(to_json(result), flush=True)
            if "error" in result:
                unreadable.append(f"{result['input']}: {result['error']}.")
    if unreadable:
        raise InputError("\n".join(unreadable))


def _typed_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from sys.stdin
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` its line editing)
    print("Type a message. /new starts over, and Ctrl-D ends.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("> ")


@app.command()
def score(
    task: TaskArgument, truth: str, predicted: str, overrides: Overrides = None, json: AsJson = False
) -> None:
    """Score predictions that any tool wrote.

    \b
    Example: stoker score detect3d kitti/training/label_2 results
    """
    _print_metrics(api.score(task, truth, predicted, overrides or []), json)


@app.command()
def prune(
    run: RunArgument,
    out: Annotated[str, typer.Option(help="The new run's folder.")],
    overrides: Overrides = None,
    ratio: Annotated[float | None, typer.Option(help="The share of the parameters to remove.")] = None,
    threshold: Annotated[
        float | None, typer.Option(help="TAO's: keep filters whose norm is above it.")
    ] = None,
    fresh: Fresh = False,
    json: AsJson = False,
) -> None:
    """Remove whole channels, retrain with the original as teacher, and compare the two.

    \b
    Example: stoker prune runs/roads --ratio 0.8 --out runs/roads-small
    """
    if result := api.prune(run, overrides or [], out=out, ratio=ratio, threshold=threshold, fresh=fresh):
        print(to_json(result) if json else printing.pruning(result))


@app.command()
def latency(
    model: Annotated[str, typer.Argument(metavar="RUN_OR_FILE", help="A run folder or an ONNX file.")],
    overrides: Overrides = None,
    batch_size: Annotated[int | None, typer.Option(help="1 by default.")] = None,
    calls: Annotated[int | None, typer.Option(help="How many to time. By default 3 seconds' worth.")] = None,
    json: AsJson = False,
    trust: Trust = False,
) -> None:
    """Time inference: the mean and percentiles, after a warm-up.

    \b
    Example: stoker latency leaves.onnx --batch-size 8
    """
    result = api.latency(model, _keys(overrides, trust), batch_size=batch_size, calls=calls)
    print(to_json(result) if json else printing.latency(result))


@app.command()
def export(
    run: RunArgument,
    out: Annotated[str, typer.Option(help="The file or folder to write.")],
    overrides: Overrides = None,
    format: Annotated[
        str | None, typer.Option(help="onnx; merged, adapter or gguf; transformers or ctranslate2.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="Of the weights: fp16 or int8; f16 or q8_0.")] = None,
    opset: Annotated[int | None, typer.Option(help="onnx: from 11 to 22.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="onnx: fix the whole shape, at this batch.")] = None,
    output: Annotated[str | None, typer.Option(help="onnx: logits, probabilities or ids.")] = None,
    deepstream: Annotated[bool, typer.Option("--deepstream", help="onnx: add labels and a config.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export.")] = False,
    trust: Trust = False,
) -> None:
    """Write the best model for another runtime, and compare the two there.

    \b
    Example: stoker export runs/leaves --format onnx --out leaves.onnx
    """
    keys = _keys(overrides, trust)
    options = {"opset": opset, "batch_size": batch_size, "output": output, "deepstream": deepstream or None}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    print(printing.export(api.export(run, keys, format=format, out=out, dtype=dtype, force=force, **given)))


@app.command("import")
def import_config(file: Annotated[str, typer.Argument(metavar="FILE")], gpus: OldGpus = None) -> None:
    """Print the spec for a config of TAO UNet, Paddle3D, Firefly, Trainer, LLaMA-Factory or Axolotl.

    \b
    Example: stoker import train_args.json --gpus 2 > chat.yaml
    """
    print(api.import_config(file, gpus), end="")


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[str | None, typer.Option(help="The run's report.html, or comparison.html.")] = None,
) -> None:
    """Write one HTML file on a run, or on several side by side.

    \b
    Example: stoker report runs/leaves runs/leaves-small
    """
    print(api.report(*runs, out=out))


@app.command()
def push(
    run: RunArgument,
    repository: Annotated[str, typer.Argument(metavar="REPO", help="owner/name on the Hub.")],
    overrides: Overrides = None,
    public: Annotated[bool, typer.Option("--public", help="Make a new repository public.")] = False,
    export: Annotated[list[str] | None, typer.Option(help="Also upload this format. It may repeat.")] = None,
    trust: Trust = False,
) -> None:
    """Upload the best model, its card and its curves to the Hugging Face Hub.

    \b
    Example: stoker push runs/leaves me/leaves --export onnx
    """
    print(api.push(run, repository, _keys(overrides, trust), public=public, exports=export or ()))


@app.command()
def schema(
    task: Annotated[str | None, typer.Argument(help="Left out: all tasks.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a table of all keys instead.")] = False,
) -> None:
    """Print a JSON Schema of spec files, for editors.

    \b
    Example: stoker schema > stoker.schema.json
    """
    print(reference() if markdown else to_json(api.schema(task), indent=2) + "\n", end="")


def _print_metrics(metrics: dict[str, Any], json: bool) -> None:
    print(to_json(metrics) if json else printing.metrics(metrics))


def main() -> None:
    # Torch's imports leave a million objects that collections, and the one at exit, would walk in vain.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="stoker")
    except (StokerError, Stopped) as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
