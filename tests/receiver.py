"""A webhook receiver on the loopback address."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        self.server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.open.wait()
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.end_headers()


@contextmanager
def receiver(*statuses):
    """It answers with these statuses and then with 200, as long as `open` is set."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.statuses, server.open = [], list(statuses), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/hooks/a-secret-path"
        server.handle_error = lambda *_: None
        server.open.set()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.open.set()
            server.shutdown()
