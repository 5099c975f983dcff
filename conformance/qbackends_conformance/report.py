"""A run as a terminal table, Markdown, JSON and JUnit XML."""

import json
import re
from dataclasses import asdict
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from rich.table import Table
from rich.text import Text

from qbackends.cli.printing import escape, plain_console

from .results import BAD, TOPICS, Result, Run, by_cause, tally

FORMAT = 1
"""The version of the JSON report."""
_COLOURS = {"failed": "red", "crashed": "red", "hung": "red", "passed": "green"}
_LEGEND = (
    "Numbers count cases. A decline is never a pass. Interpreted kernels did not run on their "
    "hardware, and compiled ones did not run at all."
)
_MARKDOWN = re.compile(r"[`*<|~]|\\(?=\W)|(?<=\])\(|&(?=#?\w+;)|\b_|_\b")


def cell(results: list[Result]) -> str:
    """What became of one backend in one topic."""
    if not results:
        return "-"
    for status in BAD[::-1]:
        if count := sum(result.status == status for result in results):
            return f"{status.upper()} {count}/{len(results)}"
    cases: dict[str, int] = {}
    for result in results:
        if result.status == "passed":
            word = "passed" if result.job.mode == "ran" else result.job.mode
            cases[word] = cases.get(word, 0) + result.cases
    refused = sum(sum(result.declined.values()) for result in results)
    if not cases:
        return "declined" if any(r.status == "declined" for r in results) else "skipped"
    parts = [f"{word} {count}" for word, count in cases.items()]
    return ", ".join(parts + [f"declined {refused}"] * bool(refused))


def matrix(run: Run) -> list[list[str]]:
    """A header, then a row for each topic. There is a column for each backend on each device."""
    columns = list(dict.fromkeys((r.job.backend, r.job.device) for r in run.results))
    several = len({device for _, device in columns}) > 1
    rows = [["topic", *(f"{name} on {device}" if several else name for name, device in columns)]]
    for topic in TOPICS:
        if found := [result for result in run.results if result.job.topic == topic]:
            groups = [[r for r in found if (r.job.backend, r.job.device) == c] for c in columns]
            rows.append([topic, *map(cell, groups)])
    return rows


def header(run: Run) -> list[str]:
    environment, options = dict(run.survey.environment), run.options
    scope = [f"seed {options.seed}", "full" if options.full else "default sizes"]
    scope += [f"only {', '.join(options.only)}"] if options.only else []
    scope += ["INCOMPLETE: the run was stopped"] if run.incomplete else []
    return [
        f"hardware: {environment.pop('hardware', 'unknown')}",
        f"versions: {', '.join(f'{name} {version}' for name, version in environment.items())}",
        f"scope: {', '.join(scope)}",
        *(f"{name}: {details}" for name, details in run.survey.backends.items() if details),
    ]


def omissions(run: Run) -> list[str]:
    """What each backend declined and what was skipped, with the reasons."""
    lines = []
    for backend in run.survey.backends:
        declined: dict[str, int] = {}
        skipped: dict[str, list[str]] = {}
        for result in run.of(backend):
            for reason, count in result.declined.items():
                tally(declined, reason, count)
            if result.status == "skipped":
                skipped.setdefault(result.message, []).append(result.job.check)
        lines += [f"{backend} declined {count} layers: {why}" for why, count in declined.items()]
        for why, checks in skipped.items():
            names = ", ".join(checks) if len(checks) < 4 else f"{len(checks)} checks"
            lines.append(f"{backend} skipped {names}: {why}")
    return lines


def explanation(result: Result, run: Run) -> str:
    """What differed, and the command that repeats it."""
    return f"{result.message}\nrepeat: {result.job.command(run.options)}"


def _failures(run: Run) -> list[tuple[str, str]]:
    """A title and a text for each cause."""
    found = []
    for first, *others in by_cause([result for result in run.results if result.status in BAD]):
        job, text = first.job, explanation(first, run)
        if others:
            names = ", ".join(dict.fromkeys(other.job.check for other in others))
            text += f"\nthe same cause fails {len(others)} more: {names}"
        found.append((f"{first.status.upper()} {job.check} ({job.backend} on {job.device})", text))
    return found + [(f"FAILED {name}", problem) for name, problem in run.survey.problems.items()]


def _verdicts(run: Run) -> list[tuple[str, str]]:
    verdicts = {name: run.verdict(name) for name in run.survey.backends}
    return [(word, f"{name} {word} ({why})") for name, (word, why) in verdicts.items()]


