"""The conformance stage: each backend's checks, dealt out to processes and judged together."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from outputs import Outcome
from processes import Job

import qbackends
from qbackends import registry
from qbackends_conformance import results
from qbackends_conformance.catalog import checks_of

PARTS = {"triton": 24}
"""Processes for a backend, 4 for any other. Each takes some seconds to start."""
REHEARSED = ("tolerance/mixed-dtypes",)


class Suite:
    def __init__(self, logs: Path, rehearsal: bool) -> None:
        self.device = "cpu" if rehearsal else "cuda:0"
        found = registry.discover()
        self.broken = {f"plugin {name}": why for name, why in found.failures.items()}
        self.declined: dict[str, str | None] = {}
        self.checks: dict[str, list[str]] = {}
        self.jobs: dict[str, list[Job]] = {}
        for name in sorted(found.backends, key=lambda name: name != "triton"):
            backend = found.backends[name]
            reasons = [backend.decline(spec) for spec in self._layers()]
            if all(reasons):
                self.declined[name] = reasons[0]
                continue
            # Compiling for other cards needs no GPU, so it is left to CI.
            checks = [key for key, check in checks_of(backend).items() if not check.mode]
            self.checks[name] = checks = list(REHEARSED) if rehearsal else checks
            # A variant repeats many checks as one, so it starts first and has a process to itself.
            parts = [[check] for check in checks if check.partition("/")[2] in backend.variants()]
            rest, count = [check for check in checks if [check] not in parts], PARTS.get(name, 4)
            parts += filter(None, (rest[start::count] for start in range(count)))
            self.jobs[name] = [
                self._job(logs / f"conformance-{name}-{index}", name, part)
                for index, part in enumerate(parts)
            ]

    def _layers(self) -> list[qbackends.LayerSpec]:
        device = torch.device(self.device)
        return [
            qbackends.LayerSpec(qbackends.Scheme.parse(scheme), 256, 256, device, dtype)
            for scheme in ("int8", "int4", "nf4")
            for dtype in (torch.float16, torch.bfloat16, torch.float32)
        ]

    def _job(self, stem: Path, backend: str, checks: list[str]) -> Job:
        options = [f"--backend={backend}", f"--device={self.device}", f"--json={stem}.json"]
        options += [f"--only={check}" for check in checks]
        return Job(stem, ["-m", "qbackends", "conformance", *options])

    def outcome(self) -> Outcome:
        """A part's exit status decides nothing: one whose checks were all skipped exits with 1."""
        lines, failures, passed = [], dict(self.broken), "triton" in self.jobs
        for name, jobs in self.jobs.items():
            found = []
            for job in jobs:
                try:
                    report = json.loads(job.file(".json").read_text())
                except (OSError, ValueError):
                    if job.process and not job.running():
                        failures[job.stem.name] = job.problem()
                    continue
                failures |= report["problems"]
                found += map(_result, report["results"])
            failures |= {
                f"{name} {r.job.check}": r.message for r in found if r.status in results.BAD
            }
            ran = {result.job.check for result in found}
            missing = [check for check in self.checks[name] if check not in ran]
            survey = results.Survey(
                jobs=[results.Job(name, self.device, check, "ran") for check in self.checks[name]]
            )
            run = results.Run(results.Options((name,)), survey, found, incomplete=bool(missing))
            word, why = run.verdict(name)
            passed &= word == "passed"
            left = f"; {len(missing)} unfinished, such as {', '.join(missing[:4])}" * bool(missing)
            lines.append(f"- {name}: {word} ({why}){left}")
        lines += [f"- {name}: declined ({why})" for name, why in self.declined.items()]
        return Outcome(passed and not failures, "\n".join(lines), failures)


def _result(entry: dict[str, Any]) -> results.Result:
    job = results.Job(*(entry[field.name] for field in fields(results.Job)))
    return results.Result(job, entry["status"], entry["message"])
