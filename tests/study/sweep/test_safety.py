"""A sweep leaks no secret, and loses neither its results nor the user's files."""

import errno
import fcntl
import json
import os
from pathlib import Path

import pytest

import dlio
from dlio import redaction
from dlio.compat.sweeps import SWEEP_TRANSLATORS
from dlio.study.sweep.config import load_sweep
from dlio.study.sweep.environment import secret_environment
from dlio.study.sweep.planning import plan
from tests.support import tree

QUICK = {"reader.data_loader": "synthetic", "train.total_training_steps": 3}
SKIPPED = {"exp.status": "skipped"}  # these need no process
TOKENS = ["first-invented-7c1d", "second-invented-90ab"]
REPORTS = ["--json"], ["--csv", "a.csv", "--html", "a.html"], ["--pivot", "runtime.env.HF_TOKEN", "sweep.repeat"]


@pytest.fixture(autouse=True)
def _nothing_known(monkeypatch):
    monkeypatch.setattr(redaction, "_known", {})


def holders(*secrets):
    return sorted(name for name, data in tree().items() if any(secret.encode() in data for secret in secrets))


def test_secrets_reach_the_run_and_no_file_screen_or_command_line(cli):
    Path("talk.sh").write_text(
        'echo "$HF_TOKEN $DB_PASSWORD $https_proxy $API_KEY" | tee -a seen\n'
        'printf %.9s "$HF_TOKEN"; sleep 0.1; echo "${HF_TOKEN#?????????}"\n'
        "cat /proc/$PPID/cmdline >> lines\n"
        'exec "$@"\n'
    )
    proxy = "http://ann:proxy-word-31@127.0.0.1:1"
    parameters = QUICK | {"runtime.env.DB_PASSWORD": "hush", "runtime.env.https_proxy": proxy}
    parameters |= {"launch.prefix": "API_KEY=key-in-prefix-5 sh talk.sh", "note": "with ${runtime.env.HF_TOKEN}"}
    parameters["exp.log_file"] = "copy.log"
    words = ["sweep", *(f"-P{key}={json.dumps(value)}" for key, value in parameters.items()), "--table", "t.csv"]
    words.append(f"-Vruntime.env.HF_TOKEN={json.dumps(TOKENS)}")

    printed = [cli(*words, *more, as_json=False) for more in (["--dry-run", "--json"], ["--dry-run"], [])]
    again = cli(*words)
    printed += [json.dumps(again), *(cli("report", "sweep", *more, as_json=False) for more in REPORTS)]

    secrets = [*TOKENS, "proxy-word-31", "key-in-prefix-5"]
    assert Path("seen").read_text().splitlines() == [f"{token} hush {proxy} key-in-prefix-5" for token in TOKENS]
    assert holders(*secrets, " hush", '"hush"', "=hush") == ["seen"]
    assert not [secret for secret in (*secrets, "hush") if secret in "".join(printed)]
    assert "talk.sh" in Path("lines").read_text()
    assert again["counts"]["existing"] == 2
    assert len({run["parameters"]["runtime.env.HF_TOKEN"] for run in again["runs"]}) == 2


def test_a_sweep_that_stored_its_secrets_resumes_and_is_reported_without_them(cli):
    sections = {"parameters": QUICK, "variables": {"runtime.env.HF_TOKEN": TOKENS[:1]}}
    (run,) = dlio.sweep(sections)["runs"]
    assert run["id"] == "61a1901da53214c9"  # as dlio 0.1.0 names it
    stored = Path("sweep/runs", run["id"], "run.json")
    old = json.loads(stored.read_text())
    old["parameters"]["runtime.env.HF_TOKEN"] = TOKENS[0]
    old["command"] = ["env", f"HF_TOKEN={TOKENS[0]}", *old["command"]]
    stored.write_text(json.dumps(old))

    resumed = dlio.sweep(sections | {"variables": {"runtime.env.HF_TOKEN": TOKENS}})
    redaction._known.clear()
    printed = [json.dumps(resumed), *(cli("report", "sweep", *more, as_json=False) for more in REPORTS)]
    printed.append(cli("compare", "sweep", "sweep", as_json=False))

    assert [run["existing"] for run in resumed["runs"]] == [True, False]
    assert holders(*TOKENS) == [str(stored)]
    assert not [token for token in TOKENS if token in "".join(printed)]
    reported = [run["runtime.env.HF_TOKEN"] for run in cli("report", "sweep")["runs"]]
    assert reported == [run["parameters"]["runtime.env.HF_TOKEN"] for run in resumed["runs"]]


