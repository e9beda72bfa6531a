"""Prints all that a snapshot keeps of the working directory's tree, a line for each name."""

import errno
import hashlib
import os
import stat

PAGE = 4096
first_names = {}


def digest(path):
    """Of the pages that are not all zeros, with their places, so that holes cost no time."""
    total, place = hashlib.sha256(), 0
    file = os.open(path, os.O_RDONLY)
    try:
        while True:
            place = os.lseek(file, place, os.SEEK_DATA) // PAGE * PAGE
            page = os.pread(file, PAGE, place)
            if any(page):
                total.update(b"%d:" % place + page)
            place += PAGE
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
    os.close(file)
    return total.hexdigest()[:16]


def describe(path):
    found = os.lstat(path)
    mode, facts = found.st_mode, []
    is_locked = mode & 0o500 != 0o500
    if is_locked:
        os.chmod(path, mode | 0o500)
    if stat.S_ISREG(mode):
        facts += [found.st_size, digest(path)]
    if stat.S_ISLNK(mode):
        facts.append(os.readlink(path))
    if not stat.S_ISDIR(mode) and found.st_nlink > 1:
        facts.append(first_names.setdefault(found.st_ino, path))
    print(path, stat.filemode(mode), found.st_mtime_ns, *facts)
    if stat.S_ISDIR(mode):
        for name in sorted(os.listdir(path)):
            describe(path + b"/" + name)
    if is_locked:
        os.chmod(path, mode)


for top in sorted(os.listdir(b".")):
    describe(top)
