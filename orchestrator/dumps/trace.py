"""A run in the JSON trace event format, which Perfetto and chrome://tracing open."""

from .reader import Json, Run

MARKS = ("started", "vote", "committed", "fault", "died", "stuck", "stopped")


def trace(run: Run) -> Json:
    """Each rank is a process, whichever processes stood for it."""
    origin = min((event["time"] for rank in run.ranks for event in rank.events), default=0)

    def microseconds(time: float) -> int:
        return round((time - origin) * 1e6)

    events: list[Json] = []
    for number, rank in enumerate(run.ranks, 1):
        track = {"pid": number, "tid": number}
        events.append({"ph": "M", "name": "process_name", "args": {"name": rank.name}, **track})
        timed: list[Json] = []
        for span in rank.spans:
            start, name = microseconds(span.start), span.context.get("bucket", span.context["name"])
            details = span.context | {"finished": span.finished}
            timed.append({"ph": "X", "name": name, "ts": start, "dur": microseconds(span.end) - start, "args": details})
        for event in rank.of_kind(*MARKS):
            details = {name: value for name, value in event.items() if name not in ("time", "event", "stacks")}
            timed.append(
                {"ph": "i", "s": "t", "name": event["event"], "ts": microseconds(event["time"]), "args": details}
            )
        events += [event | track | {"cat": "rank"} for event in sorted(timed, key=lambda event: event["ts"])]
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"run": run.name}}
