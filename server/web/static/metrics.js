// Tiles that show current values from /metrics, each with a sparkline.

import { sendRequest } from "./api.js";
import { createElement, getElement } from "./dom.js";

const MAX_SNAPSHOTS = 60;
const LATENCY_WINDOW_SNAPSHOTS = 5;
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

const snapshots = []; // results of fetchMetrics, oldest first

/**
 * Fetch /metrics.
 * @returns {Promise<Map<string, number>>} Sums over all labels, by name without the `keel_` prefix.
 */
export async function fetchMetrics() {
  const text = await (await sendRequest("metrics")).text();
  const totals = new Map();
  for (const [, name, value] of text.matchAll(/^keel_(\w+)(?:\{.*\})? (\S+)$/gm)) {
    totals.set(name, (totals.get(name) ?? 0) + Number(value));
  }
  return totals;
}

/**
 * Append `snapshot` to the history and redraw every tile.
 * @param {Map<string, number>} snapshot From `fetchMetrics`. An empty map draws a gap.
 */
export function updateMetricTiles(snapshot) {
  snapshots.push(snapshot);
  if (snapshots.length > MAX_SNAPSHOTS) snapshots.shift();
  for (const updateTile of tileUpdaters) updateTile();
}

/** Return the mean stream latency in seconds over the window that ends at `index`, or NaN. */
function computeMeanLatency(snapshot, index) {
  const baseline = snapshots[Math.max(0, index - LATENCY_WINDOW_SNAPSHOTS)];
  const getIncrease = (name) => snapshot.get(name) - baseline.get(name);
  const observationCount = getIncrease("stream_lag_seconds_count");
  return observationCount > 0 ? getIncrease("stream_lag_seconds_sum") / observationCount : NaN;
}

const selectMetric = (name) => (snapshot) => snapshot.get(name);
const formatInteger = (number) => Math.round(number).toLocaleString("en");
const formatMilliseconds = (seconds) => `${formatInteger(seconds * 1000)} ms`;

function formatBytes(bytes) {
  if (bytes < 2 ** 30) return `${formatInteger(bytes / 2 ** 20)} MiB`;
  return `${(bytes / 2 ** 30).toFixed(1)} GiB`;
}

/** Add a tile to the page, and return the function that redraws it. */
function addTile({ title, formatValue, getValue, getLimit = () => NaN }) {
  const valueLabel = createElement("strong");
  const limitLabel = createElement("span", { className: "muted" });
  const sparkline = createSparkline();
  const caption = createElement("figcaption", {}, title);
  const labels = createElement("p", {}, valueLabel, limitLabel);
  const tile = createElement("figure", { className: "card" }, caption, labels, sparkline);
  getElement("metrics").append(tile);

  return () => {
    const values = snapshots.map(getValue);
    const latestValue = values.at(-1);
    const limit = getLimit(snapshots.at(-1));
    valueLabel.textContent = Number.isFinite(latestValue) ? formatValue(latestValue) : "–";
    limitLabel.textContent = Number.isFinite(limit) ? ` of ${formatValue(limit)}` : "";
    sparkline.firstChild.setAttribute("d", buildPathData(values));
  };
}

/** Return an <svg> element whose only child is an empty <path>. */
function createSparkline() {
  const svg = document.createElementNS(SVG_NAMESPACE, "svg");
  svg.setAttribute("viewBox", `0 0 ${MAX_SNAPSHOTS} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.ariaHidden = true;
  svg.append(document.createElementNS(SVG_NAMESPACE, "path"));
  return svg;
}

/** Return SVG path data, scaled from zero to the maximum, with a gap at each non-finite value. */
function buildPathData(values) {
  const maxValue = Math.max(...values.filter(Number.isFinite)) || 1;
  const commands = values.map((value, index) => {
    if (!Number.isFinite(value)) return "";
    const point = `${MAX_SNAPSHOTS - values.length + index + 1} ${1 - value / maxValue}`;
    return Number.isFinite(values[index - 1]) ? `L${point}` : `M${point}h0`;
  });
  return commands.join("");
}

const tileUpdaters = [
  addTile({
    title: "Streams",
    formatValue: formatInteger,
    getValue: selectMetric("streams_active"),
    getLimit: selectMetric("streams_limit"),
  }),
  addTile({ title: "Files", formatValue: formatInteger, getValue: selectMetric("files_active") }),
  addTile({ title: "Lag", formatValue: formatMilliseconds, getValue: computeMeanLatency }),
  addTile({
    title: "Device memory",
    formatValue: formatBytes,
    getValue: selectMetric("device_memory_bytes"),
    getLimit: selectMetric("device_budget_bytes"),
  }),
  addTile({
    title: "Host memory",
    formatValue: formatBytes,
    getValue: selectMetric("process_rss_bytes"),
  }),
];
