"""Follows the guide to tasks in SWE-bench's shape, on a small one."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import HOST, snippets

import stockade
from stockade._build import Build, Builder

DOCKERFILE = """
FROM oci:{images}/debian:python
WORKDIR /testbed
COPY shop.py .
RUN git init -q && git add . && git -c user.name=a -c user.email=a@stockade.invalid commit -qm Start
WORKDIR /
"""
PATCH = """\
diff --git a/shop.py b/shop.py
--- a/shop.py
+++ b/shop.py
@@ -1,2 +1,2 @@
 def total(price, count):
-    return price + count
+    return price * count
"""
EVAL_SCRIPT = """\
set -e
git status --short
cat >test_shop.py <<'TEST'
import unittest, shop
class Total(unittest.TestCase):
    def test_total(self):
        self.assertEqual(shop.total(2, 3), 6)
TEST
python3 -m unittest
"""


@pytest.fixture(scope="module")
def image(images, image_cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("instance")
    (folder / "shop.py").write_text("def total(price, count):\n    return price + count\n")
    (folder / "Dockerfile").write_text(DOCKERFILE.format(images=images))
    return asyncio.run(Builder(HOST, None).build(Build(folder, folder / "Dockerfile")))


@pytest.fixture(scope="module")
def guide():
    [code], names = snippets("docs/guides/swe-bench.md"), {}
    exec(code.replace("Client(", f"Client(**{HOST!r}, "), names)  # noqa: S102
    return names


def test_the_tests_fail_before_the_patch_and_pass_after_it(guide, image):
    patches = ["", PATCH, "", PATCH.replace("price + count", "other")]
    assert guide["score"](image, patches, EVAL_SCRIPT) == ["failed", "passed", "failed", "patch_failed"]


def test_threads_score_at_once_and_a_hang_times_out(guide, image):
    endless = PATCH.replace("price * count", "__import__('time').sleep(600)")
    with stockade.Client(policy="container", **HOST) as client, ThreadPoolExecutor() as threads:
        hung, wrong, right = (
            threads.submit(guide["evaluate"], client, image, patch, EVAL_SCRIPT, timeout)
            for patch, timeout in [(endless, 1), ("", 120), (PATCH, 120)]
        )
        assert hung.result()[0] == "timed_out"
        assert wrong.result()[0] == "failed" and "5 != 6" in wrong.result()[1]
        assert right.result()[0] == "passed" and right.result()[1].startswith(" M shop.py\n")
