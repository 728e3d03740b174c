import json
from pathlib import Path

import pytest

import dlio
from dlio.compat.sweeps import SWEEP_TRANSLATORS
from dlio.study.sweep.config import load_sweep
from dlio.study.sweep.expressions import evaluate
from dlio.study.sweep.planning import plan


def planned(**sections):
    return dlio.sweep(sections, dry_run=True)["experiments"]


def values(name, **sections):
    return [one.get(name) for one in planned(**sections)]


@pytest.mark.parametrize("form", ["yaml", "json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_command_line_overrides_the_file(cli, form, encoding):
    text = "parameters:\n  reader: {batch_size: 2}\nvariables:\n  train.epochs: [1, 2]\n  launch: {ranks: [1, 2]}\n"
    sections = {"parameters": {"reader.batch_size": {"val": 2, "desc": "x"}}}
    sections["variables"] = {"train.epochs": [1, 2], "launch.ranks": [1, 2]}
    Path("a").write_text(text if form == "yaml" else json.dumps(sections, indent="\t"), encoding)
    extension = '{"condition": {"launch.ranks": 4}, "parameters": {"reader.batch_size": 9}}'
    found = cli("sweep", "a", "-Ptrain.epochs=7", "-V", "launch.ranks=[3,4]", "-E", extension, "--dry-run")
    picked = [(one["train.epochs"], one["launch.ranks"], one["reader.batch_size"]) for one in found["experiments"]]
    assert picked == [(7, 3, 2), (7, 4, 9)]


def test_extensions_apply_in_order():
    extensions = [
        {"condition": {"net": r"res(\w)et(\d+)", "absent": 1}, "parameters": {"depth": "${__condition.net_2}"}},
        {"condition": {"net": "net"}, "parameters": {"depth": "not at the start"}},
        {"condition": {"net": ["vgg"], "exp.phase": "training"}, "cases": [{"depth": 11}, {"depth": 13}]},
        {"condition": {"depth": 13}, "parameters": {"depth": 19}},
        {"condition": {"net": ""}, "parameters": {"depth": "only for an empty one"}},
    ]
    assert values("depth", variables={"net": ["resnet50", "vgg"]}, extensions=extensions) == ["50", 11, 19]


def test_conditions_that_choose_nothing_are_told():
    conditions = [{"exp.gpus": [1]}, {"exp.gpus": [2]}, {"colour": "red"}]
    extensions = [{"condition": one, "parameters": {"exp.proj": n}} for n, one in enumerate(conditions)]
    sections = {"parameters": {"exp.model": "resnet50"}, "variables": {"exp.gpus": ["0", "1"]}}
    found = dlio.sweep(sections | {"extensions": extensions[::-1]}, dry_run=True)
    assert [one["exp.proj"] for one in found["experiments"]] == ["2", "0"]
    assert [text.rpartition(": ")[2] for text in found["warnings"]] == ["colour.", "2."]


def test_references_nest_and_read_the_workload_and_the_environment(monkeypatch):
    monkeypatch.setenv("PLACE", "/mnt")
    monkeypatch.setenv("kind", "overridden")
    parameters = {"kind": "b", "b.size": 3, "reader.read_threads": "$(${${kind}.size} * ${reader.batch_size})$"}
    parameters |= {
        "dataset.data_folder": "${PLACE}/${dataset.format}-${sweep.repeat}",
        "launch.prefix": ["x", "${kind}"],
    }
    first, second = planned(workload="demo", parameters=parameters, repeats=2)
    assert (first["reader.read_threads"], first["launch.prefix"]) == (96, ["x", "b"])
    assert second["dataset.data_folder"] == "/mnt/tfrecord-2"


@pytest.mark.parametrize(
    "text",
    [
        "1 + 2 * 3 ** 2 - 7 // 2 + 7 % 4 / 2",
        "'a' if 1 < 2 <= 2 and not '' else 'b'",
        "0 or None or 'x' in ('x', 'y')",
        "'0,1:2'.replace(',', '.').split(':')[-1].zfill(3)[1:]",
        "','.join(str(n) for n in range(5) if n != 2)",
        "'{}_{:03d}'.format('a', 4) + '%02d' % 3 + 'ab' * 2",
        "{'fp16': 2}['fp16'] * max(1, round(2.567, 1))",
        "re.sub('(a)[:,]', r'\\1\\1', 'a:a,b') + os.path.basename('/a/b')",
    ],
)
def test_an_expression_means_what_it_does_in_python(text):
    assert evaluate(text) == eval(text, {"re": __import__("re"), "os": __import__("os")})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("__import__('os').mkdir('made')", "may not use"),
        ("open('made', 'w')", "may not use"),
        ("''.__class__", "may not use"),
        ("(lambda: 1)()", "may not use"),
        ("f'{1:99999999999}'", "may not use"),
        ("1 << 9999", "may not use"),
        ("b'a' * 10 ** 12", "may not use"),
        ("sorted([1], key=abs)", "may not use"),
        ("set", "Put quotes"),
        ("4000000 ** 4000000", "more than 4096"),
        ("'{0.__class__}'.format(1)", "plain fields"),
        ("resnet", "Put quotes"),
        ("9 ** 9 ** 9", "more than 4096"),
        ("'a' * 10 ** 12", "more than 4096"),
        ("[[0] * 1000] * 1000", "more than 4096"),
        ("'a'.zfill(10 ** 12)", "more than 4096"),
        ("range(10 ** 12)", "more than 4096"),
        ("round(1, -10 ** 12)", "more than 4096"),
        ("'%99999999999d' % 1", "three digits"),
        ("'{:99999999999}'.format(1)", "plain fields"),
        ("[sum(1 for a in range(500)) for b in range(500)]", "steps"),
        ("re.sub('(?=(.*))', r'\\1' * 999, 'a' * 4000)", "more than 4096"),
        ("re.sub('(a{999}){999}', '', 'a')", "too large"),
        ("re.sub('(a|aa)+$', '', 'a' * 99 + '!')", "more than 0.1 s"),
        ("-" * 3000 + "1", "too deep"),
        ("1 / 0", "by zero"),
        ("[1][2]", "no such item"),
        ("1 +", "syntax"),
    ],
    ids=lambda value: value[:30],
)
def test_expressions_that_are_refused(text, words, monkeypatch):
    monkeypatch.setattr("dlio.study.sweep.expressions._MATCH_SECONDS", 0.1 if "0.1 s" in words else 9)
    with pytest.raises(dlio.DlioError, match=f"cannot evaluate .* in a: .*{words}"):
        planned(parameters={"a": f"$({text})$"})
    assert not Path("made").exists()


