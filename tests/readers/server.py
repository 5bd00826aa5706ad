"""An HTTP server on loopback that fails to order: `python server.py`.

It serves the working folder, and under /bucket a copy of it in moto. Files in .control steer it:
each `fail-*` is used up by one request, and holds a status or "drop"; `no-ranges` ignores ranges;
`next-page` holds a number of times for which a listing's later pages fail;
with `together`, a file is sent only once four are being asked for. `log` lists the GETs.
"""

import contextlib
import gzip
import http.client
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from moto.server import ThreadedMotoServer


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    together = threading.Barrier(4, timeout=10)

    def log_message(self, *args):
        pass

    def do_HEAD(self):
        self.answer(None)

    def do_GET(self):
        with (CONTROL / "log").open("a") as log:
            log.write(self.path + "\n")
        if (CONTROL / "together").exists():
            self.together.wait()
        for file in sorted(CONTROL.glob("fail-*")):
            with contextlib.suppress(FileNotFoundError):
                fault = file.read_text()
                file.unlink()
                break
        else:
            fault = None
        later = CONTROL / "next-page"
        if (
            "continuation-token" in self.path
            and later.exists()
            and (left := int(later.read_text()))
        ):
            later.write_text(str(left - 1))
            fault = "503"
        self.answer(fault)

    def answer(self, fault):
        path = Path(self.translate_path(self.path))
        if fault and fault != "drop":
            status = int(fault)
            headers = {}
            body = b""
        elif self.path.startswith("/bucket"):
            status, headers, body = self.from_s3()
        elif path.is_file():
            status, headers, body = self.from_file(path)
        else:
            return super().do_GET() if self.command == "GET" else super().do_HEAD()
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = fault == "drop"
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "drop" else body)

    def from_file(self, path):
        body = path.read_bytes()
        headers = {"ETag": f'"{path.stat().st_mtime_ns}"'}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not asked or (CONTROL / "no-ranges").exists():
            return 200, headers, body
        if "gzip" in self.headers.get("Accept-Encoding", ""):  # as some caches on the way do
            body = gzip.compress(body)
            headers["Content-Encoding"] = "gzip"
        headers["Content-Range"] = f"bytes {asked[1]}-{asked[2]}/{len(body)}"
        return 206, headers, body[int(asked[1]) : int(asked[2]) + 1]

    def from_s3(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", S3_PORT)) as connection:
            connection.request(self.command, self.path, headers=dict(self.headers))
            response = connection.getresponse()
            headers = {k: v for k, v in response.getheaders() if k.lower() != "connection"}
            return response.status, headers, response.read()


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def fill_bucket(folder):
    """In this process, since a thousand uploads would take seconds."""
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
    backend.create_bucket("bucket", "us-east-1")
    for path in folder.rglob("*"):
        if path.is_file():
            backend.put_object("bucket", path.relative_to(folder).as_posix(), path.read_bytes())


if __name__ == "__main__":
    CONTROL = Path(".control")
    s3 = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    s3.start()
    S3_PORT = s3.get_host_and_port()[1]
    fill_bucket(Path())
    server = Server(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
