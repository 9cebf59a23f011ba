"""Lays out tables, and makes text safe for a terminal."""

import io
import re
from collections.abc import Iterable, Sequence

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but tabs and new lines.


def escape_controls(text: str) -> str:
    """Spells out the control codes that a terminal would obey."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def table(rows: Iterable[Sequence[str]], align: str) -> str:
    """Lays out rows in columns, each aligned by its "<" or ">" in `align`."""
    from rich.console import Console  # Slow to import, and generation has no use for it.
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(justify="left" if side == "<" else "right") for side in align)
    grid = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(escape_controls(cell)) for cell in row))  # A Text has no markup.
    # So wide that no name is wrapped or cut, whatever the terminal.
    console = Console(file=io.StringIO(), width=1 << 30)
    lines = console.render_lines(grid, pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)
