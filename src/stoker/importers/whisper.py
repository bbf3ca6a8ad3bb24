"""The flags of transformers' scripts for tuning Whisper."""

from stoker.importers.conversion import REQUIRED, Conversion, name_or_folder
from stoker.importers.reading import Config
from stoker.importers.trainer import convert_arguments


def convert(old: Conversion, config: Config) -> None:
    old.task, old.tool = "transcribe", "Trainer's Whisper script"
    old.put("model.name", name_or_folder(name := old.take("model_name_or_path")))
    for part in ("config", "tokenizer", "feature_extractor"):
        old.only(f"{part}_name", str, name)
    old.put("model.freeze_encoder", old.take("freeze_encoder", bool) or None)
    _data(old)
    old.put("train.spec_augment", 0.05 if old.take("apply_spec_augment", bool) else None)
    convert_arguments(old, config, ("wer", "cer", "loss"))
    if not old.take("do_normalize_eval", bool, True) and old.keys.get("train.metric") != "loss":
        old.put("train.metric", f"{old.keys.get('train.metric', 'wer')}_raw")
    old.put("", None)
    for key in ("do_lower_case", "do_remove_punctuation"):
        old.only(key, bool, False)
    old.only("generation_num_beams", int, 1)
    old.idle(
        "validation decodes each clip whole", "predict_with_generate generation_max_length max_eval_samples"
    )
    old.idle("one prefix serves training, scoring and export", "forced_decoder_ids suppress_tokens")
    old.idle(
        "the script does nothing useful with them", "freeze_feature_encoder text_column model_index_name"
    )
    old.idle("each epoch is shuffled anew", "shuffle_buffer_size")
    old.note("train.recipe=fast joins short clips into windows, which is several times as fast.")


def _data(old: Conversion) -> None:
    source = {"hub": old.take("dataset_name", str, REQUIRED), "config": old.take("dataset_config_name")}
    source = {key: value for key, value in source.items() if value}
    source |= {"stream": True} if old.take("streaming", bool, True) else {}
    for role, key, usual in (("train", "train_split_name", "train"), ("val", "eval_split_name", "test")):
        old.put(f"data.{role}", source | {"split": (split := old.take(key, str, usual))})
        if "+" in split:
            old.note(
                f"All of {split} is used. The script alternates their rows, and stops when the shorter ends."
            )
    if old.keys["data.val"]["split"] == "test":
        old.note("The test split picks the best model, so its score is too good. Better: val, and data.test.")
    if "common_voice" in source["hub"]:
        old.note("If the Hub has this set only as a script, download it, and give its TSV files.")
    old.put("data.audio_column", old.take("audio_column_name"))
    old.put("data.text_column", old.take("text_column_name"))
    old.put("data.language", old.take("language"))
    old.put("data.translate", old.choose("task", {"transcribe": None, "translate": True}, "transcribe"))
    old.put("data.limit", old.take("max_train_samples", int))
    old.idle("clips are not chosen by their length", "min_duration_in_seconds max_duration_in_seconds")
    old.put("data.skip_bad", True)
    old.note("All clips of up to 30 s are used. Longer ones are listed and left out, from validation too.")
