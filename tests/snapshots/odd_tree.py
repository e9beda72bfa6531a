"""Fills the working directory with everything that an archive could get wrong."""

import os


def write(path, content=b"content", mode=0o644):
    with open(path, "wb") as file:
        file.write(content)
    os.chmod(path, mode)


def sparse(path, size, places):
    with open(path, "wb") as file:
        for place in places:
            file.seek(place)
            file.write(b"island")
        file.truncate(size)


for name in [b"two words", "r\xe9sum\xe9".encode(), b"-rf", b"a\nb", b"back\\slash", b"\xff\xfe", b"..."]:
    write(name, name)
for length in [99, 100, 101, 255]:
    write(b"n" * length)
    os.mkdir(b"d" * length)
for length in [0, 1, 511, 512, 513, 200_000]:
    write(f"length-{length}", (bytes(range(251)) * 800)[:length])
for mode in [0o000, 0o200, 0o444, 0o755, 0o777, 0o1644]:
    write(f"mode-{mode:o}", mode=mode)

long = b"/".join([b"line\n20 path=break \xff" * 10] * 3)
os.makedirs(long)
write(long + b"/file")
os.link(long + b"/file", "second-name")
os.symlink(long + b"//./", "long-link")
os.symlink("/etc/passwd", "absolute-link")
os.symlink("../nowhere", "dangling-link")
os.link("dangling-link", "dangling-link-again", follow_symlinks=False)
os.mkfifo("fifo", 0o640)

sparse("holes", 1 << 36, [0, 5000, 1 << 20, 1 << 35])
sparse("only-a-hole", 1 << 30, [])
sparse(b"late start \n" + b"s" * 200, (1 << 20) + 7, [(1 << 20) + 1])

os.makedirs("locked/inner/empty")
write("locked/inner/secret", mode=0)
os.link("locked/inner/secret", "unlocked-name")
os.mkdir("sticky")
for folder, mode in [("locked/inner", 0o400), ("locked", 0), ("sticky", 0o1777)]:
    os.chmod(folder, mode)

times = {
    "length-0": 0,
    "length-1": -1_500_000_001,
    "sticky": 10**19 + 1,
    "long-link": 123_456_789_123_456_789,
}
for path, time in times.items():
    os.utime(path, ns=(0, time), follow_symlinks=False)
