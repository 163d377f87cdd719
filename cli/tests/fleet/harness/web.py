"""A web server for a guest's loopback. It answers with what it was sent."""

import base64
import hashlib
import http.server
import json
import sys

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, body, headers=()):
        self.send_response(200)
        for name, value in [*headers, ("Content-Length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if self.headers["Upgrade"] == "websocket":
            return self.shout_back()
        seen = {name.lower(): value for name, value in self.headers.items()}
        seen.update(path=self.path, connection_from=self.client_address[1])
        cookies = [("Set-Cookie", "app=1; Domain=localhost"), ("Set-Cookie", "mayfly_token=forged")]
        self.answer(json.dumps(seen).encode(), [*cookies, ("Connection", "x-hop"), ("X-Hop", "1")])

    def do_POST(self):
        self.answer(self.rfile.read(int(self.headers["Content-Length"])))

    def do_PUT(self):
        """Sends each chunk back as it comes."""
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        size = None
        while size != 0:
            line = self.rfile.readline()
            size = int(line, 16)
            self.wfile.write(line + self.rfile.read(size + 2))

    def shout_back(self):
        """Answers each short text frame in capitals."""
        accept = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode())
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(accept.digest()).decode())
        self.end_headers()
        while head := self.rfile.read(6):
            masked = self.rfile.read(head[1] & 127)
            text = bytes(byte ^ head[2 + index % 4] for index, byte in enumerate(masked))
            self.wfile.write(bytes([0x81, len(text)]) + text.upper())
        self.close_connection = True


server = http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
print("listening", flush=True)
server.serve_forever()
