import json
import os
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from chat_helpers import batch_of, built, gradients
from helpers import TINY_WHISPER, cli, last_state, records
from test_transcribe_data import write_sound
from transformers import WhisperConfig, WhisperForConditionalGeneration, WhisperProcessor

import stoker
from stoker.media import audio, subtitles
from stoker.spec_loader import load_spec
from stoker.tasks.transcribe import network
from stoker.tasks.transcribe.demo import write_config, write_tune, write_tunes
from stoker.tasks.transcribe.task import Transcribe

TINY = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo's run, which names up to three notes."""
    folder = tmp_path_factory.mktemp("demo")
    printed = cli("demo", "transcribe", cwd=folder, env=os.environ | {"HF_HUB_OFFLINE": "1"}).stdout
    return folder / "runs/demo/transcribe", folder / "runs/demo/transcribe-data", printed


def test_the_demo_learns_its_notes_offline(demo):
    run, data, printed = demo
    truth = [line.split(",")[1] for line in (data / "val/metadata.csv").read_text().splitlines()[1:4]]
    assert [json.loads(line)["text"] for line in printed.splitlines()[1:]] == truth
    first, *_, last = records(run, "val")
    assert (first["step"], first["wer"] > 0.9, last["wer"] < 0.1) == (0, True, True)


def test_predict_agrees_with_eval_through_score(demo):
    run, data, _ = demo
    Path("predicted.jsonl").write_text(cli("predict", run, data / "val").stdout)
    scored, evaluated = stoker.score("transcribe", data / "val", "predicted.jsonl"), stoker.eval(run)
    assert (scored["wer"], scored["cer"]) == (evaluated["wer"], evaluated["cer"])
    with (data / "val/0.wav").open("rb") as file:
        samples = audio.decode(file)
    model = stoker.load(run)
    given = [data / "val/0.wav", samples / 32768, {"array": samples.repeat(2), "sampling_rate": 32000}]
    assert len({result["text"] for result in model(given)}) == 1
    with pytest.raises(stoker.InputError, match="no such file"):
        model("missing.wav")


@pytest.mark.parametrize(
    ("settings", "trained"),
    [
        ("model.freeze_encoder=true", "decoder"),
        ("model.lora.rank=4", "lora_"),
        ("model.lora=true model.freeze_encoder=true", "decoder"),
    ],
)
def test_a_frozen_encoder_and_lora_train_only_their_part_and_export(settings, trained, demo):
    base, data, _ = demo
    keys = {
        "model.name": base,
        "model.pretrained": True,
        "data.train": data / "train",
        "data.val": data / "val",
    }
    run = stoker.train("transcribe", TINY_WHISPER | keys, settings.split(), "train.steps=3", "run.dir=run")
    assert all(trained in name or "proj_out" in name for name in last_state(run))
    assert run.summary["untuned"]["loss"] == pytest.approx(stoker.eval(base)["loss"], abs=1e-5)
    assert stoker.eval(run)["loss"] == pytest.approx(run.summary["best"]["loss"], abs=1e-5)


@pytest.mark.parametrize("lora", ["none", "true"])
def test_features_labels_loss_and_gradients_are_transformers_own(lora):
    write_tune(Path("a.wav"), ["do", "mi", "ti"], np.random.default_rng(0))
    Path("metadata.csv").write_text("file_name,text\na.wav,Dobrý den.\n", encoding="utf-8")
    keys = {"model.name": TINY, "data.train": "metadata.csv", "data.val": "none", "data.language": "czech"}
    task = Transcribe(load_spec("transcribe", keys | {"model.lora": lora}))
    speech = task.prepare().splits["train"]
    model, batch = built(task), batch_of(speech, [0])
    processor = WhisperProcessor.from_pretrained(TINY, language="czech", task="transcribe")
    features = processor(speech.audio(0) / 32768, sampling_rate=16000, return_tensors="pt").input_features
    torch.testing.assert_close(network.features(model, batch), features, rtol=0, atol=1e-4)
    labels = [50283, 50359, 50363, 35, 996, 81, 11822, 1441, 13, 50257]
    assert batch["targets"].tolist() == labels == processor.tokenizer("Dobrý den.").input_ids[1:]

    theirs = WhisperForConditionalGeneration.from_pretrained(TINY)
    theirs.model.encoder.embed_positions.requires_grad_(False)
    if lora == "true":
        Path("adapter").mkdir()
        task.save_model({name: model.state_dict()[name] for name in task.saved_names(model)}, Path("adapter"))
        theirs = peft.PeftModel.from_pretrained(theirs, "adapter", is_trainable=True)
    loss, expected = (
        task.loss(model, batch)["tokens"] / len(labels),
        theirs(features, labels=torch.tensor([labels])).loss,
    )
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    loss.backward()
    expected.backward()
    renamed = {
        name.removeprefix("base_model.model.").replace(".default", ""): one
        for name, one in gradients(theirs).items()
    }
    ours = gradients(model)
    assert ours.keys() == renamed.keys()
    assert all((ours[name] - one).norm() <= 0.01 * one.norm() + 1e-6 for name, one in renamed.items())


