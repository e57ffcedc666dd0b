"""A mock Hugging Face Hub on loopback, which serves a directory as the dataset `lab/scans`."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_ROUTES = {
    "list": "/api/datasets/lab/scans/tree/main",
    "info": "/api/datasets/lab/scans/paths-info/main",
    "read": "/datasets/lab/scans/resolve/main",
}
_PAGE_SIZE = 4


class MockHubServer(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.request_log = []
        """The kind and path of each request that was served. The kinds are list, info, range or file."""
        self.get_error_response = lambda kind: None
        """Maps a request's kind to the (status, headers) of an error response, or to None to serve it."""

    def get_requested_paths(self, kind):
        return [path for request_kind, path in self.request_log if request_kind == kind]


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        route = next((name for name, prefix in _ROUTES.items() if url.path.startswith(prefix)), None)
        if route is None:  # the Hub does not distinguish a missing repository from a private one
            return self._send_response(401, {"X-Error-Message": "Invalid username or password."})
        read_kind = "range" if "Range" in self.headers else "file"
        kind = read_kind if route == "read" else route
        if error_response := self.server.get_error_response(kind):
            return self._send_response(*error_response)
        key = unquote(url.path.removeprefix(_ROUTES[route])).strip("/")
        self.server.request_log.append((kind, key))
        if not (path := self.server.root / key).exists():
            return self._send_response(404, {"X-Error-Code": "EntryNotFound"})
        return getattr(self, f"_handle_{kind}")(path, parse_qs(body or url.query))

    do_POST = do_GET

    def _handle_list(self, directory, query):
        start = int(query.get("cursor", [0])[0])
        children = sorted(directory.iterdir())
        link = f'<{self.server.url}{urlsplit(self.path).path}?cursor={start + _PAGE_SIZE}>; rel="next"'
        self._send_entries(
            children[start : start + _PAGE_SIZE], {"Link": link} if children[start + _PAGE_SIZE :] else {}
        )

    def _handle_info(self, root, query):
        self._send_entries([root / key for key in query["paths"] if (root / key).exists()], {})

    def _handle_range(self, path, _):
        first_byte, last_byte = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self._send_response(206, {}, path.read_bytes()[first_byte : last_byte + 1])

    def _handle_file(self, path, _):
        self._send_response(200, {}, path.read_bytes())

    def _send_entries(self, paths, headers):
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(self.server.root)),
                "size": path.stat().st_size if path.is_file() else 0,
                "oid": f"{path.stat().st_mtime_ns:040x}",
            }
            for path in paths
        ]
        self._send_response(200, headers, json.dumps(entries).encode())

    def _send_response(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """Disable the access log, which would mix with the command's output."""


@contextmanager
def start_mock_hub(root):
    with MockHubServer(root) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
