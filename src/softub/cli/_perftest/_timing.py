"""The timed loops of `softub perf`, and their statistics."""

import math
from collections.abc import Callable
from time import perf_counter, perf_counter_ns

import softub

Figures = dict[str, float]

PERCENTILES = ("99", "99.9", "99.99", "99.999")
_MIB = 1 << 20
_PEAK_WINDOW = 0.01


def latency(once: Callable[[], object], iterations: int, legs: int) -> Figures:
    """Time each call of `once`, which covers `legs` of what is reported."""
    samples = [0] * iterations
    clock = perf_counter_ns
    for i in range(iterations):
        start = clock()
        once()
        samples[i] = clock() - start
    samples.sort()
    scale = 1000 * legs
    mean = sum(samples) / iterations
    return {
        "iterations": iterations,
        "t_min_us": samples[0] / scale,
        "t_max_us": samples[-1] / scale,
        "t_median_us": (samples[(iterations - 1) // 2] + samples[iterations // 2]) / 2 / scale,
        "t_avg_us": mean / scale,
        "t_stdev_us": math.sqrt(sum((s - mean) ** 2 for s in samples) / iterations) / scale,
        **{
            f"p{p}_us": samples[math.ceil(round(iterations * float(p) / 100, 6)) - 1] / scale
            for p in PERCENTILES
        },
    }


def mean_latency(once: Callable[[], object], seconds: float, legs: int) -> Figures:
    clock = perf_counter
    start = now = clock()
    count = 0
    while now - start < seconds:
        once()
        count += 1
        now = clock()
    elapsed = now - start
    return {"iterations": count, "t_avg_us": elapsed / count / legs * 1e6, "pps": count / elapsed}


def bandwidth(
    post: Callable[[int], None],
    jetty: softub.Jetty,
    size: int,
    depth: int,
    iterations: float,
    seconds: float,
) -> Figures:
    """Keep up to `depth` requests in flight until either limit, which may be infinite."""
    posted = done = done_before_window = 0
    peak = 0.0
    start = now = window_start = perf_counter()
    while done < iterations:
        more = int(min(depth - (posted - done), iterations - posted))
        post(more)
        posted += more
        # Half, so that the rest keep the path busy meanwhile. The device's timeout bounds it.
        completions = jetty.wait((posted - done + 1) // 2, None)
        if done + len(completions) < posted:
            completions += jetty.poll()
        for completion in completions:
            if completion.error is not None:
                raise completion.error
        done += len(completions)
        now = perf_counter()
        if now - window_start >= _PEAK_WINDOW:
            peak = max(peak, (done - done_before_window) / (now - window_start))
            window_start, done_before_window = now, done
        if now - start >= seconds:
            iterations = posted
    rate = done / (now - start)
    return {
        "iterations": done,
        "bw_peak_mib_s": max(peak, rate) * size / _MIB,
        "bw_average_mib_s": rate * size / _MIB,
        "msg_rate_mpps": rate / 1e6,
    }
