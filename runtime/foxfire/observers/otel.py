"""Sends traces to an OpenTelemetry collector over OTLP/HTTP."""

from urllib.parse import urlsplit

from opentelemetry import trace as otel
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from foxfire.errors import FoxfireError, Status
from foxfire.tracing import Span, Trace, TraceLevel

MAX_PENDING_SPANS = 16384


class OpenTelemetry:
    """A run is a span under its request's `traceparent`; its operators are under the partition that ran them."""

    def __init__(self, endpoint: str) -> None:
        # What is passed here overrides the SDK's variables, so they are asked first.
        service = OTELResourceDetector().detect().attributes.get(SERVICE_NAME) or "foxfire"
        resource = Resource.create({SERVICE_NAME: service})
        exporter = OTLPSpanExporter(_traces_url(endpoint))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=MAX_PENDING_SPANS))
        self._tracer = self._provider.get_tracer("foxfire")

    def wants(self, traceparent: str) -> bool:
        return otel.get_current_span(_context_of(traceparent)).get_span_context().trace_flags.sampled

    def export(self, trace: Trace) -> None:
        """The SDK's default sampler leaves out a run whose parent is not sampled."""
        runs = [
            span for span in trace.spans if span.level == TraceLevel.REQUEST
        ]  # An ensemble has one for each step too.
        root = max(runs, key=lambda span: span.duration_ns) if runs else _around(trace.spans)
        under_root = self._emit(root, _context_of(trace.traceparent), otel.SpanKind.SERVER)
        enclosing: dict[int, list[tuple[int, Context]]] = {}
        for span in sorted(trace.spans, key=lambda each: (each.start_ns, -each.duration_ns)):
            if span is root:
                continue
            stack, end_ns = enclosing.setdefault(span.thread, []), span.start_ns + span.duration_ns
            while stack and stack[-1][0] < end_ns:
                stack.pop()
            stack.append((end_ns, self._emit(span, stack[-1][1] if stack else under_root, otel.SpanKind.INTERNAL)))

    def close(self) -> None:
        self._provider.shutdown()

    def _emit(self, span: Span, parent: Context, kind: otel.SpanKind) -> Context:
        attributes = {f"foxfire.{key}": _utf8(value) for key, value in span.args.items()}
        attributes["foxfire.level"] = str(span.level.name).lower()
        made = self._tracer.start_span(_utf8(span.name), parent, kind, attributes, start_time=span.start_ns)
        made.set_attribute("thread.id", span.thread)
        if "error" in span.args:
            made.set_status(otel.StatusCode.ERROR, attributes["foxfire.error"])
        made.end(span.start_ns + span.duration_ns)
        return otel.set_span_in_context(made, parent)


def _traces_url(endpoint: str) -> str:
    try:
        url = urlsplit(endpoint)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl()
    except ValueError:
        pass
    message = f"otel_endpoint must be a URL such as http://localhost:4318, got {endpoint!r}"
    raise FoxfireError(Status.INVALID_PROPERTY, message)


def _context_of(traceparent: str) -> Context:
    return TraceContextTextMapPropagator().extract({"traceparent": traceparent}, Context())


def _around(spans: list[Span]) -> Span:
    """Stands in for the run's own span when its level is not traced."""
    start_ns, end_ns = min(each.start_ns for each in spans), max(each.start_ns + each.duration_ns for each in spans)
    return Span("run", TraceLevel.REQUEST, start_ns, end_ns - start_ns, spans[0].thread, {})


def _utf8(text: str) -> str:
    """One lone surrogate would cost the whole batch of spans."""
    return str(text).encode(errors="backslashreplace").decode()
