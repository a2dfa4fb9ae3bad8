import inspect
import subprocess
import sys
from dataclasses import fields

import onnx

from foxfire.operators.record import find_operator

# Gradient is replaced by the nodes that compute it as the model loads. The backend suite's simple cases run it.
SCHEMAS = [schema for schema in onnx.defs.get_all_schemas_with_history() if schema.name != "Gradient"]


def test_every_operator_has_a_kernel_or_a_function_body_at_every_opset():
    missing = [
        (schema.domain, schema.name, schema.since_version)
        for schema in SCHEMAS
        if not find_operator(schema.domain, schema.name).kernel(schema.since_version)
        and not (schema.has_function or schema.has_context_dependent_function)
    ]
    assert len(SCHEMAS) > 600
    assert missing == []


def test_every_kernel_takes_every_attribute_of_its_opsets():
    missing = []
    for schema in SCHEMAS:
        record = find_operator(schema.domain, schema.name)
        if kernel := record.kernel(schema.since_version):
            parameters = inspect.signature(kernel).parameters
            taken = {*parameters, *(each.name for group in record.attributes.values() for each in fields(group))}
            if not any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
                missing += [
                    (schema.name, schema.since_version, name) for name in schema.attributes if name not in taken
                ]
    assert missing == []


def test_the_operator_page_is_current(pytestconfig):
    # A new process, because other tests register operators of their own.
    command = [sys.executable, "-m", "docs.operators"]
    page = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True).stdout
    assert page == (pytestconfig.rootpath / "docs/operators.md").read_text(), "run `make docs`"
