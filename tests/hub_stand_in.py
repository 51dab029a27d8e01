"""Enough of the Hub, on loopback, for the real huggingface_hub client to push and pull."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_test"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs, self.trees, self.private, self.messages = {}, {}, set(), []
        self.mirrored = {"org/resnet", "me/resnet-bank"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def commit(self, repo, files, ref="main"):
        sha = hashlib.sha1(f"{repo}{len(self.trees)}".encode()).hexdigest()
        self.trees[sha] = files
        self.refs.setdefault(repo, {})[ref] = sha
        return sha

    def files(self, repo, ref="main"):
        return self.trees[self.refs[repo][ref]]


class Handler(BaseHTTPRequestHandler):
    """A client asks for a fault with `POST /fail`, whose body is a pattern of the paths that then answer 500."""

    def log_message(self, *_):
        pass

    def reply(self, status=200, body=None, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body or {}).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        allowed = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if url.path == "/fail":
            hub.failing = body.decode()
            return self.reply()
        if getattr(hub, "failing", "") and re.search(hub.failing, url.path):
            return self.reply(500)
        if url.path == "/api/validate-yaml":
            return self.reply()
        if not allowed and (self.command == "POST" or "whoami" in url.path):
            return self.reply(401, {"error": "Invalid credentials in Authorization header"})
        if "whoami" in url.path:
            return self.reply(body={"name": "me", "auth": {"accessToken": {"role": "write"}}})
        if url.path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked.get('organization') or 'me'}/{asked['name']}"
            if repo not in hub.refs:
                hub.commit(repo, {})
                if asked.get("private") or asked.get("visibility") == "private":
                    hub.private.add(repo)
            return self.reply(body={"url": f"{hub.url}/{repo}"})

        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)(?:/(.+))?)?", url.path)
        repo, verb, ref, name = (unquote(part or "") for part in match.groups()) if match else ("",) * 4
        if repo not in hub.refs or (repo in hub.private and not allowed):
            return self.reply(404 if allowed else 401, X_Error_Code="RepoNotFound")
        if verb == "branch":
            hub.refs[repo].setdefault(ref, hub.refs[repo]["main"])
            return self.reply()
        sha = hub.refs[repo].get(ref or "main", ref)
        if sha not in hub.trees:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        files = dict(hub.trees[sha])
        if verb == "resolve":
            if name not in files and repo in hub.mirrored:  # a mirror drops the Hub's headers
                return self.reply(404)
            if name not in files:
                return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
            return self.reply(body=files[name], X_Repo_Commit=sha, ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"')
        if verb == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            return self.reply(
                body={"files": [{"path": p, "uploadMode": "regular", "shouldIgnore": False} for p in paths]}
            )
        if verb == "commit":
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "header":
                    hub.messages.append(line["value"]["summary"])
                elif line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                else:
                    del files[line["value"]["path"]]
            pull_request = "create_pr" in parse_qs(url.query)
            sha = hub.commit(repo, files, "refs/pr/1" if pull_request else ref)
            links = {"commitUrl": f"{hub.url}/{repo}/commit/{sha}", "pullRequestUrl": f"{hub.url}/{repo}/discussions/1"}
            return self.reply(body={"commitOid": sha, **links})
        siblings = [{"rfilename": name} for name in files]
        return self.reply(body={"id": repo, "sha": sha, "private": repo in hub.private, "siblings": siblings})

    do_HEAD = do_POST = do_GET


def client_environment(hub, home):
    """For a subprocess, since the client reads these when it is imported."""
    return {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN": TOKEN,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
    }
