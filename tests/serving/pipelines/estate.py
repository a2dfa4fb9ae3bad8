"""A small Triton repository with an ensemble, Python steps and sequences, and the means to add to it."""

import textwrap

import numpy as np

from tests.serving.models import affine, save_folder
from tests.support.graphs import parse_model

ROWS = "max_batch_size: 8\n"


def tensor(side, name, dims="4", type="FP32", more=""):
    return f'{side} {{ name: "{name}" data_type: TYPE_{type} dims: [{dims}] {more} }}\n'


X_TO_Y = ROWS + tensor("input", "x") + tensor("output", "y")


def step(model, inputs, outputs, version=-1):
    maps = [("input_map", inputs), ("output_map", outputs)]
    entries = " ".join(f'{kind} {{ key: "{k}" value: "{v}" }}' for kind, each in maps for k, v in each.items())
    return f'step {{ model_name: "{model}" model_version: {version} {entries} }}'


def save_ensemble(folder, *steps, signature=X_TO_Y):
    folder.mkdir(parents=True, exist_ok=True)
    scheduling = " ".join(steps)
    (folder / "config.pbtxt").write_text(f'platform: "ensemble"\n{signature}ensemble_scheduling {{ {scheduling} }}')
    return folder


def save_python(folder, body, config=X_TO_Y):
    """`body` is that of the class TritonPythonModel."""
    (folder / "1").mkdir(parents=True, exist_ok=True)
    head = "import json, os, pathlib, time\nimport numpy as np\nimport triton_python_backend_utils as pb\n"
    (folder / "1/model.py").write_text(f"{head}class TritonPythonModel:\n{textwrap.indent(body, ' ')}")
    if config is not None:
        (folder / "config.pbtxt").write_text(f'backend: "python"\n{config}')
    return folder


def control(name, kind, values="int32_false_true: [0, 1]"):
    return f'control_input {{ name: "{name}" control {{ kind: CONTROL_SEQUENCE_{kind} {values} }} }}\n'


def digits():
    """Its state is the number that a sequence's digits spell, so it shows their order. It echoes its controls."""
    graph = """g (int64[N,1] digit, int64[N,1] before, int32[N,1] start, float[N,1] end, int64[N,1] id)
            => (int64[N,1] number, int64[N,1] after, int32[N,1] started, float[N,1] ended, int64[N,1] same_id) {
        shifted = Mul(before, ten) after = Add(shifted, digit) number = Identity(after)
        started = Identity(start) ended = Identity(end) same_id = Identity(id)
    }"""
    return parse_model(graph, ten=np.int64(10))


def digits_config(more="max_sequence_idle_microseconds: 600000000", initial="", id_type="INT64"):
    controls = control("start", "START") + control("end", "END", "fp32_false_true: [-1, 0.5]")
    controls += control("id", "CORRID", f"data_type: TYPE_{id_type}")
    state = f'state {{ input_name: "before" output_name: "after" data_type: TYPE_INT64 dims: [-1] {initial} }}'
    return f"{ROWS}sequence_batching {{ {more} {controls} {state} }}"


# What it does depends on the request's parameter `do`.
SCRIPTED = """
def initialize(self, args):
    import helper
    self.args, self.factor = args, helper.FACTOR
    self.add = float(json.loads(args["model_config"])["parameters"]["add"]["string_value"])
def finalize(self):
    pb.Logger.log_info("finalized " + self.args["model_instance_name"])
def execute(self, requests):
    return [self.answer(request, len(requests)) for request in requests]
def answer(self, request, together):
    x, asked = pb.get_input_tensor_by_name(request, "x").as_numpy(), json.loads(request.parameters())
    match asked.get("do"):
        case "raise": raise ValueError("no\\ngood")
        case "refuse": return pb.InferenceResponse(error=pb.TritonError("too blue", pb.TritonError.INVALID_ARG))
        case "forget": return None
        case "crash": os._exit(7)
        case "count": x[:] = together; return pb.InferenceResponse([pb.Tensor("y", x)])
        case "linger":
            while not request.is_cancelled(): time.sleep(0.005)
        case "meet":
            here = pathlib.Path(asked["place"]); (here / str(os.getpid())).touch()
            while len(list(here.iterdir())) < 2 and not request.is_cancelled(): time.sleep(0.005)
        case "call":
            response = pb.InferenceRequest(model_name=asked["other"].encode(), inputs=request.inputs()).exec()
            if response.has_error(): raise pb.TritonModelException(response.error().message())
            x = pb.get_output_tensor_by_name(response, "y").as_numpy()
    return pb.InferenceResponse(output_tensors=[pb.Tensor("y", x * self.factor + self.add)])
"""


def save_scripted(folder, config="", factor=3):
    """y = factor * x + 0.5."""
    save_python(folder, SCRIPTED, X_TO_Y + 'parameters { key: "add" value { string_value: "0.5" } }' + config)
    (folder / "1/helper.py").write_text(f"FACTOR = {factor}")
    return folder


def write(root):
    save_folder(root / "affine", {1: affine()}, ROWS)
    save_folder(root / "digits", {1: digits()}, digits_config())
    save_scripted(root / "scripted", "instance_group { count: 2 kind: KIND_CPU }")
    steps = [step("affine", {"x": "tripled"}, {"y": "y", "z": "z"}), step("scripted", {"x": "x"}, {"y": "tripled"})]
    save_ensemble(root / "chain", *steps, signature=X_TO_Y + tensor("output", "z"))
    return root
