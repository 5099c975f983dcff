"""Conformance for every backend on a GPU, then the benchmarks: offline, in under ten minutes.

Each stage has a share of the time. One that overruns is stopped and reported, and the next runs.
The exit status is 0 only if everything that ran passed and the triton backend was timed. On an H100
it must also meet the targets in summary.py.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path

import summary

HERE = Path(__file__).resolve().parent
QBACKENDS = ("-c", "from qbackends.cli import main; main()")


class Runner:
    def __init__(self, out, seconds):
        self.out, self.start, self.seconds = out, time.time(), seconds
        self.outcomes = {}

    def deadline(self, share):
        return self.start + share * self.seconds

    def run(self, name, share, *arguments, **variables):
        """Run Python until ``share`` of the whole time has gone. Its output goes to a log."""
        began = time.time()
        if began >= self.deadline(share):
            self.outcomes[name] = "not started: out of time"
            return
        with (self.out / f"{name}.log").open("w") as log:
            child = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | variables,
                cwd=self.out,
                start_new_session=True,
            )
            try:
                status = child.wait(self.deadline(share) - began)
                self.outcomes[name] = f"failed with exit status {status}" if status else "passed"
            except subprocess.TimeoutExpired:
                self.outcomes[name] = "stopped: out of time"
            finally:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)
                    child.wait()
        print(f"{name}: {self.outcomes[name]} ({time.time() - began:.0f} s)", flush=True)


def install(wheels, target):
    """Put a folder of wheels ahead of what is installed, for this run only."""
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target"]
    subprocess.run([*pip, target, *sorted(wheels.glob("*.whl"))], check=True)
    sys.path.insert(0, target)
    invalidate_caches()
    paths = [target, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def conformance(runner, device, rehearsal):
    import torch

    import qbackends
    from qbackends import registry
    from qbackends_conformance.results import ESSENTIAL, TOPICS

    specs = [
        qbackends.LayerSpec(qbackends.Scheme.parse(scheme), 256, 256, torch.device(device), dtype)
        for scheme in ("int8", "int4", "nf4")
        for dtype in (torch.float16, torch.bfloat16, torch.float32)
    ]
    found = registry.discover()
    runner.outcomes |= {f"plugin-{name}": f"failed: {why}" for name, why in found.failures.items()}
    jobs = []
    for name, backend in found.backends.items():
        reasons = [backend.decline(spec) for spec in specs]
        if all(reasons):
            runner.outcomes[f"conformance-{name}"] = f"declined: {reasons[0]}"
            continue
        # Compiling for other cards needs no GPU, so it is left to CI.
        rest = [topic for topic in TOPICS if topic not in (*ESSENTIAL, "hardware")]
        parts = [[topic] for topic in ESSENTIAL] + [rest]
        parts += [[f"hardware/{variant}"] for variant in backend.variants()]
        jobs += [(name, part) for part in ([["tolerance/mixed-dtypes"]] if rehearsal else parts)]

    def check(job):
        name, topics = job
        label = f"conformance-{name}-{topics[0].partition('/')[0]}"
        options = [f"--backend={name}", f"--device={device}", f"--json={label}.json"]
        options += [f"--only={topic}" for topic in topics]
        runner.run(label, 0.6, *QBACKENDS, "conformance", *options, OMP_NUM_THREADS="1")

    jobs.sort(key=lambda job: job[0] != "triton")
    with ThreadPoolExecutor(1 if rehearsal else os.cpu_count()) as pool:
        list(pool.map(check, jobs))


def benchmark(runner, name, selection, share):
    # The tests stop by themselves a little earlier, because killed ones would write no JSON.
    deadline = str(runner.deadline(share - 0.05))
    path = runner.out / f"{name}.json"
    path.unlink(missing_ok=True)
    options = ["-q", "-rs", "-p", "no:cacheprovider", "-k", selection, f"--benchmark-json={path}"]
    command = ["-m", "pytest", HERE / "test_layers.py", *options, "--benchmark-quiet"]
    runner.run(name, share, *command, QBACKENDS_DEADLINE=deadline)
    try:
        json.loads(path.read_text())
    except (OSError, ValueError):
        return []
    return [path]


def session(runner, rehearsal):
    import torch

    from qbackends_triton import tiles, toolchain

    if rehearsal:
        title = "Rehearsal on the CPU: these times say nothing about any GPU"
    elif not torch.cuda.is_available():
        sys.exit("torch sees no GPU. Pass --rehearse to try this command without one.")
    else:
        title = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
        target = toolchain.card_of(torch.device("cuda:0")).target
        if target in tiles.CARDS:
            # On all cores, and into Triton's cache: conformance would compile them one by one.
            command = ["-m", "qbackends_triton.inspection", target, "--full"]
            runner.run("compile", 0.25, *command, f"--jobs={os.cpu_count()}", OMP_NUM_THREADS="1")
    conformance(runner, "cpu" if rehearsal else "cuda:0", rehearsal)
    results = benchmark(runner, "benchmarks", "not gemlite", 0.9)
    if find_spec("gemlite") and not rehearsal:  # last and apart, because it tunes for minutes
        results += benchmark(runner, "gemlite", "gemlite or fp16", 1.0)

    table = summary.speedups(results)
    runner.outcomes["targets"] = summary.judge(results)
    outcomes = "\n".join(f"- {name}: {outcome}" for name, outcome in runner.outcomes.items())
    text = f"# {title}\n\nSpeed-ups over fp16:\n\n{summary.render(table)}\n\n{outcomes}\n"
    (runner.out / "summary.md").write_text(text)
    print(text)
    required = {name: outcome for name, outcome in runner.outcomes.items() if name != "gemlite"}
    passed = all(each.startswith(("passed", "declined", "skipped")) for each in required.values())
    return passed and any("triton" in case for case in table.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(os.environ.get("OUT", "build/gpu"))
    parser.add_argument("--out", type=Path, default=default, help="for logs, JSON and summary.md")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels that this Python lacks")
    parser.add_argument("--seconds", type=float, default=570, help="the time for everything")
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes, on the CPU")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    runner = Runner(options.out.resolve(), options.seconds)
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.pop("TRITON_INTERPRET", None)
    if options.rehearse:
        os.environ.update(TRITON_INTERPRET="1", QBACKENDS_REHEARSAL="1")
    with tempfile.TemporaryDirectory() as folder:
        if options.wheels:
            install(options.wheels, folder)
        sys.exit(0 if session(runner, options.rehearse) else 1)


if __name__ == "__main__":
    main()
