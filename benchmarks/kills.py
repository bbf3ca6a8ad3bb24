"""Kills runs with SIGKILL at random moments, resumes them, and compares each with an unbroken run."""

import argparse
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from runs import STOKER, checkpoints, print_table, result, shapes, summary

# Batch norm, dropout, random augmentation and an average: all that a resume could get wrong.
RUN = [
    "model.name=test_resnet",
    "model.drop_path=0.1",
    "data.image_size=32",
    "train.batch_size=16",
    "train.steps=200",
    "train.eval_every=25",
    "train.mixup=0.5",
    "train.average=0.9",
    "run.checkpoint_every=5",
]
# By what is killed: the keys, and whether the victim is one rank.
SCENARIOS = {
    "the only process": ([], False),
    "launcher and 2 ranks, fsdp": (["run.processes=2", "run.strategy=fsdp"], False),
    "1 of 3 ranks, ddp, with run.restarts": (["run.processes=3", "run.restarts=1000"], True),
}
POLL_SECONDS = 0.002


def is_saving(run: Path, since: float) -> bool:
    with suppress(OSError):
        drafts = [*run.glob("checkpoints/.step-*"), *run.glob(".model.*")]
        return any(draft.stat().st_ctime > since for draft in drafts)
    return False


def await_moment(process: subprocess.Popen, run: Path, since: float, rng: random.Random) -> None:
    """A tenth of the kills come during start-up, half in a save, and the rest at any time in the steps."""
    kind, log = rng.random(), run / "train.log"

    def wait_for(condition) -> None:
        while process.poll() is None and not condition():
            time.sleep(POLL_SECONDS)

    if kind < 0.1:
        time.sleep(rng.uniform(0.3, 3))
        return
    wait_for(lambda: log.exists() and log.stat().st_mtime > since)
    time.sleep(rng.uniform(0, 0.8))
    if kind < 0.6:
        wait_for(lambda: is_saving(run, since))
        time.sleep(rng.uniform(0, 0.03))


def kill(process: subprocess.Popen, one_rank: bool, rng: random.Random) -> bool:
    if process.poll() is not None:
        return False
    if not one_rank:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return True
    with suppress(psutil.Error, IndexError):
        ranks = psutil.Process(process.pid).children()
        rng.choice([rank for rank in ranks if rank.status() != psutil.STATUS_ZOMBIE]).kill()
        while any(rank.is_running() for rank in ranks):
            time.sleep(POLL_SECONDS)
        return True
    return False


def torment(command: list[str], run: Path, one_rank: bool, kills: int, rng: random.Random) -> Counter:
    """Takes one run to its end, with up to this many kills."""
    tally, process, newest = Counter(), None, ""
    with tempfile.TemporaryFile("w+") as log:
        while process is None or process.returncode != 0:
            if process is None or process.returncode == -signal.SIGKILL:
                process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
            elif process.returncode:
                log.seek(0)
                raise SystemExit(f"A start failed:\n{log.read()[-3000:]}")
            if tally["kills"] == kills:
                process.wait()
                continue
            since = time.time()
            await_moment(process, run, since, rng)
            if kill(process, one_rank, rng):
                tally.update(kills=1, saving=is_saving(run, since))
                latest = max((path.name for path in checkpoints(run)), default="")
                tally["lost"] += latest < newest
                newest = latest
        log.seek(0)
        tally["lost"] += log.read().count("is damaged") + (summary(run)["status"] != "finished")
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, rows, failed = random.Random(args.seed), [], False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["STOKER_CACHE"] = f"{folder}/cache"
        data = shapes(folder)
        for number, (scenario, (keys, one_rank)) in enumerate(SCENARIOS.items()):
            command, reference = [*STOKER, "train", *data, *RUN, *keys], folder / f"{number}"
            subprocess.run([*command, f"run.dir={reference}"], check=True, capture_output=True)
            tally, wanted = Counter(), len(range(number, args.kills, len(SCENARIOS)))
            while tally["kills"] < wanted:
                run = folder / f"{number}-{tally['runs']}"
                tally.update(
                    torment([*command, f"run.dir={run}"], run, one_rank, wanted - tally["kills"], rng)
                )
                tally.update(runs=1, same=result(run) == result(reference))
            rows.append([scenario, *(tally[key] for key in ("kills", "saving", "runs", "lost", "same"))])
            failed = failed or tally["lost"] > 0 or tally["same"] < tally["runs"]
    print_table(["killed", "kills", "during a save", "runs", "checkpoints lost", "identical results"], rows)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
