import json
import shutil
from pathlib import Path

import av
import jiwer
import numpy as np
import pyarrow as pa
import pytest
from helpers import TINY_WHISPER
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

import stoker
from stoker.media import audio, subtitles
from stoker.media.audio import RATE
from stoker.media.encoded import BadFile
from stoker.spec import Source
from stoker.spec_loader import load_spec
from stoker.tasks.protocol import Step
from stoker.tasks.transcribe.demo import write_config, write_tune, write_tunes
from stoker.tasks.transcribe.metrics import error_rates, normalize
from stoker.tasks.transcribe.predictor import segments
from stoker.tasks.transcribe.sources import list_source
from stoker.tasks.transcribe.task import Transcribe

TEXTS = ['"do, mi', "None"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("base"), seconds=2)


def prepared(base, source, **keys):
    keys = {key.replace("_", ".", 1): value for key, value in keys.items()}
    task = Transcribe(
        load_spec(
            "transcribe", TINY_WHISPER | {"model.name": base, "data.train": source, "data.val": "none"} | keys
        )
    )
    return task, task.prepare()


def read(base, source, **keys):
    data = prepared(base, source, **keys)[1]
    assert not data.faults
    speech = data.splits["train"]
    return [(speech.text(index), speech.audio(index).tolist()) for index in range(len(speech))]


def write_sound(path, channels, rate, codec):
    with av.open(str(path), "w") as container:
        layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.array(channels, np.float32), "fltp", layout)
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize(
    ("name", "codec", "rate", "channels"),
    [
        ("a.wav", "pcm_s16le", 8000, 1),
        ("a.WAV", "pcm_s24le", 48000, 6),
        ("a.flac", "flac", 44100, 2),
        ("a.mp3", "libmp3lame", 32000, 1),
        ("a.ogg", "libopus", 48000, 2),
        ("a.m4a", "aac", 44100, 2),
        ("a.mp4", "aac", 22050, 1),
    ],
)
def test_every_format_rate_and_channel_count_gives_the_same_tone(name, codec, rate, channels):
    times = np.arange(rate) / rate
    # Above 8 kHz, a tone must be filtered out and not folded down.
    sound = 0.1 * channels * np.sin(2 * np.pi * 440 * times) + 0.2 * np.sin(2 * np.pi * 10_000 * times) * (
        rate > 22_050
    )
    write_sound(name, [sound, *[0 * sound] * (channels - 1)], rate, codec)
    with Path(name).open("rb") as file:
        samples = audio.decode(file) / 32768
    assert len(samples) == pytest.approx(RATE, rel=0.07)
    spectrum = np.abs(np.fft.rfft(samples[4000:12000])) / 4000
    assert (spectrum.argmax() * 2, spectrum.max()) == (440, pytest.approx(0.1, abs=0.01))
    assert spectrum[2900:3100].max() < 0.003


def test_an_array_is_averaged_over_its_channels_either_way_round():
    sound = np.sin(np.arange(4000) / 9).astype(np.float32) / 2
    mono = audio.resample(sound / 2, 8000)
    assert len(mono) == 8000
    for stereo in (np.stack([sound, 0 * sound]), np.stack([sound, 0 * sound], 1)):
        assert np.array_equal(audio.resample(stereo, 8000), mono)


def test_a_playlist_is_not_followed():
    write_tune(Path("real.wav"), ["do"], np.random.default_rng(0))
    Path("list.wav").write_text("ffconcat version 1.0\nfile real.wav\n")
    with Path("list.wav").open("rb") as file, pytest.raises(BadFile, match="cannot be decoded"):
        audio.decode(file)


