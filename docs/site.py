"""MkDocs's hooks. They add the pages that lie outside docs/, and point the links at them."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
# From each file to its page.
PAGES = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
    **{path: f"examples/{path.stem}.md" for path in sorted(ROOT.glob("examples/*.py"))},
}
SOURCES = {page: path for path, page in PAGES.items()}


def on_files(files, config):
    for path, page in PAGES.items():
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".py":
            text = f"# examples/{path.name}\n\n```python\n{text}```\n"
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, page, config, files):
    here = ROOT / "docs" / page.file.src_uri
    source = SOURCES.get(page.file.src_uri, here)

    def link(match):
        target = (source.parent / match[1]).resolve()
        target = ROOT / "docs" / PAGES[target] if target in PAGES else target
        return f"]({os.path.relpath(target, here.parent)}"

    return re.sub(r"\]\(([\w./-]+\.(?:md|py|png))(?=[#)])", link, markdown)
