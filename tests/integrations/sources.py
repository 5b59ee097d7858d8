"""Read the source of the installed transformers."""

import ast
import re
from functools import cache
from pathlib import Path

import transformers

ROOT = Path(transformers.__file__).parent


@cache
def sources():
    """Give each file's text. The modular files only generate the others."""
    paths = [*ROOT.glob("*.py"), *ROOT.glob("models/*/modeling_*.py")]
    for folder in ("generation", "integrations", "utils"):
        paths += (ROOT / folder).rglob("*.py")
    return {path.relative_to(ROOT): path.read_text("utf-8") for path in paths}


def calls_of(name, text):
    """Parse each call on its own, because whole files take too long."""
    for match in re.finditer(rf"{name}\(", text):
        stop = text.index(")", match.end()) + 1
        while text.count("(", match.start(), stop) > text.count(")", match.end(), stop):
            stop = text.index(")", stop) + 1
        yield ast.parse(text[match.start() : stop], mode="eval").body


def definitions(start, text):
    """Parse the top-level statements whose first line matches."""
    for match in re.finditer(rf"\n({start}.*\n(?:[ )].*\n|\n)*)", text):
        yield ast.parse(match[1]).body[0]
