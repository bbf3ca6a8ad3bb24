"""A stand-in for the Hub's uploads: repositories, the choice of LFS, Git LFS's batches, and commits."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

TOKEN = "hf_standin_secret"
LFS_SUFFIXES = (".safetensors", ".onnx")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body):
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.objects[hashlib.sha256(content).hexdigest()] = content
        self.answer(200, {})

    def do_POST(self):
        hub, path, content = (
            self.server,
            self.path.partition("?")[0],
            self.rfile.read(int(self.headers["Content-Length"])),
        )
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"error": "Invalid credentials"})
        if "/commit/" in path:
            return self.commit(path.removeprefix("/api/models/").partition("/commit/")[0], content)
        body = json.loads(content)
        if path == "/api/repos/create":
            name = f"{body.get('organization') or 'me'}/{body['name']}"
            status = 409 if name in hub.private else 200
            hub.private.setdefault(name, body.get("private") or body.get("visibility") == "private")
            return self.answer(status, {"url": f"{hub.url}/{name}"})
        if path == "/api/validate-yaml":
            assert isinstance(yaml.safe_load(body["content"].split("---")[1]), dict)
            return self.answer(200, {"errors": [], "warnings": []})
        if "/preupload/" in path:
            modes = {
                file["path"]: "lfs" if file["path"].endswith(LFS_SUFFIXES) else "regular"
                for file in body["files"]
            }
            return self.answer(
                200,
                {
                    "files": [
                        {"path": name, "uploadMode": mode, "shouldIgnore": False}
                        for name, mode in modes.items()
                    ]
                },
            )
        if path.endswith(".git/info/lfs/objects/batch"):
            objects = [
                own | {"actions": {"upload": {"href": f"{hub.url}/lfs/{own['oid']}"}}}
                for own in body["objects"]
            ]
            return self.answer(200, {"transfer": "basic", "objects": objects})
        return self.answer(404, {"error": path})

    def commit(self, name, content):
        hub, files = self.server, {}
        if hub.refusals:
            hub.refusals -= 1
            return self.answer(400, {"error": "Storage is full"})
        for line in map(json.loads, content.splitlines()):
            if line["key"] != "header":
                own = line["value"]
                files[own["path"]] = (
                    hub.objects[own["oid"]] if line["key"] == "lfsFile" else base64.b64decode(own["content"])
                )
        hub.commits.append(files)
        return self.answer(200, {"commitUrl": f"{hub.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40})


@contextmanager
def standin_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.url, hub.private, hub.objects, hub.commits, hub.refusals = (
            f"http://127.0.0.1:{hub.server_port}",
            {},
            {},
            [],
            0,
        )
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()
