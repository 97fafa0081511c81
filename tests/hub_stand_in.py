"""
A small Hub on 127.0.0.1, which the real `huggingface_hub` client pushes to and loads from.

    with hub_stand_in(tmp_path / "hub-cache") as hub:
        model.push_to_hub("tester/model")
        assert "config.json" in hub.repos["tester/model"]

It keeps the newest commit of one branch, in memory, and takes every file inline, without LFS or Xet.
"""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

import pytest
import transformers
from huggingface_hub import constants, hf_api, set_client_factory
from huggingface_hub.utils._http import default_client_factory

USER = "tester"
TOKEN = "hf_stand_in"

_API_ROUTE = re.compile(r"/api/\w+/(?P<repo>[^/]+/[^/]+)(?:/(?P<action>[^/]+)(?:/[^/]+(?:/(?P<path>.+))?)?)?")
_FILE_ROUTE = re.compile(r"/(?:datasets/)?(?P<repo>[^/]+/[^/]+)/(?P<action>resolve)/[^/]+/(?P<path>.+)")


class Hub(ThreadingHTTPServer):
    """`repos` maps a repository's id to its files, each a path and its bytes. `private` holds the private ids."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.private = set()

    def commit_hash(self, repo):
        return _digest(repr(sorted((path, _digest(data)) for path, data in self.repos[repo].items())).encode())


@contextlib.contextmanager
def hub_stand_in(cache_folder):
    """Serve a Hub, and point this process and its children at it, with an empty cache and a made-up token."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        settings = {"HF_HUB_CACHE": str(cache_folder), "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
        for name, value in settings.items():
            patch.setattr(constants, name, value)
            patch.setenv(name, str(value))
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_TOKEN", TOKEN)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
        # These two clients keep the endpoint that they were made with.
        patch.setattr(hf_api.api, "endpoint", hub.url)
        patch.setattr(transformers.utils.hub, "_hf_api", None)

        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        set_client_factory(lambda: _client_confined_to(hub.url))
        try:
            yield hub
        finally:
            set_client_factory(default_client_factory)
            hub.shutdown()


def _client_confined_to(url):
    def refuse_other_hosts(request):
        if not str(request.url).startswith(f"{url}/"):
            pytest.fail(f"A request for {request.url} would have left the stand-in.")

    client = default_client_factory()
    client.event_hooks["request"].insert(0, refuse_other_hosts)
    return client


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def route(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.command == "POST" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.refuse("Unauthorized", status=401)
        if path == "/api/whoami-v2":
            return self.reply({"name": USER, "type": "user", "orgs": []})
        if path == "/api/repos/create":
            return self.create(json.loads(body))

        route = _API_ROUTE.fullmatch(path) or _FILE_ROUTE.fullmatch(path)
        if route is None or route["repo"] not in hub.repos:
            return self.refuse("RepoNotFound")
        repo, files = route["repo"], hub.repos[route["repo"]]
        match route["action"]:
            case None | "revision":
                siblings = [{"rfilename": name} for name in files]
                self.reply({"id": repo, "sha": hub.commit_hash(repo), "siblings": siblings})
            case "preupload":
                answer = {"uploadMode": "regular", "shouldIgnore": False}
                self.reply({"files": [{"path": file["path"], **answer} for file in json.loads(body)["files"]]})
            case "commit":
                self.commit(repo, map(json.loads, body.splitlines()))
            case "tree":
                self.list_folder(files, route["path"])
            case "resolve" if route["path"] in files:
                data = files[route["path"]]
                self.reply(data, {"X-Repo-Commit": hub.commit_hash(repo), "ETag": f'"{_digest(data)}"'})
            case _:
                self.refuse("EntryNotFound")
        return None

    do_GET = do_HEAD = do_POST = route

    def create(self, request):
        repo = f"{request['organization'] or USER}/{request['name']}"
        if repo not in self.server.repos and request.get("visibility") == "private":
            self.server.private.add(repo)
        self.server.repos.setdefault(repo, {})
        self.reply({"url": f"{self.server.url}/{repo}"})

    def commit(self, repo, operations):
        files = self.server.repos[repo]
        for operation in operations:
            if operation["key"] == "file":
                files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
            elif operation["key"] == "deletedFile":
                del files[operation["value"]["path"]]
        commit_hash = self.server.commit_hash(repo)
        self.reply({"commitUrl": f"{self.server.url}/{repo}/commit/{commit_hash}", "commitOid": commit_hash})

    def list_folder(self, files, folder):
        entries = [
            {"type": "file", "path": path, "size": len(data), "oid": _digest(data)}
            for path, data in files.items()
            if folder is None or path.startswith(f"{folder}/")
        ]
        folders = {str(parent) for entry in entries for parent in PurePosixPath(entry["path"]).parents[:-1]}
        below = sorted(path for path in folders if folder is None or path.startswith(f"{folder}/"))
        entries += [{"type": "directory", "path": path, "oid": _digest(path.encode())} for path in below]
        return self.reply(entries) if entries or folder is None else self.refuse("EntryNotFound")

    def refuse(self, code, status=404):
        self.reply({"error": code}, {"X-Error-Code": code}, status)

    def reply(self, content, headers=None, status=200):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(data)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *args):
        """Keep requests off the test output."""
