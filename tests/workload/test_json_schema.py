import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

import dlio
from dlio.compat.dlio_benchmark.workloads import DIALECT
from dlio.workload.json_schema import workload_schema
from dlio.workload.lookup import find, preset_names


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(json.dumps(workload_schema(DIALECT)))
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_the_presets_and_a_dumped_workload_are_valid(validator):
    for name in preset_names():
        validator.validate(yaml.safe_load(find(name).read_text()))
    validator.validate(dlio.load_workload("dlrm_b200").to_json())


def test_dlios_files_are_valid(validator, samples_folder):
    paths = list(samples_folder.glob("dlio-workloads/*.yaml"))
    assert paths
    for path in paths:
        validator.validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("reader.batch_size: 4", True),
        ("reader: {batch_size: 0}", False),
        ("reader.batch_size: many", False),
        ("reader: {batchsize: 4}", False),
        ("readers: {batch_size: 4}", False),
        ("reader:\ntrain.epochs: 2", True),
        ("data_reader: {file_shuffle: off, transfer_size: 1.5 MB}", True),
        ("reader: {file_shuffle: on}", False),
        ("reader: {transfer_size: 4 parsecs}", False),
        ("reader: {transfer_size: 0}", False),
        ("dataset: {record_length: 1e3, format: null, record_dims: [3, 4]}", True),
        ("dataset: {format: tiff}", False),
        ("dataset: {compression_level: 10}", False),
        ("dataset: {parquet: {columns: [a, {name: b, dtype: int8}]}}", True),
        ("dataset: {parquet: {columns: [{name: b, type: int8}]}}", False),
        ("train: {computation_time: {type: uniform, min: 1, max: 2}, total_training_steps: -1}", True),
        ("train: {computation_time: {type: zipf}}", False),
        ("train: {computation_time: -1}", False),
        ("train: {epochs: '${oc.env:NO_SUCH_NAME,2}'}", True),
        ("storage: {bandwidth_limit: 1GiB/s, mpiio_hints: {cb_nodes: 2, romio_cb_read: true}}", True),
        ("model: resnet", True),
        ("model: {device: cuda, precision: bf16}", True),
        ("metric: {au: 90}", False),
    ],
)
def test_the_schema_and_the_loader_agree(validator, text, valid):
    Path("keys.yaml").write_text(text)
    assert validator.is_valid(yaml.safe_load(text)) == valid
    if valid:
        dlio.load_workload("keys.yaml")
    else:
        with pytest.raises(dlio.DlioError):
            dlio.load_workload("keys.yaml")
