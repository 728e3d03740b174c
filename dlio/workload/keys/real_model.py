"""The `model` keys of a real step, which `train.compute=model` takes."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from dlio.workload.keys import UnusedKeyRule
from dlio.workload.section import Section, declare
from dlio.workload.validation import After, Before
from dlio.workload.values import Count, OneOrMany, Threads, Word

if TYPE_CHECKING:
    from dlio.workload.schema import Workload

Framework = Literal["tensorflow", "pytorch", "onnxruntime", "openvino", "tensorrt", "mxnet", "caffe", "caffe2"]
RUNTIMES = ("onnxruntime", "openvino", "tensorrt")  # they only infer
WORKER_FRAMEWORKS = ("mxnet", "caffe", "caffe2")  # they need an older Python, so they always run in a worker
_SHORT_PRECISIONS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def _device(value: str) -> str:
    if not re.fullmatch(r"cpu|npu|(cuda|gpu)(:\d{1,3})?", value):
        raise ValueError("should be cpu, cuda or cuda:N; for OpenVINO also gpu, gpu:N or npu")
    return value


def _precision(value: Any) -> Any:
    word = str(value).strip().lower()
    return _SHORT_PRECISIONS.get(word, word)


Devices = Annotated[tuple[Annotated[str, Word, After(_device)], ...], OneOrMany]
Precision = Annotated[Literal["float32", "float16", "bfloat16", "int8"], Before(_precision)]


class RealModelKeys(Section):
    name: str | None = declare(
        None,
        "With `train.compute=model`: a name from `dlio models`, `package.module:function`, `torchvision:NAME`, "
        "`keras:NAME`, `gluon:NAME` or a model's file. Else a label.",
    )
    weights: str | None = declare(
        None, "The second file of a Caffe, Caffe2 or MXNet model. Unset: the one that lies beside `model.name`."
    )
    python: str | None = declare(
        None,
        "Run the step in a worker under this Python, which needs only NumPy and the framework. "
        "Unset: in dlio's own process, or for Caffe, Caffe2 and MXNet in the environment from `dlio env create`.",
    )
    device: Devices = declare(
        ("cpu",),
        "`cpu`, `cuda` (each rank of a host takes the next GPU), `cuda:N`, or one for each rank of a host. "
        "OpenVINO has `cpu`, `gpu`, `gpu:N` and `npu`.",
        min_length=1,
    )
    precision: Precision = declare("float32", "Training in 16 bits keeps float32 weights. `int8` is for the runtimes.")
    tensor_cores: bool = declare(True, "Let a GPU multiply float32 as TF32.")
    input_shape: tuple[Count, ...] = declare((), "One sample's shape, for a model that does not say.", max_length=8)
    optimizer: Annotated[Literal["sgd", "adam"], Word] = declare("sgd", "`sgd` has a momentum of 0.9.")
    learning_rate: float = declare(0.001, "The optimiser's.", ge=0, le=1e3)
    threads: Threads | None = declare(
        None, "Threads of a step. Unset: the framework's choice, or a rank's share of the cores."
    )
    requests: Threads | None = declare(
        None, "Inferences in flight at once, in a runtime or MXNet. Unset: each is waited for."
    )
    streams: Threads | None = declare(None, "OpenVINO's streams, or ONNX Runtime's threads between operators.")
    provider: str | None = declare(None, "ONNX Runtime's execution provider, such as `tensorrt`. Unset: the device's.")


NETWORK_KEYS = tuple(f"model.{name}" for name in RealModelKeys.declared if name != "name")
EMULATION_KEYS = (
    *(
        time + part
        for time in ("train.computation_time", "evaluation.eval_time")
        for part in ("", "_stdev", "_distribution")
    ),
    "train.computation_time_shape",
)


def is_real(workload: "Workload") -> bool:
    return workload.workflow.train and workload.train.compute == "model"


def has_worker(workload: "Workload") -> bool:
    """Return whether the step runs in a process of its own."""
    return is_real(workload) and bool(workload.model.python or workload.framework in WORKER_FRAMEWORKS)


def takes_time(workload: "Workload") -> bool:
    """Return whether a step is more than nothing."""
    return is_real(workload) or bool(workload.train.computation_time)


def unused_key_rules(workload: "Workload") -> list[UnusedKeyRule]:
    real = is_real(workload)
    on_cpu = set(workload.model.device) == {"cpu"}
    return [
        (not real, (*NETWORK_KEYS, "train.phase", "train.warmup_steps"), "train.compute is not model"),
        (not real, ("reader.pin_memory",), "an emulated step copies nothing to a device"),
        (real, EMULATION_KEYS, "the step is a real one"),
        (on_cpu, ("model.tensor_cores", "reader.pin_memory"), "the model is on the CPU"),
        (workload.framework == "openvino", ("model.tensor_cores",), "OpenVINO has no TF32"),
        (workload.framework in ("onnxruntime", "openvino"), ("reader.pin_memory",), "the runtime makes its own copies"),
        (workload.framework in WORKER_FRAMEWORKS, ("reader.pin_memory",), "the framework makes its own copies"),
        (workload.framework == "tensorrt", ("model.threads",), "TensorRT computes on the GPU alone"),
        (
            workload.reader.data_loader == "synthetic",
            ("reader.pin_memory",),
            "synthetic input is on the device already",
        ),
        (workload.train.phase == "inference", ("model.optimizer", "model.learning_rate"), "train.phase is inference"),
    ]
