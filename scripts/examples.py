"""Runs a page's Python examples in order, in the working folder. Usage: examples.py PAGE.md"""

import re
import sys
from pathlib import Path


def blocks(page: Path, language: str = "python") -> list[str]:
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


if __name__ == "__main__":
    found = blocks(Path(sys.argv[1]))
    if not found:
        sys.exit(f"{sys.argv[1]} has no Python example.")
    exec("\n".join(found), {"__name__": "__main__"})
