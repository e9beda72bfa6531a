"""Runs CPython's OS-facing tests inside a sandbox and outside, and lists those that fail on one side alone.

Usage, as root: cpython.py STOCKADE [MODULE...]

It fails unless the manual names each of them. Outside, they run as nobody, in a network namespace with only loopback.
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MODULES = """asyncio epoll fcntl file_eintr fileio glob grp mmap os pathlib poll posix pty pwd resource select
selectors shutil signal socket stat subprocess tarfile tempfile threading zipfile"""
MANUAL = Path(__file__).parents[2] / "docs/reference/programs.md"
MOST_DIFFERENCES = 2
# In place of regrtest, whose report is empty for test_socket in Python 3.11.2.
RUNNER = """
import json, os, sys, unittest
from test import support
# No test that needs the network or much time.
support.use_resources, support.verbose = [], 0
module, *only = sys.argv[1:]
report, found = os.fdopen(os.dup(1), "w"), {}
os.dup2(2, 1)

def each(suite):
    for test in suite:
        yield from each(test) if isinstance(test, unittest.TestSuite) else [test]

tests = each(unittest.defaultTestLoader.loadTestsFromName("test." + module))
# vsock ignores network namespaces, so outside those tests would reach the hypervisor.
tests = [test for test in tests if "VSOCK" not in test.id() and (not only or test.id() in only)]
found = {test.id(): "passed" for test in tests}
result = unittest.TestSuite(tests).run(unittest.TestResult())
for test, outcome in [(test, "skipped") for test, _ in result.skipped] + result.errors + result.failures:
    found[getattr(test, "test_case", test).id()] = outcome[-400:]
json.dump(found, report)
report.close()
"""
PYTHON = ["/usr/bin/python3", "-c", RUNNER]
AS_NOBODY = "ip link set lo up && exec setpriv --reuid 65534 --regid 65534 --clear-groups"


def inside(stockade, arguments):
    command = [stockade, "exec", "--policy", "agent", "--timeout", "20m", "--", *PYTHON]
    return outcomes([*command, *arguments])


def outside(arguments):
    with tempfile.TemporaryDirectory() as home:
        Path(home).chmod(0o777)
        variables = {"PATH": "/usr/sbin:/usr/bin", "HOME": home, "LANG": "C.UTF-8"}
        command = ["unshare", "--net", "sh", "-c", AS_NOBODY + ' "$@"', "sh", "timeout", "20m", *PYTHON]
        return outcomes([*command, *arguments], cwd=home, env=variables, start_new_session=True)


def outcomes(command, **options):
    """By each test's name: "passed", "skipped", or how it failed."""
    ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False, **options)
    found = json.loads(ended.stdout or "{}")
    if not found:
        sys.exit(f"no test ran:\n{ended.stderr[-4000:].decode(errors='replace')}")
    return found


def differing(one, other):
    def fails(outcome):
        return outcome not in ("passed", "skipped")

    return sorted(
        name for name in one.keys() | other.keys() if fails(one.get(name)) != fails(other.get(name))
    )


def compare(stockade, module):
    ours, theirs = inside(stockade, [module]), outside([module])
    # Some depend on timing, so a difference has to show twice.
    if again := differing(ours, theirs):
        arguments = [module, *again]
        ours.update(inside(stockade, arguments))
        theirs.update(outside(arguments))
    differences = differing(ours, theirs)
    skipped = [name for name in ours if (ours[name], theirs.get(name)) == ("skipped", "passed")]
    print(
        f"{module}: {len(theirs)} tests, {len(differences)} differ, {len(skipped)} skip themselves only inside"
    )
    for name in differences:
        print(f"  {name}\n    inside: {ours.get(name)!r}\n    outside: {theirs.get(name)!r}")
    print(*(f"  skipped: {name}\n" for name in skipped), sep="", end="", flush=True)
    return len(theirs), differences


def main(stockade, *modules):
    with ThreadPoolExecutor(3) as pool:
        results = list(
            pool.map(lambda module: compare(stockade, f"test_{module}"), modules or MODULES.split())
        )
    differences = [name for _, names in results for name in names]
    print(f"{len(differences)} of {sum(count for count, _ in results)} tests differ")
    unexplained = [name for name in differences if f"`{name}`" not in MANUAL.read_text()]
    if unexplained or len(differences) > MOST_DIFFERENCES:
        sys.exit(
            f"at most {MOST_DIFFERENCES} may differ, and the manual must explain each. It lacks {unexplained}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
