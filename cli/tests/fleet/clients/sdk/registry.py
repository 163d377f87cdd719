"""A registry on loopback whose every name is one busybox image, behind a token service."""

import base64
import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# The fleet's own MAYFLY_REGISTRY_AUTH is the same, so a pull that used that would succeed.
LOGIN = {"username": "ali", "password": "sesame"}
PROGRAMS = "sh cat chmod chown cp find grep httpd id ln mkdir sleep stat wget"


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def busybox():
    """Its manifest, and its blobs by digest."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as tar:
        tar.add("/bin/busybox", "bin/busybox")
        for program in PROGRAMS.split():
            link = tarfile.TarInfo(f"bin/{program}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            tar.addfile(link)
    layer = layer.getvalue()
    settings = {"Env": ["FROM_IMAGE=kept"], "User": "7", "WorkingDir": "/ignored"}
    config = json.dumps({"config": settings, "rootfs": {"diff_ids": [digest(layer)]}}).encode()
    described = [{"mediaType": "tar", "digest": digest(blob), "size": len(blob)} for blob in (config, layer)]
    manifest = json.dumps({"config": described[0], "layers": described[1:]}).encode()
    return manifest, {digest(blob): blob for blob in (config, layer)}


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.manifest, self.blobs = busybox()
        self.host = f"127.0.0.1:{self.server_port}"
        # Tests point these at another registry.
        self.tokens_at = self.blobs_at = self.host
        self.connections = 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        self.server.connections += 1
        # A client tries TLS first, and must not be left waiting.
        if self.rfile.peek(1).startswith(b"G"):
            super().handle()

    def do_GET(self):
        registry, shown, last = self.server, self.headers["Authorization"], self.path.split("/")[-1]
        if self.path.startswith("/token"):
            pair = base64.b64encode(":".join(LOGIN.values()).encode()).decode()
            self.answer(200 if shown == f"Basic {pair}" else 401, b'{"token": "good"}')
        elif self.path.startswith("/signed/"):
            self.answer(200, registry.blobs[last])
        elif shown != "Bearer good":
            self.answer(
                401, headers={"WWW-Authenticate": f'Bearer realm="http://{registry.tokens_at}/token"'}
            )
        elif "/blobs/" in self.path:
            self.answer(307, headers={"Location": f"http://{registry.blobs_at}/signed/{last}"})
        else:
            self.answer(200, registry.manifest)

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
