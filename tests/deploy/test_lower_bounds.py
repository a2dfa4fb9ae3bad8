"""Foxfire works with the oldest release of each dependency that pyproject.toml admits."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
EXTRAS = SETTINGS["project"]["optional-dependencies"]
REQUIREMENTS = [*SETTINGS["project"]["dependencies"], *(each for extra in EXTRAS.values() for each in extra)]
# Between them, these use every dependency.
TESTS = [
    "tests/cli/test_commands.py::test_demo",
    "tests/cli/test_commands.py::test_a_flag_is_on_only_if_it_is_set",
    "tests/cli/test_paths.py::test_only_what_the_model_names_is_fetched_and_then_serves_offline",
    "tests/cli/test_quantize.py::test_it_writes_a_model_and_reports_its_error",
    "tests/cli/test_reading_back.py::test_a_tensor",
    "tests/engines/test_onnxruntime_device.py::test_it_takes_the_partitions_given_to_it",
    "tests/kernels/test_ml.py::test_broken_trees",
    "tests/kernels/test_random_and_text.py::test_a_damaged_image_is_empty",
    "tests/kernels/test_random_and_text.py::test_a_pattern_that_backtracks_elsewhere",
    "tests/onnxifi/test_tracing.py::test_the_variables_of_opentelemetry_name_the_service",
    "tests/serving/test_grpc.py::test_health_and_reflection",
    "tests/serving/test_scheduling.py::test_client_text_stays_text_in_logs_and_metrics",
    "tests/text/test_chat.py::test_a_template",
    "tests/text/test_vectors.py::test_scores",
]
if sys.platform == "linux":
    TESTS += [
        "tests/cuda/test_machine_devices.py::test_two_cards_share_a_model",
        "tests/cuda/test_machine_driver.py::test_what_the_driver_reports",
    ]


def oldest(text):
    requirement = Requirement(text)
    (bound,) = [each.version for each in requirement.specifier if each.operator == ">="]
    return f"{requirement.name}=={bound}" + (f"; {requirement.marker}" if requirement.marker else "")


@pytest.mark.parametrize("requirement", REQUIREMENTS)
def test_it_has_a_lower_bound(requirement):
    assert ">=" in requirement


def test_the_tests_of_ray_use_its_lower_bound():
    (tested,) = SETTINGS["dependency-groups"]["cluster"]
    assert EXTRAS["ray"] == [tested.replace("==", ">=").removesuffix(".*")]


@pytest.mark.slow
def test_the_lower_bounds_work_together(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    python = tmp_path / "bin" / "python"
    pins = [oldest(each) for each in REQUIREMENTS if each not in EXTRAS["ray"]]
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile", "--only-binary=:all:"]
    subprocess.run([*pip, *pins, "-e", ROOT, "psutil", "pytest", "pytest-timeout"], check=True)
    subprocess.run([python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "", *TESTS], cwd=ROOT, check=True)
