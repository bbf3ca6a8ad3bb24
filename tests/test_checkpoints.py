import json
import resource
import shutil
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from helpers import STOKER, TINY_VIT, assert_same_run, before_step, crash_at, faults, last_state, train, words
from safetensors.torch import load_file, save_file

import stoker
from stoker.engine import shards
from stoker.runs.folder import Run
from stoker.tasks.classify.task import Classify


def saved_steps(run="run"):
    return [int(path.name[5:]) for path in sorted(Path(run, "checkpoints").iterdir())]


def test_training_goes_on_while_a_checkpoint_is_written(keys, monkeypatch):
    with crash_at(3):
        stoker.train("classify", keys, "run.dir=early", "run.checkpoint_every=2")
    moved_on, write = threading.Event(), shards.write

    def late(*arguments):
        assert moved_on.wait(30)
        return write(*arguments)

    monkeypatch.setattr(shards, "write", late)
    with crash_at(4), before_step(lambda step, _: step == 4 and moved_on.set()):
        stoker.train("classify", keys, "run.checkpoint_every=2")
    assert saved_steps() == [2]
    torch.testing.assert_close(last_state("run"), last_state("early"), rtol=0, atol=0)


def test_without_room_for_a_copy_training_waits_for_the_save(keys, monkeypatch, capsys):
    whole = stoker.train("classify", keys, "run.dir=whole")
    monkeypatch.setattr(shards, "host_buffers", None)
    seen = []
    with crash_at(5), before_step(lambda step, _: step == 3 and seen.extend(saved_steps())):
        stoker.train("classify", keys, "run.checkpoint_every=2", "run.memory_gb=0.9")
    assert seen == [2]
    assert "waits for each save" in capsys.readouterr().err
    assert_same_run(whole, stoker.train("classify", keys))


