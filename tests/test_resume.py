import errno
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    STOKER,
    TINY_VIT,
    assert_same_run,
    before_step,
    cli,
    crash_at,
    last_state,
    records,
    words,
    write_images,
)

import stoker
from stoker.runs.folder import Run
from stoker.tasks.classify.task import Classify

RANDOM_EVERYWHERE = {
    "model.args": {"drop_rate": 0.2},
    "model.drop_path": 0.2,
    "train.randaugment": 9,
    "train.mixup": 0.5,
    "train.cutmix": 0.5,
    "train.average": 0.9,
    "train.start_size": 0.5,
    "train.warmup": 3,
    "train.steps": 9,
}


def stop_after(step):
    return before_step(lambda number, _: number == step and signal.raise_signal(signal.SIGTERM))


@pytest.mark.parametrize(
    ("step", "workers"), [(2, 0), (3, 2), (7, 1)], ids=["warm-up", "epoch-end", "later-epoch"]
)
def test_resume_is_bit_for_bit(keys, step, workers):
    whole = stoker.train("classify", keys, RANDOM_EVERYWHERE, "run.dir=whole")
    with stop_after(step), pytest.raises(stoker.Stopped, match=f"step {step} "):
        stoker.train("classify", keys, RANDOM_EVERYWHERE)
    assert Run("run").summary["status"] == "stopped"
    assert_same_run(whole, stoker.train("classify", keys, RANDOM_EVERYWHERE, {"run.workers": workers}))


