"""Timing in turns, so that a machine's moods fall on every contender alike."""

import gc
import statistics
import time

import pytest
import torch


class Race:
    """Fills a benchmark's ``extra_info`` with ``figures`` [column][contender] and ``targets``.

    conftest.py calls ``judge`` when the test returns, so a miss costs none of the later figures.
    """

    def __init__(self, benchmark):
        self.benchmark, self.record, self.seconds = benchmark, benchmark.extra_info, {}
        self.record.update(figures={}, targets=[], notes=[])

    def run(self, title, contenders, rounds, before=lambda: None, warm_up=1):
        """Run each contender once a round, after warming up. Gives each one's median seconds
        for a unit of work: a contender is a function that returns how many units it did.

        pytest-benchmark's own statistics are those of the first contender's calls.
        """
        self.record["title"] = title
        first, *rivals = contenders
        seconds = {name: [] for name in contenders}

        def turn(name):
            start = time.perf_counter()
            units = contenders[name]()
            seconds[name].append((time.perf_counter() - start) / units)

        def rivals_turns():
            for name in rivals:
                before()
                turn(name)
            before()

        gc.collect()
        with torch.no_grad():
            self.benchmark.pedantic(
                lambda: turn(first), setup=rivals_turns, rounds=rounds, warmup_rounds=warm_up
            )
        self.seconds = {name: times[warm_up:] or times for name, times in seconds.items()}
        return {name: statistics.median(times) for name, times in self.seconds.items()}

    def show(self, column, values):
        self.record["figures"][column] = values

    def note(self, text):
        self.record["notes"].append(text)

    def ratio(self, ours, rival):
        """How many times as fast ``ours`` is: the median over rounds."""
        pairs = zip(self.seconds[ours], self.seconds[rival], strict=True)
        return statistics.median(theirs / mine for mine, theirs in pairs)

    def target(self, what, value, *, least=None, most=None, excuse=None):
        """A value of None was not measured, which is a miss unless there is an ``excuse``."""
        met = value is not None and (value >= least if most is None else value <= most)
        wanted = f"at least {least}" if most is None else f"at most {most}"
        target = {"what": what, "wanted": wanted, "value": value, "met": met}
        if value is None and excuse:
            target["excuse"] = excuse
        self.record["targets"].append(target)

    def against(self, work, ours, rival, least, excuse=None):
        """A target for a ratio of speeds. ``excuse`` says why an optional rival cannot run here."""
        ratio = self.ratio(ours, rival) if {ours, rival} <= self.seconds.keys() else None
        excuse = excuse if ours in self.seconds else None
        self.target(f"{work}: {ours} over {rival}", ratio, least=least, excuse=excuse)

    def judge(self):
        """Fail if any target was missed. Otherwise skip if any was excused."""
        missed, excused = [], []
        for target in self.record["targets"]:
            what, value = target["what"], target["value"]
            if "excuse" in target:
                excused.append(f"{what} was not measured, because {target['excuse']}")
            elif not target["met"]:
                found = "was not measured" if value is None else f"is {value:.4g}"
                missed.append(f"{what} {found}, and must be {target['wanted']}")
        if missed:
            pytest.fail("\n".join(missed), pytrace=False)
        if excused:
            pytest.skip("; ".join(excused))
