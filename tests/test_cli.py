import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import STOKER, cli, words
from typer.main import get_command

from stoker.cli import app


def test_the_demo_learns_with_no_network():
    result = cli("demo", env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"})
    predictions = [json.loads(line) for line in result.stdout.splitlines()[1:]]
    assert [prediction["label"] for prediction in predictions] == ["circle", "square", "triangle"]
    assert re.search(r"loss [\d.]+  val accuracy [\d.]+%  [\d.,]+ samples/s  [\d.]+ GB  ETA", result.stderr)
    assert "\x1b" not in result.stderr


def test_real_photos_from_training_to_onnx(real_data):
    data = real_data / "classify"
    cli("train", "classify", f"data.train={data}/train", f"data.val={data}/val", "run.dir=runs/leaves")
    scores = json.loads(cli("eval", "runs/leaves", "--json").stdout)
    assert scores["accuracy"] >= 0.96
    assert json.loads(Path("runs/leaves/summary.json").read_text())["best"].items() <= scores.items()
    Path("predicted.jsonl").write_text(cli("predict", "runs/leaves", data / "val").stdout)
    rescored = json.loads(cli("score", "classify", data / "val", "predicted.jsonl", "--json").stdout)
    assert rescored["confusion_matrix"] == scores["confusion_matrix"]
    assert (
        "on validation samples"
        in cli("export", "runs/leaves", "--format", "onnx", "--out", "leaves.onnx").stdout
    )


def test_a_real_csv_of_grey_images_is_clean(real_data):
    data = real_data / "classify-cells"
    printed = cli("check", "classify", f"data.train={data}/train.csv", f"data.val={data}/val.csv").stdout
    assert "800 train, 400 val" in printed
    assert "Faults  none" in printed


def test_eval_prints_classes_and_their_confusion(trained):
    printed = cli("eval", trained).stdout
    assert re.search(r"accuracy +100.00%", printed)
    assert re.search(r"green +100.00% +100.00% +100.00% +5\n", printed)
    assert re.search(r"green +0 +5 +0\n", printed)


def test_one_bad_input_does_not_cost_the_other_predictions(trained):
    good = trained.path.parent / "val/red/0.png"
    result = cli("predict", trained, "missing.png", good, "run.precision=fp32", "--out", "out", status=2)
    bad, answered = map(json.loads, result.stdout.splitlines())
    assert bad == {"input": "missing.png", "error": "no such file or directory"}
    assert answered["label"] == "red"
    assert Path("out/predictions.jsonl").read_text() == result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "classify", "data.train=x", "train.epoch=3"], "Did you mean train.epochs?"),
        (["train", "clasify"], "Did you mean classify?"),
        (["eval", "."], "is not a run"),
        (["export", "RUN", "--format", "tflite", "--out", "x"], "no format tflite"),
        (["export", "RUN", "--dtype", "int4", "--out", "x.onnx"], "one of fp32, fp16, int8"),
        (["prune", "RUN", "--out", "x"], "Give either --ratio"),
        (["prune", "RUN", "--ratio", "80", "--out", "x"], "less than 1"),
        (["train", "segment", "data.train=x", "data.masks=y"], "Did you mean data.val_masks?"),
    ],
)
def test_mistakes_exit_2_before_torch_loads(arguments, message, trained):
    arguments = [trained if word == "RUN" else word for word in arguments]
    command = [sys.executable, "-X", "importtime", *STOKER[1:], *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert message in result.stderr
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_live_bar_and_names_stay_text(keys):
    import pty

    chunks = []
    main, child = pty.openpty()
    command = [*STOKER, "train", "classify", *words(keys), "run.dir=[red]run"]
    process = subprocess.Popen(command, stderr=child, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"})
    os.close(child)
    with os.fdopen(main, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):
        while True:
            chunks.append(terminal.read(4096))
    assert process.wait() == 0
    shown = b"".join(chunks).decode()
    assert "━" in shown
    assert "[red]run" in shown


def test_each_command_has_an_example_and_the_shell_completes_tasks_and_keys():
    for command in get_command(app).commands.values():
        assert f"Example: stoker {command.name} " in command.help

    def completed(line):
        asked = {"_STOKER_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return cli(env=os.environ | asked).stdout.split()

    assert completed("stoker train det") == ["detect3d"]
    assert completed("stoker train segment data.train_") == ["data.train_masks="]
