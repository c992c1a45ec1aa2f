// The histograms of the server's metrics, as plots.

import { html, svg } from "./dom.js";

const [BAR, HEIGHT] = [15, 56];
const BUCKET = /^aenv_operation_seconds_bucket\{le="([^"]+)",operation="(\w+)"\} (\d+)$/gm;

const time = (seconds) => (seconds < 1 ? `${seconds * 1000} ms` : `${seconds.toFixed(1)} s`);

function plot([operation, found]) {
  const buckets = found.map(([, bound, , count]) => ({
    bound: Number(bound),
    upTo: Number(count),
  }));
  const counts = buckets.map(({ upTo }, n) => upTo - (buckets[n - 1]?.upTo ?? 0));
  const [total, tallest] = [buckets.at(-1).upTo, Math.max(...counts)];
  const below = (share) => {
    const { bound } = buckets.find(({ upTo }) => upTo >= share * total);
    return Number.isFinite(bound) ? `≤ ${time(bound)}` : `> ${time(buckets.at(-2).bound)}`;
  };
  const bars = counts.map((count, n) => {
    const height = Math.ceil((HEIGHT * count) / tallest);
    return svg(
      "rect",
      { x: n * BAR, y: HEIGHT - height, width: BAR - 2, height },
      svg("title", {}, count),
    );
  });
  const tick = (n) =>
    svg(
      "text",
      { x: (n + 1) * BAR, y: HEIGHT + 14, class: "faint", "text-anchor": "middle" },
      time(buckets[n].bound),
    );
  const width = BAR * buckets.length;
  const axis = svg("path", { d: `M0 ${HEIGHT}H${width}` });
  return html(
    "div",
    {},
    html("strong", {}, operation),
    html("div", { class: "faint" }, `${total} · p50 ${below(0.5)} · p99 ${below(0.99)}`),
    svg(
      "svg",
      { width, height: HEIGHT + 20, role: "img", "aria-label": operation },
      bars,
      axis,
      [2, 6, 10, 14].map(tick),
    ),
  );
}

export function plots(metrics) {
  const operations = [...Map.groupBy(metrics.matchAll(BUCKET), (found) => found[2])];
  const sorted = operations.toSorted(([a], [b]) => a.localeCompare(b));
  return html(
    "div",
    { class: "plots" },
    sorted.length > 0 ? sorted.map(plot) : "Nothing has been timed yet.",
  );
}
