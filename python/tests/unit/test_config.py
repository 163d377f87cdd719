import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from mayfly import Client, ConfigError, Refused, Unavailable


@pytest.fixture(autouse=True)
def no_fleet(monkeypatch):
    for name in ("MAYFLY_URL", "MAYFLY_API_KEY", "MAYFLY_CA", "MAYFLY_REGION"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("host", ["192.0.2.1", "localhost.invalid", "127.0.0.1@a.invalid", "[2001:db8::1]"])
def test_plain_http_is_only_for_loopback(host):
    with pytest.raises(ConfigError, match="in clear"):
        Client(f"http://127.0.0.1:1,http://localhost:1,http://[::1]:1, http://{host}", "key")
    Client(f"http://127.0.0.1:1,http://localhost:1,http://[::1]:1, https://{host}", "key").close()


@pytest.mark.parametrize("url", ["localhost:7070", "ftp://localhost", "http://localhost:x", "https://", ","])
def test_a_url_needs_a_scheme_and_a_host(url):
    with pytest.raises(ConfigError, match="https://HOST:PORT"):
        Client(url, "key")


def test_a_missing_setting_is_named(monkeypatch, tmp_path):
    with pytest.raises(ConfigError, match="MAYFLY_URL is not set"):
        Client()
    monkeypatch.setenv("MAYFLY_URL", "https://localhost:1")
    with pytest.raises(ConfigError, match="MAYFLY_API_KEY is not set"):
        Client()
    monkeypatch.setenv("MAYFLY_API_KEY", "key")
    monkeypatch.setenv("MAYFLY_CA", str(tmp_path / "ca.pem"))
    with pytest.raises(ConfigError, match="can't read MAYFLY_CA"):
        Client()
    (tmp_path / "ca.pem").touch()
    with pytest.raises(ConfigError, match="holds no certificate"):
        Client()


@pytest.mark.parametrize("region", ["", "EU", "eu,", "*,eu", ["eu", "us\nx"]])
def test_a_region_is_a_plain_name(region):
    with pytest.raises(ConfigError, match="is not a region's name"):
        Client("http://127.0.0.1:1", "key", region=region)


def test_a_release_with_no_regions_is_never_sent_work_that_names_one():
    methods = []

    class Old(grpc.GenericRpcHandler):
        def service(self, call):
            methods.append(call.method.rpartition("/")[2])

    server = grpc.server(ThreadPoolExecutor(1), [Old()])
    url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    with Client(url, "key", region="eu") as client, pytest.raises(ConfigError, match="has no regions"):
        client.run(["true"])
    with Client(url, "key", spill=True) as client, pytest.raises(Refused):
        client.run(["true"])
    server.stop(None)
    assert methods == ["ChooseRegion", "SubmitTask"]


def test_a_dead_address_is_reported_and_no_proxy_hears_of_it(monkeypatch):
    with socket.socket() as dead, socket.create_server(("127.0.0.1", 0)) as proxy:
        dead.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "nothing.invalid")
        client = Client(f"http://127.0.0.1:{dead.getsockname()[1]}", "key")
        with client, pytest.raises(Unavailable, match=r"can't connect to .*check MAYFLY_URL"):
            client.run(["true"])
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
