"""The mount that holds a path, and whether its files lie on another machine."""

import os
from pathlib import Path
from typing import NamedTuple

import psutil

IN_MEMORY = ("tmpfs", "ramfs")
OWN_CACHE = ("gpfs", "zfs", "beegfs")  # These keep files in a cache of their own, which the kernel does not show.

# On a network mount, a look at a file of up to this size may fetch all of it. GlusterFS sends a small file with its
# attributes, and Lustre one that lies on the metadata server with its open.
SMALL_FILE_BYTES = 1 << 20

# Any other kind is taken for a network's, since there are many of those, and each vendor adds one.
_LOCAL = {
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "bcachefs", "zfs", "jfs", "reiserfs", "nilfs2"),
    *("vfat", "exfat", "ntfs", "ntfs3", "fuseblk", "hfsplus", "iso9660", "udf"),
    *("tmpfs", "ramfs", "devtmpfs", "rootfs", "overlay", "aufs", "ecryptfs", "squashfs", "erofs"),
}


def is_remote(kind: str | None) -> bool:
    """Return whether a type of file system, such as `nfs4`, gets its files from a server."""
    return kind is not None and kind not in _LOCAL


class Mount(NamedTuple):
    source: str
    point: str
    kind: str
    options: str

    @property
    def is_fuse(self) -> bool:
        return self.kind.partition(".")[0] == "fuse"


def mount_by_name(path: str) -> Mount | None:
    """Return the mount that holds `path` if that has no links in it. This asks nothing of the mount itself."""
    real = Path(os.path.abspath(path))
    mounts = {
        entry.mountpoint: Mount(entry.device, entry.mountpoint, entry.fstype, entry.opts)
        for entry in psutil.disk_partitions(all=True)
    }
    return next((mounts[place] for place in map(str, (real, *real.parents)) if place in mounts), None)


def mount_of(path: str) -> Mount | None:
    """Return the mount that holds `path`, which need not exist."""
    return mount_by_name(os.path.realpath(path))


def file_system_type(path: str) -> str | None:
    """Return the type of the file system that holds `path`, such as `ext4`."""
    mount = mount_of(path)
    return mount.kind if mount else None


def remote_mount_of(path: str) -> Mount | None:
    """Return the network mount that holds `path`, or None for a local path."""
    mount = mount_of(path)
    return mount if mount and is_remote(mount.kind) else None


def most_small_bytes(folder: str) -> int:
    """Return the size up to which a file in `folder` must be left alone off the clock: 0 on a local disk."""
    return SMALL_FILE_BYTES if remote_mount_of(folder) else 0
