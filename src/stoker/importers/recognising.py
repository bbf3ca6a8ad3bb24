"""Tells whose config a file is, and converts it."""

from collections.abc import Callable
from pathlib import Path

from stoker.errors import DataError, InputError
from stoker.importers import axolotl, firefly, llama_factory, paddle3d, tao, whisper
from stoker.importers.conversion import Conversion
from stoker.importers.reading import Config, read_config
from stoker.spec_loader import load_spec

TOOLS = "TAO UNet, Paddle3D's SMOKE, Firefly, a Whisper script on Trainer, LLaMA-Factory or Axolotl"
SPEECH_KEYS = {"language", "audio_column_name", "predict_with_generate", "max_duration_in_seconds"}


def convert(path: Path, gpus: int | None) -> Conversion | None:
    """None if the file is no other tool's."""
    config = read_config(path)
    if (converter := _converter(config)) is None:
        return None
    conversion = Conversion(paddle3d.with_bases(config) if converter is paddle3d.convert else config, gpus)
    converter(conversion, config)
    conversion.finish()
    try:
        load_spec(conversion.keys | {"task": conversion.task}, {})
    except InputError as error:
        raise InputError(f"{path} gives a spec that cannot be used: {error}") from None
    return conversion


def _converter(config: Config) -> Callable[[Conversion, Config], None] | None:
    keys, name = config.tree.keys(), str(config.tree.get("model_name_or_path", "")).lower()
    if "task" in keys and isinstance(config.tree.get("data"), dict):
        return None
    if keys & {"model_config", "dataset_config", "training_config"}:
        return tao.convert
    if keys & {"_base_", "train_dataset"}:
        return paddle3d.convert
    if "base_model" in keys:
        return axolotl.convert
    if name and keys & {"stage", "finetuning_type", "dataset", "cutoff_len"}:
        return llama_factory.convert
    if name and ("whisper" in name or keys & SPEECH_KEYS):
        return whisper.convert
    if name and "train_file" in keys:
        return firefly.convert
    if name:
        raise unknown(config.path)
    if keys & {"zero_optimization", "train_micro_batch_size_per_gpu"}:
        raise DataError(
            config.path, "a DeepSpeed config names no model", "Import the script or JSON that names it"
        )
    return None


def unknown(path: Path) -> DataError:
    return DataError(path, f"it is no config of {TOOLS}", "Give one of those, or write a spec")
