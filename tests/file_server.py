"""An HTTP server on loopback that misbehaves on request. It also answers as a proxy, for its own files."""

import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        file = server.folder / url.path.lstrip("/")
        if server.authorization not in (None, self.headers["Authorization"]):
            return self.send_error(401)
        if server.query not in ("", f"?{url.query}"):
            return self.send_error(403)
        if not file.is_file():
            return self.send_error(404)
        fault = server.faults.pop(0) if server.faults else None
        if fault and fault < 600:
            return self.send_error(fault)
        server.downloads[file.name] += 1
        content = server.spoil.pop(file.name, bytes)(file.read_bytes())
        first = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.ranges else 0
        self.send_response(206 if first else 200)
        self.send_header("Content-Length", str(len(content) - first))
        self.end_headers()
        body = content[first:fault]
        server.sent += len(body)
        size = len(body) // 10 + 1
        for start in range(0, len(body), size):
            time.sleep(server.pause_s)
            self.wfile.write(body[start : start + size])

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, port=0):
    """`faults` holds, for each coming request, an HTTP status or the byte at which to hang up."""
    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}"
        server.downloads, server.sent = Counter(), 0
        server.spoil, server.faults, server.ranges, server.pause_s = {}, [], True, 0
        server.authorization, server.query = None, ""
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
