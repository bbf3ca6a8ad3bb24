"""Paddle3D's YAML for SMOKE."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.errors import DataError
from stoker.importers.conversion import REQUIRED, Conversion, local_path
from stoker.importers.reading import Config, read_config

MOST_BASES = 16
CLASSES = ["Car", "Cyclist", "Pedestrian"]


def with_bases(config: Config, depth: int = 0) -> Config:
    tree = dict(config.tree)
    if (name := tree.pop("_base_", None)) is None:
        return replace(config, tree=_merged({}, tree))
    if depth == MOST_BASES or not (path := config.path.parent / str(name)).is_file():
        cause = (
            "its _base_ files go round in a circle"
            if depth == MOST_BASES
            else f"its _base_ {name} does not exist"
        )
        raise DataError(config.path, cause, "Keep the config in its folder", config.line_of("_base_"))
    base = with_bases(read_config(path), depth + 1)
    return replace(config, tree=_merged(base.tree, tree), notes=[f"With its _base_, {name}.", *base.notes])


def _merged(base: Any, own: Any) -> Any:
    if not isinstance(own, dict):
        return own
    inherits = isinstance(base, dict) and str(own.get("_inherited_")).lower() != "false"
    base = base if inherits else {}
    return base | {key: _merged(base.get(key), value) for key, value in own.items() if key != "_inherited_"}


def convert(old: Conversion, config: Config) -> None:
    old.task, old.tool = "detect3d", "Paddle3D"
    if (kind := old.take("model.type", str, REQUIRED)) != "SMOKE":
        raise DataError(config.path, f"its model.type is {kind}", "Import a config of SMOKE")
    _model(old)
    _data(old)
    _transforms(old)
    _training(old)
    old.note("Paddle3D validates only with --do_eval, and keeps no best model. stoker does both.")
    old.note("Scores follow KITTI's devkit. Paddle3D's leave out DontCare regions, and all boxes below 0.25.")
    old.note("The 3D loss is divided by the image, so it weighs the same on any number of GPUs.")


def _model(old: Conversion) -> None:
    backbones = {"dla34": "smoke_dla34", "$paddleseg.hrnet_w18": "hrnet_w18", "hrnet_w18": "hrnet_w18"}
    old.put("model.name", name := old.choose("model.backbone.type", backbones, "dla34"))
    if name != "smoke_dla34":
        old.note("SMOKE's own heads are built on DLA-34 only. This backbone gets stoker's default recipe.")
    old.put("model.pretrained", bool(old.take("model.backbone.pretrained")))
    old.note(".pdparams files cannot be read. Pretrained weights are timm's, from ImageNet.")
    old.put("model.depth_prior", old.take("model.depth_ref", tuple[float, float]))
    classes = old.take("train_dataset.class_names", list[str], CLASSES)
    ids = {name: old.take(f"train_dataset.CLASS_MAP.{name}", int) for name in classes}
    known = CLASSES if set(classes) <= set(CLASSES) else classes
    ids = {name: known.index(name) if number is None else number for name, number in ids.items()}
    old.put("data.classes", classes := sorted(classes, key=ids.__getitem__))
    sizes = old.take("model.dim_ref", list[tuple[float, float, float]], [])
    if sizes and not all(0 <= number < len(sizes) for number in ids.values()):
        old.refuse("model.dim_ref", "it lacks a class", "Give a length, height and width for each")
    elif sizes:
        old.put("model.size_priors", {name: [*sizes[ids[name]][1:], sizes[ids[name]][0]] for name in classes})
    old.put("model.max_objects", old.take("model.max_detection", int))
    old.only("model.head.type", str, "SMOKEPredictor")
    old.only("model.head.reg_channels", list[int], [1, 2, 3, 2, 2], [1, 2, 3, 2])
    for key in ("num_channels", "num_chanels"):
        old.only(f"model.head.{key}", int, 256)
    for part in ("backbone", "head"):
        old.only(f"model.{part}.norm_type", str, "gn")
    old.idle("the network and the classes settle them", "model.pred_2d model.head.in_channels *.num_classes")


def _data(old: Conversion) -> None:
    root = old.take("train_dataset.dataset_root", str, REQUIRED)
    old.put("data.root", local_path(root))
    modes = {}
    for split in ("train", "val"):
        block = f"{split}_dataset"
        old.only(f"{block}.type", str, "KittiMonoDataset")
        old.only(f"{block}.dataset_root", str, root)
        modes[split] = mode = old.take(f"{block}.mode", str, split) if old.has(block) else None
        if mode == "test" or (split == "val" and modes["train"] == "trainval"):
            old.note(
                f"The {mode} frames are unlabelled or trained on, so a share of training is held out instead."
            )
            mode = None
        old.put(f"data.{split}", mode and local_path(str(Path(root, "ImageSets", f"{mode}.txt"))))
        old.only(f"{block}.use_road_plane", bool, False)
    is_balanced = old.take("train_dataset.class_balanced_sampling", bool)
    old.put("train.class_weights", "balanced" if is_balanced else None)
    old.idle(
        "validation follows training",
        "val_dataset.transforms val_dataset.class* val_dataset.CLASS_MAP export",
    )


def _transforms(old: Conversion) -> None:
    for own in old.items("train_dataset.transforms"):
        match old.take(f"{own}type"):
            case "LoadImage":
                old.put("", None)
                old.idle("images are read as RGB", f"{own}reader {own}to_chw {own}to_rgb")
            case "Normalize":
                old.put("data.mean", old.take(f"{own}mean", list[float]))
                old.put("data.std", old.take(f"{own}std", list[float]))
            case "Gt2SmokeTarget":
                old.put("data.image_size", old.take(f"{own}input_size", tuple[int, int], (1280, 384))[::-1])
                is_training = old.take(f"{own}mode", str, "train") == "train"
                old.put("train.flip", is_training and old.take(f"{own}flip_prob", float, 0.5) > 0)
                old.put("train.reframe", old.take(f"{own}aug_prob", float, 0.3) if is_training else 0)
                old.only(f"{own}output_stride", list[int], [4, 4])
                old.idle("model.max_objects holds for both", f"{own}max_objs")
                old.idle("Paddle3D ignores them too", f"{own}shift_range {own}scale_range {own}*_prob")
            case other:
                old.refuse(f"{own}type", f"stoker has no {other}", "Remove that transform")


def _training(old: Conversion) -> None:
    if old.has("iters"):
        old.put("train.steps", old.take("iters", int))
        old.idle("iters wins", "epochs")
    old.put("train.epochs", None if old.has("iters") else old.take("epochs", int))
    old.put("train.batch_size", old.batch(old.take("batch_size", int, 1)))
    old.put("train.optimizer", old.choose("optimizer.type", {"adam": "adam", "adamw": "adamw"}, "adam"))
    old.put(
        "train.betas", [old.take("optimizer.beta1", float, 0.9), old.take("optimizer.beta2", float, 0.999)]
    )
    old.put("train.eps", old.take("optimizer.epsilon", float))
    decay = 0.01 if old.keys["train.optimizer"] == "adamw" else 0.0
    old.put("train.weight_decay", old.take("optimizer.weight_decay", float, decay))
    old.put("train.lr", old.take("lr_scheduler.learning_rate", float, REQUIRED))
    old.put("train.schedule", old.choose("lr_scheduler.type", {"multistepdecay": "step"}, "multistepdecay"))
    old.put("train.decay_steps", old.take("lr_scheduler.milestones", list[int]))
    old.put("train.decay_rate", old.take("lr_scheduler.gamma", float))
    old.put("train.warmup", 0)
    old.put("train.clip", 0.0)
    if old.has("ema_cfg"):
        old.put("train.average", old.take("ema_cfg.ema_decay", float, 0.9998))
    old.idle("speed is tuned for the device", "amp_cfg val_batch_size")
