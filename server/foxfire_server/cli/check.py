"""`foxfire check`: what would run where."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from foxfire.drafts import write_text
from foxfire.errors import FoxfireError
from foxfire.report import NodeReport, Report
from foxfire_server.cli import options
from foxfire_server.cli.common import json_option, print_json, print_refusal, print_table, printable

if TYPE_CHECKING:
    from foxfire_server.cli.checking import CheckedVersion

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_LOCAL = ("devices", "precision", "threads")
_TLS_FILES = ("root_certificates", "certificate", "private_key")
_REMOTE = ("token", "tls", *_TLS_FILES)


@click.command("check")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@options.device_options
@options.threads_option
@options.plan_option
@click.option("--summary", is_flag=True, help="One row for each kind of node, instead of each node.")
@click.option("--draw", type=Path, metavar="FILE.svg", help="Draw the partition plan.")
@click.option("--server", metavar="HOST:PORT", help="Ask the server at this gRPC address about its own devices.")
@click.option(
    "--token",
    default=lambda: os.environ.get("FOXFIRE_TOKEN"),  # Click's `envvar` would take an empty variable for an unset one.
    show_default=False,
    help="A bearer token for the server.  [env var: FOXFIRE_TOKEN]",
)
@click.option("--tls", is_flag=True, help="Connect with TLS.")
@click.option("--tls-ca", "root_certificates", type=_FILE, help="Trust these PEM authorities; implies --tls.")
@click.option("--tls-cert", "certificate", type=_FILE, help="A PEM client certificate; implies --tls.")
@click.option("--tls-key", "private_key", type=_FILE, help="Its private key.")
@json_option
@click.pass_context
def command(
    ctx: click.Context,
    paths: Sequence[str],
    devices: Sequence[str],
    threads: int | None,
    plan: str | None,
    summary: bool,
    draw: Path | None,
    server: str | None,
    as_json: bool,
    **connection: Any,
) -> None:
    """Say how and where each node of a model would run, without loading it.

    PATH is as in serve. Each model of a folder or repository is checked together with its config.pbtxt.
    """
    for option in ctx.command.params:
        typed = ctx.get_parameter_source(str(option.name)) is ParameterSource.COMMANDLINE
        if typed and option.name in (_LOCAL if server else _REMOTE):
            raise click.UsageError(f"{option.opts[0]} {'cannot go with' if server else 'needs'} --server")
    if draw and draw.suffix != ".svg":
        raise click.UsageError(f"--draw writes .svg, got {str(draw)!r}")
    from foxfire import check
    from foxfire_server.cli.checking import check_versions
    from foxfire_server.cli.models import find_models, graph_files
    from foxfire_server.cli.targets import check_targets
    from foxfire_server.repository.hub import root_of

    def check_file(file: Path) -> Report:
        if server:
            report = _ask_server(server, file, plan, connection)
        else:
            report = check(file, threads=threads, devices=devices, plan=plan)
        if draw and report.ok:
            from foxfire.graph.loader import load
            from foxfire_server.cli.drawing import draw_plan

            write_text(draw, draw_plan(_model_name(file), load(file, weights=False), report))
        return report

    roots = [root_of(path) for path in paths]
    is_one_file = len(roots) == 1 and not roots[0].path.is_dir()
    findings = [] if is_one_file else find_models(roots)
    files = [roots[0].path] if is_one_file else graph_files(findings)
    if draw and len(files) > 1:
        raise click.UsageError(f"--draw takes one model, and there are {len(files)}")
    check_targets([draw], models=files, others=[plan, *(connection[name] for name in _TLS_FILES)])
    if is_one_file:
        ok = _show_file(check_file(files[0]), summary, as_json)
    else:
        ok = _show_repository(check_versions(findings, check_file), summary, as_json)
    ctx.exit(0 if ok else 1)


def _model_name(file: Path) -> str:
    """Repositories and exporters call every file model.onnx, and put the name on a folder above it."""
    parts = Path(os.path.abspath(file)).parts
    named = [index for index, part in enumerate(parts) if part not in ("model.onnx", "onnx") and not part.isdecimal()]
    return str(Path(*parts[named[-1] :]))


def _show_file(report: Report, summary: bool, as_json: bool) -> bool:
    if not report.ok and not report.nodes:
        raise FoxfireError(report.status, report.message)
    if as_json:
        print_json(_to_json(report))
    else:
        show_report(report, summary)
    if not report.ok:
        print_refusal(FoxfireError(report.status, report.message))
    return report.ok


def _show_repository(versions: Iterable["CheckedVersion"], summary: bool, as_json: bool) -> bool:
    rows, ok = [], True
    for each in versions:
        report, version = each.report, None if each.version is None else str(each.version)
        title = f"model {each.model!r}" + (f", version {version}" if version else "")
        if as_json:
            print_json({"model": each.model, "version": version, "ignored_fields": each.ignored} | _to_json(report))
        elif report.nodes or each.note:
            click.secho(printable(title), bold=True)
            if each.note:
                click.echo(printable(each.note))
            else:
                show_report(report, summary)
            click.echo()
        if not report.ok:
            print_refusal(FoxfireError(report.status, report.message).within(title))
        ok &= report.ok
        rows.append([each.model, version or "-", report.status.name, " ".join(each.ignored)])
    if not as_json:
        print_table(["model", "version", "status", "ignored fields"], rows)
    return ok


def _to_json(report: Report) -> dict[str, Any]:
    nodes = [asdict(node) | {"status": node.status.name} for node in report.nodes]
    return asdict(report) | {"status": report.status.name, "nodes": nodes}


def _ask_server(address: str, model: Path, plan: str | None, connection: dict[str, Any]) -> Report:
    from foxfire.host.placing.plan import read_plan
    from foxfire_client import Client

    read_plan(plan)  # Names the fault in a plan or its file.
    if plan and os.path.isfile(plan):
        plan = Path(plan).read_text(encoding="utf-8-sig")
    connection["tls"] |= bool(connection["root_certificates"] or connection["certificate"])
    with Client(address, **connection) as client:
        return client.check(model, plan=plan)


def show_report(report: Report, summary: bool) -> None:
    from foxfire.host.devices.spec import describe_size

    if summary:
        kinds = Counter(_describe(node) for node in report.nodes)
        rows = [[count, *kind] for kind, count in kinds.most_common()]
    else:
        rows = [[node.name, *_describe(node)] for node in report.nodes]
    print_table(["nodes" if summary else "node", "operator", "support", "device", "partition", "reason"], rows)
    if len(report.partitions) > 1:
        click.echo()
        rows = [
            [index, " or ".join(each.devices), describe_size(each.memory_bytes), ", ".join(map(str, each.depends_on))]
            for index, each in enumerate(report.partitions)
        ]
        print_table(["partition", "device", "memory", "runs after"], rows)
    counts = ", ".join(f"{n} {support}" for support, n in Counter(node.support for node in report.nodes).most_common())
    click.echo(f"\n{report.status.name}. Nodes: {counts or 'none'}.")
    if report.ok:
        click.echo(f"Memory: {describe_size(report.memory_bytes)}.")
        reason = printable(report.batching_reason)
        click.echo("Requests can be batched." if report.batchable else f"Requests are not batched: {reason}.")
        if report.rounded_nodes:
            click.echo(f"precision=fast rounds {len(report.rounded_nodes)} of the nodes; compare shows the error.")
        if report.unpadded_outputs:
            click.echo(f"Padding is skipped for: {printable(', '.join(report.unpadded_outputs))}.")


def _describe(node: NodeReport) -> tuple[object, ...]:
    operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return operator, node.support, node.device or "-", "-" if node.partition is None else node.partition, node.reason
