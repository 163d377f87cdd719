"""Where a fleet is, and how to be let in."""

import ipaddress
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

import grpc

from ._errors import ConfigError

# A replica that has answered no ping for this long is given up.
FROZEN_SECONDS = 7

_CHANNEL_OPTIONS = [
    # Through a proxy, even a key for loopback would cross the network.
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Despite its name, this is the time that a connection has to open.
    ("grpc.min_reconnect_backoff_ms", 5000),
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", (FROZEN_SECONDS - 2) * 1000),
    ("grpc.http2.ping_timeout_ms", (FROZEN_SECONDS - 2) * 1000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Config:
    def __init__(self, url: str | None, api_key: str | None, ca: str | os.PathLike[str] | None) -> None:
        self.urls = [one.strip() for one in _setting(url, "MAYFLY_URL", "your fleet's URL").split(",")]
        key = _setting(api_key, "MAYFLY_API_KEY", "your key for this fleet").strip()
        if not re.fullmatch(r"[!-~]+", key):
            raise ConfigError("the API key holds a character that no key has")
        self.metadata = (("authorization", f"Bearer {key}"),)
        ca = ca or os.environ.get("MAYFLY_CA")
        self._targets = [_target(one, ca) for one in self.urls]

    def open_channels(self) -> list[grpc.aio.Channel]:
        return [
            grpc.aio.secure_channel(target, tls, _CHANNEL_OPTIONS)
            if tls
            else grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)
            for target, tls in self._targets
        ]


def _setting(given: str | None, variable: str, meaning: str) -> str:
    if value := os.environ.get(variable) if given is None else given:
        return value
    raise ConfigError(f"{variable} is not set; set it to {meaning}")


def _target(url: str, ca: str | os.PathLike[str] | None) -> tuple[str, grpc.ChannelCredentials | None]:
    malformed = ConfigError(f"can't use the URL {url!r}: write it as https://HOST:PORT")
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        raise malformed from None
    if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:-]+", host):
        raise malformed
    if parts.scheme == "http" and not _is_loopback(host):
        raise ConfigError(
            f"can't use the URL {url!r}: the key would cross the network in clear; use https://"
        )
    target = f"dns:///[{host}]:{port}" if ":" in host else f"dns:///{host}:{port}"
    return target, grpc.ssl_channel_credentials(_authorities(ca)) if parts.scheme == "https" else None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _authorities(ca: str | os.PathLike[str] | None) -> bytes | None:
    if not ca:
        return None
    try:
        pem = Path(ca).read_bytes()
    except OSError as error:
        raise ConfigError(f"can't read MAYFLY_CA, {ca}: {error.strerror}") from None
    # gRPC would take an empty file to mean its own authorities.
    if b"CERTIFICATE-----" not in pem:
        raise ConfigError(f"MAYFLY_CA, {ca}, holds no certificate in PEM")
    return pem