_DOUBLING = {f"a{n}": f"${{a{n + 1}}}" * 2 for n in range(40)} | {"a40": "x"}


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"parameters": {"a": "${b}", "b": "x${a}"}}, "cycle: a -> b -> a"),
        ({"parameters": {"a": "${sise}", "size": 1}}, r"a refers to \${sise}, which is undefined.*nearest is size"),
        ({"parameters": {"a": "${b"}}, "does not end"),
        ({"parameters": {"a": "$(1"}}, "does not end"),
        ({"parameters": _DOUBLING}, "grows past"),
        ({"parameters": {f"a{n}": f"${{a{n + 1}}}" for n in range(999)}}, "chain of more than"),
        ({"variables": {name: list(range(1000)) for name in "abcd"}}, "over 10,000 runs"),
        ({"extensions": [{"cases": [{"a": n} for n in range(200)]}] * 9}, "over 10,000 runs"),
        ({"repeats": 10**9}, "over 10,000 runs"),
        ({"variables": {"a": []}}, "give a at least one value"),
        ({"variable": {}}, "nearest is variables"),
        ({"dataset": {"format": "npz"}}, "under `parameters:`"),
        ({"extensions": [{"conditions": {}}]}, "extensions.1.conditions.*nearest is condition"),
        ({"extensions": [{"condition": {"a": "("}}], "parameters": {"a": 1}}, "not a regular expression"),
        ({"parameters": {"a": object()}}, "only text, numbers"),
        ({"variables": {"reader.batchsize": [1]}}, "nearest is reader.batch_size"),
        ({"variables": {"raeder.batch_size": [1]}}, "nearest is reader.batch_size"),
        ({"variables": {"exp.replica_bach": [1]}}, "nearest is exp.replica_batch"),
        ({"variables": {"ranks": [1]}}, "nearest is launch.ranks"),
        ({"variables": {"read_threads": [1]}}, "nearest is reader.read_threads"),
        ({"variables": {"++workload.train.epochs": [1]}}, "nearest is train.epochs"),
        ({"parameters": {"repeats": 3}}, "repeats is a section"),
        ({"parameters": {"a": "${dataset.formt}"}}, "nearest is dataset.format"),
        ({"parameters": {"train.epochs": 1, "train": {"epochs": 2}}}, "sets train.epochs twice"),
        ({"parameters": {"train.epochs": [1, 2]}}, "make it a variable"),
        ({"extensions": [{"condition": {"reader.batchsize": 1}}]}, "in a condition. The nearest is reader.batch_size"),
        ({"parameters": {"exp.data": "synthetc"}}, "synthetic or real"),
        ({"parameters": {"exp.log_file": "logs/"}}, "names a folder"),
        ({"variables": {"train": [{"epochs": 1}], "train.epochs": [2]}}, "variables sets train.epochs twice"),
        ({"table": "."}, "file or an ftp"),
        ({"table": "./sweep/sweep.json"}, "holds the sweep's plan"),
        ({"variables": {"launch.rank": [1]}}, "nearest is launch.ranks"),
        ({"parameters": {"reader.batch_size": 0}}, "bad value 0 for reader.batch_size"),
        ({"parameters": {"exp.gpus": "all"}}, "bad value 'all' for exp.gpus"),
        ({"parameters": {"exp.replica_batch": 4, "reader.batch_size": 8}}, "one setting"),
        ({"parameters": {"exp.gpus": "0,1", "exp.effective_batch": 7}}, "exp.effective_batch=7 is not"),
        ({"workload": "dem"}, "nearest preset is demo"),
    ],
)
def test_plans_that_are_refused(sections, words):
    with pytest.raises(dlio.DlioError, match=words):
        planned(**sections)


