"""Shares wall time out among threads and processes, and keeps only requests where the program is a server."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from clinfer.assess.profile import places
from clinfer.assess.profile.spans import Activity, Claim, Kind, Span

_LITTLE_OUTSIDE = 0.25  # of the work inside requests


@dataclass(frozen=True)
class WallTime:
    seconds: dict[Activity, float]  # what counts; start-up is among the kinds
    idle_seconds: float = 0.0  # a server between requests
    is_server: bool = False


Moment = tuple[float, Sequence[Span]]  # a length of time, and the spans that cover it


def share_out(spans: Sequence[Span], *, under_load: bool = False) -> WallTime:
    in_request = functools.cache(lambda activity: places.is_in_request(activity.stack))
    listening = functools.cache(lambda activity: places.is_listening(activity.stack))
    timed = all(span.start is not None for span in spans)
    listens = any(listening(span.activity) for span in spans if span.main or not timed)
    inside = outside = 0.0
    for span in spans:
        if span.activity.claim is Claim.WORKING and span.activity.kind is not Kind.STARTUP:
            inside += span.seconds * in_request(span.activity)
            outside += span.seconds * (not in_request(span.activity))
    has_requests = any(in_request(span.activity) for span in spans)
    # A batch job may keep a helper server in a thread. Then its own work is what matters.
    is_server = under_load or listens or (has_requests and outside < _LITTLE_OUTSIDE * inside)

    def counts(span: Span) -> bool:
        if not is_server or span.activity.kind is Kind.STARTUP:
            return True
        if has_requests:
            return bool(in_request(span.activity))
        return span.activity.claim is Claim.WORKING or _is_serving_wait(span.activity)

    seconds: dict[Activity, float] = defaultdict(float)
    idle = 0.0
    for length, present in _moments(spans) if timed else _pooled_moments(spans):
        if not any(map(counts, present)):
            idle += length
            continue
        # Work counts wherever it happens while a request is open: handlers pass it to pools and batchers.
        candidates = [span for span in present if span.activity.claim is Claim.WORKING or counts(span)]
        strongest = min(map(_strength, candidates))
        owners = [span for span in candidates if _strength(span) == strongest]
        for span in owners:
            seconds[span.activity] += length / len(owners)
    return WallTime(dict(seconds), idle, is_server)


def _strength(span: Span) -> tuple[int, bool]:
    """Among waiters the main thread says most: the others are often timers and heartbeats."""
    claim = span.activity.claim
    return claim, claim is not Claim.WORKING and not span.main


@functools.lru_cache(maxsize=4096)
def _is_serving_wait(activity: Activity) -> bool:
    """In a server of no known framework, a wait belongs to a request unless it is the wait for one."""
    if activity.claim is not Claim.WAITING_FOR_IO:
        return False
    leaf = activity.stack[-1]
    return places.short_name(leaf) not in ("accept", "readinto", "_wait_for_data") and (
        not places.is_listening(activity.stack[-3:]) or places.is_own(leaf)
    )


def _moments(spans: Sequence[Span]) -> Iterator[Moment]:
    edges = []
    for index, span in enumerate(spans):
        assert span.start is not None
        start, end = round(span.start, 7), round(span.start + span.seconds, 7)
        if start < end:
            edges += [(start, True, index), (end, False, index)]
    present: dict[int, Span] = {}
    previous = 0.0
    for time, opens, index in sorted(edges):
        if present and time > previous:
            yield time - previous, list(present.values())
        previous = time
        if opens:
            present[index] = spans[index]
        else:
            del present[index]


def _pooled_moments(spans: Sequence[Span]) -> Iterator[Moment]:
    """Without time stamps: the longest thread gives the wall time, and the strongest claims fill it first."""
    by_thread: dict[str, float] = defaultdict(float)
    for span in spans:
        by_thread[span.thread] += span.seconds
    left = max(by_thread.values(), default=0.0)

    groups: dict[tuple[bool, int], list[Span]] = defaultdict(list)
    for span in spans:
        claim = span.activity.claim
        waits_outside_request = claim is not Claim.WORKING and not places.is_in_request(span.activity.stack)
        groups[waits_outside_request, claim].append(span)
    for _, group in sorted(groups.items()):
        total = sum(span.seconds for span in group)
        if total > 0 and left > 0:
            yield from ((span.seconds * min(1.0, left / total), [span]) for span in group)
            left -= total
