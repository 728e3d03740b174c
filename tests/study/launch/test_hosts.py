import csv
import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import dlio
from dlio.compat.dli.hosts_xml import read_computers
from dlio.compat.records import RECORD_TRANSLATOR
from dlio.errors import DlioError, UsageError
from dlio.report.discovery import read_records
from dlio.study.launch.deploying import deploy_image
from dlio.study.launch.hosts import Host, read_hosts
from dlio.study.launch.ssh import SshConnection, ssh_line
from tests.support import BIN, tree

NASTY = "a 'b' \"c\" `touch made`; touch made *"
SWEEP = {"parameters": {"reader.data_loader": "synthetic"}, "variables": {"reader.batch_size": [1, 2]}}


def computers(*entries):
    tags = ("".join(f"<{tag}>{text}</{tag}>" for tag, text in entry.items()) for entry in entries)
    return f"<Computers>{''.join(f'<Computer>{text}</Computer>' for text in tags)}</Computers>"


def remote(ssh, name="one"):
    return SshConnection(Host(name, name, None, None), shlex.split(ssh.client), Path("journal"))


def reaching(ssh):
    """All tests deploy to one place, so dlio is installed once."""
    return ["--ssh", ssh.client, "--host-python", sys.executable, "--host-folder", f"~/{NASTY}"]


def test_names_become_arguments():
    Path("hosts").write_text("# rack 1\r\nme@lab.org@node-1:2222, node2  # spare\r\n[::1]:22\r\n")
    lines = [ssh_line(["ssh", "-Jgate"], host) for host in read_hosts("hosts", read_computers, [])]
    assert [line[7:-1] for line in lines] == [
        ["-l", "me@lab.org", "-p", "2222", "--", "node-1"],
        ["--", "node2"],
        ["-p", "22", "--", "::1"],
    ]
    assert lines[0][:4] == ["ssh", "-Jgate", "-T", "-oBatchMode=yes"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_both_forms_of_dlis_computers(encoding):
    old = {"IP": "one", "Login": "me", "Password": "s3cret", "BenchmarkConfig": "/a.xml", "DownloadFolder": "/work"}
    new = {
        "IP": "two",
        "ModelFolder": "/m",
        "Benchmark": "<Config>/b.xml</Config><Executor>docker_container</Executor>",
    }
    Path("hosts.xml").write_text(computers(old, new), encoding)
    assert read_hosts("hosts.xml", read_computers, warnings := []) == [
        Host("me@one", "one", "me", None, folder="/work", config="/a.xml"),
        Host("two", "two", None, None, config="/b.xml", mounts=("/m:/media/models",), in_container=True),
    ]
    assert warnings == ["Password in hosts.xml: not used. ssh logs in with your keys."]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("-oProxyCommand=true", "should look like HOST"),
        ("-l@one", "should look like HOST"),
        ("one;true", "should look like HOST"),
        ("me:s3cret@one", r"'me:\*\*\*@one'"),
        ("one one", "twice"),
        ("# none", "names no host"),
        (computers({"IP": "-V"}), "should look like HOST"),
        (computers({"IP": "one"}, {"Login": "me"}), "Computer 2 of hosts has no IP"),
        ('<!DOCTYPE c [<!ENTITY e "one">]>' + computers({"IP": "&e;"}), "Entities"),
    ],
)
def test_bad_hosts(text, message):
    Path("hosts").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_hosts("hosts", read_computers, [])


