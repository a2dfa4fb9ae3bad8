"""The status page. Its script fetches it again, and replaces the parts that have changed."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files

from foxfire.host.manager import Network
from foxfire.report import Support
from foxfire_server.door.recent import RATE_SECONDS, SLOW_MINUTES, SLOWEST, SlowRequest
from foxfire_server.repository.manager import Repository
from foxfire_server.repository.served import ServedModel
from foxfire_server.repository.signature import Tensor
from foxfire_server.status.example import example_request
from foxfire_server.status.figures import Figures
from foxfire_server.status.markup import Markup, element, table

_STYLE, _SCRIPT = (Markup((files(__package__) / name).read_text("utf-8")) for name in ("page.css", "page.js"))
_MAX_ROWS = 32


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Cache-Control": "no-store",
    "Content-Security-Policy": f"default-src 'none'; style-src {_digest(_STYLE)}; script-src {_digest(_SCRIPT)}; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'",
}
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<link rel="icon" href="data:,"><title>Foxfire</title>'
)


def render(
    repository: Repository, figures: Mapping[tuple[str, str], Figures], obstacle: str | None, origin: str
) -> str:
    served = {(model.name, model.version): model for model in repository.serving()}
    # Those that need attention come first.
    entries = sorted(repository.states(), key=lambda entry: entry["state"] == "READY" and not entry["reason"])
    by_key = {(entry["name"], entry["version"]): entry for entry in entries}
    sections = [_section(entry, served.get(key), figures.get(key, Figures()), origin) for key, entry in by_key.items()]
    readiness = _badge("READY") if obstacle is None else _badge("NOT READY")
    links = element("nav", element("a", "Metrics", href="metrics"), element("a", "OpenAPI", href="openapi.json"))
    header = element("header", element("h1", "Foxfire"), readiness, links, element("p", obstacle or ""), id="server")
    main = element("main", *sections or [element("p", "There are no models.", id="none")])
    lost = element("p", "The server does not answer. This is what it last said.", id="lost", hidden="")
    body = element("body", header, lost, main, element("script", _SCRIPT))
    return "<!doctype html>" + element("html", element("head", _HEAD, element("style", _STYLE)), body, lang="en")


def _badge(state: str) -> Markup:
    kind = "good" if state == "READY" else "busy" if state in ("LOADING", "UNLOADING") else "bad"
    return element("span", state.capitalize(), class_=f"badge {kind}")


def _section(entry: dict[str, str], model: ServedModel | None, figures: Figures, origin: str) -> Markup:
    """Each child is replaced as a whole when it changes, so what stays the same keeps its selection."""
    version = [element("span", f"version {entry['version']}", class_="quiet")] if entry["version"] else []
    title = element("div", element("h2", entry["name"]), *version, _badge(entry["state"]), class_="title")
    reason = entry["reason"] and (f"The last reload failed: {entry['reason']}" if model else entry["reason"])
    parts = [title, element("p", reason, class_="reason")]
    if model is not None:
        signature = model.signature
        parts += [
            _figures(figures),
            _part("Inputs", _tensors(signature.inputs.values())),
            _part("Outputs", _tensors(signature.outputs.values())),
            _part("Where its nodes run", _placement(model)),
            _part(f"Slowest requests of the last {SLOW_MINUTES} minutes", _slow_requests(figures.slow[:SLOWEST])),
            _example(model, origin),
        ]
    return element("section", *parts, id=f"model {entry['name']} {entry['version']}")


def _part(heading: str, *contents: str) -> Markup:
    return element("div", element("h3", heading), *contents, class_="part")


def _figures(figures: Figures) -> Markup:
    pace = figures.pace
    texts = {
        f"Requests a second, last {RATE_SECONDS} s": f"{pace.per_second:,.1f}" if pace else "0",
        "Median": _duration(pace.median_ns) if pace else "-",
        "99th percentile": _duration(pace.p99_ns) if pace else "-",
        "Answered": f"{figures.answered:,}",
        "Failed": f"{figures.failed:,}",
        "Waiting": f"{figures.waiting:,}",
    }
    return element("dl", *(element("div", element("dt", name), element("dd", text)) for name, text in texts.items()))


def _duration(ns: int) -> str:
    return f"{ns / 1e9:,.2f} s" if ns >= 1e9 else f"{ns / 1e6:.3g} ms"


def _tensors(tensors: Iterable[Tensor]) -> Markup:
    def row(tensor: Tensor) -> list[str]:
        dims = ["..."] if tensor.shape is None else ["?" if dim < 0 else str(dim) for dim in tensor.shape]
        name = tensor.name if tensor.required else f"{tensor.name} (optional)"
        return [name, tensor.datatype or tensor.onnx_type, f"[{', '.join(dims)}]"]

    return _first_rows(["Name", "Type", "Shape"], list(map(row, tensors)))


def _first_rows(headings: list[str], rows: list[list[str]]) -> Markup:
    more = [[f"and {len(rows) - _MAX_ROWS} more", *[""] * (len(headings) - 1)]] if len(rows) > _MAX_ROWS else []
    return table(headings, rows[:_MAX_ROWS] + more)


def _placement(model: ServedModel) -> Markup:
    network = model.executor.target
    if not isinstance(network, Network):
        members = ", ".join(dict.fromkeys(each.name for each in model.executor.members))
        return element("p", f"In the models of its steps: {members}." if members else "In Python, from its model.py.")
    counts: Counter[tuple[str, str]] = Counter()
    for node in network.report.nodes:
        how = "native" if node.support is Support.NATIVE else f"{node.support} {node.op_type}: {node.reason}"
        counts[node.device or "", how] += 1
    rows = [[device, f"{count:,}", how] for (device, how), count in counts.most_common()]
    return _first_rows(["Device", "Nodes", "How"], rows)


def _slow_requests(requests: Sequence[SlowRequest]) -> Markup:
    def row(request: SlowRequest) -> list[str]:
        stages = {name: _duration(end - start) for name, start, end in request.stages()}
        trace = element("a", "trace", href=f"status/traces/{request.number}")
        return [request.id or "-", _duration(request.total_ns), stages["queue"], stages["compute"], trace]

    if not requests:
        return element("p", "None yet.", class_="quiet")
    return table(["Id", "Total", "Queue", "Compute", ""], map(row, requests))


def _example(model: ServedModel, origin: str) -> Markup:
    heading = element("h3", "A request", element("button", "Copy", type="button"))
    return element("div", heading, element("pre", example_request(model, origin)), class_="example")
