"""Prints everything about a tree that unpacking decides, a line for each name."""

import hashlib
import os
import stat
import sys
import time

os.chdir(sys.argv[1])
first_name = {}


def describe(path):
    s = os.lstat(path)
    # A directory that no entry describes has the time at which it was made.
    recent = abs(s.st_mtime - time.time()) < 3600
    facts = [path, oct(s.st_mode), s.st_uid, s.st_gid, "now" if recent else s.st_mtime_ns]
    for name in sorted(os.listxattr(path, follow_symlinks=False)):
        facts.append((name, os.getxattr(path, name, follow_symlinks=False)))
    if not stat.S_ISDIR(s.st_mode):
        facts += [s.st_nlink, first_name.setdefault(s.st_ino, path), s.st_rdev]
    if stat.S_ISLNK(s.st_mode):
        facts.append(os.readlink(path))
    if stat.S_ISREG(s.st_mode):
        with open(path, "rb") as file:
            facts.append(hashlib.file_digest(file, "sha256").hexdigest())
    print(*facts)
    if stat.S_ISDIR(s.st_mode):
        for name in sorted(os.listdir(path)):
            describe(path + b"/" + name)


for name in sorted(os.listdir(b".")):
    if name != b"lost+found":
        describe(name)
