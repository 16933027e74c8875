"""A real sshd and a real S3 server, on loopback."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess

import pytest
from launching import free_port, until


def listens(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True


@contextlib.contextmanager
def serving(command, port, folder):
    with (
        open(folder / "server.log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process,
    ):
        try:
            until(lambda: listens(port) or process.poll() is not None)
            assert process.poll() is None, (folder / "server.log").read_text()
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def sshd(folder):
    """Yield the ssh command that reaches it under the name `node`."""
    program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        pytest.skip("sshd is not installed")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with contextlib.suppress(OSError):
        os.makedirs("/run/sshd", exist_ok=True)
    port = free_port()
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        "StrictModes no\nPidFile none\nPasswordAuthentication no\n"
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"Host node\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nIdentityFile {folder}/user\n"
        f"IdentitiesOnly yes\nUserKnownHostsFile {folder}/known\nBatchMode yes\n"
    )
    with serving([program, "-D", "-e", "-f", folder / "sshd_config"], port, folder):
        yield f"ssh -F {folder}/config"


@contextlib.contextmanager
def s3(folder):
    """Yield the server's process, and the variables that lead a client to its bucket `runs`."""
    s3fs = pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (weed) is not installed")
    ports = {
        f"{part}.port{kind}": free_port() for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
    }
    (folder / "s3.json").write_text(
        '{"identities": [{"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}]}'
    )
    flags = [
        "-s3",
        "-s3.config=s3.json",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.volumeSizeLimitMB=64",
        "-volume.minFreeSpace=0",
    ]
    known = subprocess.run(["weed", "server", "-h"], capture_output=True, text=True).stderr
    flags += [
        flag
        for flag in ("-s3.port.iceberg=0", "-s3.port.lance=0", "-master.telemetry=false")
        if flag.partition("=")[0] in known
    ]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    with serving(
        ["weed", "server", *flags, *(f"-{name}={port}" for name, port in ports.items())], ports["s3.port"], folder
    ) as process:
        client = s3fs.S3FileSystem(key="test", secret="test", endpoint_url=url)

        def takes_files():
            with contextlib.suppress(OSError):
                client.mkdirs("runs", exist_ok=True)
                client.pipe_file("runs/ready", b"1")
                return True

        until(takes_files)
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
        yield process, keys | {"AWS_ENDPOINT_URL": url, "AWS_DEFAULT_REGION": "us-east-1"}
