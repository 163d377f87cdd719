"""What can go wrong with a request. However a command ends, that is a result and not an error."""


class Error(Exception):
    """The base of the others."""


class ConfigError(Error):
    """The URL, key, certificate authority or region can't be used."""


class Unavailable(Error):
    """No replica has answered in time."""


class Refused(Error):
    """The fleet's final answer, in its own words."""

    code: str
    """The gRPC status, such as `PERMISSION_DENIED`."""
    shape: int | None = None
    """Which of a map's kinds of VM is at fault."""


class Cancelled(Error):
    """Someone else cancelled the batch, or the client was closed."""
