"""No cluster is at hand, so the manifests are held against the command that they start."""

from pathlib import Path

import pytest
import yaml

from foxfire_server.cli.serve import command

ROOT = Path(__file__).parents[2]


def documents(name):
    return {each["kind"]: each["spec"] for each in yaml.safe_load_all((ROOT / "deploy" / name).read_text())}


def kubernetes():
    pod = documents("kubernetes.yaml")["Deployment"]["template"]["spec"]
    return pod["containers"][0], pod


def kserve():
    kinds = documents("kserve.yaml")
    return kinds["ServingRuntime"]["containers"][0], kinds["InferenceService"]["predictor"]


@pytest.mark.parametrize("manifest", [kubernetes, kserve])
def test_probes_and_drain_fit_the_options(manifest):
    container, pod = manifest()
    assert container["args"][0] == "serve"
    options = command.make_context("serve", container["args"][1:]).params
    assert 0 < options["drain_seconds"] < pod["terminationGracePeriodSeconds"] - options["grace_seconds"]
    named = {port.get("name"): port["containerPort"] for port in container["ports"]}
    for probe, path in {"livenessProbe": "/v2/health/live", "readinessProbe": "/v2/health/ready"}.items():
        asked = container[probe]["httpGet"]
        assert (asked["path"], named.get(asked["port"], asked["port"])) == (path, options["http_port"])


def test_compose_publishes_the_default_ports_and_waits_for_the_grace():
    service = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["foxfire"]
    options = command.make_context("serve", []).params
    assert {int(each.rpartition(":")[2]) for each in service["ports"]} == {options["http_port"], options["grpc_port"]}
    assert int(service["stop_grace_period"].removesuffix("s")) > options["grace_seconds"]
