"""The pages at the root and in docs/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def name(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """The `(language, text)` of each fenced block."""
    return FENCED.findall((ROOT / page).read_text())


def examples(page, language="python"):
    return [text for its_language, text in blocks(page) if its_language == language]
