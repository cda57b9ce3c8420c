"""Sends each request to an OpenTelemetry collector: a span for the whole, and under it one for each stage.

The ingress makes them all from the timings that the stages report, so a stage that dies loses none.
"""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, get_args
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ray_omni.pipeline.control.tracing import RequestTrace, Visit, trace_headers
from ray_omni.pipeline.protocol.events import FinishReason

#: A collector that is down holds up a shutdown for no longer than this.
_FLUSH_S = 2


class SpanSender:
    def __init__(self, endpoint: str, model: str) -> None:
        url = endpoint if urlsplit(endpoint).path.strip("/") else f"{endpoint.rstrip('/')}/v1/traces"
        resource = Resource.create({} if "OTEL_SERVICE_NAME" in os.environ else {"service.name": "ray-omni"})
        # Not the global provider, which is the user's or Ray's.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self.trace = partial(_Spans, self._provider.get_tracer("ray_omni"), model)

    async def flush(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(self._provider.force_flush), _FLUSH_S)


class _Spans(RequestTrace):
    def __init__(self, tracer: Tracer, model: str, request_id: str) -> None:
        caller = TraceContextTextMapPropagator().extract(trace_headers.get() or {}, Context())
        attributes = {"gen_ai.request.model": model, "ray_omni.request_id": request_id}
        self._tracer = tracer
        self._whole = tracer.start_span("request", caller, SpanKind.SERVER, attributes)

    def visited(self, visit: Visit) -> None:
        values = {"replica": visit.replica, "attempt": visit.attempt, "outcome": visit.outcome, **visit.totals}
        parent = set_span_in_context(self._whole)
        start = _nanoseconds(visit.start)
        span = self._tracer.start_span(visit.pool, parent, attributes=_attributes(values), start_time=start)
        if visit.first_output:
            span.add_event("first_output", timestamp=_nanoseconds(visit.first_output))
        if visit.outcome == "lost":
            span.set_status(StatusCode.ERROR, "The replica was lost.")
        span.end(_nanoseconds(visit.end))

    def ended(self, outcome: str, timings: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in timings.items() if isinstance(value, int | float)}
        self._whole.set_attributes(_attributes({"outcome": outcome, **numbers}))
        if outcome not in (*get_args(FinishReason), "cancelled"):
            # Only the code, since an error's message could quote the request.
            self._whole.set_attribute("error.type", outcome)
            self._whole.set_status(StatusCode.ERROR)
        self._whole.end()


def _attributes(values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"ray_omni.{name}": value for name, value in values.items()}


def _nanoseconds(moment: float) -> int:
    return round(moment * 1e9)
