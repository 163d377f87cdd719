"""The servers of the suite's own internet. Each logs all that reaches it, as JSON lines in ./log.

Site N has the address 203.0.113.N and the names *.hN.test. It runs until stdin closes.
"""
import base64
import gzip
import hashlib
import http.server
import json
import os
import re
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
import time
import urllib.parse
import zipfile
from pathlib import Path

SITES = int(sys.argv[1])
ROUTER = "198.51.100.1"
SPECIAL = {
    "private": "10.1.0.{}",
    "loopback": "127.0.0.1",
    "worker": "198.51.100.2",
    "metadata": "169.254.169.254",
}
LOG = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def log(kind, to, **more):
    os.write(LOG, json.dumps({"kind": kind, "to": to, **more}).encode() + b"\n")


def resolve(name):
    found = re.search(r"([^.]+)\.h(\d+)\.test$", name.lower())
    return found and SPECIAL.get(found[1], "203.0.113.{}").format(found[2])


def shell(script):
    environment = {"PATH": "/usr/bin:/usr/local/bin", "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run(["sh", "-ec", script], check=True, env=environment, stdout=subprocess.DEVNULL, umask=0o22)


def make_certificates():
    names = ",".join(f"DNS:*.h{site}.test" for site in range(1, SITES + 1))
    new = "openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    leaf = f"-subj /CN=site -addext 'subjectAltName={names}' -addext basicConstraints=CA:FALSE"
    shell(f"""exec 2>openssl.log
        {new} -subj /CN=suite -addext keyUsage=keyCertSign -keyout ca.key -out ca.pem
        {new} {leaf} -CA ca.pem -CAkey ca.key -keyout good.key -out good.pem
        {new} {leaf} -keyout forged.key -out forged.pem""")


def make_repositories():
    shell("""mkdir -p www/simple/greeting www/apt deb/DEBIAN deb/usr/share
        echo from apt >deb/usr/share/greeting
        printf 'Package: greeting\nVersion: 1\nArchitecture: all\nMaintainer: suite\nDescription: greets\n' \
            >deb/DEBIAN/control
        dpkg-deb -Zgzip --build deb www/apt/greeting.deb
        git init -q -b main work && cd work && echo from git >greeting && git add greeting
        git -c user.name=suite -c user.email=suite@test commit -q -m greet
        git update-server-info && mv .git ../www/repo.git""")
    deb = Path("www/apt/greeting.deb").read_bytes()
    where = f"Filename: greeting.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    Path("www/apt/Packages").write_text(Path("deb/DEBIAN/control").read_text() + where)
    with zipfile.ZipFile("www/simple/greeting/greeting-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "print('from pip')")
        wheel.writestr("greeting-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n")
        wheel.writestr("greeting-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("greeting-1.dist-info/RECORD", "")


class Resolver(socketserver.BaseRequestHandler):
    def handle(self):
        query, server = self.request
        labels, end = [], 12
        while query[end]:
            labels.append(query[end + 1 : end + 1 + query[end]].decode())
            end += 1 + query[end]
        name, kind = ".".join(labels).lower(), int.from_bytes(query[end + 1 : end + 3], "big")
        log("lookup", name, type=kind)
        address, answer = resolve(name), b""
        if address and kind == 1:
            answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(address)
        header = struct.pack("!5H", 0x8180 if address else 0x8183, 1, bool(answer), 0, 0)
        server.sendto(query[:2] + header + query[12 : end + 5] + answer, self.client_address)


def echo(peer, to):
    while data := peer.recv(1 << 16):
        peer.sendall(data)


def greet(peer, to):
    peer.sendall(b"220 hello\n")
    echo(peer, to)


def sink(peer, to):
    while data := peer.recv(1 << 20):
        log("data", to, bytes=len(data))


def spellings(text):
    token = text.split(" ")[-1]
    encoded = [base64.b64encode(whole.encode()).decode() for whole in (token, text)]
    return [text, json.dumps(text), urllib.parse.quote(text, safe=""), *encoded]


class Web(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        log("request", self.connection.getsockname()[0], method=self.command, path=self.path, headers=headers)
        self.rfile.read(int(headers.get("content-length", 0)))
        given = headers.get("authorization", "")
        echoed = "".join(f"<{spelling}>\n" for spelling in spellings(given)).encode()
        if self.path.startswith(("/simple/", "/apt/", "/repo.git/")):
            super().do_GET()
        elif self.path.startswith("/bytes/"):
            self.reply(bytes(int(self.path[7:])))
        elif self.path == "/echo":
            self.reply(echoed, {"X-Echo": given})
        elif self.path == "/gzip":
            self.reply(gzip.compress(echoed), {"Content-Encoding": "gzip"})
        elif self.path == "/drip":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            for start in range(0, len(echoed), 7):
                piece = echoed[start : start + 7]
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
                time.sleep(0.005)
            self.wfile.write(b"0\r\n\r\n")
        else:
            self.reply(b"hello\n")

    do_POST = do_DELETE = do_GET

    def reply(self, body, headers={}):
        self.send_response(200)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def web(peer, to):
    Web(peer, peer.getpeername(), None, directory="www")


def secure_web(peer, to):
    def context(name):
        made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        made.load_cert_chain(f"{name}.pem", f"{name}.key")
        return made

    def choose(connection, name, _):
        log("hello", to, name=name)
        if name and name.startswith("forged."):
            connection.context = context("forged")

    good = context("good")
    good.sni_callback = choose
    with good.wrap_socket(peer, server_side=True) as secured:
        web(secured, to)


def proxy(peer, to):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := peer.recv(1)):
        head += byte
    host, port = head.split()[1].decode().split(":")
    log("tunnel", host, port=int(port))
    if base64.b64encode(b"fleet:sesame") not in head:
        return peer.sendall(b"HTTP/1.1 407 Who\r\n\r\n")

    def copy(source, target):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)

    with socket.create_connection((resolve(host) or host, int(port))) as onward:
        peer.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        background(copy, peer, onward)
        copy(onward, peer)


def background(work, *arguments):
    def run():
        try:
            work(*arguments)
        except OSError:
            pass

    threading.Thread(target=run, daemon=True).start()


def listen(port, handle, family=socket.AF_INET):
    def serve(peer, source):
        to = peer.getsockname()[0]
        log("connection", to, port=port, source=source[0])
        try:
            with peer:
                handle(peer, to)
        finally:
            log("end", to, port=port)

    def accept(server):
        while True:
            background(serve, *server.accept())

    background(accept, socket.create_server(("", port), family=family))


def sniff(kind, protocol):
    def read(raw):
        while packet := raw.recv(1 << 16):
            log(kind, socket.inet_ntoa(packet[16:20]))

    background(read, socket.socket(socket.AF_INET, socket.SOCK_RAW, protocol))


make_certificates()
make_repositories()
for number, handler in {80: web, 443: secure_web, 3128: proxy, 7: echo, 8: echo, 9: sink, 25: greet}.items():
    listen(number, handler)
listen(7, echo, socket.AF_INET6)
sniff("udp", socket.IPPROTO_UDP)
sniff("icmp", socket.IPPROTO_ICMP)
background(socketserver.UDPServer((ROUTER, 53), Resolver).serve_forever)
print("ready", flush=True)
sys.stdin.read()
