"""Builds a seeded tree, or makes seeded edits to one: `edits.py build|edit SEED FOLDER`. It prints what it did."""

import contextlib
import errno
import os
import random
import stat
import sys

NAMES = [b"a", b"b", b"c", b"a.txt", b"a-b", b".git", b".wh.a", b"-", b" two words", b"new\nline", b"\x1b[2J"]
NAMES += [b"\xff\xfe", "é\u202e".encode(), b"n" * 255]
# An overlay separates the names of a file that the host has linked, so such a file is never changed in place.
LINKED = b"linked on the host"

mode, seed, root = sys.argv[1], sys.argv[2], os.fsencode(sys.argv[3])
rng = random.Random(mode + seed)
os.chdir(root)


def tree(folder=b"."):
    for name in sorted(os.listdir(folder)):
        yield (path := folder + b"/" + name)
        if is_folder(path):
            yield from tree(path)


def is_folder(path):
    return stat.S_ISDIR(os.lstat(path).st_mode)


def is_file(path):
    return stat.S_ISREG(os.lstat(path).st_mode)


def is_own_file(path):
    if not is_file(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(LINKED)) != LINKED


def pick(is_wanted=lambda path: True):
    if not (paths := [path for path in tree() if is_wanted(path)]):
        raise FileNotFoundError(errno.ENOENT, "nothing to pick")
    return rng.choice(paths)


def place():
    """Now and then, it is a path that is taken."""
    folders = [b".", *filter(is_folder, tree())]
    while True:
        path = rng.choice(folders) + b"/" + rng.choice(NAMES)
        if not os.path.lexists(path) or (mode == "edit" and rng.random() < 0.5):
            return path


@contextlib.contextmanager
def writable(*paths):
    """Unlocks by descriptor, since the path may move meanwhile."""
    locked = [
        (os.open(path, os.O_RDONLY), os.stat(path).st_mode) for path in paths if not os.access(path, os.W_OK)
    ]
    for handle, before in locked:
        os.chmod(handle, before | 0o200)
    try:
        yield
    finally:
        for handle, before in locked:
            os.chmod(handle, before)
            os.close(handle)


def clear(path):
    if not os.path.lexists(path):
        return
    with writable(os.path.dirname(path)):
        if not is_folder(path):
            return os.unlink(path)
        for name in os.listdir(path):
            clear(path + b"/" + name)
        os.rmdir(path)


def content():
    lines = b"".join(b"line %d\n" % rng.randrange(9) for _ in range(rng.randrange(30)))
    return rng.choice(
        [lines, lines, b"", rng.randbytes(rng.randrange(9000)), bytes(5000), rng.randbytes(70_000)]
    )


def put(path, data, offset=0, flags=0):
    handle = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o666)
    os.pwrite(handle, data, offset)
    os.close(handle)


def replace(path, make):
    clear(path)
    with writable(os.path.dirname(path)):
        make(path)
    return path


def new_file():
    return replace(place(), lambda path: put(path, content()))


def new_folder():
    return replace(place(), os.mkdir)


def new_link():
    return replace(place(), lambda path: os.symlink(rng.choice([*NAMES, b"..", b"/nowhere", b"../a"]), path))


def new_fifo():
    return replace(place(), os.mkfifo)


def new_sparse():
    def make(path):
        put(path, b"data", rng.randrange(1 << 20))
        os.truncate(path, rng.randrange(1 << 21))

    return replace(place(), make)


def hard_link():
    source, path = pick(is_own_file), place()
    if not (source + b"/").startswith(path + b"/"):
        with writable(source):
            return replace(path, lambda path: os.link(source, path))


def link_on_host():
    first, second = place(), rng.choice(NAMES)
    replace(first, lambda path: put(path, LINKED + rng.randbytes(8)))
    if not os.path.lexists(second):
        os.link(first, second)


def change_type():
    return replace(
        pick(),
        rng.choice([os.mkdir, os.mkfifo, lambda it: put(it, content()), lambda it: os.symlink(b"a", it)]),
    )


def make_again():
    """An opaque folder, some of whose files come back as they were."""
    folder, kept = pick(is_folder), []
    for name in sorted(os.listdir(folder)):
        if is_own_file(path := folder + b"/" + name) and os.stat(path).st_nlink == 1 and rng.random() < 0.6:
            with open(path, "rb") as file:
                kept.append((path, file.read()))
    replace(folder, os.mkdir)
    for path, data in kept:
        put(path, data)
    return folder


def write():
    with writable(path := pick(is_own_file)):
        put(path, content(), rng.randrange(100), rng.choice([0, os.O_APPEND, os.O_TRUNC]))
    return path


def truncate():
    with writable(path := pick(is_own_file)):
        os.truncate(path, rng.randrange(10_000))
    return path


def touch():
    os.utime(path := pick(lambda it: is_folder(it) or is_own_file(it)))
    return path


def chmod():
    path = pick(lambda it: is_folder(it) or is_own_file(it))
    os.chmod(
        path, rng.choice([0o555, 0o700, 0o775, 0o1777] if is_folder(path) else [0o444, 0o600, 0o666, 0o755])
    )
    return path


def remove():
    clear(path := pick())
    return path


def move(source, target):
    """The overlay renames none of the host's folders, and programs then move what is in them."""
    with writable(os.path.dirname(source), os.path.dirname(target), *filter(is_folder, [source])):
        try:
            return os.rename(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
    with writable(os.path.dirname(target)):
        os.mkdir(target)
    for name in os.listdir(source):
        move(source + b"/" + name, target + b"/" + name)
    os.chmod(target, os.stat(source).st_mode)
    clear(source)


def rename():
    source, target = pick(rng.choice([is_folder, os.path.lexists])), place()
    if os.path.commonpath([source, target]) not in map(os.path.normpath, [source, target]):
        clear(target)
        move(source, target)
        return source, target


def swap_folders():
    first, second = pick(is_folder), pick(is_folder)
    if os.path.commonpath([first, second]) not in map(os.path.normpath, [first, second]):
        for source, target in [(first, b"./aside"), (second, first), (b"./aside", second)]:
            move(source, target)
        return first, second


def there_and_back():
    move(path := pick(), b"./aside")
    move(b"./aside", path)
    return path


def lock():
    """Comes last, since nothing could be read afterwards."""
    os.chmod(path := pick(lambda it: is_folder(it) or is_own_file(it)), 0)
    return path


MAKERS = [new_file, new_file, new_folder, new_link, new_fifo, new_sparse, chmod]
if mode == "build":
    steps = [new_folder] * 8 + rng.choices([*MAKERS, new_file, new_file, link_on_host], k=35)
else:
    editors = [hard_link, change_type, make_again, write, write, truncate, touch, remove, rename, rename]
    steps = rng.choices([*MAKERS, *editors, swap_folders, there_and_back], k=rng.randrange(1, 30))
    steps += [lock] * (rng.random() < 0.3)
for step in steps:
    try:
        print(step.__name__, step())
    except FileNotFoundError as error:
        print(step.__name__, error.strerror)
