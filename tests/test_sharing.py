import json
import shutil
import socket
from pathlib import Path

import huggingface_hub
import pytest
import timm
import yaml
from chat_helpers import TINY_CHAT, write_model
from helpers import before_step, cli, crash_at, losses, records, wait_until
from hub_server import TOKEN, standin_hub

import stoker
from stoker.runs.sharing import LOCAL, without_paths


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with standin_hub() as hub:
        for name, value in {
            "HF_ENDPOINT": hub.url,
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        yield hub


def assert_private_things_stay(files, *secrets):
    for name, content in files.items():
        assert not [
            word for word in (*secrets, "pytest-of", TOKEN, "base64", ".png") if word.encode() in content
        ], name


def test_push_gives_a_private_repository_whose_model_loads(trained, hub):
    before = {path: path.read_bytes() for path in trained.path.rglob("*") if path.is_file()}
    assert cli("push", trained.path, "me/leaves", "--export", "onnx").stdout == f"{hub.url}/me/leaves\n"
    (files,) = hub.commits
    assert hub.private == {"me/leaves": True}
    assert set(files) == {
        "README.md",
        "config.json",
        "model.safetensors",
        "metrics.json",
        "metrics.jsonl",
        "stoker.yaml",
        "exports/model.onnx",
        "tensorboard/events.out.tfevents.stoker",
    }
    assert_private_things_stay(files)
    card = huggingface_hub.ModelCard(files["README.md"].decode())
    assert card.data.pipeline_tag == "image-classification"
    assert f"{trained.summary['best']['accuracy']:.2%}" in card.text
    assert yaml.safe_load(files["stoker.yaml"])["data"]["train"] == LOCAL
    assert files["metrics.jsonl"] == trained.metrics_file.read_bytes()
    for name in ("config.json", "model.safetensors"):
        Path(name).write_bytes(files[name])
    assert timm.create_model(f"local-dir:{Path.cwd()}", pretrained=True).pretrained_cfg["label_names"] == [
        "blue",
        "green",
        "red",
    ]
    assert before == {path: path.read_bytes() for path in trained.path.rglob("*") if path.is_file()}
    stoker.push(trained, "open", public=True)
    assert hub.private["me/open"] is False


def test_no_prompt_and_no_local_base_leaves_with_an_adapter(hub):
    rows = [{"instruction": f"confidential {number}", "output": "apple"} for number in range(6)]
    Path("rows.json").write_text(json.dumps(rows))
    run = stoker.train(
        "chat",
        TINY_CHAT,
        {"data.train": "rows.json", "data.val": "rows.json", "model.name": write_model("base")},
    )
    assert "confidential" in (run.model_folder / "metrics.json").read_text()
    stoker.push(run, "me/answers", exports=["merged", "adapter"])
    assert {
        "adapter_config.json",
        "exports/merged/config.json",
        "exports/adapter/adapter_model.safetensors",
    } <= set(hub.commits[0])
    assert_private_things_stay(hub.commits[0], "confidential", "rows.json")


def test_a_refusal_and_a_link_are_told(trained, hub, monkeypatch):
    shutil.copytree(trained.path, "run")
    with pytest.raises(stoker.InputError, match=r"run\.push_to"):
        stoker.push("run", "not/a/name")
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    assert "hf auth login" in cli("push", "run", "me/leaves", status=2).stderr
    Path("mine.txt").write_text("mine")
    Path("run/model/notes.txt").symlink_to(Path("mine.txt").absolute())
    with pytest.raises(stoker.InputError, match="is a link"):
        stoker.push("run", "me/leaves")
    assert not hub.commits


def test_each_new_best_is_pushed_and_a_failure_stops_nothing(keys, hub, capsys):
    hub.refusals, keys = 1, keys | {"train.eval_every": 2, "train.metric": "loss", "train.lr": 0.003}

    def wait(step, _passes):
        wait_until(lambda: {3: not hub.refusals, 5: hub.commits}.get(step, True))

    with before_step(wait):
        run = stoker.train("classify", keys, "run.push_to=me/leaves")
    assert "The model was not pushed" in capsys.readouterr().err
    steps = [json.loads(files["metrics.json"])["step"] for files in hub.commits]
    assert (steps[0], steps[-1], run.summary["status"]) == (4, run.summary["best"]["step"], "finished")
    assert hub.commits[-1]["model.safetensors"] == (run.model_folder / "model.safetensors").read_bytes()
    assert losses(run) == losses(stoker.train("classify", keys, "run.dir=quiet"))
    assert not [
        path for path in run.path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()
    ]
    # From here on, the run could be a stranger's.
    hub.commits.clear()
    shutil.copytree("run", "copy")
    stoker.train("run/spec.yaml", "run.dir=again")
    stoker.train("run", "train.steps=7")
    assert "run.push_to is off" in capsys.readouterr().err
    assert not hub.commits
    stoker.train("copy", "train.steps=7", "run.trust=true")
    assert hub.commits


def test_paths_go_and_names_that_look_like_them_stay():
    Path("clients/acme").mkdir(parents=True)
    assert without_paths({"init_weights": ["../w.pt", "clients/acme", "local-dir:m"]}) == {
        "init_weights": [LOCAL] * 3
    }
    tree = {
        "a": ["/data/x", "C:\\data", "owner/name", "/"],
        "tokenizer_file": "/x/t.json",
        "classes": ["/m/01"],
        "eos_token": "/s",
    }
    assert without_paths(tree) == tree | {"a": [LOCAL, LOCAL, "owner/name", "/"], "tokenizer_file": LOCAL}


@pytest.fixture
def trackers(monkeypatch, tmp_path):
    own = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    own |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for name, value in (
        own | {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    ).items():
        monkeypatch.setenv(name, value)


def test_mlflow_and_wandb_get_one_run_through_a_resume(keys, trackers, capsys):
    import mlflow
    import wandb

    keys |= {"run.log_to": ["mlflow", "wandb"], "run.checkpoint_every": 3}
    with crash_at(4):
        stoker.train("classify", keys)
    run = stoker.train("classify", keys)
    wandb.teardown()
    assert "failed, and training" not in capsys.readouterr().err
    client = mlflow.MlflowClient()
    (logged,) = client.search_runs([client.get_experiment_by_name("stoker").experiment_id])
    assert [point.value for point in client.get_metric_history(logged.info.run_id, "train/loss")] == losses(
        run
    )
    assert logged.data.metrics["val/accuracy"] == records(run, "val")[-1]["accuracy"]
    assert (logged.info.status, logged.data.params["model.name"], logged.data.params["data.train"]) == (
        "FINISHED",
        "test_resnet",
        LOCAL,
    )
    files = list(Path("wandb").glob(f"offline-run-*-{run.summary['id']}/*.wandb"))
    content = b"".join(path.read_bytes() for path in files)
    assert all(repr(loss).encode() in content for loss in losses(run))
    assert b"photos/train" not in content


def test_a_tracker_that_is_down_stops_nothing(keys, trackers, monkeypatch, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        assert stoker.train("classify", keys, "run.log_to=mlflow").summary["status"] == "finished"
    assert "MLflow failed, and training goes on" in capsys.readouterr().err
