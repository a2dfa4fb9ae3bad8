"""The small models that the server's tests serve."""

import numpy as np
import onnx
from onnx import helper

from foxfire.dtypes import numpy_type
from tests.support.graphs import make_model, parse_model

# The protocol's datatypes, and their ONNX element types.
DATATYPES = {"FP32": 1, "UINT8": 2, "INT8": 3, "UINT16": 4, "INT16": 5, "INT32": 6, "INT64": 7, "BYTES": 8}
DATATYPES |= {"BOOL": 9, "FP16": 10, "FP64": 11, "UINT32": 12, "UINT64": 13, "BF16": 16}
STRINGS = ["abc\0def\0", "ž", ""]
FOREVER = 1 << 60

SCORES_CONFIG = """name: "scores"
platform: "onnxruntime_onnx"
max_batch_size: 8
input [
  {
    name: "x"
    data_type: TYPE_FP32
    dims: [ 4 ]
  }
]
output [
  {
    name: "y"
    data_type: TYPE_FP32
    dims: [ 4 ]
    label_filename: "labels.txt"
  }
]
instance_group [ { count: 2, kind: KIND_GPU, gpus: [ 0, 1 ] } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] }
optimization { graph { level: 1 } execution_accelerators { cpu_execution_accelerator [ { name: "openvino" } ] } }
parameters { key: "intra_op_thread_count" value: { string_value: "2" } }
"""


def affine(offset=1):
    """y = 2x + offset and z = -x, row by row."""
    graph = "g (float[N,4] x) => (float[N,4] y, float[N,4] z) { p = Mul(x, two) y = Add(p, offset) z = Neg(x) }"
    return parse_model(graph, two=np.float32(2), offset=np.float32(offset))


def identities():
    """An optional input and an output for each datatype."""
    nodes = [helper.make_node("Identity", [name], [f"{name}_out"]) for name in DATATYPES]
    types = {name: helper.make_tensor_type_proto(code, [None]) for name, code in DATATYPES.items()}
    model = make_model(nodes, types, [], {name: example(name) for name in DATATYPES})
    model.graph.output.extend(helper.make_value_info(f"{name}_out", each) for name, each in types.items())
    return model


def example(datatype):
    dtype = numpy_type(DATATYPES[datatype])
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)
    return np.array({"O": STRINGS, "b": [True, False, True]}.get(dtype.kind, [-1.5, 0, np.inf]), dtype)


def zipmap():
    node = helper.make_node("ZipMap", ["x"], ["table"], domain="ai.onnx.ml", classlabels_strings=["cat", "dog"])
    model = make_model([node], {"x": helper.make_tensor_type_proto(1, ["N", 2])}, [])
    entry = helper.make_map_type_proto(8, helper.make_tensor_type_proto(1, []))
    model.graph.output.append(helper.make_value_info("table", helper.make_sequence_type_proto(entry)))
    return model


def spin():
    """Gives x back after n turns of a loop, and so holds the device for as long as a test likes."""
    return parse_model("""
        g (int64 n, float[1] x) => (float[1] y) {
            y = Loop(n, "", x) <body = body (int64 i, bool c, float[1] a) => (bool d, float[1] b) {
                d = Identity(c)
                b = Abs(a)
            }>
        }""")


def heavy(width=512, depth=6):
    """Gives x back through products with identity matrices."""
    steps = " ".join(f"h{index + 1} = MatMul(h{index}, eye)" for index in range(depth))
    graph = f"""g (float[1,{width}] x) => (float[1,{width}] y) {{
        h0 = Expand(x, shape) {steps} y = ReduceMax(h{depth}, axes) }}"""
    return parse_model(graph, eye=np.eye(width, dtype=np.float32), shape=[64, width], axes=[0])


def lookup():
    return parse_model("g (int64[N] i) => (float[N] y) { y = Gather(table, i) }", table=np.arange(5, dtype=np.float32))


def quantizer():
    graph = """g (float[N,4] x) => (float[N,4] y) {
        q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero) }"""
    return parse_model(graph)


def save(model, path):
    """Whole or not at all, as a careful deployment does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(".partial")
    partial.write_bytes(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    partial.replace(path)
    return path


def save_folder(folder, versions, config=None):
    """Triton's layout for one model."""
    for version, model in versions.items():
        save(model, folder / str(version) / "model.onnx")
    if config is not None:
        (folder / "config.pbtxt").write_bytes(config.encode())
    return folder


def write_repository(root):
    files = {
        "affine": affine(),
        "identities": identities(),
        "zipmap": zipmap(),
        "spin": spin(),
        "lookup": lookup(),
        "scalar": parse_model("g (float[2] x, float k) => (float[2] y, float j) { y = Mul(x, k) j = Neg(k) }"),
        "broken": b"<!DOCTYPE html><html>Not found</html>",
    }
    for name, model in files.items():
        save(model, root / f"{name}.onnx")
    save_folder(root / "versioned", {1: affine(1), 2: affine(2), 10: affine(10)}, "version_policy { all {} }")
    save_folder(root / "scores", {1: affine()}, SCORES_CONFIG)
    (root / "scores" / "labels.txt").write_bytes(b"\xef\xbb\xbfnorth\r\neast\r\nsouth\r\nwest\r\n")
    # Eight rows start a batch at once; fewer wait for an hour.
    patient = "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 3600000000 }"
    save_folder(root / "patient", {1: affine()}, patient)
    save_folder(root / "quantizer", {1: quantizer()}, patient)
    return root
