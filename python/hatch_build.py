"""Generates `mayfly._proto` from the contracts whenever the package is built."""

import tempfile
from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Protobuf registers a file under its path, once for the whole process, and `types.proto` is a common one.
PACKAGE = "mayfly/_proto"


class Contracts(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if (root / "PKG-INFO").exists():
            return  # An sdist, which got the code when it was made.
        with tempfile.TemporaryDirectory() as staging:
            copies = [Path(staging, PACKAGE, name) for name in ("public.proto", "types.proto")]
            copies[0].parent.mkdir(parents=True)
            for copy in copies:
                contract = (root.parent / "proto/contracts" / copy.name).read_text("utf-8")
                copy.write_text(contract.replace('import "', f'import "{PACKAGE}/'), "utf-8")
            outputs = [f"--{kind}_out={root / 'src'}" for kind in ("python", "pyi")]
            if protoc.main(["protoc", f"--proto_path={staging}", *outputs, *map(str, copies)]):
                raise RuntimeError("protoc could not compile the contracts")
        (root / "src" / PACKAGE / "__init__.py").touch()