def test_every_layout_gives_the_same_clips(base):
    Path("clips").mkdir()
    for name, notes in (("a", ["do", "mi"]), ("b", ["so"])):
        write_tune(Path(f"clips/{name}.wav"), notes, np.random.default_rng(0))
    sounds = [audio.decode(Path(f"clips/{name}.wav").open("rb")) for name in "ab"]  # noqa: SIM115
    write_sound("talk.wav", [np.concatenate(sounds) / 32768], RATE, "pcm_s16le")
    Path("kaldi").mkdir()
    nemo = [
        {"audio_filepath": "talk.wav", "offset": at, "duration": 0.4 - at / 2, "text": text}
        for at, text in zip((0, 0.4), TEXTS, strict=True)
    ]
    files = {
        "clips/metadata.csv": '\ufeffTunes\r\nFILE_NAME;Words\r\na.wav;"""do, mi"\r\n\r\nb.wav;None\r\n',
        "train.tsv": 'client_id\tpath\tsentence\tlocale\nx\ta.wav\t"do, mi\ten\ny\tb.wav\tNone\ten\n',
        "nemo.json": "\n".join(map(json.dumps, nemo)),
        "kaldi/wav.scp": "rec talk.wav\n",
        "kaldi/segments": "u1 rec 0 0.4\nu2 rec 0.4 -1\n",
        "kaldi/text": 'u1 "do, mi\nu2 None\n',
        "talk.srt": '1\r\n00:00:00,000 --> 00:00:00,400\r\n<i>"do,</i>\r\nmi\r\n\r\n'
        "2\r\n00:00:00,400 --> 00:00:00,700\r\nNone\r\n",
        "talk.en.vtt": "WEBVTT\n\nNOTE x\n\n00:00.000 --> 00:00.400 align:start\n<v Ama>&quot;do, mi\n\n"
        "id\n00:00.400 --> 00:00.600\nNone",
    }
    for name, text in files.items():
        Path(name).write_text(text, encoding="utf-8", newline="")
    Path("vtt").mkdir()
    shutil.move("talk.en.vtt", "vtt")
    shutil.copy("talk.wav", "vtt")
    cells = [{"bytes": Path(f"clips/{name}.wav").read_bytes(), "path": None} for name in "ab"]
    parquet.write_table(pa.table({"path": ["x", "y"], "audio": cells, "sentence": TEXTS}), "rows.parquet")
    expected = [(text, sound.tolist()) for text, sound in zip(TEXTS, sounds, strict=True)]
    for source in (
        "clips",
        "clips/metadata.csv",
        "train.tsv",
        ".",
        "nemo.json",
        "kaldi",
        "talk.srt",
        "talk.wav",
        "vtt",
        "rows.parquet",
    ):
        assert read(base, source) == expected, source


def test_a_kaldi_command_is_not_run(base):
    Path("wav.scp").write_text("rec touch ran |\n")
    with pytest.raises(stoker.InputError, match="line 1: it is a shell command"):
        read(base, "wav.scp")
    assert not Path("ran").exists()


def test_clips_that_cannot_be_learnt_are_told_in_every_split(base):
    write_tunes(Path("data"), 2, seed=0)
    write_tune(Path("data/long.wav"), ["do"] * 11, np.random.default_rng(0))
    Path("data/broken.wav").write_bytes(b"RIFF")
    bad = {
        "long.wav,do": "it lasts 2.2 s, and the model hears 2 s",
        f"0.wav,{'x' * 46}": "needs 50 of the model's 48 positions",
        "0.wav,": "transcript is empty",
        "0.wav,<|en|>": "special token",
        "broken.wav,do": "cannot be decoded",
        "missing.wav,do": "no such file",
    }
    Path("data/bad.csv").write_text("\n".join(["file_name,text", "1.wav,do", *bad]))
    result = stoker.check(
        "transcribe", TINY_WHISPER, {"model.name": base, "data.train": "data", "data.val": "data/bad.csv"}
    )
    assert not result["ok"]
    assert all(cause in fault["cause"] for cause, fault in zip(bad.values(), result["faults"], strict=True))
    assert result["faults"][0]["line"] == 3


def test_a_language_comes_from_the_spec_or_the_row_and_an_unknown_one_gets_advice(base):
    write_tunes(Path("data"), 3, seed=0)
    Path("data/mixed.csv").write_text(
        "file_name,text,language\n0.wav,do,de-AT\n1.wav,mi,English\n2.wav,so,German\n"
    )
    for language, expected in ((None, ["de", "en", "de"]), ("EN", ["en"] * 3)):
        task, data = prepared(base, "data/mixed.csv", data_language=language)
        speech, vocabulary = data.splits["train"], task._vocabulary
        inputs = speech.batch(speech.units(np.arange(3), None), None).tensors["inputs"]
        assert list(map(vocabulary.code_of, inputs[:, 1].tolist())) == expected
        assert len(speech.units(np.arange(3), Step(1, 1))) == len(set(expected))
    with pytest.raises(stoker.InputError, match=r"no token for the language twi.*data\.language=yoruba"):
        prepared(base, "data", data_language="twi")


