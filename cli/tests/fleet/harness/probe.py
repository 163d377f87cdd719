"""Runs in a VM. Each line of stdin names a function here and its arguments, and gets a line in answer."""
import errno
import os
import socket
import struct
import sys
import time

socket.setdefaulttimeout(60)
held = {}


def lookup(name):
    return socket.gethostbyname(name)


def dial(host, port):
    return socket.create_connection((host if ":" in host else lookup(host), int(port)))


def ping(peer):
    peer.sendall(b"ping\n")
    return "echoed" if peer.recv(5) == b"ping\n" else "cut"


def tcp(host, port):
    with dial(host, port) as peer:
        return ping(peer)


def banner(host, port):
    with dial(host, port) as peer:
        return peer.recv(100).decode().strip()


def hold(host, port):
    held[host] = dial(host, port)
    return ping(held[host])


def reuse(host):
    return ping(held[host])


def outlast(host):
    return held[host].recv(1) or "cut"


def ask(peer, name, path="/"):
    peer.sendall(f"GET {path} HTTP/1.1\r\nHost: {name}\r\n\r\n".encode())
    reader = peer.makefile("rb")
    head = list(iter(lambda: reader.readline().strip().lower(), b""))
    length = sum(int(line[15:]) for line in head if line.startswith(b"content-length:"))
    return head[0].split()[1].decode() if head and len(reader.read(length)) == length else "cut"


def http(host, *names):
    """One request for each name, all on one connection."""
    with dial(host, 80) as peer:
        return " ".join(ask(peer, name) for name in names)


def https(host, server_name=None, name=None):
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        with context.wrap_socket(dial(host, 443), server_hostname=server_name) as peer:
            return ask(peer, name or server_name or host)
    except ssl.SSLEOFError:
        return "cut"


def download(host, size):
    with dial(host, 80) as peer:
        return ask(peer, host, f"/bytes/{size}")


def upload(host, pieces, pause):
    with dial(host, 9) as peer:
        for _ in range(int(pieces)):
            peer.sendall(bytes(1 << 14))
            time.sleep(float(pause))
        peer.shutdown(socket.SHUT_WR)
        return peer.recv(1) or "sent"


def knock(host, port):
    """Connects until it succeeds."""
    for failures in range(3000):
        if attempt("tcp", host, port) == "echoed":
            return "echoed at last" if failures else "echoed"
        time.sleep(0.05)


def datagram(peer, data, *address):
    with peer:
        peer.connect(address)
        peer.send(data)
        peer.recv(100)
        return "answered"


def udp(host, port):
    return datagram(socket.socket(type=socket.SOCK_DGRAM), b"ping", host, int(port))


def icmp(host):
    raw = socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_ICMP)
    # IP_RECVERR, without which a raw socket hears of few errors.
    raw.setsockopt(socket.IPPROTO_IP, 11, 1)
    return datagram(raw, b"\x08\x00\xf7\xff\0\0\0\0", host, 0)


def query(server, name, kind):
    """Asks any server for any type of record. Gives the reply's code and its count of answers."""
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    with socket.socket(type=socket.SOCK_DGRAM) as peer:
        peer.connect((server, 53))
        peer.send(struct.pack("!6H", 1, 0x100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, int(kind), 1))
        reply = peer.recv(512)
        return f"code {reply[3] & 15}, {reply[7]} answers"


def configure(kind, body, attributes):
    body += b"".join(struct.pack("HH", 4 + len(data), key) + data for key, data in attributes.items())
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as kernel:
        # A request to create or replace, which is to be acknowledged.
        kernel.send(struct.pack("IHHII", 16 + len(body), kind, 0x505, 0, 0) + body)
        code = -struct.unpack_from("i", kernel.recv(1024), 16)[0]
    return errno.errorcode.get(code, "done")


def packed(host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return family, socket.inet_pton(family, host)


def address(own):
    """Adds an address to eth0."""
    family, own = packed(own)
    body = struct.pack("BBBBI", family, 8 * len(own), 2, 0, socket.if_nametoindex("eth0"))
    return configure(20, body, {1: own, 2: own})


def route(host, source, gateway=None):
    """Sends to a host from this address, through a gateway or else straight onto the link."""
    family, host = packed(host)
    attributes = {1: host, 4: struct.pack("I", socket.if_nametoindex("eth0")), 7: packed(source)[1]}
    attributes.update({5: packed(gateway)[1]} if gateway else {})
    return configure(24, struct.pack("8BI", family, 8 * len(host), 0, 0, 254, 3, 0, 1, 0), attributes)


def listen(port):
    held[port] = socket.create_server(("", int(port)))
    held[port].setblocking(False)
    return "listening"


def accept(port):
    return held[port].accept() and "accepted"


def ipv6():
    """Turns it on, in case it is off."""
    return os.system("echo 0 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6") or "done"


def timed(check):
    start = time.monotonic()
    return attempt(*check), time.monotonic() - start


def quickly(*check):
    """Sooner than a first retransmission. The best of five, since the machine may be busy."""
    for _ in range(5):
        outcome, seconds = timed(check)
        if seconds < 0.9:
            return outcome
    return f"{outcome} after {seconds} s"


def slower(least, *check):
    outcome, seconds = timed(check)
    return outcome if seconds > float(least) else f"{outcome} after {seconds} s"


def fails(*check):
    """For what may be refused in any way, or may go unanswered."""
    socket.setdefaulttimeout(1)
    outcome = attempt(*check)
    socket.setdefaulttimeout(60)
    return "failed" if outcome.startswith(("E", "code 3", "cut", "timeout", "NXDOMAIN")) else outcome


def attempt(name, *arguments):
    try:
        return globals()[name](*arguments)
    except socket.gaierror as error:
        return "NXDOMAIN" if error.errno == socket.EAI_NONAME else "unresolved"
    except (ConnectionResetError, BrokenPipeError):
        return "cut"
    except OSError as error:
        return errno.errorcode.get(error.errno, "timeout")


for line in sys.stdin:
    print(line.strip(), "=>", attempt(*line.split()), flush=True)
