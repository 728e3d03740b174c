"""Real FTP and SSH servers on loopback, with keys and known hosts of their own."""

import getpass
import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.s3 import free_port, listens


@contextmanager
def _serving(line, port):
    with subprocess.Popen(list(map(str, line)), stdin=subprocess.DEVNULL) as server:
        try:
            while not listens(port):
                assert server.poll() is None
                time.sleep(0.02)
            yield
        finally:
            server.terminate()


@pytest.fixture(scope="session")
def ftp(tmp_path_factory):
    """`url` logs in with a password that needs escapes, and shows `folder`."""
    folder = tmp_path_factory.mktemp("ftp")
    port = free_port()
    line = ["-m", "pyftpdlib", "-i", "127.0.0.1", "-p", port, "-d", folder, "-w", "-u", "admin", "-P", "s3cret/@"]
    with _serving([sys.executable, *line], port):
        yield SimpleNamespace(
            folder=folder, server=f"127.0.0.1:{port}", url=f"ftp://admin:s3cret%2F%40@127.0.0.1:{port}"
        )


@pytest.fixture(scope="session")
def ssh(tmp_path_factory):
    """The client's command. Hosts `one` and `two` are the server, `stranger` has no known key, and `dead` no server."""
    sshd = shutil.which("sshd", path="/usr/sbin:/usr/bin")
    if not sshd or not shutil.which("ssh"):
        pytest.skip("there is no OpenSSH server")
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # which its service would make
    folder = tmp_path_factory.mktemp("ssh")
    port = free_port()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known_hosts").write_text(f"server {(folder / 'host.pub').read_text()}")
    (folder / "sshd_config").write_text(f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {folder}/host
        AuthorizedKeysFile {folder}/user.pub
        AuthenticationMethods publickey
        PermitUserRC no
        StrictModes no
        PidFile none
        LogLevel ERROR
        SetEnv HOME={folder} PIP_NO_INDEX=1 PATH={folder}:{os.path.dirname(sys.executable)}:{os.defpath}
        ForceCommand echo "$SSH_ORIGINAL_COMMAND" >>{folder}/lines; printf 'Welcome\\n$ '; eval "$SSH_ORIGINAL_COMMAND"
    """)
    (folder / "config").write_text(f"""
        Host dead
            Port {free_port()}
        Host stranger
            HostKeyAlias stranger
        Host *
            HostName 127.0.0.1
            Port {port}
            User {getpass.getuser()}
            HostKeyAlias server
            UserKnownHostsFile {folder}/known_hosts
            GlobalKnownHostsFile none
            IdentityFile {folder}/user
            IdentitiesOnly yes
            IdentityAgent none
            KexAlgorithms curve25519-sha256
    """)
    with _serving([sshd, "-D", "-e", "-f", folder / "sshd_config"], port):
        yield SimpleNamespace(client=shlex.join(["ssh", "-F", str(folder / "config")]), home=folder, port=port)
