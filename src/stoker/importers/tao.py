"""NVIDIA TAO's UNet spec. There, zero or empty means the default."""

from typing import Any

from stoker.importers.conversion import REQUIRED, Conversion, local_path
from stoker.importers.reading import Config
from stoker.spec import rounded

MODEL, TRAINING, DATA = "model_config.", "training_config.", "dataset_config."
FLOAT32_DIGITS = 6
ENCODERS = {"resnet": {10: "resnet10t"} | {depth: f"resnet{depth}" for depth in (18, 34, 50, 101)}}
ENCODERS["vgg"] = {depth: f"vgg{depth}" for depth in (16, 19)}
COLOURS = {"min_max_-1_1": (0.5, 0.5), "min_max_0_1": (0.0, 1.0), "div_by_255": (0.0, 1.0)}


def convert(old: Conversion, _config: Config) -> None:
    old.task, old.tool = "segment", "TAO UNet"
    _sources(old)
    _classes(old)
    _model(old)
    _training(old)
    _augmentation(old)
    old.idle("TAO ignores them too", "evaluation_config data_class_config *.class_weight")
    old.idle("TAO ignores them too", f"{DATA}dataset {DATA}dataloader")
    old.idle("test images have no masks: give them to `stoker predict`", f"{DATA}test_*")
    old.idle("images are resized bilinearly, and never padded", f"{DATA}resize_method {DATA}resize_padding")


def _number(old: Conversion, key: str, default: float) -> float:
    return rounded(old.take(key, float) or default, FLOAT32_DIGITS)


def _sources(old: Conversion) -> None:
    for split in ("train", "val"):
        lists = old.items(f"{DATA}{split}_data_sources.data_source")
        for key, in_list, in_folder in ((split, "image", "images"), (f"{split}_masks", "masks", "masks")):
            needed = REQUIRED if split == "train" or (key != split and "data.val" in old.keys) else None
            paths = [local_path(old.take(f"{own}{in_list}_path", str, REQUIRED)) for own in lists]
            old.put(
                f"data.{key}", paths or local_path(old.take(f"{DATA}{split}_{in_folder}_path", str, needed))
            )
        old.idle("the lists take their place", f"{DATA}{split}_*_path")
    old.put("data.skip_bad", old.take(f"{DATA}filter_data", bool) or None)
    old.note("TAO never validates while it trains. stoker does, and keeps the best model.")
    old.note(
        "Images and masks are paired by name, and unreadable ones are reported. TAO goes by listing order."
    )


def _classes(old: Conversion) -> None:
    is_grey = old.choose(f"{DATA}input_image_type", {"color": False, "grayscale": True}, "color")
    old.put("data.binary", is_grey or None)
    mean, std = old.choose(f"{DATA}preprocess", COLOURS, "min_max_-1_1")
    old.put("data.mean", [0.5 if is_grey else mean] * 3)
    old.put("data.std", [0.5 if is_grey else std] * 3)
    if is_grey:
        old.idle("grey images have black and white masks", f"{DATA}data_class_config")
        return
    targets = old.items(f"{DATA}data_class_config.target_classes")
    ids = {old.take(f"{own}name", str, REQUIRED): old.take(f"{own}label_id", int, 0) for own in targets}
    merged: dict[str, list[int]] = {}
    for own in targets:
        name = old.take(f"{own}name")
        if (target := old.take(f"{own}mapping_class", str, name)) not in ids:
            old.refuse(f"{own}mapping_class", f"no class has the name {target}", "Name one of them")
        merged.setdefault(target, []).append(ids[name])
    old.put("data.classes", dict(sorted(merged.items(), key=lambda item: ids.get(item[0], 0))) or None)
    old.note("A mask value that no class has is a fault. TAO counts it as the first class, 255 too.")


