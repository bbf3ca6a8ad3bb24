"""SMOKE in a plain fp32 loop, as its reference run trained. Its batches are ready in memory."""

import json
import sys
import time

import numpy as np
import torch

from stoker.nn.pixels import normalize
from stoker.spec_loader import load_spec
from stoker.tasks.detect3d.smoke import Smoke
from stoker.tasks.detect3d.task import Detect3d
from stoker.tasks.protocol import Step

UNTIMED_STEPS, BATCHES = 2, 4


def main() -> None:
    spec, switches = load_spec(json.loads(sys.argv[1]), {}), json.loads(sys.argv[2])
    task, place = Detect3d(spec), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    samples, model, coder = task.prepare().splits["train"], task.build_model(False).to(place), Smoke(spec)
    optimizer, batches, times = torch.optim.Adam(model.parameters(), spec.train.lr), [], []
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, switches["tf32"]
    for number in range(BATCHES):
        units = samples.units(np.arange(spec.train.batch_size) + number, None)
        batch = samples.batch(units, Step(number + 1, BATCHES))
        tensors = batch.on(place)
        batches.append((normalize(tensors["images"], spec.data).contiguous(), tensors, batch.counts))
    for number in range(UNTIMED_STEPS + switches["steps"]):
        images, tensors, counts = batches[number % BATCHES]
        heat, values = model(images).split([len(spec.data.classes), coder.channels], 1)
        values = values[tensors["owners"], :, tensors["cells"][:, 1], tensors["cells"][:, 0]]
        loss = sum(term / (counts[name] or 1) for name, term in coder.losses(heat, values, tensors).items())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        times.append(time.perf_counter())
    figures = {"step_seconds": (times[-1] - times[UNTIMED_STEPS - 1]) / switches["steps"]}
    print(
        json.dumps(
            figures | ({"gpu_bytes": torch.cuda.max_memory_allocated()} if place.type == "cuda" else {})
        )
    )


if __name__ == "__main__":
    main()
