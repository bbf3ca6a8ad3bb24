"""The command line: parse, call, print."""

import atexit
import gc
import io
import sys
from contextlib import nullcontext
from typing import Annotated, Any

import typer

import stoker
from stoker import api, printing
from stoker.commands.launching import is_first_process
from stoker.errors import InputError, StokerError, Stopped
from stoker.files import to_json

app = typer.Typer(
    help="Train, validate and export PyTorch models from one small spec. Start with: stoker demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

SpecArgument = Annotated[
    str, typer.Argument(metavar="SPEC", help="A task's name, a YAML file or a run folder.")
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.lr=1e-3.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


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
def demo(task: Annotated[str, typer.Argument()] = "classify") -> None:
    """Generate a small data set, train, validate and predict, with no network."""
    run, predictions = api.demo(task)
    print(printing.outcome(run))
    for prediction in predictions:
        print(to_json(prediction))


@app.command()
def train(
    spec: SpecArgument,
    overrides: Overrides = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Move an earlier run aside and start again.")
    ] = False,
) -> None:
    """Train a model. The same command again resumes.

    Example: stoker train classify data.train=photos/train data.val=photos/val run.dir=runs/leaves
    """
    run = api.train(spec, overrides or [], fresh=fresh)
    if is_first_process():
        print(printing.outcome(run))


@app.command()
def check(
    spec: SpecArgument,
    overrides: Overrides = None,
    gpus: Annotated[int | None, typer.Option(help="Plan for this many GPUs, not for this machine.")] = None,
    gpu_memory: Annotated[float | None, typer.Option(help="The GB of each of those GPUs.")] = None,
    json: AsJson = False,
) -> None:
    """Read all the data, list its faults, and print the plan. Leaves no run."""
    result = api.check(spec, overrides or [], gpus=gpus, gpu_memory=gpu_memory)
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
) -> None:
    """Score a run's model on its validation data, or on data.val=..."""
    _print_metrics(api.eval(run, overrides or [], checkpoint=checkpoint), json)


@app.command()
def predict(
    run: RunArgument,
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="Files or folders, and run.KEY=VALUE.")
    ],
    out: Annotated[str | None, typer.Option(help="A folder that also gets predictions.jsonl.")] = None,
) -> None:
    """Print one JSON line per input."""
    overrides = [word for word in inputs if word.startswith("run.") and "=" in word]
    predictor = api.load(run, overrides)
    file, unreadable = api.predictions_file(out), []
    with file.open("w", encoding="utf-8") if file else nullcontext() as copy:
        for result in predictor.stream(word for word in inputs if word not in overrides):
            print(to_json(result), flush=True)
            if copy:
                print(to_json(result), file=copy)
            if "error" in result:
                unreadable.append(f"{result['input']}: {result['error']}.")
    if unreadable:
        raise InputError("\n".join(unreadable))


@app.command()
def score(task: str, truth: str, predicted: str, json: AsJson = False) -> None:
    """Score predictions that any tool wrote."""
    _print_metrics(api.score(task, truth, predicted), json)


@app.command()
def export(
    run: RunArgument,
    out: Annotated[str, typer.Option(help="The file to write.")],
    overrides: Overrides = None,
    format: Annotated[str, typer.Option(help="onnx.")] = "onnx",
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write the best model for another runtime, and compare the two there."""
    print(printing.export(api.export(run, overrides or [], format=format, out=out, force=force)))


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
