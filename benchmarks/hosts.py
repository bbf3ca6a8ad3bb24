"""Trains under torchrun on two hosts, cuts one off and kills it, and starts it again.

The hosts are network namespaces joined by a veth pair, so this needs Linux, root and iproute2.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from runs import checkpoints, print_table, result, shapes

HOSTS = [f"stoker-{os.getpid()}-{side}" for side in "ab"]
ADDRESSES = ["10.213.0.1", "10.213.0.2"]
RUN = [
    "model.name=resnet10t",
    "data.image_size=32",
    "train.batch_size=16",
    "train.steps=60",
    "train.eval_every=20",
    "run.strategy=fsdp",
    "run.checkpoint_every=10",
]


def ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def processes(host: int) -> list[int]:
    return [int(pid) for pid in ip("netns", "pids", HOSTS[host]).split()]


def power_off(host: int) -> None:
    """The link goes first, so the other host never hears that the connections have closed."""
    ip("-n", HOSTS[host], "link", "set", "wire", "down")
    for pid in processes(host):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@contextmanager
def network() -> Iterator[None]:
    try:
        for host in HOSTS:
            ip("netns", "add", host)
        ip("link", "add", "wire", "netns", HOSTS[0], "type", "veth", "peer", "wire", "netns", HOSTS[1])
        for host, address in zip(HOSTS, ADDRESSES, strict=True):
            ip("-n", host, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", host, "link", "set", link, "up")
        yield
    finally:
        for number, host in enumerate(HOSTS):
            with suppress(subprocess.CalledProcessError):
                power_off(number)
            subprocess.run(["ip", "netns", "delete", host])


def start(host: int, keys: list[str], log: Path) -> subprocess.Popen:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += [f"--node-rank={host}", f"--master-addr={ADDRESSES[0]}", "--master-port=29400"]
    with log.open("a") as output:
        return subprocess.Popen(
            ["ip", "netns", "exec", HOSTS[host], *torchrun, "-m", "stoker", "train", *keys],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "wire", "STOKER_CACHE": f"{log.parent}/cache-{host}"},
            stdout=output,
            stderr=output,
        )


def seconds_until(condition: Callable[[], object], log: Path) -> float:
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > 240:
            raise SystemExit(f"Nothing happens:\n{log.read_text()[-6000:]}")
        time.sleep(0.05)
    return time.monotonic() - began


def finish(agents: list[subprocess.Popen], log: Path) -> None:
    seconds_until(lambda: all(agent.poll() is not None for agent in agents), log)
    if any(agent.returncode for agent in agents):
        raise SystemExit(f"torchrun failed:\n{log.read_text()[-6000:]}")


def survive(victim: int, keys: list[str], run: Path, log: Path) -> float:
    """Returns the seconds that the other host's ranks took to end."""
    keys = [*keys, f"run.dir={run}"]
    agents = [start(host, keys, log) for host in (0, 1)]
    seconds_until(lambda: len(checkpoints(run)) == 2, log)
    ranks = psutil.Process(agents[1 - victim].pid).children()
    power_off(victim)
    noticed = seconds_until(lambda: not any(rank.is_running() for rank in ranks), log)
    seconds_until(lambda: all(agent.poll() is not None for agent in agents), log)
    ip("-n", HOSTS[victim], "link", "set", "wire", "up")
    finish([start(host, keys, log) for host in (0, 1)], log)
    return noticed


def main() -> None:
    with tempfile.TemporaryDirectory() as name, network():
        folder = Path(name)
        data, log, whole = shapes(folder), folder / "log", folder / "whole"
        finish([start(host, [*data, *RUN, f"run.dir={whole}"], log) for host in (0, 1)], log)

        rows = []
        for victim in (1, 0):
            run, log = folder / f"run-{victim}", folder / f"log-{victim}"
            noticed = survive(victim, [*data, *RUN], run, log)
            told = [line for line in log.read_text().splitlines() if line.startswith(("Rank", "Resuming"))]
            rows.append([victim, f"{noticed:.1f}", " ".join(told), result(run) == result(whole)])
    print_table(["host killed", "seconds until the other's ranks ended", "told", "identical result"], rows)
    raise SystemExit(not all(row[-1] for row in rows))


if __name__ == "__main__":
    main()
