"""Markdown tables of what races recorded."""


def number(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def columns(records):
    found = {}
    for record in records:
        for name, values in record["figures"].items():
            found[name] = found.get(name, {}) | values
    return found


def figures(records):
    """A row for each contender, a column for each figure."""
    found = columns(records)
    names = dict.fromkeys(name for values in found.values() for name in values)
    rows = [[name, *(number(values.get(name)) for values in found.values())] for name in names]
    return table(["", *found], rows)


def by_column(records):
    """The same turned over, for races with many figures and few contenders."""
    found = columns(records)
    names = dict.fromkeys(name for values in found.values() for name in values)
    rows = [[work, *(number(values.get(name)) for name in names)] for work, values in found.items()]
    return table(["", *names], rows)


def verdict(target):
    if "excuse" in target:
        return f"skipped: {target['excuse']}"
    if target["value"] is None:
        return "**not measured**"
    return "met" if target["met"] else "**missed**"


def targets(records):
    rows = [
        [t["what"], t["wanted"], number(t["value"]), verdict(t)]
        for record in records
        for t in record["targets"]
    ]
    return table(["target", "wanted", "measured", ""], rows) if rows else ""
