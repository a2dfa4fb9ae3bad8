"""`foxfire check`: what would run where."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from foxfire.drafts import write_text
from foxfire.errors import FoxfireError
from foxfire.report import NodeReport, Report
from foxfire_server.cli import options
from foxfire_server.cli.common import json_option, print_json, print_refusal, print_table, printable

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_LOCAL = ("devices", "threads")
_TLS_FILES = ("root_certificates", "certificate", "private_key")
_REMOTE = ("token", "tls", *_TLS_FILES)


@click.command("check")
@options.model_argument
@options.device_option
@options.threads_option
@options.plan_option
@click.option("--summary", is_flag=True, help="One row for each kind of node, instead of each node.")
@click.option("--draw", type=Path, metavar="FILE.svg", help="Draw the partition plan.")
@click.option("--server", metavar="HOST:PORT", help="Ask the server at this gRPC address about its own devices.")
@click.option("--token", envvar="FOXFIRE_TOKEN", show_envvar=True, help="A bearer token for the server.")
@click.option("--tls", is_flag=True, help="Connect with TLS.")
@click.option("--tls-ca", "root_certificates", type=_FILE, help="Trust these PEM authorities; implies --tls.")
@click.option("--tls-cert", "certificate", type=_FILE, help="A PEM client certificate; implies --tls.")
@click.option("--tls-key", "private_key", type=_FILE, help="Its private key.")
@json_option
@click.pass_context
def command(
    ctx: click.Context,
    model: Path,
    devices: Sequence[str],
    threads: int | None,
    plan: str | None,
    summary: bool,
    draw: Path | None,
    server: str | None,
    as_json: bool,
    **connection: Any,
) -> None:
    """Say how and where each node of a model would run, without loading it."""
    for option in ctx.command.params:
        typed = ctx.get_parameter_source(str(option.name)) is ParameterSource.COMMANDLINE
        if typed and option.name in (_LOCAL if server else _REMOTE):
            raise click.UsageError(f"{option.opts[0]} {'cannot go with' if server else 'needs'} --server")
    if draw and draw.suffix != ".svg":
        raise click.UsageError(f"--draw writes .svg, got {str(draw)!r}")
    from foxfire_server.cli.targets import check_targets

    check_targets([draw], models=[model], others=[plan, *(connection[name] for name in _TLS_FILES)])
    if server:
        report = _ask_server(server, model, plan, connection)
    else:
        from foxfire import check

        report = check(model, threads=threads, devices=devices, plan=plan)
    if not report.ok and not report.nodes:
        raise FoxfireError(report.status, report.message)
    if draw and report.ok:
        from foxfire_server.cli.drawing import draw_plan

        write_text(draw, draw_plan(report))
    if as_json:
        nodes = [asdict(node) | {"status": node.status.name} for node in report.nodes]
        print_json(asdict(report) | {"status": report.status.name, "nodes": nodes})
    else:
        show_report(report, summary)
    if not report.ok:
        print_refusal(FoxfireError(report.status, report.message))
        ctx.exit(1)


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


def _describe(node: NodeReport) -> tuple[object, ...]:
    operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return operator, node.support, node.device or "-", "-" if node.partition is None else node.partition, node.reason
