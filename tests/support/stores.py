"""Stand-ins on loopback for S3 and for Hugging Face's hub. Each logs its requests, and can be made to fail."""

import contextlib
import hashlib
import json
import logging
import threading
from urllib.parse import unquote

from werkzeug import Request, Response
from werkzeug.serving import make_server


class Server:
    """Serves a WSGI application. `interfere` sees each request first, and may return a response in its place."""

    def __init__(self, application):
        self._application = application
        self.reset()
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.interfere, self.log = lambda _: None, []

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    @contextlib.contextmanager
    def stalling(self, part):
        """Inside, requests that mention `part` get no answer. Yields those that have come."""
        over, stalled = threading.Event(), []

        def stall(request):
            if part in unquote(request.full_path):
                stalled.append(request)
                over.wait(60)

        self.interfere = stall
        try:
            yield stalled
        finally:
            self.interfere = lambda _: None
            over.set()

    def _answer(self, environ, start):
        request = Request(environ)
        self.log.append(("PART" if request.range else request.method, unquote(request.full_path).rstrip("?")))
        return (self.interfere(request) or self._application)(environ, start)


class S3(Server):
    """moto's server. Objects are put straight into its memory, so the log has only the engine's requests."""

    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends
        from moto.server import create_backend_app

        super().__init__(create_backend_app("s3"))
        self._objects = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._buckets = 0

    def new_bucket(self):
        self._buckets += 1
        self.bucket = f"bucket{self._buckets}"
        self.root = f"s3://{self.bucket}"
        self._objects.create_bucket(self.bucket, "us-east-1")

    def put(self, key, data):
        self._objects.put_object(self.bucket, key, data)

    def upload(self, folder, key):
        """Returns the URL."""
        for file in filter(lambda file: file.is_file(), folder.rglob("*")):
            self.put(f"{key}/{file.relative_to(folder)}", file.read_bytes())
        return f"{self.root}/{key}"

    def delete(self, prefix):
        for key in [key for key in self._objects.get_bucket(self.bucket).keys if key.startswith(prefix)]:
            self._objects.delete_object(self.bucket, key)

    def downloads(self):
        """The keys that have been read whole."""
        paths = [path for method, path in self.log if method == "GET" and "?" not in path]
        return sorted(path.removeprefix(f"/{self.bucket}/") for path in paths)

    def fail(self, part, status, code):
        """Refuses the requests that mention `part`. Like some proxies, it quotes their credentials."""

        def refuse(request):
            body = f"<Error><Code>{code}</Code><Message>{request.headers['Authorization']}</Message></Error>"
            return Response(body, status) if part in unquote(request.full_path) else None

        self.interfere = refuse


class Hub(Server):
    """The routes of the hub that huggingface_hub downloads a model's files through."""

    def __init__(self):
        super().__init__(Request.application(self._route))
        self._commits = {}  # by repository and revision

    def publish(self, repo, files, revision="main"):
        """Returns the commit. `files` is a folder, or a dict of bytes."""
        if not isinstance(files, dict):
            files = files_of(files)
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self._commits[repo, revision] = self._commits[repo, commit] = commit, files
        return commit

    def downloads(self):
        """The files that have been read."""
        return sorted(path.split("/", 5)[5] for method, path in self.log if method == "GET" and "/resolve/" in path)

    def _route(self, request):
        owner, name, *rest = request.path.removeprefix("/api/models").strip("/").split("/")
        action, tail = (rest[0], "/".join(rest[1:])) if rest else ("revision", "main")
        known = {revision: each for (repo, revision), each in self._commits.items() if repo == f"{owner}/{name}"}
        revision = next((each for each in known if f"{tail}/".startswith(f"{each}/")), None)
        if revision is None:
            return Response("", 404, {"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"})
        (commit, files), path = known[revision], tail.removeprefix(revision).lstrip("/")
        oids = {file: hashlib.sha1(data).hexdigest() for file, data in files.items()}
        if action == "revision":
            siblings = [{"rfilename": file} for file in files]
            return Response(json.dumps({"id": f"{owner}/{name}", "sha": commit, "siblings": siblings}))
        if action == "tree" and not path:
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": oids[file]} for file in files]
            return Response(json.dumps(tree))
        if action == "resolve" and path in files:
            return Response(files[path], headers={"X-Repo-Commit": commit, "ETag": f'"{oids[path]}"'})
        return Response("", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})


def files_of(folder, prefix=""):
    return {f"{prefix}{file.relative_to(folder)}": file.read_bytes() for file in folder.rglob("*") if file.is_file()}
