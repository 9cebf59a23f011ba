"""A model hub on loopback, which serves files by name as a plain mirror does, and may list them."""

import contextlib
import hashlib
import http.server
import json
import re
import threading

NAME, COMMIT = "someone/tiny", "0123456789" * 4


class Hub(http.server.ThreadingHTTPServer):
    """Serves `folder` under any model's name. `statuses` has answers for some files instead."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.requests, self.statuses, self.absent = folder, [], {}, 404
        self.lists = False
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, found = self.server, re.fullmatch(f"/.+/resolve/(?:main|{COMMIT})/(.+)", self.path)
        hub.requests.append(self.path)
        if hub.lists and "/tree/main" in self.path:
            names = sorted(str(path.relative_to(hub.folder)) for path in hub.folder.rglob("*.*"))
            entries = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names]
            self.send_response(200)
            self.end_headers()
            return json.dumps(entries).encode()
        is_there = found and (hub.folder / found[1]).is_file()
        status = hub.statuses.get(found[1], 200) if is_there else hub.absent
        data = (hub.folder / found[1]).read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        if status == 200:
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder):
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
