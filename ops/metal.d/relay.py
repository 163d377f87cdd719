"""Carries a command's streams and exit status between ops/metal and the emulated host.

    relay.py outside QEMU...   runs the emulator, and exits as the command did
    relay.py inside            is PID 1 of the emulated host, and runs the command

The two share one virtio-serial port. Its frames mark what a bare port cannot: which stream a byte
belongs to, where stdin ends, and that all output has arrived.
"""

import os
import signal
import struct
import sys
import threading
from collections.abc import Callable, Iterator

STDIN, STDOUT, STDERR, BOOTED, EXITED = range(5)
HEADER = struct.Struct("<BI")
BOOT_SECONDS = 180
INFRA_ERROR = 125


def write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


class Port:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.reader = open(fd, "rb", closefd=False)
        self.sending = threading.Lock()

    def send(self, kind: int, data: bytes = b"") -> None:
        with self.sending:
            write_all(self.fd, HEADER.pack(kind, len(data)) + data)

    def send_stream(self, kind: int, fd: int) -> None:
        """Ends with an empty frame, also when the stream cannot be read."""
        while True:
            try:
                data = os.read(fd, 32768 - HEADER.size)
            except OSError:
                data = b""
            try:
                self.send(kind, data)
            except ConnectionError:
                return
            if not data:
                return

    def frames(self) -> Iterator[tuple[int, bytes]]:
        try:
            while len(header := self.reader.read(HEADER.size)) == HEADER.size:
                kind, size = HEADER.unpack(header)
                yield kind, self.reader.read(size)
        except ConnectionResetError:
            return


def in_background(function: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def feed(port: Port, stdin: int) -> None:
    try:
        for _, data in port.frames():
            if not data:
                break
            write_all(stdin, data)
    except BrokenPipeError:
        pass
    os.close(stdin)


def inside() -> int:
    (device,) = os.listdir("/sys/class/virtio-ports")
    port = Port(os.open(f"/dev/{device}", os.O_RDWR))
    port.send(BOOTED)
    with open("/metal/command", "rb") as file:
        command = file.read().split(b"\0")[:-1]

    stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
    theirs = stdin[0], stdout[1], stderr[1]
    child = os.posix_spawnp(
        command[0],
        command,
        os.environ,
        file_actions=[(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(theirs)],
        setsid=True,
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],
    )
    for fd in theirs:
        os.close(fd)
    in_background(feed, port, stdin[1])
    senders = [
        in_background(port.send_stream, STDOUT, stdout[0]),
        in_background(port.send_stream, STDERR, stderr[0]),
    ]

    # Waiting for any child is what reaps the orphans.
    while (ended := os.wait())[0] != child:
        pass
    # A process left behind could hold the pipes open for ever.
    try:
        os.kill(-1, signal.SIGKILL)
    except ProcessLookupError:
        pass
    for sender in senders:
        sender.join()
    code = os.waitstatus_to_exitcode(ended[1])
    port.send(EXITED, bytes([code if code >= 0 else 128 - code]))
    signal.pause()
    return INFRA_ERROR


def outside(qemu: list[str]) -> int:
    # Imported here because they are slow to load under emulation.
    import socket
    import subprocess
    import tempfile

    # Dying of a signal is a clean end: the emulator dies with its parent, and its files have no names.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    console = tempfile.TemporaryFile("a+b")
    ours, theirs = socket.socketpair()
    theirs.set_inheritable(True)
    emulator = subprocess.Popen(
        ["setpriv", "--pdeathsig", "KILL", *qemu]
        + ["-chardev", "file,id=console,path=/dev/stdout,append=on", "-serial", "chardev:console"]
        + ["-chardev", f"socket,id=relay,fd={theirs.fileno()}"]
        + ["-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=relay"],
        stdin=subprocess.DEVNULL,
        stdout=console,
        stderr=console,
        close_fds=False,
    )
    theirs.close()
    port = Port(ours.fileno())
    boot_deadline = threading.Timer(BOOT_SECONDS, emulator.kill)
    boot_deadline.daemon = True
    boot_deadline.start()

    failure = "did not boot"
    try:
        for kind, data in port.frames():
            if kind == BOOTED:
                boot_deadline.cancel()
                failure = "died"
                in_background(port.send_stream, STDIN, 0)
            elif kind == EXITED:
                return data[0]
            else:
                write_all(kind, data)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    finally:
        emulator.kill()
        emulator.wait()

    console.seek(0)
    tail = b"\n".join(console.read().splitlines()[-50:]).decode(errors="replace")
    print(f"mayfly: the emulated host {failure}. Its console ended with:\n{tail}", file=sys.stderr)
    return INFRA_ERROR


if __name__ == "__main__":
    sys.exit(inside() if sys.argv[1] == "inside" else outside(sys.argv[2:]))
