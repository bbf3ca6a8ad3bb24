"""The real `datasets` client, against a local server that answers as the Hub's API does."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pyarrow as pa
import pytest
import yaml
from helpers import TINY_CNN, words
from pyarrow import parquet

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


def hub_handler(files):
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
                    {"id": REPO, "sha": COMMIT, "siblings": siblings, "cardData": CARD}
                ).encode()
            elif route[0] == "tree":
                folder = "".join(route[2:])
                content = json.dumps(
                    [item for item in entries if item["path"].rpartition("/")[0] == folder]
                ).encode()
            self.send_response(404 if content is None else 200)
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
    with ThreadingHTTPServer(("127.0.0.1", 0), hub_handler(files)) as server:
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


def train(keys, environment):
    # Left on, the client would also ask the Hub's viewer, which is another host.
    program = "import datasets, stoker.cli; datasets.config.USE_PARQUET_EXPORT = False; stoker.cli.main()"
    command = [sys.executable, "-c", program, "train", "classify", "run.dir=run", *words(TINY_CNN | keys)]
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
