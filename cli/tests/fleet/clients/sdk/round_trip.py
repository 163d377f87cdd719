"""The shortest use of the SDK that touches both APIs."""

from e2b import Sandbox

with Sandbox.create(timeout=3600, request_timeout=900) as sandbox:
    sandbox.files.write("greeting", "hello")
    sandbox.commands.run("tr a-z A-Z <greeting >loud", timeout=900)
    print(sandbox.files.read("loud"))