def test_a_holdout_goes_by_speaker(base):
    write_tunes(Path("data"), 30, seed=0)
    Path("data/metadata.csv").write_text(
        "file_name,text,speaker\n" + "".join(f"{n}.wav,do,s{n % 10}\n" for n in range(30))
    )
    train, val = (
        set(split.index["speaker"]) for split in prepared(base, "data", data_val=None)[1].splits.values()
    )
    assert (len(train), len(val), train & val) == (9, 1, set())


@pytest.fixture(scope="module")
def tunes(base, tmp_path_factory):
    task, data = prepared(base, write_tunes(tmp_path_factory.mktemp("tunes"), 40, seed=0, most_notes=7))
    return task._vocabulary, data.splits["train"]


@given(st.lists(st.integers(0, 39), min_size=1, max_size=16), st.integers(1, 1000))
def test_windows_hold_each_clip_once_with_its_words_at_its_times(tunes, indices, number):
    (vocabulary, speech), step = tunes, Step(number, 1000)
    units = speech.units(np.array(indices), step)
    assert sorted(index for unit in units for index in unit.indices) == sorted(indices)
    for unit in units:
        tensors = speech.batch([unit], step).tensors
        labels, sound = tensors["targets"].tolist(), tensors["audio"][0].numpy()
        assert labels[-1] == vocabulary.end and len(labels) <= vocabulary.most_labels
        assert sorted(vocabulary.decode(labels).split()) == sorted(
            " ".join(map(speech.text, unit.indices)).split()
        )
        if vocabulary.no_timestamps not in labels:
            spans, _ = segments(labels[2:-1], vocabulary.first_timestamp, vocabulary.window)
            found = [(vocabulary.decode(words), sound[start:end].tolist()) for start, end, words in spans]
            assert sorted(found) == sorted(
                (speech.text(index), speech.audio(index).tolist()) for index in unit.indices
            )


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([100, 1, 120, 120, 2, 140], ([(0, 6400, [1]), (6400, 12800, [2])], 16000)),
        ([100, 1, 120, 120], ([(0, 6400, [1])], 6400)),
        ([100, 1, 120, 125, 2], ([(0, 6400, [1])], 6400)),
        ([100, 1], ([(0, 16000, [1])], 16000)),
        ([1, 2], ([(0, 16000, [1, 2])], 16000)),
        ([100], ([], 16000)),
    ],
)
def test_a_segment_that_a_window_cuts_off_is_left_to_the_next(tokens, expected):
    assert segments(tokens, 100, 16000) == expected


@given(st.lists(st.text("ab <>&-{\\é1", min_size=1).filter(str.strip), max_size=4))
def test_subtitles_read_back_as_the_text_that_was_written(tmp_path_factory, texts):
    cues = [
        subtitles.Cue(3599.5 + number, 3600.25 + number, " ".join(text.split()))
        for number, text in enumerate(texts)
    ]
    file = tmp_path_factory.mktemp("cues") / "a"
    for write in (subtitles.as_srt, subtitles.as_vtt):
        file.write_text(write(cues), encoding="utf-8")
        assert [(*cue[:2], cue.text.replace("\u200b", "")) for cue in subtitles.read_cues(file)] == [
            cue[:3] for cue in cues
        ]


def test_error_rates_are_over_the_whole_set_and_name_the_worst_clips():
    references, outputs = ["It's 3.5% (roughly), Ama!", "yes", "..."], ["its 3 5 ama", "no no no no", "noise"]
    result, basic = error_rates(references, outputs, ["a", "b", "c"]), BasicTextNormalizer()
    wanted, heard = ([basic(text).strip() for text in texts[:2]] for texts in (references, outputs))
    assert (result["wer"], result["cer"]) == (jiwer.wer(wanted, heard), jiwer.cer(wanted, heard))
    assert (result["wer"], result["wer_raw"]) == (6 / 6, jiwer.wer(references, outputs))
    assert [(clip["input"], clip["errors"]) for clip in result["worst"]] == [("b", 4), ("a", 2)]
    assert result["worst"][1]["output"].endswith("3 5 ama") and "{+its+}" in result["worst"][1]["output"]
    assert normalize("हिन्दी") == "हिन्दी"


