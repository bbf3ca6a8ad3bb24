"""Several processes that meet signals, deaths, hangs and shortages."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from helpers import (
    STOKER,
    TINY_VIT,
    assert_same_run,
    faults,
    free_port,
    last_state,
    losses,
    records,
    survivors,
    train,
    wait_until,
    words,
    write_images,
)

import stoker
from stoker.runs.folder import Run

SLOW = {"do": "sleep 0.2"}


@pytest.fixture
def keys(keys):
    yield keys | {"run.processes": 2, "run.checkpoint_every": 2}
    wait_until(lambda: not survivors(Path.cwd()), seconds=5)


def started(command, environment):
    process = subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    wait_until(lambda: Path("struck-0").exists() or process.poll() is not None)
    return process


def command_for(keys, *more):
    return [*STOKER, "train", "classify", *words(keys), *more]


def torchrun(keys, *options):
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *meeting, *options]
    return [*launcher, "-m", "stoker", "train", "classify", *words(keys)]


@pytest.mark.parametrize(
    ("number", "send"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill), (signal.SIGUSR1, os.killpg)]
)
def test_a_signal_saves_and_stops_all_ranks(keys, number, send):
    process = started(command_for(keys, "train.steps=99", "run.workers=1"), faults(SLOW))
    send(process.pid, number)
    told = process.communicate(timeout=30)[1]
    step = records("run")[-1]["step"]
    assert process.returncode == 128 + number
    assert told.count(f"Saved at step {step} on {number.name}") == 1
    assert Run("run").summary["status"] == "stopped"
    assert Path(f"run/checkpoints/step-{step:08d}").is_dir()


def test_ranks_that_hear_a_signal_at_different_steps_stop_at_the_first(keys):
    late = faults({"rank": 1, "step": 3, "do": "SIGTERM"}, {"rank": 0, "step": 5, "do": "SIGTERM"})
    assert "Saved at step 3 " in train(keys, env=late, status=143).stderr


@pytest.mark.parametrize("processes", [1, 2])
def test_a_second_ctrl_c_stops_at_once(keys, processes):
    process = started(command_for(keys, f"run.processes={processes}"), faults({"step": 4, "do": "hang"}))
    os.killpg(process.pid, signal.SIGINT)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.5)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=10)[1]
    assert (process.returncode, Run("run").summary["status"]) == (130, "stopped")


@pytest.mark.parametrize(
    ("rank", "action", "cause"),
    [
        (2, "SIGKILL", "Rank 2 was killed by SIGKILL"),
        (0, "SIGSEGV", "Rank 0 was killed by SIGSEGV"),
        (1, "raise", "failed with ZeroDivisionError: planted"),
    ],
)
def test_when_one_rank_fails_all_end_with_its_cause(keys, rank, action, cause):
    settings = "run.processes=3", "run.strategy=fsdp", "run.workers=1"
    fault = faults({"rank": rank, "step": 3, "do": action})
    told = train(keys, *settings, env=fault, status=1, crashes=action == "raise").stderr
    assert told.count(cause) == 1
    assert "Connection" not in told
    assert Run("run").summary["status"] == "failed"
    assert cause in Run("run").summary["error"]


def test_ranks_do_not_outlive_a_killed_launcher(keys):
    process = started(command_for(keys, "run.workers=1"), faults({"step": 2, "do": "hang"}))
    assert len(psutil.Process(process.pid).children(recursive=True)) == 4
    process.kill()
    process.communicate(timeout=10)


def test_a_hung_rank_times_out_with_every_ranks_stack(keys):
    fault = faults({"rank": 1, "step": 3, "do": "hang"})
    told = train(keys, "run.processes=3", "run.timeout=3", env=fault, status=1).stderr
    _, *stacks = told.partition("no progress in 3 s")[2].split("\nRank ")
    assert [(stack[0], "stuck_in_the_task" in stack) for stack in stacks] == [
        ("0", False),
        ("1", True),
        ("2", False),
    ]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_frozen_rank_is_named(keys, rank):
    told = train(
        keys, "run.timeout=3", env=faults({"rank": rank, "step": 3, "do": "SIGSTOP"}), status=1
    ).stderr
    assert next(line for line in told.splitlines() if "is frozen" in line).startswith(f"Rank {rank} ")


def test_restarts_go_on_from_the_last_checkpoint_until_they_run_out(keys):
    train(keys, "run.dir=whole")
    train(keys, "train.steps=1")
    planned = [{"rank": 1, "step": 4, "do": "SIGKILL"}, {"rank": 0, "step": 6, "do": "raise"}]
    twice = faults(*(fault | {"once": True} for fault in planned))
    told = train(keys, "run.restarts=2", "--fresh", env=twice, crashes=True).stderr
    assert "Restart 2 of 2" in told
    assert [path.name for path in Path().glob("run.old*")] == ["run.old-1"]
    assert_same_run("whole", "run")
    told = train(
        keys, "run.restarts=1", "run.processes=1", "--fresh", env=faults(planned[0] | {"rank": 0}), status=1
    )
    assert told.stderr.count("was killed") == 2


def test_a_fault_in_the_input_is_told_once_and_not_retried(keys, photos):
    (photos / "train/red/0.png").write_text("no picture")
    told = train(keys, "run.restarts=3", status=2).stderr
    assert told.count("red/0.png") == 1
    assert not Path("run").exists()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_one_ranks_nan_skips_the_step_on_all(keys, strategy):
    train(keys, f"run.strategy={strategy}", env=faults({"rank": 1, "step": 3, "do": "nan"}))
    assert [line["step"] for line in records("run") if line.get("skipped")] == [3]
    state = last_state("run")
    assert all(tensor.isfinite().all() for tensor in state.values())
    assert state["model.bn1.num_batches_tracked"] == state["optimizer.fc.weight.step"] == 5


def test_a_nan_that_persists_stops_with_the_step_and_its_samples(keys):
    told = train(keys, "train.steps=40", env=faults({"rank": 1, "from": 2, "do": "nan"}), status=1).stderr
    assert "steps 2 to 21" in told
    assert told.count("photos/train/") == 8


def test_running_out_of_memory_relaunches_with_a_smaller_plan(keys):
    keys = keys | TINY_VIT
    stoker.train("classify", keys, "run.processes=1", "run.dir=whole")
    told = train(keys, env=faults({"rank": 1, "from": 4, "pass_above": 2, "do": "oom"})).stderr
    assert "Out of memory in step 4" in told
    assert Run("run").summary["layout"]["micro_batch"] <= 2
    assert losses("run") == pytest.approx(losses("whole"), abs=1e-5)


def test_batch_norm_sees_the_whole_batch_on_any_number_of_processes(keys):
    """Batches of 2 leave one of the three processes with a filler, which must not count."""
    keys = keys | {"train.optimizer": "sgd", "train.lr": 1e-3}
    for batch in (2, 7):
        one = stoker.train(
            "classify", keys, {"run.processes": 1, "train.batch_size": batch, "run.dir": f"one{batch}"}
        )
        train(
            keys, "run.processes=3", "run.recompute=2", f"train.batch_size={batch}", f"run.dir=three{batch}"
        )
        assert losses(f"three{batch}") == pytest.approx(losses(one), abs=2e-3)
        torch.testing.assert_close(last_state(f"three{batch}"), last_state(one), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_one_validation_sample_and_an_unreadable_one_on_two_ranks(keys, photos, strategy):
    write_images(photos / "few", per_class=1, seed=3)
    for name in ("red", "green"):
        (photos / "few" / name / "0.png").unlink()
        (photos / "few" / name).rmdir()
    keys = keys | TINY_VIT | {"data.val": photos / "few", "train.batch_size": 2, "train.steps": 14}
    stop = faults({"step": 1, "do": "SIGTERM"})
    layouts = {"one": ["run.processes=1"], "run": [f"run.strategy={strategy}"]}
    for name, layout in layouts.items():
        train(keys, *layout, f"run.dir={name}", env=stop, status=143)
    (photos / "train/red/1.png").write_bytes(b"gone")
    for name, layout in layouts.items():
        train(keys, *layout, f"run.dir={name}")
    assert Run("run").summary["skipped_files"] == [str(photos / "train/red/1.png")]
    assert losses("run") == pytest.approx(losses("one"), abs=1e-5)
    assert records("run", "val") == [pytest.approx(line, abs=1e-5) for line in records("one", "val")]


@pytest.mark.parametrize(
    "settings",
    [
        {"train.optimizer": "anyprecision", "run.precision": "bf16"},
        {"run.precision": "fp16"},
    ],
    ids=["bf16-weights", "loss-scale"],
)
def test_sharding_in_mixed_precision(keys, settings):
    keys = keys | TINY_VIT | settings
    one = stoker.train("classify", keys, "run.processes=1", "run.dir=one")
    train(keys, "run.strategy=fsdp", env=faults({"step": 3, "do": "SIGTERM"}), status=143)
    train(keys, "run.strategy=zero2")
    assert losses("run") == pytest.approx(losses(one), abs=0.03)


def test_a_script_without_a_main_guard_launches_processes(keys):
    script = f"import torch, stoker\nprint('once')\nstoker.train('classify', {words(keys)!r})"
    Path("script.py").write_text(script)
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "once\n")
    assert Run("run").summary["hardware"]["processes"] == 2


def test_torchrun_gives_the_same_run_through_a_signal_and_a_death(keys):
    threads = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    train(keys, "run.dir=whole", env=os.environ | threads)
    command = torchrun(keys, "--max-restarts=1", "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1")
    process = started(command, faults({"step": 2, "do": "sleep 1"}, **threads))
    process.send_signal(signal.SIGUSR1)
    assert "Saved at step 2 on SIGUSR1" in process.communicate(timeout=60)[1]

    fault = faults({"do": "sleep 0"}, {"rank": 1, "step": 6, "do": "SIGKILL", "once": True}, **threads)
    result = subprocess.run(command, env=fault, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "Rank 1 on" in result.stderr
    assert result.stdout.count("accuracy") == 1
    assert_same_run("whole", "run")


def test_ranks_that_were_given_other_settings_are_refused(keys):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [
        subprocess.Popen(
            command_for(keys, f"train.seed={rank}"),
            env=os.environ | shared | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in (0, 1)
    ]
    for rank in ranks:
        assert "differ in train.seed" in rank.communicate(timeout=60)[1]
        assert rank.returncode == 2


SRUN = """#!/bin/bash
shift
for node in 0 1; do SLURM_NODEID=$node "$@" & pids+=($!); done
for pid in "${pids[@]}"; do wait $pid || status=1; done
exit ${status:-0}
"""
SCONTROL = """#!/bin/bash
if [ "$1" = show ]; then echo 127.0.0.1; else touch requeued; fi
"""


def test_the_manuals_slurm_script_saves_requeues_and_finishes(keys):
    manual = (Path(__file__).parents[1] / "docs/scaling.md").read_text()
    for name, text in {
        "train.sh": manual.split("```bash\n")[1].split("```")[0],
        "srun": SRUN,
        "scontrol": SCONTROL,
    }.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    job = {"SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "1", "SLURM_JOB_ID": "1", "PORT": str(free_port())}
    job |= {
        "PATH": f"{Path.cwd()}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = ["./train.sh", "classify", *words(keys)]
    script = started(command, faults({"step": 2, "do": "sleep 1"}, **job))
    for agent in psutil.Process(script.pid).children()[0].children():
        agent.send_signal(signal.SIGUSR1)
    assert "Saved at step 2 on SIGUSR1" in script.communicate(timeout=60)[1]
    Path("requeued").unlink()
    subprocess.run(command, env=os.environ | job, check=True, capture_output=True, timeout=120)
    assert (Run("run").summary["status"], Run("run").summary["hardware"]["processes"]) == ("finished", 2)
    assert not Path("requeued").exists()
