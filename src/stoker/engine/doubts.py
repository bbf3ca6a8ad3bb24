"""Settings that are allowed, but unlikely to do what their user expects."""

from stoker.engine.plan import Layout, Plan
from stoker.engine.planner import Planner
from stoker.engine.schedule import warmup_steps
from stoker.spec import TrainSection


def doubts(train: TrainSection, plan: Plan, planner: Planner, layout: Layout) -> list[str]:
    hardware = planner.hardware
    found = list(hardware.device.warnings)
    if (warmup := warmup_steps(train, plan.steps)) > plan.steps:
        found.append(f"train.warmup is {warmup} steps of {plan.steps}: the rate never reaches train.lr.")
    if train.patience and not plan.validation_samples:
        found.append("train.patience has no effect without validation data.")
    if hardware.processes > plan.order.batch_size:
        found.append(
            f"A batch of {plan.order.batch_size} leaves some of the {hardware.processes} processes idle. "
            "Raise train.batch_size, or lower run.processes."
        )
    together = min(layout.micro_batch * hardware.processes, plan.order.batch_size)
    if together == 1 and planner.footprint.trains_batch_norm:
        found.append(
            "With one sample in a pass, batch norm keeps the statistics that it started with. "
            "Raise run.micro_batch and train.batch_size to 2 or more."
        )
    return found
