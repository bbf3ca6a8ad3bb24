"""What the commands learn before they start: the data's faults, an earlier run, the hardware."""

from stoker import wording
from stoker.engine.estimate import Hardware
from stoker.engine.team import Team
from stoker.errors import Fault, InputError, list_faults
from stoker.files import whole_folder
from stoker.hardware import Device, host_memory
from stoker.runs.folder import Run
from stoker.spec import Spec
from stoker.tasks.protocol import Data, Earlier


def earlier(run: Run) -> Earlier:
    return Earlier(whole_folder(run.model_folder), run.origin.digests)


def empty_splits(data: Data, spec: Spec) -> list[Fault]:
    return [
        Fault(
            str((getattr(spec.data, name) or spec.data.train)[0]),
            "no sample can be used",
            f"Check data.{name}",
        )
        for name, split in data.splits.items()
        if len(split) == 0
    ]


def require_clean(data: Data, spec: Spec) -> None:
    count = wording.counted(len(data.faults), "sample")
    if empty := empty_splits(data, spec):
        raise InputError(f"{empty[0]}\n{list_faults(data.faults)}".rstrip())
    if data.faults and not spec.data.skip_bad:
        raise InputError(
            f"{count} cannot be used:\n{list_faults(data.faults)}\n"
            "Set data.skip_bad=true to go on without them."
        )
    if data.faults:
        data.warnings.append(f"Leaving out {count}:\n{list_faults(data.faults)}")


def own_hardware(spec: Spec, device: Device, team: Team) -> Hardware:
    host = host_memory() / team.local_size
    memory = device.usable_memory() if device.place.type == "cuda" else host
    if (given := spec.run.memory_gb) != "auto":
        # A host may have swap space, so there the user's figure counts even if it is the larger.
        memory = min(memory, given * 1e9) if device.place.type == "cuda" else given * 1e9
    return Hardware(device, team.size, memory, host)
