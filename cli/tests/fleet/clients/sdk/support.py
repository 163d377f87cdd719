"""What the tests share, beside their fixtures."""

import os
import subprocess
import time

# The wildcard domain is served with TLS, and the single port without.
SCHEME = "http" if "E2B_API_URL" in os.environ else "https"


def eventually(holds, seconds=90):
    """Returns the first true value."""
    deadline = time.monotonic() + seconds
    while not (value := holds()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.2)
    return value


def curl(url, *options):
    """The status and the body. Unlike Python, curl knows that names below localhost are loopback."""
    words = ["curl", "--silent", "--show-error", "--max-time", "60", "--write-out", "\n%{http_code}"]
    body, status = subprocess.check_output([*words, *options, url], text=True).rsplit("\n", 1)
    return int(status), body


def output(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.strip()


def port_url(sandbox, port):
    return f"{SCHEME}://{sandbox.get_host(port)}"


def serve(sandbox, *ports):
    """Answers every request on the guest's loopback with that request's head."""
    script = r"""
        use IO::Socket::INET; use IO::Select;
        my $ports = IO::Select->new(
            map { IO::Socket::INET->new(LocalAddr => "127.0.0.1:$_", Listen => 16) or die } @ARGV);
        $| = 1; print "ready"; $/ = "\r\n\r\n";
        while (my ($port) = $ports->can_read) {
            my $peer = $port->accept; my $head = <$peer>;
            print $peer "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n$head";
        }"""
    words = " ".join(map(str, ports))
    server = sandbox.commands.run(f"perl -e '{script}' {words}", background=True, timeout=0)
    assert next(iter(server))[0] == "ready"
    server.disconnect()
