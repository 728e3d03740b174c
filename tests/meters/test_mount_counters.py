"""The counters of file systems that cannot be mounted in a test, in the kernel's formats, and when a count is given."""

import os
import socket
from pathlib import Path

import pytest

from dlio.meters.fuse_traffic import tcp_bytes
from dlio.meters.mount_counters import mount_counters_of, take_reading
from dlio.meters.mounts import Mount
from dlio.meters.network import NetworkCount, fetched

MOUNTSTATS = """\
device /dev/sda1 mounted on / with fstype ext4
device nas:/a mounted on /mnt/my\\040data/more with fstype nfs statvers=1.1
\topts:\trw,vers=3
\tbytes:\t1 2 3 4 5 6 7 8
device nas:/b mounted on /mnt/my\\040data with fstype nfs4 statvers=1.1
\topts:\trw,vers=4.2,rsize=1048576
\tage:\t120
\tevents:\t1 2 3 4 5 6 7 8 9
\tbytes:\t9000 20 600 40 7000 60 2 1\x20
\tRPC iostats version: 1.1  p/v: 100003/4 (nfs)
"""
LUSTRE_STATS = """\
snapshot_time             1700000000.123456789 secs.nsecs
req_waittime              9 samples [usecs] 50 900 2000 999999
read_bytes                3 samples [bytes] 4096 1048576 {} 1099545182208
write_bytes               1 samples [bytes] 512 512 512 262144
"""
CIFS_STATS = """\
Resources in use
CIFS Session: 1
Share (unique mount targets): 3

1) \\\\nas\\IPC$
SMBs: 2
Bytes read: 0  Bytes written: 0
2) \\\\nas\\data2
SMBs: 5
Bytes read: 11  Bytes written: 0
3) \\\\NAS\\data\tDISCONNECTED\x20
SMBs: 90
Bytes read: 4096  Bytes written: 17
"""


def reading(mount, files):
    """Return the name of the first counter that has something to say, and what it says."""
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    readings = (
        (mount_counter.name, take_reading(mount_counter)) for mount_counter in mount_counters_of(mount, Path.cwd())
    )
    return next(((name, counts) for name, counts in readings if counts), (None, None))


def test_nfs():
    name, counts = reading(Mount("nas:/b", "/mnt/my data", "nfs4", ""), {"proc/self/mountstats": MOUNTSTATS})
    assert (name, counts.received, counts.requested) == ("nfs", 7000, 9600)


@pytest.mark.parametrize("folder", ["proc/fs/lustre", "sys/kernel/debug/lustre"])
def test_lustre(folder):
    files = {
        f"{folder}/osc/work-OST0000-osc-ffff8800/stats": LUSTRE_STATS.format(1000),
        f"{folder}/osc/work-OST0001-osc-ffff8800/stats": "snapshot_time 1700000000.1 secs.nsecs\n",
        f"{folder}/mdc/work-MDT0000-mdc-ffff8800/stats": LUSTRE_STATS.format(30),
        f"{folder}/osc/work2-OST0000-osc-ffff9900/stats": LUSTRE_STATS.format(5),
    }
    name, counts = reading(Mount("10.0.0.1@o2ib:10.0.0.2@o2ib:/work/team", "/work", "lustre", ""), files)
    assert (name, counts.received) == ("lustre", 1030)


def test_cifs():
    name, counts = reading(Mount("//nas/data/images", "/mnt", "cifs", ""), {"proc/fs/cifs/Stats": CIFS_STATS})
    assert (name, counts.received) == ("cifs", 4096)


def test_interfaces_count_each_packet_once():
    files = {f"sys/class/infiniband/mlx5_0/ports/1/counters/port_{way}_data": "1000\n" for way in ("rcv", "xmit")}
    for interface, kind in {"eth0": 1, "ib0": 32, "bond0": 1}.items():
        files |= {f"sys/class/net/{interface}/statistics/{way}_bytes": "50\n" for way in ("rx", "tx")}
        files[f"sys/class/net/{interface}/type"] = f"{kind}\n"
    files |= {f"sys/class/net/{interface}/device/vendor": "" for interface in ("eth0", "ib0")}
    name, counts = reading(Mount("fs1", "/gpfs", "gpfs", ""), files)
    assert (name, counts.received) == ("interfaces", 4050)


@pytest.mark.parametrize("kind", ["nfs", "lustre", "cifs", "gpfs"])
def test_missing_counters_are_no_witness(kind):
    assert reading(Mount("nas:/b", "/mnt", kind, ""), {}) == (None, None)


def test_the_bytes_of_a_connection():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        with server.accept()[0] as peer:
            peer.sendall(bytes(12_345))
            client.recv(12_345, socket.MSG_WAITALL)
            inode = os.fstat(client.fileno()).st_ino
            found = tcp_bytes({inode})
        if not found:
            pytest.skip("this kernel has no sock_diag")
        assert found[inode][0] == 12_345


def test_hosts_add_up_and_their_other_ranks_add_nothing():
    network = fetched([NetworkCount("nfs", 300), NetworkCount(), NetworkCount("nfs", 450), NetworkCount()], 1000)
    assert (network.bytes, network.source, network.cached_percent(1000)) == (750, "nfs", 25)


@pytest.mark.parametrize(
    ("count", "cause"),
    [
        (NetworkCount(doubt="no counter"), "no counter"),
        (NetworkCount("nfs", 1000, requested_bytes=1500), "other programs read 500 B"),
        (NetworkCount("connections", 1000, reply_bytes=100), "checkpoints"),
        (NetworkCount("interfaces", 3, host_wide=True), "a cache served it, or it came by another way"),
        (NetworkCount("interfaces", 3000, host_wide=True), "other traffic"),
    ],
)
def test_a_count_that_may_not_be_the_runs_is_not_given(count, cause):
    network = fetched([NetworkCount("nfs", 0), count], 1000)
    assert (network.bytes, network.cached_percent(1000)) == (None, None)
    assert cause in network.doubt
