"""The report, for people to read."""

from statistics import median

from benchmarks.gpu_check.rows import PAIRS, SAMPLING, SIDES


def render(data):
    lines = ["# Shardwright GPU check", ""]
    lines += [f"- {name}: {value}" for name, value in data["machine"].items() if value]
    stages = [
        [name, stage["result"], stage.get("seconds", ""), stage.get("detail", "")]
        for name, stage in data["stages"].items()
    ]
    lines += _table(["Stage", "Result", "Seconds", "Detail"], stages)
    if failed := data.get("failedTests"):
        lines += _table(["Failed test", "Why"], failed.items())
    for model, comparison in data["comparisons"].items():
        lines += ["", f"## {model}, Q4_K_M, random weights", *_comparison(comparison)]
    return "\n".join(lines) + "\n"


def _comparison(comparison):
    sides, rows = comparison["sides"], comparison["rows"].values()
    lines = [line for note in comparison["notes"] for line in ("", note)]
    if not sides:
        return lines
    columns = _columns(sides)
    header = [SIDES.get(column, "Ratio") for column in columns]
    figures = [(row["title"], {side: _median(cell) for side, cell in row["sides"].items()}) for row in rows]
    if (size := comparison.get("bytesPerToken")) and (one := comparison["rows"].get("one")):
        speeds = {side: _median(cell) for side, cell in one["sides"].items()}
        rates = {side: speed * size / 1e9 for side, speed in speeds.items() if isinstance(speed, float)}
        figures.append(("Weights read for one request, GB/s", rates))
    figures.append(("Time to ready, s", {side: found.get("readySeconds") for side, found in sides.items()}))
    for title, key in (("Peak memory, GiB", "peakBytes"), ("Planned memory, GiB", "plannedBytes")):
        figures.append((title, {side: found[key] / 2**30 for side, found in sides.items() if key in found}))
    figures = [(title, found) for title, found in figures if any(found.values())]
    lines += _table(["", *header], [[title, *(_cell(found, each) for each in columns)] for title, found in figures])
    sampling = ", ".join(f"{name} {value}" for name, value in SAMPLING.items())
    lines += ["", f"Medians of {comparison['rounds']} round(s), with {sampling}. A ratio is ours over llama.cpp's,"]
    lines += ["so above 1 is better for tokens/s, and worse for times and memory."]
    lines += [f"Memory is measured by {comparison['memoryMethod']}.", ""]
    lines += [f"- {SIDES[side]}: {found['runsOn']}" for side, found in sides.items() if "runsOn" in found]
    if changes := comparison["changes"]:
        lines.append(f"- Not as by default: {changes}")
    return lines + _step_times(comparison) + _failures(comparison)


def _columns(sides):
    """The sides that ran, and after each whole pair that pair, for its ratio."""
    columns = []
    for pair in PAIRS:
        present = [side for side in pair if side in sides]
        columns += [*present, pair] if len(present) == 2 else present
    return columns


def _median(cell):
    if "error" in cell:
        return "FAILED"
    return median(each["figure"] for each in cell["rounds"]) if cell["rounds"] else None


def _cell(figures, column):
    if column in PAIRS:
        ours, theirs = map(figures.get, column)
        return f"**{ours / theirs:.2f}**" if isinstance(ours, float) and isinstance(theirs, float) and theirs else ""
    figure = figures.get(column)
    if not isinstance(figure, float):
        return figure or ""
    return f"{figure:,.{0 if figure >= 1000 else 1 if figure >= 30 else 2}f}"


def _step_times(comparison):
    body = []
    for row in comparison["rows"].values():
        for side, cell in row["sides"].items():
            rounds = cell["rounds"]
            shards = list(zip(*(each["steps"] for each in rounds), strict=True))
            counts = [sum(steps["count"] for steps in shard) for shard in shards]
            if not shards or not all(counts):
                continue
            seconds = [sum(steps["seconds"] for steps in shard) for shard in shards]
            means = " + ".join(f"{1000 * total / count:.2f}" for total, count in zip(seconds, counts, strict=True))
            gaps = [each["bench"]["gapMs"]["median"] for each in rounds if each["bench"]["gapMs"]]
            gap = f"{median(gaps):.2f}" if gaps and rounds[0]["bench"]["completionTokens"] > 2 else ""
            body.append([row["title"].rpartition(",")[0], SIDES[side], round(counts[0] / len(rounds)), means, gap])
    header = ["Our steps", "", "Steps in a round", "Mean step on each shard, ms", "Median gap between tokens, ms"]
    return _table(header, body) if body else []


def _failures(comparison):
    places = [
        ("the server", comparison["sides"]),
        *((row["title"], row["sides"]) for row in comparison["rows"].values()),
    ]
    body = [[SIDES[side], place, each["error"]] for place, by in places for side, each in by.items() if "error" in each]
    return _table(["FAILED", "Where", "Why"], body) if body else []


def _table(header, body):
    def line(cells):
        return "| " + " | ".join(" ".join(str(cell).split()).replace("|", "\\|") for cell in cells) + " |"

    return ["", line(header), "|---" * len(header) + "|", *map(line, body)]
