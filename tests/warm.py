"""Runs the command in a fork of a process that has already imported its libraries, which saves seconds."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from stoker.tasks.registry import TASKS

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    [
        *("stoker.cli", "stoker.commands.rank", "torch._dynamo"),
        *(f"stoker.tasks.{task}.task" for task in TASKS),
        *(f"transformers.models.{kind}.modeling_{kind}" for kind in ("llama", "whisper")),
    ]
)


def _main(arguments, environment, folder, outputs):
    from stoker import cli
    from stoker.commands import launching
    from stoker.engine import learner

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, name in enumerate(outputs, 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), number)
    if "FAULTS" in environment:
        runpy.run_path(str(Path(__file__).with_name("faults") / "sitecustomize.py"))["plant"](learner)
    # As in the real command, nothing but imports has happened, so its ranks are forked.
    launching.multiprocessing = SimpleNamespace(get_context=lambda _: multiprocessing.get_context("fork"))
    sys.argv = ["stoker", *arguments]
    cli.main()


def run_warm(arguments, env=None):
    with tempfile.NamedTemporaryFile("r") as output, tempfile.NamedTemporaryFile("r") as errors:
        given = arguments, dict(env or os.environ), Path.cwd(), (output.name, errors.name)
        process = SERVER.Process(target=_main, args=given)
        process.start()
        process.join(600)
        process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, output.read(), errors.read())
