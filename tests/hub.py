"""A stand-in for the Hub on this machine, which keeps every byte that it is sent and serves the files back."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub
import pytest
from huggingface_hub import constants
from transformers.utils.hub import hf_api

REPO = "someone/model"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent = []
        """Each version of each file, by its name."""
        self.other_bytes = b""
        self.tokens = set()

    @property
    def files(self):
        return dict(self.sent)

    @property
    def commit(self):
        return hashlib.sha1(str(len(self.sent)).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), "X_Repo_Commit": self.server.commit, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        hub.tokens.add(self.headers["Authorization"])
        hub.other_bytes += self.path.encode() + body
        if "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            files = [item["value"] for item in map(json.loads, body.splitlines()) if item["key"] == "file"]
            hub.sent += [(file["path"], base64.b64decode(file["content"])) for file in files]
            self.answer({"commitUrl": f"{hub.url}/{REPO}/commit/{hub.commit}", "commitOid": hub.commit})
        else:
            self.answer({"url": f"{hub.url}/{REPO}"})

    def do_GET(self):
        files, path = self.server.files, unquote(self.path.partition("?")[0])
        name = re.sub(rf"^/{REPO}/resolve/[^/]+/", "", path)
        if name in files:
            self.answer(files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"')
        elif re.fullmatch(rf"/api/models/{REPO}/tree/[^/]+", path):
            oids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
            self.answer([{"type": "file", "path": name, "size": len(files[name]), "oid": oids[name]} for name in files])
        elif re.fullmatch(rf"/api/models/{REPO}(/revision/.*)?", path):
            self.answer({"id": REPO, "sha": self.server.commit, "siblings": [{"rfilename": name} for name in files]})
        else:
            self.answer({}, 404, X_Error_Code="EntryNotFound")

    do_HEAD = do_GET


@contextmanager
def local_hub(cache):
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        for api in (hf_api(), huggingface_hub.hf_api.api):
            patch.setattr(api, "endpoint", hub.url)
        yield hub
        hub.shutdown()
