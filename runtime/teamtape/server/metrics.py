"""What one server counts, for Prometheus. No label holds a user's text."""

from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import Scope

from teamtape.core.replay import ReplayedRuns
from teamtape.schema import events as ev

_SECONDS = (0.005, 0.025, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"teamtape_{name}", meaning, labels, registry=self.registry)

        self._requests = counter("http_requests", "Requests answered.", "method", "route", "status")
        self._seconds = Histogram(
            "teamtape_http_response_seconds",
            "Time until a response's headers.",
            ["route"],
            buckets=_SECONDS,
            registry=self.registry,
        )
        self.in_flight = Gauge("teamtape_runs_in_flight", "Runs driven or waited for.", registry=self.registry)
        self.streams = Gauge("teamtape_open_streams", "Event streams that are open.", registry=self.registry)
        self._adopted = counter("runs_adopted", "Runs taken up here after their owner had gone.", "team")
        self._runs = counter("runs", "Runs that this server drove to an end, a pause or a hand-over.", "team", "status")
        self._model_calls = counter("model_calls", "Attempts at a model call.", "team")
        self._tool_calls = counter("tool_calls", "Attempts at a tool call.", "team")
        self._tokens = counter("tokens", "Tokens paid for.", "team", "kind")
        self._cost = counter("cost", "What the calls that have prices cost.", "team")

    def answered(self, scope: Scope, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "path", "")
        self._requests.labels(scope["method"] if scope["method"] in HTTPMethod.__members__ else "", route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def drove(self, replay: ReplayedRuns, call_id: str, is_adopted: bool) -> None:
        """Only what this call did. One that joined a run, or went on after a pause, must not count it all again."""
        top, ours = replay.top, None
        model_calls = tool_calls = input_tokens = output_tokens = 0
        cost = 0.0
        for row in replay.rows[top.run_id]:
            for event in row.events:
                if not row.path and isinstance(event, ev.Started | ev.Resumed):
                    ours = event.terms.command == call_id
                elif not ours:
                    continue
                model_calls += isinstance(event, ev.Granted)
                tool_calls += isinstance(event, ev.ToolStarted)
                if isinstance(event, ev.UsageReported) or (isinstance(event, ev.Replied) and not event.reused):
                    model_calls += event.calls if isinstance(event, ev.UsageReported) else 0
                    input_tokens += event.usage.input_tokens
                    output_tokens += event.usage.output_tokens
                    cost += event.cost or 0
        if ours and is_adopted:
            self._adopted.labels(top.name).inc()
        if ours:
            self._runs.labels(top.name, top.status.value if top.ended else "HANDED_OVER").inc()
        self._model_calls.labels(top.name).inc(model_calls)
        self._tool_calls.labels(top.name).inc(tool_calls)
        self._tokens.labels(top.name, "input").inc(input_tokens)
        self._tokens.labels(top.name, "output").inc(output_tokens)
        self._cost.labels(top.name).inc(cost)
