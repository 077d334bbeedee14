"""A model hub on localhost that serves folders, and keeps a list of what it was asked."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

SECRET = "hf_secret"


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        self.server.requests.append(self.path)
        steps = unquote(urlsplit(self.path).path).strip("/").split("/")
        is_api = steps[0] == "api"
        owner, name, action, revision, *rest = [*steps[2 * is_api :], "", ""]
        if owner == "private" and self.headers.get("Authorization") != f"Bearer {SECRET}":
            return self.reply(401, X_Error_Code="RepoNotFound")
        revisions = self.server.repositories.get(f"{owner}/{name}", {})
        by_commit = {commit_of(folder): folder for folder in revisions.values()}
        folder = (revisions | by_commit).get(revision or "main")
        if folder is None:
            return self.reply(404, X_Error_Code="RevisionNotFound" if revisions else "RepoNotFound")
        commit, file = commit_of(folder), folder.joinpath(*rest)
        if not file.exists():
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if not is_api:
            body = file.read_bytes()
            tag = f'"{hashlib.sha1(body).hexdigest()}"'
            return self.reply(200, body, X_Repo_Commit=commit, ETag=tag)
        names = [path.name for path in folder.iterdir()]
        tree = [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in names]
        about = {"id": name, "sha": commit, "siblings": [{"rfilename": each} for each in names]}
        return self.reply(200, json.dumps(tree if action == "tree" else about).encode())

    def do_HEAD(self):
        self.do_GET()


@contextmanager
def serving(repositories):
    """Each repository maps revisions to folders. Those of the owner "private" need `SECRET`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repositories, server.requests = repositories, []
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
