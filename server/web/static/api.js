// HTTP and WebSocket requests to the server, with API key authentication.

import { createElement } from "./dom.js";

const API_KEY_STORAGE_KEY = "keel-api-key"; // in sessionStorage, so it is scoped to this tab

let pendingKeyPrompt = null; // one promise, shared by all the requests that received a 401

const getApiKey = () => sessionStorage.getItem(API_KEY_STORAGE_KEY) ?? "";
const encodeUtf8 = (text) => [...new TextEncoder().encode(text)];

/**
 * Fetch `path` with the API key. On a 401, prompt for the key and retry.
 * @param {string} path Relative to the page.
 * @param {RequestInit} options
 * @returns {Promise<Response>} A 2xx response. Other failures reject with a message for the user.
 */
export async function sendRequest(path, options = {}) {
  for (;;) {
    const apiKey = getApiKey();
    const headers = buildAuthHeaders(apiKey);
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    if (response.status !== 401) throw new Error(await readErrorMessage(response));
    if (apiKey === getApiKey()) await promptForApiKey(Boolean(apiKey));
  }
}

/**
 * Open a realtime WebSocket. Browsers cannot set its headers, so a subprotocol carries the API key.
 * @param {string} path Relative to the page.
 * @returns {WebSocket}
 */
export function openWebSocket(path) {
  const url = new URL(path, location.href);
  url.protocol = url.protocol.replace("http", "ws");
  const apiKey = getApiKey();
  const subprotocols = ["realtime"];
  if (apiKey) subprotocols.push(`openai-insecure-api-key.${percentEncode(apiKey)}`);
  return new WebSocket(url, subprotocols);
}

function buildAuthHeaders(apiKey) {
  // A header value is a byte string, so each UTF-8 byte becomes one character.
  return apiKey ? { Authorization: `Bearer ${String.fromCharCode(...encodeUtf8(apiKey))}` } : {};
}

function percentEncode(text) {
  return encodeUtf8(text).map((byte) => `%${byte.toString(16).padStart(2, "0")}`).join("");
}

async function readErrorMessage(response) {
  const body = await response.json().catch(() => null); // a proxy's error pages are not JSON
  return body?.error?.message ?? `The server answered with status ${response.status}.`;
}

/** Show the key form unless it is already shown. Resolves once a key is stored. */
function promptForApiKey(wasKeyRejected) {
  pendingKeyPrompt ??= new Promise((resolve) => {
    const input = createElement("input", { id: "api-key", type: "password", required: true });
    const form = createApiKeyForm(input, wasKeyRejected ? "That key is wrong." : "");
    form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(API_KEY_STORAGE_KEY, input.value.trim());
      form.remove();
      pendingKeyPrompt = null;
      resolve();
    };
    document.querySelector("header").after(form);
    input.focus();
  });
  return pendingKeyPrompt;
}

function createApiKeyForm(input, errorMessage) {
  return createElement(
    "form",
    { id: "api-key-form", className: "card", ariaLabel: "Sign in" },
    createElement("h2", {}, "This server needs a key"),
    createElement("p", { className: "error", role: "alert" }, errorMessage),
    createElement("div", {}, createElement("label", { htmlFor: input.id }, "API key"), input),
    createElement("button", { className: "primary" }, "Continue"),
  );
}
