// The histograms of the server's metrics, as plots.

import { faint, html } from "./ui.js";

const [BAR, HEIGHT] = [15, 56];
const BUCKET = /^aenv_operation_seconds_bucket\{le="([^"]+)",operation="(\w+)"\} (\d+)$/gm;

/** @param {number} seconds */
const time = (seconds) => (seconds < 1 ? `${seconds * 1000} ms` : `${seconds.toFixed(1)} s`);

/** @param {[string, string[][]]} entry An operation, and its matches of `BUCKET`. */
function plot([operation, found]) {
  const [bounds, sums] = [1, 3].map((group) => found.map((match) => Number(match[group])));
  const counts = sums.map((sum, n) => sum - (sums[n - 1] ?? 0));
  const [total, tallest, width] = [Math.max(...sums), Math.max(...counts), BAR * counts.length];
  /** @param {number} share */
  const below = (share) => {
    const n = sums.findIndex((sum) => sum >= share * total);
    return Number.isFinite(bounds[n]) ? `≤ ${time(bounds[n])}` : `> ${time(bounds[n - 1])}`;
  };
  const bars = counts.map((count, n) => {
    const height = Math.ceil((HEIGHT * count) / tallest);
    return html`<rect x=${n * BAR} y=${HEIGHT - height} width=${BAR - 2} height=${height}><title>${count}</title></rect>`;
  });
  const ticks = [2, 6, 10, 14].map(
    (n) =>
      html`<text x=${(n + 1) * BAR} y=${HEIGHT + 14} text-anchor="middle">${time(bounds[n])}</text>`,
  );
  return html`<div>
    <strong>${operation}</strong>
    <div class="faint">${total} · p50 ${below(0.5)} · p99 ${below(0.99)}</div>
    <svg width=${width} height=${HEIGHT + 20} role="img" aria-label=${operation}>${bars}<path d="M0 ${HEIGHT}H${width}" />${ticks}</svg>
  </div>`;
}

/** @param {string} metrics */
export function plots(metrics) {
  const operations = [...Map.groupBy(metrics.matchAll(BUCKET), (found) => found[2])];
  const sorted = operations.toSorted(([a], [b]) => a.localeCompare(b));
  return sorted.length > 0
    ? html`<div class="plots">${sorted.map(plot)}</div>`
    : faint("Nothing has been timed yet.");
}