@pytest.mark.parametrize(
    "settings",
    [
        {"train.optimizer": "sgd"},
        {"train.optimizer": "anyprecision", "run.precision": "bf16"},
        {"train.optimizer": "anyprecision", "train.weight_dtype": "fp32"},
        TINY_VIT | {"run.precision": "fp16"},
    ],
    ids=["sgd", "bf16-weights", "bf16-states", "loss-scale"],
)
def test_each_optimizers_state_survives(keys, settings):
    whole = stoker.train("classify", keys, settings, "run.dir=whole")
    with crash_at(6):
        stoker.train("classify", keys, settings, "run.checkpoint_every=2")
    resumed = stoker.train("classify", keys, settings)
    assert_same_run(whole, resumed)
    if settings.get("train.optimizer") == "anyprecision":
        assert last_state(resumed)["optimizer.fc.weight.exp_avg_sq"].dtype == torch.bfloat16


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "bit": lambda folder: flip_a_byte(folder / "rank-00000-00000.safetensors"),
    "missing": lambda folder: (folder / "rank-00000-00000.safetensors").unlink(),
    "added": lambda folder: (folder / "other.safetensors").write_bytes(b""),
    "empty": lambda folder: (folder / "checkpoint.json").write_text(""),
    "edited": lambda folder: (manifest := folder / "checkpoint.json").write_text(
        manifest.read_text().replace('"step": 4', '"step": 5')
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(keys, damage, capsys):
    whole = stoker.train("classify", keys, "run.dir=whole")
    with crash_at(6):
        stoker.train("classify", keys, "run.checkpoint_every=2")
    DAMAGE[damage](Path("run/checkpoints/step-00000004"))
    with Path("run/metrics.jsonl").open("a") as lines:
        lines.write('{"step": 6, "spl')
    assert_same_run(whole, stoker.train("classify", keys))
    told = capsys.readouterr().err
    assert "step-00000004 is damaged" in told
    assert "Resuming after step 2" in told


def test_a_crash_before_any_checkpoint_starts_over(keys):
    whole = stoker.train("classify", keys, "run.dir=whole")
    with crash_at(5):
        stoker.train("classify", keys)
    Path("run/model").rename("run/.model.old")  # as if killed between the two renames of a save
    assert stoker.eval("run")["step"] == 3
    assert_same_run(whole, stoker.train("classify", keys))


def test_a_moved_run_resumes_on_moved_data(keys, photos):
    whole = stoker.train("classify", keys, "run.dir=whole")
    with stop_after(4), pytest.raises(stoker.Stopped):
        stoker.train("classify", keys)
    shutil.move("run", "elsewhere")
    photos.rename("pictures")
    assert_same_run(whole, stoker.train("elsewhere", "data.train=pictures/train", "data.val=pictures/val"))


@pytest.mark.parametrize("holdout", [{}, {"data.val": None}], ids=["own-val", "holdout"])
def test_a_file_that_went_bad_does_not_cost_the_run(keys, photos, holdout):
    with stop_after(2), pytest.raises(stoker.Stopped):
        stoker.train("classify", keys, holdout)
    (photos / "train/red/1.png").write_bytes(b"gone")
    run = stoker.train("classify", keys, holdout)
    assert (run.summary["status"], run.summary["skipped_files"]) == (
        "finished",
        [str(photos / "train/red/1.png")],
    )
    assert stoker.eval(run)["samples"] == records(run, "val")[-1]["samples"]


def test_a_run_resumes_without_its_base_model(keys, trained):
    shutil.copytree(trained, "base")
    keys = keys | {"model.name": "base", "model.pretrained": True}
    whole = stoker.train("classify", keys, "run.dir=whole")
    with crash_at(5):
        stoker.train("classify", keys)
    with stop_after(4), pytest.raises(stoker.Stopped):
        stoker.train("run")  # no checkpoint yet: this starts from the base, not from the run's best
    shutil.rmtree("base")
    assert_same_run(whole, stoker.train("run"))
    assert Path("run/model/config.json").read_text() == Path("whole/model/config.json").read_text()


def test_an_edited_spec_is_refused_until_the_run_starts_afresh(keys):
    run = stoker.train("classify", keys)
    run.spec_file.write_text(run.spec_file.read_text().replace("clip: 1.0", "clip: 2.0"))
    for command in (["run"], ["classify", keys]):
        with pytest.raises(stoker.InputError, match=r"train.clip: 1.0 -> 2.0"):
            stoker.train(*command)
    assert stoker.train("run", fresh=True).read_spec({}).train.clip == 2


def test_starting_a_run_afresh_derives_its_defaults_anew(keys):
    direct = stoker.train("classify", keys, TINY_VIT, "run.dir=direct")
    stoker.train("classify", keys)
    assert_same_run(direct, stoker.train("run", TINY_VIT, fresh=True))
    assert stoker.train("classify", keys, TINY_VIT).summary["status"] == "finished"


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_finished_run_is_left_alone_and_fresh_moves_it_aside(keys):
    before = snapshot(stoker.train("classify", keys))
    stoker.train("classify", keys)
    stoker.train("run")
    with pytest.raises(stoker.InputError):
        stoker.train("classify", keys, "data.val=missing", fresh=True)
    assert snapshot("run.old-1") == {}
    assert snapshot(Path("run").absolute()) == before
    stoker.train("classify", keys, "train.steps=2", fresh=True)
    assert [Run(name).summary["steps"] for name in ("run", "run.old-1")] == [2, 6]


def test_other_settings_or_data_are_refused(keys, photos):
    stoker.train("classify", keys, "train.lr=0.002")
    with pytest.raises(stoker.InputError, match=r"train.lr: 0.002 -> 0.003"):
        stoker.train("classify", keys, "train.lr=0.003")
    with pytest.raises(stoker.InputError, match=r"train.lr: 0.002 -> not given"):
        stoker.train("classify", keys)
    with pytest.raises(stoker.InputError, match=r"train.mixup: 0.0 -> 1.0"):
        stoker.train("run", "train.mixup=1")
    write_images(photos / "train", per_class=8, seed=0)
    with pytest.raises(stoker.InputError, match="21 samples then, 24 now"):
        stoker.train("run")


def test_the_default_folder_follows_what_is_computed(keys):
    keys = keys | {"run.dir": None, "train.steps": 1}
    first = stoker.train("classify", keys)
    assert first.path.match("runs/classify-????????")
    assert stoker.train("classify", keys, "run.micro_batch=4", "train.eval_every=7").path == first.path
    assert stoker.train("classify", keys, "train.seed=3").path != first.path


def test_a_folder_of_other_things_is_never_used(keys):
    for fresh in (False, True):
        with pytest.raises(stoker.InputError, match="is not a run"):
            stoker.train("classify", keys, "run.dir=photos", fresh=fresh)


def test_a_run_cannot_make_stoker_write_outside_it(keys):
    with crash_at(2):
        stoker.train("classify", keys)
    Path("notes.txt").write_text("mine")
    Path("run/metrics.jsonl").unlink()
    Path("run/metrics.jsonl").symlink_to("../notes.txt")
    with pytest.raises(stoker.InputError, match="is a link"):
        stoker.train("run")
    assert Path("notes.txt").read_text() == "mine"


def test_a_newer_format_is_refused(trained):
    shutil.copytree(trained, "run")
    Path("run/summary.json").write_text(json.dumps(trained.summary | {"format": 2}))
    with pytest.raises(stoker.InputError, match="newer stoker"):
        stoker.eval("run")


def test_real_signals_and_kills_lose_nothing(keys):
    keys = keys | {"train.steps": 400, "train.eval_every": 50}
    whole = stoker.train("classify", keys, "run.dir=whole")
    command = ["train", "classify", *words(keys), "run.checkpoint_every=10", "run.workers=1"]
    log, reached = Path("run/metrics.jsonl"), 0
    for number, status in [(signal.SIGINT, 130), (signal.SIGKILL, -9), (signal.SIGTERM, 143)]:
        process = subprocess.Popen(
            [*STOKER, *command], stderr=subprocess.PIPE, text=True, start_new_session=True
        )
        while not log.exists() or log.read_text().count("\n") < reached + 30:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(stoker.InputError, match="in use"):
            stoker.train("classify", keys)
        process.send_signal(signal.SIGCONT)
        os.killpg(process.pid, number)  # the worker too, as a terminal or a scheduler does
        assert process.wait(60) == status
        reached = log.read_text().count("\n")
        if status > 0:
            assert f"Saved at step {records('run')[-1]['step']} " in process.stderr.read()
        process.stderr.close()
    cli(*command)
    assert_same_run(whole, "run")


def test_a_start_that_loses_the_race_leaves_the_other_run_alone(keys):
    prepare = Classify.prepare

    def overtaken(self):
        monkeypatch.undo()
        stoker.train("classify", keys, "train.steps=2")
        return prepare(self)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Classify, "prepare", overtaken)
        with pytest.raises(stoker.InputError, match="meanwhile"):
            stoker.train("classify", keys)
    assert Run("run").summary["steps"] == 2


