"""Lets a running Python import what was installed since its start.

Python reads a site folder's .pth files only once, and an editable install is one of those. So when no other
finder has a module, this one reads the files that are new or have changed, and asks the others again.
"""

import os
import site
import sys


def path_files() -> "set[tuple[str, str, int]]":
    found: set[tuple[str, str, int]] = set()
    for folder in site.getsitepackages():
        try:
            names = [name for name in os.listdir(folder) if name.endswith(".pth")]
            found.update((folder, name, os.stat(folder + "/" + name).st_mtime_ns) for name in names)
        except OSError:
            continue
    return found


class Finder:
    def __init__(self) -> None:
        self.known = path_files()

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        new = path_files() - self.known if path is None else set()
        if not new:
            return None
        self.known |= new
        for folder, file, _ in sorted(new):
            site.addpackage(folder, file, None)
        import importlib.util

        return importlib.util.find_spec(name)


sys.meta_path.append(Finder())  # type: ignore[arg-type]
