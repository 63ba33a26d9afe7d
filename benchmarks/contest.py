"""Runs a job's contestants, and prints their figures side by side."""

import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict

from jobs import Job, Result, Rows, Settings
from limit import flops, matrix_rate, tower_flops
from turns import run_in_turns

Entry = tuple[str, Settings]
"""A contestant and its settings."""


def measure(
    job: Job, entries: Sequence[Entry], rows: Rows, test_rows: Rows | None, together: bool
) -> list[Result]:
    """Unless `together`, each has the device's memory to itself."""
    shared = {"job": asdict(job), "rows": rows, "test_rows": test_rows}
    orders = [shared | {"contestant": who, "settings": settings} for who, settings in entries]
    return run_in_turns(orders) if together else [run_in_turns([order])[0] for order in orders]


def search(job: Job, peer: str, candidates: list[Settings], rows: Rows, *, together: bool = True) -> Settings:
    """The fastest of a peer's settings. Each is rated against the first; if `together`, in turns with it.

    One that fails, as by running out of memory, is passed over.
    """
    (first, *others), ratios = candidates, []
    alone = [] if together else measure(job, [(peer, first)], rows, None, together)
    for settings in others:
        try:
            entries = [(peer, first), (peer, settings)] if together else [(peer, settings)]
            base, result = [*alone, *measure(job, entries, rows, None, together)]
            ratios.append((ratio := result["speed"] / base["speed"], settings))
            outcome = (
                f"{ratio:.2f}x ({result['speed']:.0f} against {base['speed']:.0f}), {result['rss']:.1f} GB"
            )
        except RuntimeError as error:
            outcome = f"failed: {str(error).strip().splitlines()[-1]}"
        print(f"{peer} {settings} against {first}: {outcome}", flush=True)
    if others and not ratios:
        sys.exit(f"{peer} ran with none of its settings.")
    return max([(1.0, first), *ratios], key=lambda pair: pair[0])[1]


def compare(
    job: Job,
    contestants: dict[str, Settings],
    rows: Rows,
    test_rows: Rows | None,
    repeats: int,
    *,
    together: bool = True,
) -> None:
    """A ratio is to the first contestant in the same repeat."""
    from transformers import AutoConfig

    runs: list[dict[str, Result]] = []
    rates = []
    for _ in range(repeats):
        rates.append(matrix_rate(job.precision))
        results = measure(job, list(contestants.items()), rows, test_rows, together)
        rates.append(matrix_rate(job.precision))
        named = dict(zip(contestants, results, strict=True))
        runs += [{who: each | each["passes"][n] for who, each in named.items()} for n in range(job.passes)]
    first = next(iter(contestants))

    def median(who: str, key: str) -> float:
        return statistics.median(run[who][key] for run in runs)

    def ratios(who: str, key: str) -> list[float]:
        return [run[who][key] / run[first][key] for run in runs]

    floor = 0.0
    counts = [(each["computed"], each["targets"]) for each in runs[0].values() if each["computed"]]
    if counts:
        passes = (2 if job.lora_r else 3) + (job.trainer == "dpo")
        config, cut = AutoConfig.from_pretrained(job.model), job.warm_steps * job.batch_size
        floor = flops(config.get_text_config(), *min(counts), passes) / max(rates)
        if job.image_pixels and not job.repeats_rows:
            floor += tower_flops(config.vision_config, len({row["images"][0] for row in rows[cut:]})) / max(
                rates
            )
    print(
        f"{job.steps} steps of {job.batch_size}, the median of {len(runs)}; {first} has {contestants[first]}"
    )
    print(f"matrix rate {max(rates) / 1e9:,.0f} GFLOP/s in {job.precision}")
    print(f"{'':14}  tokens  tokens/s  ratio  of limit  peak RSS  ratio  first step  each ratio (tokens/s)")
    for who in contestants:
        speeds = ratios(who, "speed")
        print(
            f"{who:14}{median(who, 'tokens'):8.0f}{median(who, 'speed'):10.0f}"
            f"{statistics.median(speeds):6.2f}x"
            f"{floor / median(who, 'seconds'):10.0%}{median(who, 'rss'):7.2f} GB"
            f"{statistics.median(ratios(who, 'rss')):6.2f}x{median(who, 'first_step'):10.1f} s ",
            ", ".join(
                f"{ratio:.2f} ({run[who]['speed']:.0f})" for ratio, run in zip(speeds, runs, strict=True)
            ),
            f" accuracy {median(who, 'accuracy'):.2%}" if test_rows else "",
            flush=True,
        )
