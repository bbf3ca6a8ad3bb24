"""Settings that are allowed, but unlikely to do what their user expects."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from stoker.engine.plan import Plan
from stoker.engine.schedule import warmup_steps
from stoker.spec import TrainSection


def doubts(train: TrainSection, plan: Plan, model: nn.Module) -> list[str]:
    found = list(plan.device.warnings)
    if (warmup := warmup_steps(train, plan.steps)) > plan.steps:
        found.append(f"train.warmup is {warmup} steps of {plan.steps}: the rate never reaches train.lr.")
    if train.patience and not plan.validation_samples:
        found.append("train.patience has no effect without validation data.")
    norms = (module for module in model.modules() if isinstance(module, _BatchNorm))
    if plan.micro_batch == 1 and any(norm.affine and norm.weight.requires_grad for norm in norms):
        found.append(
            "With one sample in a pass, batch norm keeps the statistics that it started with. "
            "Raise run.micro_batch and train.batch_size to 2 or more."
        )
    return found
