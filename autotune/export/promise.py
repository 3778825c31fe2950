"""A promise in words, for the terminal, the report and the head of every export."""

from autotune.estimates import Promise

_ARRIVALS = {
    "poisson": "arriving at random times (Poisson)",
    "bursty": "arriving in bursts",
    "trace": "arriving as in the trace",
    "closed": "from users who each wait for their answer (a closed loop)",
}


def promise_words(promise: Promise, arrivals: str, has_limits: bool = True) -> str:
    what = f"{_rate(promise.requests_per_s)} requests/s{' within the limits' * has_limits}, {_ARRIVALS[arrivals]}"
    launches = f"{promise.launches} fresh launch{'es' * (promise.launches > 1)}" if promise.launches else "one launch"
    basis = f"{promise.requests:,} real request{'s' * (promise.requests != 1)} in {launches}"
    if not promise.latencies_ms and promise.requests_per_s == promise.estimate:
        return f"It served {what}. That rests on {basis}."
    interval = f"{_rate(promise.estimate)} (90% interval {_rate(promise.low)} to {_rate(promise.high)})"
    return f"It serves {what}. Plan with that rate. The best estimate is {interval}, from {basis}."


def _rate(requests_per_s: float) -> str:
    return f"{requests_per_s:,.0f}" if requests_per_s >= 1000 else f"{requests_per_s:.3g}"