def test_auto_saves_by_the_clock(keys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("stoker.engine.checkpoints.time", SimpleNamespace(monotonic=lambda: clock[-1]))
    with crash_at(5), before_step(lambda step, _: clock.append(25.0 * step)):
        stoker.train("classify", keys)
    assert saved_steps() == [3]


def test_torchs_own_reader_opens_a_sharded_checkpoint(keys):
    train(keys, "run.processes=2", "run.strategy=fsdp")
    folder = next(Path("run/checkpoints").iterdir())
    assert {file.suffix for file in folder.iterdir()} == {".json", ".safetensors"}
    state = {name: torch.empty_like(tensor) for name, tensor in last_state("run").items()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    torch.testing.assert_close(state, last_state("run"), rtol=0, atol=0)
    best = Run("run").summary["best"]
    assert stoker.eval("run", checkpoint="last")["loss"] == pytest.approx(best["loss"], abs=1e-5)


@pytest.mark.parametrize("layout", [[], ["run.offload=optimizer"]], ids=["plain", "sharded"])
def test_a_checkpoint_of_one_plain_file_resumes(keys, layout):
    whole = stoker.train("classify", keys, layout, "run.dir=whole")
    with crash_at(4):
        stoker.train("classify", keys, layout, "run.checkpoint_every=3")
    folder, state = Path("run/checkpoints/step-00000003"), last_state("run")
    progress = json.loads((folder / "checkpoint.json").read_text())["progress"]
    del progress["base"], progress["checkpoint_seconds"]
    next(folder.glob("*.safetensors")).unlink()
    save_file(state, folder / "state.safetensors")
    files = {"state.safetensors": xxhash.xxh3_128_hexdigest((folder / "state.safetensors").read_bytes())}
    content = {"files": files, "progress": progress}
    checksum = xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
    (folder / "checkpoint.json").write_text(json.dumps({"format": 1, "checksum": checksum} | content))
    assert_same_run(whole, stoker.train("classify", keys, layout))
    assert "Resuming after step 3" in Run("run").log_file.read_text()


@pytest.mark.parametrize(("keep", "expected"), [(1, [6]), (None, [5, 6]), (4, [3, 4, 5, 6])])
def test_rotation_keeps_the_last_few_and_the_best_model(keys, keep, expected):
    run = stoker.train("classify", keys, {"run.keep_checkpoints": keep, "run.checkpoint_every": 1})
    assert saved_steps() == expected
    assert stoker.eval(run)["step"] == run.summary["best"]["step"]


def test_a_damaged_checkpoint_never_pushes_out_a_good_one(keys):
    with crash_at(5):
        stoker.train("classify", keys, "run.checkpoint_every=2")
    Path("run/checkpoints/step-00000004/checkpoint.json").unlink()
    with crash_at(6):
        stoker.train("classify", keys, "run.checkpoint_every=5")
    assert saved_steps() == [2, 5]


def test_one_ranks_damaged_shard_sends_all_to_the_checkpoint_before(keys):
    keys = keys | {"run.processes": 2, "run.strategy": "zero2", "run.checkpoint_every": 2}
    train(keys, "run.dir=whole")
    train(keys, env=faults({"step": 4, "do": "SIGTERM"}), status=143)
    file = Path("run/checkpoints/step-00000004/rank-00001-00000.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert f"step-00000004 is damaged and is not used: {file.name}" in train(keys).stderr
    assert_same_run("whole", "run")


def test_weights_that_are_not_finite_are_never_saved(keys, monkeypatch):
    models, tune = [], Classify.tune
    monkeypatch.setattr(
        Classify, "tune", lambda task, model, device: (models.append(model), tune(task, model, device))
    )
    spoil = before_step(lambda step, _: step == 4 and models[-1].bn1.running_var.fill_(float("inf")))
    with spoil, pytest.raises(stoker.StokerError, match="not finite after step 4"):
        stoker.train("classify", keys, "run.checkpoint_every=2")
    assert saved_steps() == [2]


@pytest.mark.parametrize("processes", [1, 2])
def test_a_write_that_is_refused_harms_nothing_saved(keys, processes):
    keys = keys | {"run.processes": processes, "run.checkpoint_every": 2, "train.eval_every": 6}
    train(keys, "run.dir=whole")
    train(keys, env=faults({"step": 2, "do": "SIGTERM"}), status=143)
    small = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))  # noqa: E731
    assert "is full" in train(keys, status=1, preexec_fn=small).stderr
    assert Run("run").summary["status"] == "failed"
    assert [path.name for path in Path("run/checkpoints").glob("step-*")] == ["step-00000002"]
    train(keys)
    assert_same_run("whole", "run")


@pytest.mark.parametrize("kilobytes", [16, 24, 800, 3000, 7000])
def test_a_disk_that_fills_up_at_any_write(keys, kilobytes):
    Path("disk").mkdir()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*private, "mount -t tmpfs small disk"]).returncode:
        pytest.skip("this machine does not let a process mount a small disk of its own")
    script = f'mount -t tmpfs -o size={kilobytes}k small disk; "$@"; code=$?; cp -a disk/run .; exit $code'
    command = [*STOKER, "train", "classify", *words(keys), "run.dir=disk/run", "run.checkpoint_every=2"]
    result = subprocess.run([*private, script, "sh", *command], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "is full: No space left on device" in result.stderr
    assert "Traceback" not in result.stderr
    assert_same_run(stoker.train("classify", keys, "run.dir=whole"), stoker.train("classify", keys))


@pytest.fixture
def on_a_base(keys):
    stoker.train("classify", keys, TINY_VIT, "run.dir=base", "train.steps=1")
    settings = {"model.name": "base", "model.pretrained": True, "model.freeze_backbone": True}
    return keys | settings | {"run.checkpoint_every": 2, "train.eval_every": 4, "train.average": 0.5}


@pytest.mark.parametrize("step", [3, 5], ids=["from-the-base", "from-the-best-model"])
@pytest.mark.parametrize("layout", [[], ["run.offload=optimizer"]], ids=["plain", "sharded"])
def test_frozen_weights_are_left_out_and_found_again(on_a_base, layout, step):
    whole = stoker.train("classify", on_a_base, layout, "run.dir=whole")
    assert {name.split(".")[1] for name in last_state(whole)} == {"head"}
    with crash_at(step):
        stoker.train("classify", on_a_base, layout)
    assert_same_run(whole, stoker.train("classify", on_a_base, layout))
    assert stoker.eval("run", checkpoint="last")["loss"] == pytest.approx(stoker.eval(whole)["loss"])


def test_changed_frozen_weights_are_refused(on_a_base):
    with crash_at(3):
        stoker.train("classify", on_a_base)
    weights = load_file("base/model/model.safetensors")
    weights["blocks.0.norm1.bias"][0] += 1e-6
    save_file(weights, "changed.safetensors")
    Path("changed.safetensors").replace("base/model/model.safetensors")
    with pytest.raises(stoker.InputError, match="not those that the run began with"):
        stoker.train("run")


def test_a_hub_models_revision_is_kept_and_loaded_again(keys, real_data, monkeypatch):
    import timm.models._builder as builder

    keys = keys | {"model.name": "resnet18", "model.pretrained": True, "run.checkpoint_every": 1}
    with crash_at(2):
        stoker.train("classify", keys)
    base = json.loads(Path("run/checkpoints/step-00000001/checkpoint.json").read_text())["progress"]["base"]
    assert len(base["revision"]) == 40
    asked, load = [], builder.load_state_dict_from_hf
    monkeypatch.setattr(
        builder,
        "load_state_dict_from_hf",
        lambda name, **options: asked.append(name) or load(name, **options),
    )
    assert stoker.train("run").summary["status"] == "finished"
    assert asked == [f"timm/resnet18.a1_in1k@{base['revision']}"]
