"""Pass rates with their intervals, as SVG."""

from html import escape

from sureloop.evals.results import Eval
from sureloop.text import visible

_BAR, _ROW, _TOP = 420, 36, 64  # The width of 100%, the height of a row, and the first one's top.


def svg(result: Eval) -> str:
    """One bar for each variant. It has its own background, so it reads on light and dark pages."""
    names = {variant: visible(variant) for variant in result.variants}
    left = 32 + 8 * max(map(len, names.values()))
    width, bottom = left + _BAR + 150, _TOP + _ROW * len(names)
    title = f"{visible(result.suite)}: {visible(result.scorers[0])}"

    def text(x: float, y: float, words: str, more: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 32}" '
        'role="img" font-family="system-ui, sans-serif" font-size="14" fill="#1f2328">',
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
        text(16, 26, title, 'font-size="16" font-weight="600"'),
        text(16, 46, f"{result.size}, 95% intervals", 'fill="#59636e"'),
    ]
    for percent in range(0, 101, 25):
        x = left + _BAR * percent / 100
        parts.append(f'<path d="M{x:.0f} {_TOP}V{bottom}" stroke="#d1d9e0"/>')
        parts.append(text(x, bottom + 18, f"{percent}%", 'text-anchor="middle" fill="#59636e"'))
    for row, (variant, name) in enumerate(names.items()):
        stats, y = result.stats(variant), _TOP + _ROW * row + _ROW // 2
        parts.append(text(left - 12, y + 5, name, 'text-anchor="end"'))
        figure = f"{stats.cases} of {len(result.cases)} scored" if stats.cases else "no score"
        if stats.rate is not None and result.well_scored(variant):
            low, end, high = (left + _BAR * at for at in (stats.low, stats.rate, stats.high))
            parts += [
                f'<path d="M{left} {y}H{end:.1f}" stroke="#6ea8e8" stroke-width="22"/>',
                f'<path d="M{low:.1f} {y - 5}v10m0-5H{high:.1f}m0-5v10" stroke="#1f2328"/>',
            ]
            figure = f"{stats.rate:.0%} ({stats.passed}/{stats.trials})"
        parts.append(text(left + _BAR + 14, y + 5, figure))
    return "\n".join([*parts, "</svg>\n"])
