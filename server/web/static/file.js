// The file transcription card: upload, progress, transcript and downloads.

import { sendRequest } from "./api.js";
import { getElement, setDownloadLink, updateWithAutoScroll } from "./dom.js";
import { getSelectedOptions } from "./options.js";

const CONNECTION_LOST_MESSAGE = "The connection to the server was lost before the end of the file.";

const card = getElement("file");
const chooseButton = getElement("choose-button");
const cancelButton = getElement("cancel-button");
const fileInput = getElement("file-input");
const statusLabel = getElement("file-status");
const errorLabel = getElement("file-error");
const transcriptContainer = getElement("file-transcript");
const downloadLinks = getElement("downloads");

let abortController = null; // of the latest request

async function transcribeFile(file) {
  abortController?.abort();
  abortController = new AbortController();
  const { signal } = abortController;
  transcriptContainer.textContent = "";
  errorLabel.textContent = "";
  showStatus(`Sending ${file.name}…`, { isBusy: true });
  try {
    const body = buildFormData(file);
    const response = await sendRequest("page/transcript", { method: "POST", body, signal });
    await renderUpdates(response, file.name);
  } catch (error) {
    if (signal.aborted) return;
    showStatus(file.name);
    errorLabel.textContent = error.message;
  }
}

function buildFormData(file) {
  const { model, language, keywords } = getSelectedOptions();
  const formData = new FormData();
  formData.set("model", model);
  formData.set("language", language);
  formData.set("response_format", "srt"); // enables word timestamps
  for (const keyword of keywords) formData.append("keywords[]", keyword);
  formData.set("file", file);
  return formData;
}

/** Show each update of the streamed `response`. The last update holds the downloads. */
async function renderUpdates(response, fileName) {
  let durationSeconds = 0;
  showStatus(`Transcribing ${fileName}…`, { isBusy: true });
  for await (const update of readJsonLines(response)) {
    if (update.error) throw new Error(update.error.message);
    if (update.downloads) return showResult(fileName, durationSeconds, update.downloads);
    durationSeconds = update.seconds;
    if (update.text) {
      updateWithAutoScroll(transcriptContainer, () => transcriptContainer.append(update.text));
    }
    showStatus(`Transcribing ${fileName}… ${formatDuration(durationSeconds)}`, { isBusy: true });
  }
  throw new Error(CONNECTION_LOST_MESSAGE);
}

function showResult(fileName, durationSeconds, textByFormat) {
  if (!textByFormat.txt.trim()) {
    showStatus(`No speech was found in ${fileName}.`);
    return;
  }
  showStatus(`${fileName}, ${formatDuration(durationSeconds)}`);
  const fileStem = fileName.replace(/(?<=.)\.[^.]*$/, "");
  for (const link of downloadLinks.querySelectorAll("a")) {
    const { format } = link.dataset;
    setDownloadLink(link, `${fileStem}.${format}`, textByFormat[format]);
  }
  downloadLinks.hidden = false;
}

function showStatus(text, { isBusy = false } = {}) {
  statusLabel.textContent = text;
  cancelButton.hidden = !isBusy;
  downloadLinks.hidden = true;
}

/** Yield each line of `response` as parsed JSON. A read error ends the iteration. */
async function* readJsonLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

/** Format `seconds` as m:ss. */
function formatDuration(seconds) {
  const roundedSeconds = Math.round(seconds);
  return `${Math.floor(roundedSeconds / 60)}:${String(roundedSeconds % 60).padStart(2, "0")}`;
}

chooseButton.onclick = () => fileInput.click();
fileInput.onchange = () => {
  if (fileInput.files.length) transcribeFile(fileInput.files[0]);
  fileInput.value = ""; // otherwise choosing the same file again fires no change event
};
cancelButton.onclick = () => {
  abortController.abort();
  showStatus("Cancelled.");
  chooseButton.focus();
};

document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  card.classList.add("drop-target");
};
document.ondragleave = () => card.classList.remove("drop-target");
document.ondrop = (event) => {
  const { files } = event.dataTransfer;
  card.classList.remove("drop-target");
  if (!files.length) return;
  event.preventDefault();
  if (files.length > 1) errorLabel.textContent = "Drop one file at a time.";
  else transcribeFile(files[0]);
};
