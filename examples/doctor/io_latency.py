"""Verdict: io. Each sample is a request to a server that takes 10 ms to answer."""

import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from torch.utils.data import DataLoader, Dataset


class SlowStore(BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(0.01)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.path.encode().ljust(256))

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


class Objects(Dataset):
    def __init__(self, port):
        self.port = port
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def __len__(self):
        return 200_000

    def __getitem__(self, index):
        with self.opener.open(f"http://127.0.0.1:{self.port}/{index}") as response:  # cause
            return torch.tensor(list(response.read()))


server = Server(("127.0.0.1", 0), SlowStore)
threading.Thread(target=server.serve_forever, daemon=True).start()
loader = DataLoader(Objects(server.server_port), batch_size=16, num_workers=2)
for _ in loader:
    time.sleep(0.02)
