"""A local server that answers as Google Cloud Storage does, with a folder's files."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Bucket(ThreadingHTTPServer):
    """The bucket `denied` refuses all, `silent` never answers, and any other holds the folder."""

    daemon_threads = True

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.requests = []
        self.bytes_sent = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        match = re.fullmatch(r"/storage/v1/b/([^/]+)/o(?:/(.*))?", url.path)
        if match is None:  # it asks for credentials, which this machine has none of
            return self.answer(404)
        self.server.requests.append(self.path)
        if match[1] == "denied":
            return self.answer(403, b'{"error": {"message": "no access"}}')
        if match[1] == "silent":
            return time.sleep(30)
        if match[2] is None:
            return self.list_files(parse_qs(url.query))
        return self.send_file(self.server.folder / unquote(match[2]))

    def list_files(self, query):
        start = query.get("startOffset", [""])[0]
        end = query.get("endOffset", ["\uffff"])[0]
        items = []
        for file in sorted(self.server.folder.rglob("*")):
            name = file.relative_to(self.server.folder).as_posix()
            if file.is_file() and start <= name < end:
                items.append({"name": name, "generation": "1", "size": str(file.stat().st_size)})
        self.answer(200, json.dumps({"items": items}).encode())

    def send_file(self, file):
        if not file.is_file():
            return self.answer(404)
        content = file.read_bytes()
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted is None:
            return self.answer(200, content)
        start = int(wanted[1])
        if start >= len(content):
            return self.answer(416)
        part = content[start : int(wanted[2] or len(content)) + 1]
        span = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return self.answer(206, part, {"Content-Range": span})

    def answer(self, status, content=b"", headers=None):
        self.server.bytes_sent += len(content)
        self.send_response(status)
        usual = {"Content-Length": len(content), "x-goog-generation": "1"}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)
