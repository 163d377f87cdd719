"""`change SEED COUNT` changes /w at random. `describe FOLDER [links]` prints all that is in one."""

import os
import random
import shutil
import stat
import sys

NAMES = [b"%d" % n for n in range(9)] + [b"\xff" * 101]
# Each value holds a newline, which ends a PAX record.
XATTRS = [
    ("user.note", b"\n=\0"),
    ("trusted.note", b"\n"),
    ("security.capability", bytes.fromhex("01000002 0a000000") + bytes(12)),
    (
        "system.posix_acl_access",
        bytes.fromhex("02000000 01000600ffffffff 020004000a000000 04000400ffffffff")
        + bytes.fromhex("10000400ffffffff 20000000ffffffff"),
    ),
]


def paths(top=b"/w"):
    for name in sorted(os.listdir(top)):
        path = top + b"/" + name
        yield path
        if stat.S_ISDIR(os.lstat(path).st_mode):
            yield from paths(path)


def remove(path):
    is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
    if is_folder and len(list(paths(path))) > 12:
        raise OSError("the tree would stay small")
    shutil.rmtree(path) if is_folder else os.unlink(path)


def write(path):
    if not os.path.exists(path) or os.path.isfile(path):
        with open(path, "wb") as file:
            file.write(random.randbytes(8))
        # Neither the size nor the mtime gives the change away.
        os.utime(path, (1, 1))


def change(every, folders):
    old, folder = random.choice(every), random.choice(folders[1:] or every)
    new = random.choice(folders) + b"/" + random.choice(NAMES)
    random.choice(
        [lambda: os.mkdir(new), lambda: os.mkdir(new), lambda: write(new)] * 2
        + [
            lambda: write(old),
            lambda: remove(old),
            lambda: (remove(old), os.mkdir(old)),
            lambda: (remove(old), write(old)),
            lambda: os.rename(old, new),
            lambda: os.rename(folder, new),
            lambda: (os.rename(folder, b"/w/t"), os.rename(b"/w/t", folder)),
            lambda: os.link(old, new, follow_symlinks=False),
            lambda: os.symlink("/none//./" + "x" * 120, new),
            lambda: os.mknod(new, random.choice([stat.S_IFIFO, stat.S_IFCHR]), os.makedev(300, 300)),
            lambda: os.chmod(old, random.randrange(0o10000)),
            lambda: os.lchown(old, 3_000_000, random.randrange(9)),
            lambda: [os.setxattr(old, *xattr) for xattr in random.sample(XATTRS, 3)],
            lambda: os.removexattr(old, "user.note"),
        ]
    )()


if sys.argv[1] == "change":
    random.seed(sys.argv[2])
    for name in NAMES[:4]:
        if not os.path.lexists(b"/w/" + name):
            os.makedirs(b"/w/" + name)
    for count in range(int(sys.argv[3])):
        # Listing is slow under emulation, and a path that has gone does no harm.
        if count % 30 == 0:
            every = list(paths())
            folders = [b"/w"] + [path for path in every if os.path.isdir(path)]
        try:
            change(every, folders)
        except OSError:
            pass
else:
    os.chdir(sys.argv[2])
    first = {}
    for path in paths(b"."):
        s = os.lstat(path)
        names = sorted(os.listxattr(path, follow_symlinks=False))
        xattrs = [(name, os.getxattr(path, name, follow_symlinks=False)) for name in names]
        contents = os.readlink(path) if stat.S_ISLNK(s.st_mode) else None
        if stat.S_ISREG(s.st_mode):
            with open(path, "rb") as file:
                contents = file.read()
        link = first.setdefault((s.st_dev, s.st_ino), path) if sys.argv[3:] else ""
        print(path, oct(s.st_mode), s.st_uid, s.st_gid, int(s.st_mtime), s.st_rdev, xattrs, contents, link)