def show(run: Run) -> None:
    console = plain_console()
    if not console.is_terminal:
        console.width = 200

    def say(text: str, style: str | None = None) -> None:
        console.print(escape(text, keep="\n"), style=style, soft_wrap=True)

    for title, text in _failures(run):
        say(title, "bold red")
        say("".join(f"  {line}\n" for line in text.removesuffix("\n").split("\n")))
    say("\n".join(header(run)))
    if run.results:
        head, *rows = matrix(run)
        table = Table(*map(escape, head))
        for row in rows:
            table.add_row(*(Text(text, _COLOURS.get(text.split()[0].lower(), "")) for text in row))
        console.print(table)
        say("\n".join([_LEGEND, *omissions(run)]), "dim")
    for word, line in _verdicts(run):
        say(line, f"bold {_COLOURS.get(word, 'yellow')}")


def _literal(text: str) -> str:
    """One line of Markdown that shows ``text`` as it is."""
    return _MARKDOWN.sub(r"\\\g<0>", escape(text))


def markdown(run: Run) -> str:
    head, *rows = matrix(run)
    lines = ["# qbackends conformance", ""]
    lines += [f"- **{_literal(line)}**" for _, line in _verdicts(run)]
    lines += [*(f"- {_literal(line)}" for line in header(run)), ""]
    lines += [f"| {' | '.join(map(_literal, row))} |" for row in (head, ["---"] * len(head), *rows)]
    lines += ["", _LEGEND, "", *(f"- {_literal(line)}" for line in omissions(run))]
    for title, text in _failures(run):
        fence = "`" + max(["``", *re.findall("`+", text)], key=len)
        lines += ["", f"## {_literal(title)}", "", fence, escape(text, keep="\n"), fence]
    return "\n".join(lines) + "\n"


def as_json(run: Run) -> str:
    backends = {
        name: {"details": details, "verdict": run.verdict(name)[0], "reason": run.verdict(name)[1]}
        for name, details in run.survey.backends.items()
    }
    results = []
    for result in run.results:
        fields = asdict(result)
        del fields["cause"]
        job = {**fields.pop("job"), "topic": result.job.topic}
        results.append({**job, **fields, "repeat": result.job.command(run.options)})
    report = {
        "format": FORMAT,
        "passed": run.passed,
        "incomplete": run.incomplete,
        "options": asdict(run.options),
        "environment": run.survey.environment,
        "backends": backends,
        "problems": run.survey.problems,
        "results": results,
    }
    return json.dumps(report, indent=2) + "\n"


def junit(run: Run) -> str:
    root = Element("testsuites", name="qbackends conformance")
    for name in dict.fromkeys([*run.survey.backends, *run.survey.problems]):
        suite, results = SubElement(root, "testsuite", name=name), run.of(name)
        properties = SubElement(suite, "properties")
        for key, value in run.survey.environment.items():
            SubElement(properties, "property", name=key, value=value)
        for result in results:
            job = result.job
            where = f"{name}.{job.device}.{job.mode}"
            case = SubElement(suite, "testcase", classname=where, name=job.check)
            case.set("time", f"{result.seconds:.3f}")
            if result.status in BAD:
                kind = "failure" if result.status == "failed" else "error"
                first = result.message.partition("\n")[0]
                SubElement(case, kind, message=first).text = explanation(result, run)
            elif result.status != "passed":
                SubElement(case, "skipped", message=f"{result.status}: {result.message}")
        word, why = run.verdict(name)
        if name in run.survey.problems or (
            word in ("failed", "incomplete") and not any(result.status in BAD for result in results)
        ):
            case = SubElement(suite, "testcase", classname=name, name="verdict")
            SubElement(case, "failure", message=run.survey.problems.get(name, why))
        counted = {"tests": ".", "failures": "failure", "errors": "error", "skipped": "skipped"}
        for attribute, tag in counted.items():
            suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    if run.incomplete and not len(root):
        suite = SubElement(root, "testsuite", name="the suite", tests="1", failures="1")
        case = SubElement(suite, "testcase", name="verdict")
        SubElement(case, "failure", message="incomplete: the run was stopped before any check")
    indent(root)
    # XML cannot hold control characters, and a backend's output may.
    return escape(tostring(root, "unicode"), keep="\n\t") + "\n"
