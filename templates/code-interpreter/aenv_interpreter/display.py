"""The formats of a result that IPython does not make by itself: `data` and `json`."""

import datetime
import json
import math
import sys
from typing import Any

from IPython.core.formatters import BaseFormatter
from IPython.display import display

from .events import TABLE

# The text of a result is abridged, and these formats are not.
MAX_VALUES = 100_000


def plain(value: Any) -> object:
    numpy, pandas = sys.modules["numpy"], sys.modules["pandas"]
    if value is None or value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, numpy.number | numpy.bool_):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value if isinstance(value, int | str) else str(value)


def table(frame: Any) -> dict[str, list[object]] | None:
    if frame.size > MAX_VALUES:
        return None
    return {str(name): [plain(value) for value in column] for name, column in frame.items()}


def document(value: Any) -> Any:
    if len(value) > MAX_VALUES:
        return None
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return None


class TableFormatter(BaseFormatter):  # type: ignore[misc]
    format_type = TABLE
    print_method = "_repr_aenv_table_"
    _return_type = dict


def install(shell: Any) -> None:
    formatters = shell.display_formatter.formatters
    formatters[TABLE] = TableFormatter(parent=shell.display_formatter)
    # By name, as pandas may not be imported yet. Version 3 names the class by the package.
    for module in ["pandas.core.frame", "pandas"]:
        formatters[TABLE].for_type_by_name(module, "DataFrame", table)
    for kind in [dict, list]:
        formatters["application/json"].for_type(kind, document)
    if pandas := sys.modules.get("pandas"):
        # Imported before there was a kernel, it has taken this for a terminal.
        pandas.set_option("display.max_columns", 20)


def rehearse() -> None:
    """Loads what the first table and the first plot need, so that no sandbox has to."""
    import matplotlib.pyplot
    import pandas

    frame = pandas.DataFrame({"x": [1.0, 2.0]})
    display(frame)
    frame.plot(title="x")
    matplotlib.pyplot.show()