def test_large_v2_has_its_published_count_and_a_plan_for_its_card():
    write_config(Path("large"), seconds=30)
    sizes = {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 32), ("attention_heads", 20), ("ffn_dim", 5120))
    }
    WhisperConfig(d_model=1280, **sizes).save_pretrained("large")
    keys = {
        "model.name": "large",
        "model.pretrained": False,
        "data.train": write_tunes(Path("data"), 80, seed=0),
        "train.batch_size": 64,
    }
    result = stoker.check("transcribe", keys, gpus=1, gpu_memory=19.5)
    assert (result["parameters"], result["trainable_parameters"]) == (1_543_304_960, 1_541_384_960)
    assert result["ok"] and "could not be sized" not in result["plan"]["reason"]


def test_english_only_and_128_band_models_take_their_own_prefix_and_features():
    base = write_config(Path("base"), num_mel_bins=128)
    config = json.loads((base / "generation_config.json").read_text())
    (base / "generation_config.json").write_text(json.dumps(config | {"is_multilingual": False}))
    keys = TINY_WHISPER | {
        "model.name": base,
        "data.train": write_tunes(Path("data"), 12, seed=0),
        "train.steps": 1,
    }
    task = Transcribe(load_spec("transcribe", keys))
    batch = batch_of(task.prepare().splits["train"], [0])
    assert batch["inputs"][0, :2].tolist() == [
        config["decoder_start_token_id"],
        config["no_timestamps_token_id"],
    ]
    assert network.features(built(task), batch).shape == (1, 128, 100)
    assert stoker.predict(stoker.train("transcribe", keys), "data/0.wav")[0]["language"] == "en"
    with pytest.raises(stoker.InputError, match="only English"):
        stoker.train("transcribe", keys, "data.language=de")


@pytest.fixture(scope="module")
def english(real_data, tmp_path_factory):
    """whisper-tiny after a few steps on read English, whose language it finds by itself."""
    keys = {
        "model.name": TINY,
        "data.train": real_data / "transcribe/train",
        "data.val": real_data / "transcribe/val",
    }
    keys |= {
        "data.limit": 16,
        "train.steps": 4,
        "train.lr": 1e-5,
        "run.dir": tmp_path_factory.mktemp("english") / "run",
    }
    return stoker.train("transcribe", keys)


def test_a_long_recording_is_transcribed_whole_into_subtitles(english, real_data):
    rows = [
        line.split(",") for line in (real_data / "transcribe/val/metadata.csv").read_text().splitlines()[1:15]
    ]
    sounds = [audio.decode((real_data / "transcribe/val" / name).open("rb")) for name, _ in rows]
    write_sound("talk.mp3", [np.concatenate(sounds) / 32768], 16000, "libmp3lame")
    Path("truth.csv").write_text(f"file_name,text\ntalk.mp3,{' '.join(text for _, text in rows)}\n")
    (result,) = map(json.loads, cli("predict", english.path, "talk.mp3", "--out", "out").stdout.splitlines())
    assert result["language"] == "en" and result["seconds"] > 60
    assert stoker.score("transcribe", "truth.csv", "out")["wer"] < 0.2
    srt, vtt = (list(subtitles.read_cues(Path(f"out/talk.{suffix}"))) for suffix in ("srt", "vtt"))
    assert (
        [cue[:3] for cue in srt]
        == [cue[:3] for cue in vtt]
        == [tuple(one.values()) for one in result["segments"]]
    )
    times = [time for cue in srt for time in cue[:2]]
    assert times == sorted(times) and times[-1] == pytest.approx(result["seconds"], abs=2)


@pytest.mark.parametrize("format", ["transformers", "ctranslate2"])
def test_exports_transcribe_in_their_runtimes(format, english):
    result = stoker.export(english, format=format, out="out")
    assert result["same_tokens"] > 0.97 and result["cer"] <= (0.15 if format == "ctranslate2" else 0)
    assert {"tokenizer.json", "preprocessor_config.json"} <= {file.name for file in Path("out").iterdir()}


def test_common_voice_is_read_whole(real_data):
    folder = real_data / "transcribe/common-voice-tw"
    keys = {"model.name": TINY, "data.train": folder, "data.val": folder / "test.tsv"}
    with pytest.raises(stoker.InputError, match="line 2: Whisper has no token for the language tw"):
        stoker.check("transcribe", keys)
    result = stoker.check("transcribe", keys, "data.language=yoruba")
    assert (result["ok"], result["samples"]) == (True, {"train": 205, "val": 20})