def test_mistakes_on_the_command_line(cli):
    assert "is not JSON" in cli("sweep", "-Pdataset.format=npz", status=2)["error"]
    assert "one file" in cli("sweep", "a.yaml", "--config", "b.yaml", status=2)["error"]
    assert "needs -P" in cli("sweep", "a.yaml", "reader.batch_size=2", status=2)["error"]
    assert "--workload demo" in cli("sweep", "demo", status=2)["error"]
    assert "--dry-run" in cli("sweep", "build", "--config", "a.json", status=2)["error"]
    assert "given twice" in cli("sweep", "-Va=[1]", "-Va=[2]", status=2)["error"]
    assert "also vary" in cli("sweep", "-Pa=1", "-Va=[2]", status=2)["error"]
    Path("a.json").write_text('{"parameters": {"a": 1, "a": 2}}')
    assert "sets a twice" in cli("sweep", "a.json", status=2)["error"]
    assert "name a file" in cli("sweep", status=2)["error"]
    Path("a.json").write_text('{\n"parameters": {,}}')
    assert "line 2" in cli("sweep", "a.json", status=2)["error"]


def test_no_two_runs_share_a_log_and_idle_names_are_told():
    sections = {"variables": {"exp.dtype": ["float32", "float16"]}, "repeats": 2}
    found = dlio.sweep(sections | {"parameters": {"exp.model": "vgg11", "pytorch.x": 1}}, dry_run=True)
    assert len({one["exp.log_file"] for one in found["experiments"]}) == 4
    assert [text.partition(",")[0] for text in found["warnings"]] == [
        "These are only labels",
        "4 runs would share logs",
    ]


def test_gpus_with_a_colon_are_no_number_in_base_60():
    Path("a.yaml").write_text("parameters:\n  exp.model: vgg11\n  exp.gpus: 1:2\n")
    assert dlio.sweep("a.yaml", dry_run=True)["experiments"][0]["exp.gpus"] == "1:2"


def test_a_model_that_is_not_here_is_announced_unless_a_container_may_have_it():
    sections = {"parameters": {"train.compute": "model"}, "variables": {"model.name": ["resnet50", "resnet05"]}}
    (warning,) = dlio.sweep(sections, dry_run=True)["warnings"]
    assert "1 run will fail: there is no model resnet05" in warning
    sections["parameters"] |= {"launch.container": "docker", "launch.image": "mine"}
    assert dlio.sweep(sections, dry_run=True)["warnings"] == []


def test_ids_are_those_that_release_0_1_0_stored_unless_the_checkpoints_now_differ():
    saving = {"workflow.checkpoint": True}
    experiments = [{}, saving | {"checkpoint.fsync": True}, saving | {"checkpoint.fsync": False}, saving]
    sweep, _ = load_sweep(
        {"parameters": {"workflow.generate_data": True}, "experiments": experiments}, SWEEP_TRANSLATORS
    )
    *same, durable_by_default = (one.id for one in plan(sweep, SWEEP_TRANSLATORS).experiments)
    assert same == ["43511324b34010b6", "2457d586ce0864dd", "e6a36eb2654cec8c"]
    assert durable_by_default != "f0a02521b91f01fc"


@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_editors_save_it(name, encoding):
    Path(name).write_bytes('{"parameters":\r\n {"note": "größe €"}}\r\n'.encode(encoding))
    assert dlio.sweep(name, dry_run=True)["experiments"][0]["note"] == "größe €"
