"""Every relative link and anchor in the Markdown exists, and so does every page that the sources name."""

import re
import subprocess

from support import CHECKOUT

FENCED = re.compile(r"^ *```.*?^ *```$", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"`[^`\n]*`")
LINK = re.compile(r"\]\(([^)\s]+)\)")
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
PAGE = re.compile(r"\bdocs/[\w/-]+\.(?:md|svg)(?:#[\w-]+)?")


def files(*patterns):
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *patterns]
    names = subprocess.check_output(command, cwd=CHECKOUT, text=True).split("\0")
    return [CHECKOUT / name for name in names if (CHECKOUT / name).is_file()]


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in HEADING.findall(prose(page))}


def links(page):
    found = LINK.findall(CODE.sub("", prose(page)))
    return [link for link in found if not re.match(r"\w+:", link)]


def exists(link, folder, page=None):
    name, _, anchor = link.partition("#")
    target = folder / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_relative_links_and_anchors_exist():
    found = [(page, link) for page in files("*.md") for link in links(page)]
    assert len(found) > 100
    assert [f"{page}: {link}" for page, link in found if not exists(link, page.parent, page)] == []


def test_pages_named_in_the_sources_exist():
    found = [(file, name) for file in files() for name in PAGE.findall(file.read_text(errors="replace"))]
    assert len(found) > 20
    assert [f"{file}: {name}" for file, name in found if not exists(name, CHECKOUT)] == []
