"""Rewrites the outputs and exit codes that the manual shows. Read the diff before you commit it.

Usage: python tests/refresh_docs.py [PAGE]...

With no page it does them all. support/manual.py has the rules for examples.
"""

import sys
import traceback
from pathlib import Path

import pytest
from support.manual import PAGES, with_true_outputs


def refresh(page):
    old = page.read_text("utf-8")
    new = with_true_outputs(old)
    if new == old:
        return "unchanged"
    page.write_text(new, "utf-8")
    return "rewritten"


def main(pages):
    failed = False
    for page in pages:
        try:
            print(f"{page.name}: {refresh(page)}", flush=True)
        except (Exception, pytest.skip.Exception):
            failed = True
            print(f"{page.name}: FAILED\n{traceback.format_exc(limit=-4)}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main([Path(name).resolve() for name in sys.argv[1:]] or PAGES))
