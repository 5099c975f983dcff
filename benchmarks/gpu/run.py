"""Test and time qbackends on a GPU: offline, and in under ten minutes.

The stages are conformance for every backend, a user's whole path on a 7B shape, the kernels' speed,
and generate's. One that overruns is stopped and keeps what it has, and the next runs. The exit
status is 0 only if all passed and, on an H100, met the targets in summary.py.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import invalidate_caches
from pathlib import Path

import outputs
import processes
from processes import Job
from stages import HERE, checked, pytest_job, timed, timing_job

STAGES = ("conformance", "usage", "kernels", "generate")
USAGE = ("large", "graphs", "small", "calibration")
RESERVED = {"kernels": 0.15, "generate": 0.17}
"""The share of the time that is kept for each stage that must run alone."""


class Session:
    def __init__(self, options: argparse.Namespace, logs: Path, began: float) -> None:
        self.options, self.logs, self.began = options, logs, began
        self.title = "The run did not get as far as naming its card"
        self.stages: dict[str, Callable[[], outputs.Outcome]] = {}
        self.jobs: list[Job] = []
        self.published = began

    def run(self) -> None:
        options, logs = self.options, self.logs
        chosen = options.stage or STAGES
        self.title = describe(options.rehearse)
        usage = [pytest_job(logs / f"usage-{name}", f"test_{name}.py") for name in USAGE]
        # Checking the results also compiles the kernels that will be timed.
        results = pytest_job(logs / "kernels-results", "test_layers.py::test_result")
        kernels = timing_job(logs / "kernels", "test_layers.py::test_layer")
        generate = timing_job(logs / "generate", "test_generate.py", f"--gate={logs}")
        self.jobs = [*usage, results, kernels, generate]
        shared: list[Job] = []
        if "generate" in chosen:
            self.stages["generate"] = partial(timed, "generate", [generate])
            generate.start()  # it compiles beside the untimed work, and then waits
        if "usage" in chosen:
            self.stages["usage"] = partial(checked, usage)
            shared += usage
        if "kernels" in chosen:
            self.stages["kernels"] = partial(timed, "kernels", [results, kernels])
            shared.append(results)
        lanes = max(2, (os.cpu_count() or 1) - 1)
        if "conformance" in chosen:
            shared += self.conformance(max(1, lanes - len(shared)))

        end = self.began + options.seconds - processes.GRACE
        kept = {
            name: share * options.seconds * (name in chosen) for name, share in RESERVED.items()
        }
        alone = end - sum(kept.values())
        self.wait(shared, lanes, alone)
        if "kernels" in chosen:
            while generate.running() and not (logs / "ready").exists() and time.monotonic() < alone:
                time.sleep(0.1)
            generate.send(signal.SIGSTOP)  # in case it is still compiling
            try:
                self.wait([kernels], 1, end - kept["generate"])
            finally:
                generate.send(signal.SIGCONT)
        if "generate" in chosen:
            (logs / "go").touch()
            self.wait([generate], 1, end)

    def conformance(self, lanes: int) -> list[Job]:
        from suite import Suite  # only now are the wheels on the path

        suite = Suite(self.logs, self.options.rehearse)
        self.stages["conformance"] = suite.outcome
        jobs = [
            Job(self.logs / f"precompile-{index}", [HERE / "precompile.py", index, lanes])
            for index in range(lanes if self.options.precompile else 0)
        ]
        jobs += [job for parts in suite.jobs.values() for job in parts]
        self.jobs += jobs
        return jobs

    def wait(self, jobs: Sequence[Job], lanes: int, deadline: float) -> None:
        def tick() -> None:
            if lanes > 1 and time.monotonic() > self.published + 15:  # never beside a timing
                self.publish()

        if jobs:
            processes.run(jobs, lanes, deadline, tick)
            self.publish()
            print(f"{self.published - self.began:.0f} s: wrote the results so far", flush=True)

    def publish(self) -> tuple[str, bool]:
        """Write both files. Gives the summary, and whether every stage has passed."""
        self.published = time.monotonic()
        outcomes = {name: self.stages[name]() for name in STAGES if name in self.stages}
        text = outputs.render(f"{self.title}; {self.published - self.began:.0f} s", outcomes)
        outputs.write(self.options.out, text, self.logs)
        return text, all(outcome.passed for outcome in outcomes.values())


def describe(rehearsal: bool) -> str:
    import torch

    if rehearsal:
        return "Rehearsal on the CPU, not a run on hardware: these times say nothing about any GPU"
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. Pass --rehearse to try this command without one.")
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def install(wheels: Path, target: Path) -> None:
    """Put a folder of wheels ahead of what is installed, for this run only."""
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", target, *sorted(wheels.glob("*.whl"))], check=True)
    sys.path.insert(0, str(target))
    invalidate_caches()
    paths = [str(target), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/gpu"), help=f"for summary.md and {outputs.ARCHIVE}")
    add("--wheels", type=Path, help="a folder of wheels that this Python lacks")
    add("--seconds", type=float, default=570, help="the time for everything")
    add("--stage", action="append", choices=STAGES, help="run only this stage; repeatable")
    add("--precompile", action="store_true", help="share out the compiling that conformance needs")
    add("--rehearse", action="store_true", help="tiny shapes, on the CPU")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ.update(HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="4")  # cores are shared
    for name in ("TRITON_INTERPRET", "QBACKENDS_REHEARSAL"):
        os.environ.pop(name, None)
        os.environ.update({name: "1"} if options.rehearse else {})
    # With a handler here, the children heed SIGINT even if this process was told to ignore it.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as folder:
        session = Session(options, Path(folder), began)
        try:
            if options.wheels:
                install(options.wheels, Path(folder, "site"))
            session.run()
        finally:
            processes.stop(session.jobs)
            text, passed = session.publish()
            print(text, flush=True)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
