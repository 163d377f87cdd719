"""An agent's tool loop, whose commands call an API with a token that never enters their VM.

    API_TOKEN=... python examples/agent_loop.py https://api.example.com/v1/me

The worker adds the token to each request on its way out, and lets the VM reach no other host.
"""

import os
import shlex
import sys
from urllib.parse import urlsplit

from e2b import CommandExitException, CommandResult, Sandbox

MAX_TURNS = 10


def next_command(url: str, turns: list[CommandResult]) -> str | None:
    """A script stands in for the model here. Ask yours, with the turns so far; None ends the loop."""
    script = [
        f"curl -sS {shlex.quote(url)}",
        # What a prompt injection would try: to find the token, and to send something elsewhere.
        "env | grep -i bearer",
        "curl -sS https://elsewhere.invalid/",
    ]
    return script[len(turns)] if len(turns) < len(script) else None


def shell(sandbox: Sandbox, command: str) -> CommandResult:
    """The one tool. A command that fails is something for the model to read, and not an error."""
    try:
        return sandbox.commands.run(command, timeout=60)
    except CommandExitException as failure:
        return failure


def main() -> None:
    url, token = sys.argv[1], os.environ["API_TOKEN"]
    host = urlsplit(url).hostname or sys.exit("give the API's URL, with its https://")
    with Sandbox.create(
        network={
            "deny_out": ["0.0.0.0/0"],
            "allow_out": [host],
            "rules": {host: [{"transform": {"headers": {"Authorization": f"Bearer {token}"}}}]},
        }
    ) as sandbox:
        turns: list[CommandResult] = []
        while len(turns) < MAX_TURNS and (command := next_command(url, turns)):
            result = shell(sandbox, command)
            turns.append(result)
            print(f"$ {command}\nexit {result.exit_code}: {result.stdout + result.stderr!r}")


if __name__ == "__main__":
    main()
