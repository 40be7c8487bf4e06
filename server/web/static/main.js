// The page's entry point: loads the cards, and polls the server's health and metrics.

import { sendRequest } from "./api.js";
import { getElement, setLiveRegionText } from "./dom.js";
import { fetchMetrics, updateMetricTiles } from "./metrics.js";
import { loadModels } from "./options.js";
import "./file.js";
import "./live.js";

const POLL_INTERVAL_MS = 1000;

const statusLabel = getElement("server-status");

let wasReady = false;

async function pollServer() {
  let errorMessage = "";
  try {
    updateMetricTiles(await fetchMetrics());
    await sendRequest("health");
    if (!wasReady) await loadModels(); // a restarted server may have different models
    getElement("main").hidden = false;
  } catch (error) {
    updateMetricTiles(new Map());
    errorMessage = error.message;
  }
  wasReady = !errorMessage;
  statusLabel.className = errorMessage ? "unhealthy" : "healthy";
  setLiveRegionText(statusLabel, errorMessage || "Ready");
}

for (;;) {
  if (!document.hidden) await pollServer();
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
}