def test_any_tools_transcripts_are_scored():
    Path("truth.csv").write_text("file_name,text\nx/a.wav,one two\nx/b.wav,three four\n")
    Path("theirs.csv").write_text("file,prediction\nb.wav,Three four.\na.wav,one\n")
    Path("theirs").mkdir()
    Path("theirs/a.txt").write_text("one\n")
    Path("theirs/b.srt").write_text("1\n0:00:00,0 --> 0:00:01,0\nThree four.\n")
    for predicted in ("theirs.csv", "theirs"):
        result = stoker.score("transcribe", "truth.csv", predicted)
        assert (result["wer"], result["wer_raw"]) == (0.25, 0.75)
    cells = [{"bytes": b"", "path": f"{name}.mp3"} for name in "ab"]
    parquet.write_table(pa.table({"audio": cells, "text": ["one two", "three four"]}), "truth.parquet")
    assert stoker.score("transcribe", "truth.parquet", "theirs.csv")["wer"] == 0.25
    Path("theirs/a.txt").unlink()
    with pytest.raises(stoker.InputError, match=r"a\.wav: it has 0 predictions"):
        stoker.score("transcribe", "truth.csv", "theirs")


def test_joined_mp3_files_are_read_whole():
    write_sound("a.mp3", [np.sin(np.arange(RATE) / 9) / 2], RATE, "libmp3lame")
    assert len(audio.Decode()(Path("a.mp3").read_bytes() * 2)) == pytest.approx(2 * RATE, rel=0.1)


def test_subtitles_pair_with_one_recording_or_say_why_not(base):
    for name in ("talk.wav", "talk.flac"):
        write_sound(name, [np.ones(RATE) / 4], RATE, "pcm_s16le" if "wav" in name else "flac")
    rolling = (
        "WEBVTT\n\n00:00.000 --> 00:00.500\n \ndo<00:00:00.200><c> mi</c>\n\n"
        "00:00.500 --> 00:00.510\ndo mi\n \n\n00:00.510 --> 00:01.000\ndo mi\nso\n"
    )
    Path("talk.en.vtt").write_text(rolling)
    assert [text for text, _ in read(base, ".")] == ["do mi", "so"]
    Path("talk.de.vtt").write_text(rolling.replace("so", "ti"))
    assert "several subtitles" in prepared(base, ".")[1].faults[0].cause
    assert [text for text, _ in read(base, "talk.de.vtt")] == ["do mi", "ti"]


def test_silence_is_left_out_only_as_far_as_that_saves_a_window(base):
    tone = np.pad(np.sin(np.arange(RATE // 4) / 3) / 2, RATE // 2)
    write_sound("a.wav", [tone], RATE, "pcm_s16le")
    Path("metadata.csv").write_text("file_name,text\n" + "a.wav,do\n" * 3)
    speech, step = prepared(base, ".", train_timestamps=0)[1].splits["train"], Step(1, 1)
    for count in (1, 3):
        (unit,) = speech.units(np.arange(count), step)
        sound = speech.batch([unit], step).tensors["audio"][0].numpy()
        assert sound[sound != 0].tolist() == speech.audio(0)[speech.audio(0) != 0].tolist() * count
        assert (np.flatnonzero(sound)[0] > RATE // 2) == (count == 1)
    assert len(prepared(base, ".", train_trim=False)[1].splits["train"].units(np.arange(3), step)) == 3


def test_a_common_voice_table_that_was_saved_with_quotes_loses_them():
    Path("bare.tsv").write_text('path\tsentence\na.mp3\t"Hello\n')
    Path("quoted.tsv").write_text('"path"\t"sentence"\n"a.mp3"\t"""Hello"\n')
    for name in ("bare.tsv", "quoted.tsv"):
        listing = list_source(Source(path=name), "train")
        assert (Path(listing.recordings.name(0)).name, listing.clips[0].text) == ("a.mp3", '"Hello')
