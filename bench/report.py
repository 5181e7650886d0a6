"""Results as Markdown tables and an SVG chart."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from bench.contenders import OURS
from bench.results import Results, Trial
from bench.server import Cost

_LEFT, _BARS, _WIDTH, _ROW = 170, 440, 760, 20


def tables(results: Results) -> Iterator[str]:
    yield from recovery_table(results)
    yield "\n" + head("Engine", "Streams measured", "Tokens per second")
    for name, rates in results.rates.items():
        yield row(name, len(rates), spread(rates))
    yield "\n" + cost_table(results.costs)
    yield f"\nThe spare was ready {spread(results.spare_delays)} s after the engine."


def recovery_table(results: Results, digits: int = 1) -> Iterator[str]:
    heads = ("Detected, s", "Relaunched, s", "Next token, s", "Requests lost")
    yield head("Fault", "Supervisor", *heads, "Processes left", "Launches wasted")
    for fault, contenders in results.by_fault().items():
        for place, (name, trials) in enumerate(contenders.items()):
            has_recovered = all(trial.next_token for trial in trials)
            yield row(
                "" if place else fault,
                name,
                spread([trial.detected for trial in trials], 2),
                spread([trial.relaunched for trial in trials], 2),
                spread([t.next_token for t in trials], digits)
                if has_recovered
                else _never(trials[-1]),
                spread([trial.lost for trial in trials], 0) if has_recovered else "all",
                spread([trial.left for trial in trials], 0),
                spread([trial.wasted for trial in trials], 0),
            )


def cost_table(costs: Mapping[str, Cost]) -> str:
    rows = (
        row(name, count, f"{rss:.1f} MiB", f"{pss:.1f} MiB", f"{cpu:.2%}")
        for name, (count, rss, pss, cpu) in costs.items()
    )
    return "\n".join([head("Idle", "Processes", "RSS", "PSS", "CPU, of one core"), *rows])


def chart(results: Results) -> str:
    shapes, y = [_text(10, 22, "Seconds from the fault to the next token", 'font-size="15"')], 30
    for fault, contenders in results.by_fault().items():
        if not any(trial.next_token for trials in contenders.values() for trial in trials):
            continue
        y += _ROW + 6
        shapes.append(_text(10, y, fault, 'font-weight="bold"'))
        for name, trials in contenders.items():
            y += _ROW
            if times := [trial.next_token for trial in trials if trial.next_token]:
                length, label = _BARS * median(times) / results.window, f"{median(times):.1f}"
                paint = f'fill="{"#0969da" if name == OURS.name else "#8c959f"}"'
            else:
                stopped = trials[-1].stopped
                label = "never: it stopped" if stopped else f"never, within {results.window:.0f}"
                length, paint = _BARS, 'fill="none" stroke="#8c959f" stroke-dasharray="4 3"'
            bar = f'<rect x="{_LEFT}" y="{y - 12}" width="{length:.0f}" height="14" {paint}/>'
            shapes += [_text(20, y, name), bar, _text(_LEFT + length + 6, y, label)]
    size = f'width="{_WIDTH}" height="{y + _ROW}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def _never(trial: Trial) -> str:
    return f"never; stopped at {trial.stopped:.0f}" if trial.stopped else "never"


def spread(values: Sequence[float | None], digits: int = 1) -> str:
    """The median, with the range if there is one."""
    numbers = [value for value in values if value is not None]
    if not numbers or len(numbers) < len(values):
        return "never"
    least, middle, most = (f"{pick(numbers):.{digits}f}" for pick in (min, median, max))
    return middle if least == most else f"{middle} ({least} to {most})"


def head(*names: str) -> str:
    return row(*names) + "\n" + "|---" * len(names) + "|"


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{words}</text>'