def test_hosts_run_a_sweep_from_ftp_into_one_table(cli, ssh, ftp):
    (ftp.folder / "a.json").write_text(json.dumps(SWEEP))
    (ftp.folder / "b.yaml").write_text("workload: mine.yaml\nparameters: {reader.batch_size: 3}")
    Path("mine.yaml").write_text("defaults: [base]")
    Path("base.yaml").write_text("reader: {data_loader: synthetic}\ntrain: {epochs: 2}")
    Path("model").write_text("weights")
    configs = {"dead": "/a.json", "one": "/a.json", "stranger": "/a.json", "two": "/b.yaml"}
    hosts = ({"IP": name, "Password": "s3cret", "BenchmarkConfig": config} for name, config in configs.items())
    Path("hosts.xml").write_text(computers(*hosts))
    words = ["sweep", "--hosts=hosts.xml", f"--config={ftp.url}/", f"--table={ftp.url}/all.csv", *reaching(ssh)]
    words += [f"-Pnote={json.dumps(NASTY)}", "--send=model"]

    planned = cli(*words, "--dry-run")["experiments"]
    assert [one["sweep.host"] for one in planned] == ["dead", "dead", "one", "one", "stranger", "stranger", "two"]
    assert not Path("sweep").exists()

    answer = cli(*words, status=1)
    dead, one, stranger, two = answer["hosts"]
    assert "Connection refused" in dead["error"]
    assert f"`{ssh.client} dead`" in dead["error"]
    assert "Host key verification failed" in stranger["error"]
    assert (one["status"], two["status"], answer["counts"]["successful"]) == ("ok", "ok", 3)
    assert all(run["parameters"]["note"] == NASTY for run in answer["runs"])
    assert not list(ssh.home.rglob("made"))
    assert len(set((ssh.home / "lines").read_text().splitlines())) == 1  # all that the host's shell ever saw
    assert (ssh.home / two["folder"].removeprefix("~/")).with_name("model").read_text() == "weights"
    assert (
        json.loads(next(Path("sweep/runs").glob("*-two/result.json")).read_text())["workload"]["train"]["epochs"] == 2
    )

    expected = [("one", 1), ("one", 2), ("two", 3)]
    records, _ = read_records(["sweep"], RECORD_TRANSLATOR)
    assert [
        ((run.settings | run.labels)["sweep.host"], run.settings["reader.batch_size"]) for run in records
    ] == expected
    table = (ftp.folder / "all.csv").read_text()
    rows = csv.DictReader(table.splitlines(), delimiter=";")
    assert [(row["Infrastructure"][6:9], int(row["Batch size"])) for row in rows] == expected
    assert "s3cret" not in str((answer, tree("sweep")))

    # A second call runs nothing, and a host that has died since keeps its rows.
    words += ["--ssh", ssh.client.replace("/config", "/config-without-two")]
    (ssh.home / "config-without-two").write_text(f"Host two\nHostKeyAlias gone\n{(ssh.home / 'config').read_text()}")
    again = cli(*words, '-Pexp.rerun="onfail"', status=1)
    assert (again["counts"]["existing"], again["counts"]["successful"], again["hosts"][3]["status"]) == (2, 0, "failed")
    assert (ftp.folder / "all.csv").read_text() == table
    assert not Path("sweep/earlier").exists()

    # Trying one host again leaves the rows of those that ran the same sweep.
    cli(*words, "--hosts=dead", f"--config={ftp.url}/a.json", status=1)
    assert (ftp.folder / "all.csv").read_text().splitlines() == table.splitlines()[:3]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_run_on_a_host_ends_with_the_sweep_here(ssh, tmp_path, number, status):
    """The run is a stand-in for the engine, which starts only if the image has arrived."""
    begun = tmp_path / "begun"
    Path("box.sif").write_text("image")
    script = f'[ -f "$5" ] && echo $$ >{begun}.new && mv {begun}.new {begun} && exec sleep 200'
    (ssh.home / "apptainer").write_text(f"#!/bin/sh\n{script}")
    (ssh.home / "apptainer").chmod(0o755)
    line = [BIN / "dlio", "sweep", "--hosts=one", "--image=box.sif", "-Ptrain.epochs=2", *reaching(ssh)]
    with subprocess.Popen(line) as sweep:
        while not begun.exists():
            assert sweep.poll() is None
            time.sleep(0.05)
        run = psutil.Process(int(begun.read_text()))
        assert "sshd" in " ".join(parent.name() for parent in run.parents())
        sweep.send_signal(number)
        assert sweep.wait(20) == status
    run.wait(20)


def test_images_reach_a_host(ssh, tmp_path):
    """The engine is a stand-in that keeps what it is given."""
    image = bytes(range(256)) * 5000
    Path("box.tar").write_bytes(image)
    Path("engine").write_text('#!/bin/sh\ncat >"$1" && echo "Loaded image: lab/box:1"')
    Path("engine").chmod(0o755)
    assert deploy_image(remote(ssh), f"{tmp_path}/there", Path("box.tar"), f"{tmp_path}/engine") == "lab/box:1"
    assert deploy_image(remote(ssh), f"{tmp_path}/there", Path("box.tar"), "apptainer") == "image.sif"
    assert tree("there") == {"load": image, "image.sif": image}
    with pytest.raises(DlioError, match=r"cannot use \S+/absent: No such file"):
        deploy_image(remote(ssh), f"{tmp_path}/there", Path("box.tar"), f"{tmp_path}/absent")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--ssh="], "cannot be empty"),
        (["--send=absent"], "cannot read absent"),
        (["--send=a/model", "--send=b/model"], "b/model would take the place of a/model"),
        (["--send=a/config"], "dlio's own config"),
        (["--image=a"], "a is not a file"),
        (["--image=box.sif", '-Plaunch.image="other"'], "Leave one out"),
        (["-Preader.read_thread=2"], "The nearest is reader.read_threads"),
        (["--table={url}/absent/all.csv"], "550"),
    ],
)
def test_mistakes_are_refused_before_any_host_is_reached(cli, ftp, words, message):
    for folder in ("a/model", "b/model", "a/config"):
        Path(folder).mkdir(parents=True)
    Path("box.sif").touch()
    words = [word.format(url=ftp.url) for word in words]
    assert message in cli("sweep", "--workload=demo", "--hosts=one", "--ssh=false", *words, status=2)["error"]
    assert not Path("sweep").exists()


@pytest.mark.parametrize(
    ("table", "message"),
    [("{url}/absent/a.csv", "550"), ("{url}/a/", "is a folder"), ("notes/new/a.csv", "notes is not a folder")],
)
def test_a_table_that_cannot_be_written_stops_a_sweep_before_it_begins(cli, ftp, table, message):
    Path("notes").touch()
    assert message in cli("sweep", "--workload=demo", f"--table={table.format(url=ftp.url)}", status=2)["error"]
    with pytest.raises(dlio.DlioError, match=message):
        dlio.sweep({"workload": "demo", "table": table.format(url=ftp.url)})
    assert not Path("sweep").exists()


def test_options_for_hosts_need_hosts(cli):
    assert "--image needs --hosts" in cli("sweep", "--workload=demo", "--image=box.sif", status=2)["error"]


def test_a_mistyped_option_shows_no_password(cli, ftp):
    assert "--tabel=ftp://admin:***" in cli("sweep", f"--tabel={ftp.url}/a.csv", status=2)["error"]
