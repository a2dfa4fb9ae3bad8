"""ONNX's node cases, run again in every element type and every opset that their operator has."""

import itertools
import warnings
from collections import defaultdict

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from foxfire.dtypes import numpy_type
from foxfire.graph.schemas import find_schema
from foxfire.operators.record import find_operator
from foxfire.operators.traits import Trait
from tests.support.graphs import make_model, run_model

pytestmark = pytest.mark.slow

NEWEST = onnx.defs.onnx_opset_version()
TYPES = {f"tensor({name.lower()})": numpy_type(code) for name, code in onnx.TensorProto.DataType.items() if code}
# Their inputs' types are tied to an attribute, to a subgraph or to what the bytes mean.
FIXED_TYPES = {"BitCast", "Unpack", "If", "Loop", "Scan", "Optional", "TfIdfVectorizer"}
# The range of the output's type changes the values.
SATURATING = {"QuantizeLinear", "QLinearConv", "QLinearMatMul"}
# The schema allows these, but the case says nothing about them: strings as numbers, and a result that is an exponent.
MEANINGLESS = {"GridSample": "tensor(string)", "NonZero": "tensor(string)", "DequantizeLinear": "tensor(float8e8m0)"}
# ONNX Runtime is no oracle here: it wraps the negative indices of opset 9, and divides by a variance of zero.
DISPUTED = {"OneHot", "MeanVarianceNormalization"}


@pytest.fixture(scope="module")
def examples():
    """For each deterministic operator of the default domain, its cases as (opset, node, feed), plainest first."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    found = defaultdict(list)
    for case in cases:
        (node, *others), (inputs, _) = case.model.graph.node, case.data_sets[0]
        record = find_operator("", node.op_type)
        if others or "_expanded" in case.name or node.domain or not record.kernel(NEWEST) or record.has(Trait.RANDOM):
            continue
        inputs = [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in inputs]
        if inputs and all(isinstance(x, np.ndarray | np.generic) and x.size for x in inputs):
            feed = {info.name: np.asarray(x) for info, x in zip(case.model.graph.input, inputs, strict=True)}
            found[node.op_type].append((case.model.opset_import[0].version, node, feed))
    return {op_type: sorted(each, key=lambda case: len(case[1].attribute)) for op_type, each in found.items()}


def run(node, feed, opset, backend):
    return run_model(make_model([node], feed, list(filter(None, node.output)), opset=opset), feed, backend)


def tensors(outputs):
    return [x for each in outputs for x in (each if isinstance(each, list) else [each])]


def convert(x, dtype):
    numbers = x if x.dtype.kind in "iu" else x.real.astype(np.float64)
    with np.errstate(all="ignore"):
        return numbers.astype(str).astype(object) if dtype.kind == "O" else numbers.astype(dtype)


def check_type(node, feed, opset, variable, dtype, backend):
    """With the inputs of one type variable in `dtype`, the result is that of the same numbers in the case's type."""
    schema = find_schema("", node.op_type, opset)
    formals = itertools.chain(schema.inputs, itertools.repeat(schema.inputs[-1]))
    numbers = {
        name: feed[name]
        for name, formal in zip(node.input, formals, strict=False)
        if name and formal.variable == variable
    }
    kinds = {x.dtype.kind for x in numbers.values()}
    if "u" in kinds or dtype.name.startswith("uint") or ("int" in dtype.name and kinds != {"i"}):
        # Every type holds these, nothing divides by zero, and little overflows.
        numbers = {name: np.abs(x).clip(1, 1 if dtype.name == "int2" else 3) for name, x in numbers.items()}
    changed = {name: convert(x, dtype) for name, x in numbers.items()}
    same = {name: convert(x, feed[name].dtype) for name, x in changed.items()}
    outputs, expected = (
        tensors(run(node, feed | each, opset, on)) for each, on in ((changed, backend), (same, "interpreter"))
    )
    if schema.outputs[0].variable == variable:
        assert outputs[0].dtype == dtype
    for got, wanted in zip(outputs, expected, strict=True):
        assert got.shape == wanted.shape
        if "O" in (got.dtype.kind, wanted.dtype.kind) or (node.op_type in SATURATING and got.dtype != wanted.dtype):
            continue
        if "int" in got.dtype.name and wanted.dtype.kind == "f" and (wanted != np.round(wanted)).any():
            np.testing.assert_allclose(convert(got, wanted.dtype), wanted, atol=1)
            continue
        steps = [2 * float(ml_dtypes.finfo(each).eps) for each in (got.dtype, wanted.dtype) if "float" in each.name]
        got, wanted = (convert(x, np.dtype(float)) for x in (got, convert(wanted, got.dtype)))
        tolerance = max([1e-5, *steps])
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * largest(wanted))


def largest(x):
    return np.abs(x[np.isfinite(x)]).max(initial=0)


def type_failures(examples, backend):
    checked, failures = 0, []
    for op_type in sorted(examples.keys() - FIXED_TYPES):
        floats = [each for each in examples[op_type] if next(iter(each[2].values())).dtype == np.float32]
        opset, node, feed = (floats or examples[op_type])[0]
        formals = [
            formal for formal, name in zip(find_schema("", op_type, opset).inputs, node.input, strict=False) if name
        ]
        for variable, types in {formal.variable: formal.types for formal in formals if len(formal.types) > 1}.items():
            for name in sorted(types & TYPES.keys() - {MEANINGLESS.get(op_type)}):
                checked += 1
                try:
                    check_type(node, feed, opset, variable, TYPES[name], backend)
                except Exception as error:
                    failures.append(f"{op_type} {variable}={name}: {' '.join(str(error).split())[:250]}")
    assert checked > 1000
    return failures


def test_every_element_type(examples):
    failures = type_failures(examples, "interpreter")
    assert not failures, "\n".join(failures)


def test_every_opset_means_what_it_does_in_onnx_runtime(examples):
    compared, failures = 0, []
    for schema in onnx.defs.get_all_schemas_with_history():
        opset = max(7, schema.since_version)  # ONNX Runtime starts at 7.
        if schema.domain or onnx.defs.get_schema(schema.name, opset).since_version != schema.since_version:
            continue
        newer = [each for each in examples.get(schema.name, []) if each[0] > opset and schema.name not in DISPUTED]
        # It also takes a reduction that it does not know for none.
        for _, node, feed in [each for each in newer if all(a.s != b"mean" for a in each[1].attribute)][:2]:
            try:
                expected = run(node, feed, opset, "oracle")
            except Exception:  # The case uses something newer than this opset, or than ONNX Runtime.
                continue
            compared += 1
            try:
                for got, wanted in zip(tensors(run(node, feed, opset, "interpreter")), tensors(expected), strict=True):
                    if wanted.dtype.kind == "f":
                        np.testing.assert_allclose(got, wanted, 2e-3, 1e-5 * largest(wanted), strict=True)
                    else:
                        np.testing.assert_array_equal(got, wanted, strict=True)
            except Exception as error:
                failures.append(f"{schema.name} {opset}: {' '.join(str(error).split())[:250]}")
    assert compared > 300
    assert not failures, "\n".join(failures)
