"""From IPython's MIME bundles to the results that E2B's clients know."""

import base64
import json
import math
from typing import Any

import numpy as np
import pandas as pd
from IPython.core.formatters import BaseFormatter, DisplayFormatter

from . import wire

Bundle = dict[str, Any]

COLUMNS = "application/vnd.mayfly.columns+json"
# A larger table still has its text and HTML, which pandas abridges.
MAX_TABLE_CELLS = 100_000
FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    COLUMNS: "data",
}


def event(bundle: Bundle, is_main: bool) -> bytes:
    fields = {FIELDS[kind]: plain(value) for kind, value in bundle.items() if kind in FIELDS}
    extra = {kind: plain(value) for kind, value in bundle.items() if kind not in FIELDS}
    # Clients expect a string's text with no quotes around it.
    text = fields.get("text")
    if isinstance(text, str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        fields["text"] = text[1:-1]
    return wire.line({"type": "result", "is_main_result": is_main, "extra": extra, **fields})


def plain(value: object) -> object:
    """The nearest thing that JSON can hold."""
    match value:
        case float():
            return value if math.isfinite(value) else None
        case None | int() | str():
            return value
        case bytes():
            return base64.b64encode(value).decode()
        case dict():
            return {str(key): plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case np.integer() | np.floating() | np.bool_():
            return plain(float(value) if isinstance(value, np.floating) else value.item())
        case _:
            return None if value is pd.NA or value is pd.NaT else str(value)


def columns(table: pd.DataFrame) -> object:
    if table.size > MAX_TABLE_CELLS:
        return None
    return {name: column.tolist() for name, column in table.items()}


def if_json(value: object) -> object:
    try:
        json.dumps(value)
    except (TypeError, ValueError, RecursionError):
        return None
    return value


class ColumnsFormatter(BaseFormatter):
    format_type = COLUMNS
    print_method = "_repr_columns_"
    _return_type = dict


def add_formatters(display: DisplayFormatter) -> None:
    display.formatters[COLUMNS] = ColumnsFormatter(parent=display)
    display.formatters[COLUMNS].for_type(pd.DataFrame, columns)
    for kind in (dict, list):
        display.formatters["application/json"].for_type(kind, if_json)
