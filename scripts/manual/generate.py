"""Writes the generated pages. With --check, fails if one is out of date."""

import sys
from pathlib import Path

import api_page
import keys_page

FOLDER = Path(__file__).parents[2] / "docs/reference"

for name, text in {"api.md": api_page.page(), "keys.md": keys_page.page()}.items():
    if "--check" not in sys.argv:
        (FOLDER / name).write_text(text, encoding="utf-8")
    elif (FOLDER / name).read_text(encoding="utf-8") != text:
        sys.exit(f"docs/reference/{name} is out of date: run scripts/docs")
