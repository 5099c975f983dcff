"""How many processors the container allows. More threads than that would only be throttled."""

from __future__ import annotations

from functools import cache
from math import ceil, inf
from pathlib import Path


@cache
def processors(root: Path = Path("/")) -> float:
    """The lowest CPU quota of this process's control group and those above it, rounded up."""
    groups, least = root / "proc/self/cgroup", inf
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            paths = [root / "sys/fs/cgroup" / controllers / folder / file for file in files]
            if paths[0].exists():
                quota, period = " ".join(path.read_text() for path in paths).split()
                if quota not in ("max", "-1"):
                    least = min(least, ceil(int(quota) / int(period)))
    return least
