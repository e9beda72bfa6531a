"""The troubleshooting page quotes only messages that Stockade still has."""

import re

from support import CHECKOUT


def test_every_quoted_message_is_in_the_source():
    paths = [*CHECKOUT.glob("src/**/*.rs"), *CHECKOUT.glob("python/**/*.py")]
    source = "".join(path.read_text() for path in paths)
    # Rust continues a string on the next line after a backslash.
    source = re.sub(r"\\\n\s*", "", source)
    page = (CHECKOUT / "docs/guides/troubleshooting.md").read_text()
    tables = re.findall(r"^\| Message \|.*?\n\n", page, re.MULTILINE | re.DOTALL)
    first_column = re.findall(r"^\|([^|]*)", "".join(tables), re.MULTILINE)
    messages = re.findall(r"`([^`]+)`", "".join(first_column))
    assert len(messages) > 30
    assert [text for text in messages if not all(part in source for part in text.split("..."))] == []