def test_a_variable_that_is_no_number_is_no_secret():
    sections = {"parameters": QUICK, "variables": {"train.computation_time": [float("nan"), 1]}}
    assert "1 run will fail: bad value nan" in dlio.sweep(sections, dry_run=True)["warnings"][0]


def test_a_run_with_one_stores_key_does_not_stand_for_another():
    def existing(*secrets):
        parameters = QUICK | {"storage.storage_options.access_key_id": "ann"}
        variables = {"storage.storage_options.secret_access_key": secrets}
        return [run["existing"] for run in dlio.sweep({"parameters": parameters, "variables": variables})["runs"]]

    existing(*TOKENS)
    assert existing(TOKENS[0], "third-invented-55") == [True, False]


@pytest.mark.parametrize(
    ("keys", "field", "words", "variable"),
    [
        (
            {"container": "docker", "image": "a", "container_args": "-e MY_KEY=hush"},
            "container_args",
            "-e MY_KEY --env=HF_TOKEN --env=MY_KEY",
            "MY_KEY",
        ),
        ({"launcher_args": "-x MY_KEY=hush -x A=1"}, "launcher_args", "-x MY_KEY -x A=1 -x HF_TOKEN", "MY_KEY"),
        ({"launcher": "srun", "launcher_args": "-x node1"}, "launcher_args", "-x node1", "HF_TOKEN"),
        (
            {"container": "apptainer", "image": "a", "container_args": "-e"},
            "container_args",
            "-e",
            "APPTAINERENV_HF_TOKEN",
        ),
    ],
)
def test_launchers_get_a_secrets_name_and_not_its_value(keys, field, words, variable):
    parameters = {f"launch.{name}": value for name, value in keys.items()} | {"runtime.env.HF_TOKEN": "hush"}
    sweep, _ = load_sweep({"parameters": parameters}, SWEEP_TRANSLATORS)
    (experiment,) = plan(sweep, SWEEP_TRANSLATORS).experiments
    given = secret_environment(experiment, SWEEP_TRANSLATORS.workload)
    assert " ".join(getattr(given.launch, field)) == words
    assert (given.private[variable], given.public) == ("hush", {})


def test_the_users_table_stays_and_the_sweeps_own_is_renewed():
    def table(*sizes):
        sections = {"parameters": SKIPPED | {"dli.framework": "any"}, "variables": {"reader.batch_size": sizes}}
        return Path(dlio.sweep(sections)["table"])

    assert table(1) == table(1, 2) == Path("sweep/table.csv")
    Path("sweep/.table.csv.dlio").unlink()  # as dlio 0.1.0 left it
    assert table(1, 2, 3) == Path("sweep/table.csv")
    edited = Path("sweep/table.csv").read_text() + "my own row\n"
    Path("sweep/table.csv").write_text(edited)
    assert table(1) == table(1, 2) == Path("sweep/table.csv.1")
    Path("sweep/.table.csv.dlio").unlink()
    assert len(table(1).read_text().splitlines()) == 2
    assert Path("sweep/table.csv").read_text() == edited


def test_a_folder_has_one_sweep_on_a_mount_without_locks(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    Path("sweep").mkdir()
    killed = Path(f"sweep/.sweep-{2**23}@{os.uname().nodename}")
    killed.touch()
    assert dlio.sweep({"parameters": SKIPPED})["counts"]["skipped"] == 1
    assert not list(Path("sweep").glob(".sweep-*"))
    Path("sweep/.sweep-7@node2").touch()
    with pytest.raises(dlio.DlioError, match="another sweep is at work in sweep, on node2"):
        dlio.sweep({"parameters": SKIPPED})


def test_a_full_disk_under_the_logs_costs_one_warning_and_no_run(cli):
    for name in "12":
        os.symlink("/dev/full", f"{name}.log")
    parameters = QUICK | {"exp.log_file": "./${reader.batch_size}.log"}
    Path("a.json").write_text(json.dumps({"parameters": parameters, "variables": {"reader.batch_size": [1, 2]}}))
    assert cli("sweep", "a.json", as_json=False).count("No space left") == 1
    assert cli("sweep", "a.json")["counts"]["existing"] == 2


@pytest.mark.parametrize("name", ["a.yaml", "a.json", "a.xml"])
@pytest.mark.parametrize("text", ["", " \n", "null", '{"variables": null}'])
def test_an_empty_sweep_is_refused(name, text):
    Path(name).write_text(text)
    with pytest.raises(dlio.DlioError, match=f"{name} is empty"):
        dlio.sweep(name)
