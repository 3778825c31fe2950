"""A registry that serves the one image of an OCI layout under any name: `registry.py FOLDER HOST`. Prints its port."""

import http.server
import json
import sys
from pathlib import Path

FOLDER = Path(sys.argv[1])
(TOP,) = json.loads((FOLDER / "index.json").read_text())["manifests"]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        digest = self.path.partition("sha256:")[2] or TOP["digest"].removeprefix("sha256:")
        body = (FOLDER / "blobs/sha256" / digest).read_bytes()
        self.send_response(404 if "absent" in self.path else 200)
        self.send_header("Content-Type", TOP["mediaType"])
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


with http.server.ThreadingHTTPServer((sys.argv[2], 0), Handler) as server:
    print(server.server_port, TOP["digest"], flush=True)
    server.serve_forever()