@pytest.mark.parametrize("longer", [{"train.steps": 12}, {"train.steps": None, "train.epochs": 4}], ids=str)
def test_more_steps_continue_a_finished_run_on_the_longer_schedule(keys, photos, longer):
    keys = keys | {"data.test": photos / "val"}
    direct = stoker.train("classify", keys, longer, "run.dir=direct")
    first = records(stoker.train("classify", keys))
    run = stoker.train("classify", keys, longer)
    assert records(run)[:6] == first
    assert [line["lr"] for line in records(run)[6:]] == [line["lr"] for line in records(direct)[6:]]
    assert len(records(run, "test")) == 1
    target = {key: value for key, value in longer.items() if value}
    change = {"step": 6, "from": {"train.steps": 6}, "to": target, "steps_before": 6, "steps": 12}
    assert (run.summary["status"], run.summary["changes"]) == ("finished", [change])

    before = snapshot(run)
    stoker.train("run")
    stoker.train("classify", keys, longer)
    with pytest.raises(stoker.InputError, match="cannot be shortened"):
        stoker.train("classify", keys)
    assert snapshot(run) == before
    assert stoker.train("run", "train.epochs=5").summary["steps"] == 15


def test_a_default_decay_follows_the_longer_run(keys):
    direct = stoker.train("classify", keys, "train.schedule=step", "train.steps=18", "run.dir=direct")
    stoker.train("classify", keys, "train.schedule=step")
    run = stoker.train("run", "train.steps=18")
    assert [line["lr"] for line in records(run)[6:]] == [line["lr"] for line in records(direct)[6:]]
    assert stoker.train("run").summary["steps"] == 18


@pytest.mark.parametrize("step", [3, 6], ids=["midway", "last-step"])
def test_a_signal_does_not_wait_for_a_validation(keys, step):
    whole = stoker.train("classify", keys, "run.dir=whole")
    with stop_after(step), pytest.raises(stoker.Stopped, match=f"step {step} "):
        stoker.train("classify", keys)
    assert step not in [line["step"] for line in records("run", "val")]
    if step < 6:
        with crash_at(step + 1):
            stoker.train("classify", keys)
    folder = Path(f"run/checkpoints/step-{step:08d}")
    folder.rename(folder.with_name(f".{folder.name}.old"))  # as if killed while it was saved again
    assert_same_run(whole, stoker.train("classify", keys))
    assert Run("run").log_file.read_text().count(f"Resuming after step {step}") == 1 + (step < 6)


def test_a_checkpoint_that_cannot_be_read_just_now_is_not_given_up(keys, monkeypatch):
    def stale(_path):
        raise OSError(errno.ESTALE, "Stale file handle")

    with crash_at(5):
        stoker.train("classify", keys, "run.checkpoint_every=2")
    before = snapshot("run")
    monkeypatch.setattr("stoker.engine.checkpoints.checksum", stale)
    with pytest.raises(stoker.StokerError, match="Try again"):
        stoker.train("classify", keys)
    assert snapshot("run") == before


def test_a_lengthened_run_resumes_exactly(keys):
    stoker.train("classify", keys)
    shutil.copytree("run", "whole")
    whole = stoker.train("whole", "train.steps=12")
    with crash_at(10):
        stoker.train("run", "train.steps=12", "run.checkpoint_every=4")
    assert_same_run(whole, stoker.train("run"))
    assert Run("run").summary["changes"] == whole.summary["changes"]


def test_a_finished_run_without_checkpoints_is_not_trained_over(keys):
    shutil.rmtree(stoker.train("classify", keys).checkpoints_folder)
    before = snapshot("run")
    with pytest.raises(stoker.InputError, match="no checkpoint to go on from"):
        stoker.train("run", "train.steps=12")
    assert snapshot("run") == before
