"""The real `datasets` client, against a local server that answers as the Hub's API does."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pyarrow as pa
import pytest
import yaml
from helpers import TINY_CNN, TINY_WHISPER, words
from pyarrow import parquet

from stoker.tasks.transcribe.demo import write_config, write_tunes

REPO, COMMIT = "owner/colours", "a" * 40
CARD = {
    "configs": [
        {
            "config_name": name,
            "data_files": [
                {"split": split, "path": f"{name}/{split}.parquet"} for split in ("train", "validation")
            ],
        }
        for name in ("small", "large")
    ]
}


def parquet_of(files):
    buffer = io.BytesIO()
    images = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    parquet.write_table(pa.table({"image": images, "labels": [file.parent.name for file in files]}), buffer)
    return buffer.getvalue()


def hub_handler(files, card):
    entries = [
        {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for name, content in files.items()
    ]
    entries += [{"type": "directory", "path": name, "oid": COMMIT} for name in ("small", "large")]

    class Hub(BaseHTTPRequestHandler):
        def answer(self):
            path = unquote(urlparse(self.path).path)
            route = path.removeprefix(f"/api/datasets/{REPO}").split("/", 3)[1:]
            content = None
            if path.startswith(f"/datasets/{REPO}/resolve/"):
                content = files.get(path.split("/", 6)[-1])
            elif route[:1] in ([], ["revision"]):
                siblings = [{"rfilename": name} for name in files]
                content = json.dumps(
                    {"id": REPO, "sha": COMMIT, "siblings": siblings, "cardData": card}
                ).encode()
            elif route[0] == "tree":
                folder = "".join(route[2:])
                is_recursive = "recursive=true" in self.path.lower()
                inside = [
                    item for item in entries if is_recursive or item["path"].rpartition("/")[0] == folder
                ]
                content = json.dumps([item for item in inside if item["path"].startswith(folder)]).encode()
            status = 404 if content is None else 200
            if content and (span := self.headers.get("Range")):
                first, last = span.removeprefix("bytes=").split("-")
                status, content = 206, content[int(first) : int(last) + 1]
            self.send_response(status)
            if content is None:
                self.send_header("X-Error-Code", "EntryNotFound" if REPO in path else "RepoNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(content or b"").hexdigest())
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content or b"")

        do_GET = do_HEAD = answer

        def log_message(self, *_arguments):
            pass

    return Hub


@pytest.fixture
def hub(photos, tmp_path):
    train, val = sorted(photos.glob("train/*/*")), sorted(photos.glob("val/*/*"))
    files = {
        "README.md": f"---\n{yaml.safe_dump(CARD)}---\n".encode(),
        "large/train.parquet": parquet_of(train),
        "large/validation.parquet": parquet_of(val),
        "small/train.parquet": parquet_of(train[::3]),
        "small/validation.parquet": parquet_of(val[::2]),
    }
    with serving(files, CARD, tmp_path) as environment:
        yield environment


@contextmanager
def serving(files, card, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), hub_handler(files, card)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        server.shutdown()


def train(keys, environment, task="classify", usual=TINY_CNN):
    # Left on, the client would also ask the Hub's viewer, which is another host.
    program = "import datasets, stoker.cli; datasets.config.USE_PARQUET_EXPORT = False; stoker.cli.main()"
    command = [sys.executable, "-c", program, "train", task, "run.dir=run", *words(usual | keys)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def test_a_hub_data_set_trains_by_name_config_and_split(hub, tmp_path):
    sources = {
        "data.train": {"hub": REPO, "config": "large"},
        "data.val": {"hub": REPO, "config": "small"},
        "data.test": {"hub": REPO, "config": "small", "split": "train"},
    }
    result = train(sources, hub)
    assert result.returncode == 0, result.stderr
    data = json.loads((tmp_path / "run/summary.json").read_text())["data"]
    assert {split: found["samples"] for split, found in data.items()} == {"train": 21, "val": 5, "test": 7}


@pytest.mark.parametrize(
    ("source", "cause"),
    [({"hub": "owner/other"}, "doesn't exist"), ({"hub": REPO, "config": "small", "split": "dev"}, "dev")],
)
def test_a_wrong_name_or_split_is_told(hub, source, cause):
    result = train({"data.train": source}, hub)
    assert result.returncode == 2
    assert cause in result.stderr


def test_splits_are_joined_whether_streamed_or_not(hub, tmp_path):
    source = {"hub": REPO, "config": "large", "split": "train+validation"}
    found = {}
    for stream in (True, False):
        keys = {"data.train": source | {"stream": stream}, "data.val": "none", "run.dir": f"run-{stream}"}
        result = train(keys, hub)
        assert result.returncode == 0, result.stderr
        assert len(list(tmp_path.glob("cache/shards/*.arrow"))) == 2
        found[stream] = json.loads((tmp_path / f"run-{stream}/summary.json").read_text())["data"]["train"]
    assert found[True] == found[False] and found[True]["samples"] == 30


def test_a_hub_folder_of_recordings_is_read_through_its_metadata(tmp_path):
    files = {
        f"small/{file.name}": file.read_bytes() for file in write_tunes(tmp_path / "tunes", 6, 0).iterdir()
    }
    card = {"configs": [{"config_name": "default", "data_files": [{"split": "train", "path": "small/*"}]}]}
    files["README.md"] = f"---\n{yaml.safe_dump(card)}---\n".encode()
    keys = {
        "data.train.hub": REPO,
        "data.val": "none",
        "model.name": write_config(tmp_path / "base"),
        "train.steps": 1,
    }
    with serving(files, card, tmp_path) as environment:
        result = train(keys, environment, "transcribe", TINY_WHISPER)
    assert "Data   6 train" in result.stderr and result.returncode == 0
