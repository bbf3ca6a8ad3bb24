from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from chat_helpers import TINY_CHAT, WORDS, messages, write_model
from helpers import TINY_CNN, TINY_WHISPER, assert_same_run, crash_at, write_images
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import stoker
from stoker.engine.order import SampleOrder
from stoker.media import streaming
from stoker.media.encoded import AT_HAND, SHARDS_AT_A_TIME
from stoker.tasks.transcribe.demo import write_config, write_tunes

SHARDS = 16


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=20),
    st.integers(0, 20),
    st.integers(1, 7),
    st.integers(0, 3),
)
def test_an_epoch_sees_each_sample_once_and_each_shard_in_one_stretch(sizes, at_hand, batch_size, epoch):
    shards = np.concatenate([np.repeat(np.arange(len(sizes)), sizes), np.full(at_hand, AT_HAND)])
    order = SampleOrder([(sum(sizes), 1.0), (at_hand, 1.0)], batch_size, 0, shards)
    steps = range(epoch * order.steps_per_epoch + 1, (epoch + 1) * order.steps_per_epoch + 1)
    seen = np.concatenate([order.indices(step) for step in steps])
    assert sorted(seen) == list(range(len(shards)))
    fetched = shards[seen][shards[seen] != AT_HAND]
    assert all(
        len(set(fetched[: at + 1]) & set(fetched[at:])) <= SHARDS_AT_A_TIME for at in range(len(fetched))
    )


def classify():
    write_images(Path("photos"), per_class=SHARDS, seed=0)
    return TINY_CNN, [
        {"image": file.read_bytes(), "label": file.parent.name} for file in sorted(Path("photos").glob("*/*"))
    ]


def transcribe():
    lines = (write_tunes(Path("tunes"), 3 * SHARDS, seed=0) / "metadata.csv").read_text().splitlines()[1:]
    rows = [
        {"audio": {"bytes": Path("tunes", name).read_bytes(), "path": name}, "sentence": text}
        for name, text in (line.split(",") for line in lines)
    ]
    return TINY_WHISPER | {"model.name": write_config(Path("base"))}, rows


def chat():
    rows = [{"messages": messages(f"{number}", WORDS[number % 10])} for number in range(3 * SHARDS)]
    return TINY_CHAT | {"model.name": write_model("base")}, rows


@pytest.mark.parametrize("make", [classify, transcribe, chat])
def test_a_streamed_run_keeps_few_shards_and_resumes_exactly(make, tmp_path):
    keys, rows = make()
    Path("shards").mkdir()
    for number in range(SHARDS):
        parquet.write_table(pa.Table.from_pylist(rows[number::SHARDS]), f"shards/train-{number:02d}.parquet")
    keys = keys | {
        "data.train": {"path": "shards", "stream": True},
        "run.cache_gb": 0,
        "run.checkpoint_every": 3,
    }
    keys |= {"train.steps": 8, "train.batch_size": 8}
    whole = stoker.train(make.__name__, keys, "run.dir=whole")
    assert sum(split["samples"] for split in whole.summary["data"].values()) == len(rows)
    with crash_at(5):
        stoker.train(make.__name__, keys, "run.dir=run")
    stoker.train(make.__name__, keys, "run.dir=run", "run.workers=2")
    assert_same_run("whole", "run")
    assert len(list(tmp_path.glob("cache/shards/*.arrow"))) == streaming.KEPT_SHARDS * (make is not chat)
