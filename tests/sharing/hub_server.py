"""As much of the Hub's HTTP interface as the real client needs to push and load an adapter, on the loopback."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import RepoCard

USER, TOKEN = "ada", "hf_loopback"


class HubError(Exception):
    def __init__(self, status, code, **headers):
        self.status, self.headers = status, {"X-Error-Code": code, "X-Error-Message": code} | headers


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})
    refs: dict = field(default_factory=lambda: {"main": "0" * 40})

    def resolve_revision(self, revision):
        if (sha := self.refs.get(revision, revision)) not in self.commits:
            raise HubError(404, "RevisionNotFound")
        return sha

    def get_files(self, revision="main"):
        return self.commits[self.resolve_revision(revision)]

    def commit_files(self, files, revision="main", to=None):
        sha = hashlib.sha1(repr((id(self), len(self.commits), files)).encode()).hexdigest()
        self.commits[sha] = self.get_files(revision) | files
        self.refs[to or revision] = sha
        return sha


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos = {}
        self.url = f"http://127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        """Log nothing."""

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        try:
            self.response_headers, status = {}, 200
            content = self.handle_post(url, body) if self.command == "POST" else self.handle_get(url.path)
        except HubError as error:
            self.response_headers, status, content = error.headers, error.status, {"error": "rejected"}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (self.response_headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = handle_request

    @property
    def is_authenticated(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def get_repo(self, name):
        repo = self.server.repos.get(name)
        if repo is None or (repo.private and not self.is_authenticated):
            raise HubError(404 if self.is_authenticated else 401, "RepoNotFound")
        return repo

    def handle_get(self, path):
        if path == "/api/whoami-v2" and self.is_authenticated:
            return {"name": USER}
        if match := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path):
            repo, revision = self.get_repo(match[1]), unquote(match[2] or "main")
            siblings = [{"rfilename": name} for name in repo.get_files(revision)]
            return {
                "id": match[1],
                "private": repo.private,
                "sha": repo.resolve_revision(revision),
                "siblings": siblings,
            }
        if match := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            repo = self.get_repo(match[1])
            sha = repo.resolve_revision(unquote(match[2]))
            if (content := repo.get_files(sha).get(unquote(match[3]))) is None:
                raise HubError(404, "EntryNotFound", **{"X-Repo-Commit": sha})
            self.response_headers = {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
            return content
        raise HubError(404, "EntryNotFound")

    def handle_post(self, url, body):
        if not self.is_authenticated:
            raise HubError(401, "Unauthorized")
        if url.path == "/api/validate-yaml":
            RepoCard(json.loads(body)["content"])
            return {}
        if url.path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request.get('organization') or USER}/{request['name']}"
            self.server.repos.setdefault(
                name, Repo(bool(request.get("private")) or request.get("visibility") == "private")
            )
            return {"url": f"{self.server.url}/{name}"}
        name, action, revision = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/(.+)", url.path).groups()
        repo, revision = self.get_repo(name), unquote(revision)
        if action == "branch":
            repo.refs.setdefault(revision, repo.refs["main"])
            return {}
        if action == "preupload":
            files = json.loads(body)["files"]
            return {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        lines = [json.loads(line) for line in body.splitlines()]
        files = {o["value"]["path"]: base64.b64decode(o["value"]["content"]) for o in lines if o["key"] == "file"}
        proposed = "create_pr" in parse_qs(url.query)
        sha, page = repo.commit_files(files, revision, "refs/pr/1" if proposed else None), f"{self.server.url}/{name}"
        pull_request = f"{page}/discussions/1" if proposed else None
        return {"commitUrl": f"{page}/commit/{sha}", "commitOid": sha, "pullRequestUrl": pull_request}