def _model(old: Conversion) -> None:
    old.put(
        "data.image_size",
        [old.take(f"{MODEL}model_input_{side}", int, REQUIRED) for side in ("height", "width")],
    )
    old.idle("grey images become RGB", f"{MODEL}model_input_channels")
    arch, depth = old.take(f"{MODEL}arch", str, REQUIRED).lower(), old.take(f"{MODEL}num_layers", int) or 18
    has_norms = old.take(f"{MODEL}use_batch_norm", bool, False)
    name = arch if arch == "efficientnet_b0" else ENCODERS.get(arch, {}).get(depth)
    if name is None:
        old.refuse(
            f"{MODEL}arch", f"stoker has no {arch} of {depth} layers", "Choose vgg, resnet or efficientnet_b0"
        )
    elif name == "vgg16" and not has_norms:
        old.put("model.name", "tao_unet_vgg16")
        old.note("This is TAO's own network, from random weights. model.name=resnet18 starts pretrained.")
        old.idle("nothing is pretrained", f"{MODEL}freeze_blocks")
    else:
        old.put("model.name", f"{name}_bn" if arch == "vgg" and has_norms else name)
        old.note("The network is timm's pretrained encoder under a standard U-Net decoder, not TAO's own.")
        blocks = old.take(f"{MODEL}freeze_blocks", list[float] | float, [])
        listed = blocks if isinstance(blocks, list) else [blocks]
        # TAO's ResNet counts its stem as 0.
        old.put("model.freeze_blocks", [int(block) + (arch == "resnet") for block in listed] or None)
    old.only(f"{MODEL}enable_qat", bool, False)
    old.idle(".tlt files cannot be read: train, then `stoker prune`", f"{MODEL}load_graph {MODEL}remove_head")
    old.idle("two classes under a softmax say as much as one sigmoid", f"{MODEL}activation")
    own = "training_precision initializer all_projections freeze_bn"
    old.idle("the network and the device settle them", " ".join(MODEL + key for key in own.split()))
    unused = (
        "pretrained_model_file pruned_model_path byom_model dropout_rate use_pooling freeze_pretrained_layers"
    )
    old.idle(
        "TAO ignores them too",
        " ".join(MODEL + key for key in [*unused.split(), "allow_loaded_model_modification"]),
    )


def _training(old: Conversion) -> None:
    old.put("train.seed", old.take("random_seed", int, 0))
    old.put("train.epochs", old.take(f"{TRAINING}epochs", int, REQUIRED))
    old.put("train.batch_size", old.batch(old.take(f"{TRAINING}batch_size", int) or 1))
    old.put("train.lr", _number(old, f"{TRAINING}learning_rate", 1e-4))
    losses = {"cross_entropy": "ce", "dice": "dice", "cross_dice_sum": "ce_dice"}
    old.put("train.loss", loss := old.choose(f"{TRAINING}loss", losses, "cross_entropy"))
    if loss != "ce":
        old.note(
            "Dice is taken over each image's regions. TAO takes it within each pixel, which sees no overlap."
        )
    penalty = old.choose(f"{TRAINING}regularizer.type", {"no_reg": None, "l1": "l1", "l2": "l2"}, "no_reg")
    weight = _number(old, f"{TRAINING}regularizer.weight", 0)
    old.put(f"train.{penalty}", penalty and weight)
    fixed: dict[str, Any] = {
        "optimizer": "adam",
        "betas": [0.9, 0.999],
        "weight_decay": 0.0,
        "clip": 0.0,
        "warmup": 0,
    }
    for key, value in (fixed | {"schedule": "constant"}).items():
        old.put(f"train.{key}", value)
    for kind, schedule, key, own in (
        ("cosine", "cosine", "lr_floor", "alpha"),
        ("exponential", "step", "decay_rate", "decay_rate"),
    ):
        if old.has(block := f"{TRAINING}lr_scheduler.{kind}_decay"):
            old.put("train.schedule", schedule)
            old.put(f"train.{key}", _number(old, f"{block}.{own}", 0))
            old.put("train.decay_steps", old.take(f"{block}.decay_steps", int, REQUIRED))
    for reason, keys in {
        "TAO ignores them too": """
            optimizer weight_decay num_epochs max_steps augment use_trt crossvalidation_idx""",
        "it only leaves steps out of TAO's timing": "warmup_steps",
        "checkpoints go by time, and every step is logged": """
            checkpoint_interval log_summary_steps visualizer weights_monitor""",
        "speed is tuned for the device": "use_amp use_xla data_options buffer_size",
    }.items():
        old.idle(reason, " ".join(TRAINING + key for key in keys.split()))


def _augmentation(old: Conversion) -> None:
    is_on, block = old.take(f"{DATA}augment", bool, False), f"{DATA}augmentation_config."
    if not is_on:
        old.idle("augment is off", block[:-1])
    for key, own in (("flip", "hflip"), ("flip_vertical", "vflip")):
        odds = old.take(f"{block}spatial_augmentation.{own}_probability", float, 0.5) if is_on else 0
        old.put(f"train.{key}", odds > 0)
        if is_on and odds != 0.5:
            old.note(
                "A flip mirrors half of the images or, at a probability of 0, none. TAO reads that 0 as 0.5."
            )
    old.put("train.zoom", [1.0, 1.0])
    old.idle(
        "TAO's crop takes nothing away: see train.zoom", f"{block}spatial_augmentation.crop_and_resize_*"
    )
    old.put("train.brightness", _number(old, f"{block}brightness_augmentation.delta", 0.2) if is_on else 0.0)
