"""Makes the processes of a real command meet faults, which the FAULTS variable lists as JSON.

A fault names what to `do`, and may name a `rank`, a `step` or the first of them (`from`), and a
`pass_above` some size. With `once` it does not come again after a restart.
"""

import json
import os
import signal
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path


def stuck_in_the_task():
    time.sleep(3600)


def strike(action, passes):
    import torch

    if action == "raise":
        raise ZeroDivisionError("planted")
    if action == "oom":
        raise torch.OutOfMemoryError("CUDA out of memory")
    if action == "hang":
        stuck_in_the_task()
    elif action == "nan":
        tensors = passes[0].tensors
        name = max(tensors, key=lambda name: tensors[name].numel())
        tensors[name] = tensors[name] * float("nan")
    elif action.startswith("sleep"):
        time.sleep(float(action.split()[1]))
    else:
        os.kill(os.getpid(), signal.Signals[action])


def plant(module):
    step = module.Learner.step

    def faulty(self, position, passes):
        for number, fault in enumerate(json.loads(os.environ["FAULTS"])):
            marker, rank = Path(f"struck-{number}"), self.network.team.rank
            if (
                fault.get("rank", rank) == rank
                and fault.get("step", position.number) == position.number >= fault.get("from", 0)
                and passes[0].samples > fault.get("pass_above", -1)
                and not (fault.get("once") and marker.exists())
            ):
                marker.write_text(str(time.time()))
                strike(fault["do"], passes)
        return step(self, position, passes)

    module.Learner.step = faulty


class AfterImport:
    """Importing torch from here would change how the command starts its processes."""

    def find_spec(self, name, path, target=None):
        if name != "stoker.engine.learner":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), plant(module))
        return spec


sys.meta_path.insert(0, AfterImport())
