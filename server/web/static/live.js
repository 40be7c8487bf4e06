// The live transcription card: connects the microphone to a realtime session and shows its text.

import { createElement, getElement, updateWithAutoScroll } from "./dom.js";
import { openMicrophone } from "./microphone.js";
import { getSelectedOptions } from "./options.js";
import { RealtimeSession } from "./session.js";

const INT16_MAX = 32767;
const STATUS_TEXT = {
  idle: "",
  starting: "Starting…",
  recording: "Listening",
  finishing: "Finishing…",
};

const recordButton = getElement("record-button");
const levelMeter = getElement("level-meter");
const statusLabel = getElement("live-status");
const errorLabel = getElement("live-error");
const transcriptContainer = getElement("live-transcript");
const optionsForm = getElement("options");

let turnParagraph = null; // of the turn that has no final transcript yet

const transcriptListener = {
  onDelta(confirmedText, partialText) {
    updateWithAutoScroll(transcriptContainer, () => {
      turnParagraph ??= appendTurnParagraph();
      turnParagraph.firstChild.append(confirmedText);
      turnParagraph.lastChild.textContent = partialText;
    });
  },
  onFinal(text) {
    updateWithAutoScroll(transcriptContainer, () => {
      if (text) (turnParagraph ?? appendTurnParagraph()).replaceChildren(text);
      else turnParagraph?.remove();
      turnParagraph = null;
    });
  },
};

function appendTurnParagraph() {
  const confirmedSpan = createElement("span");
  const partialSpan = createElement("span", { className: "partial-text", ariaHidden: true });
  const paragraph = createElement("p", { dir: "auto" }, confirmedSpan, partialSpan);
  return transcriptContainer.appendChild(paragraph);
}

/** Update the controls for `state`, a key of STATUS_TEXT. No `onClick` disables the button. */
function renderState(state, onClick = null) {
  const isRecording = state === "recording";
  recordButton.textContent = isRecording ? "Stop" : "Start listening";
  recordButton.classList.toggle("recording", isRecording);
  recordButton.ariaDisabled = !onClick; // `disabled` would remove the keyboard focus
  recordButton.onclick = onClick;
  levelMeter.hidden = !isRecording;
  statusLabel.textContent = STATUS_TEXT[state];
}

async function runSession() {
  let microphone, session;
  errorLabel.textContent = "";
  renderState("starting");
  try {
    microphone = await openMicrophone();
    session = await RealtimeSession.open(microphone.sampleRate, transcriptListener);
    startStreaming(microphone, session);
    await session.finished;
  } catch (error) {
    errorLabel.textContent = error.message;
  } finally {
    microphone?.close();
    session?.close();
    optionsForm.onchange = null;
    turnParagraph = null;
    renderState("idle", runSession);
  }
}

function startStreaming(microphone, session) {
  const sendOptions = () => session.configure(getSelectedOptions());
  const onFrame = (frame) => {
    levelMeter.value = Math.sqrt(Math.max(...frame) / INT16_MAX);
    session.appendAudio(frame);
  };
  const stopStreaming = async () => {
    renderState("finishing");
    await microphone.drainAndClose();
    session.finish();
  };
  const onDisconnect = () => {
    errorLabel.textContent = "The microphone was disconnected.";
    stopStreaming();
  };
  sendOptions();
  optionsForm.onchange = sendOptions;
  microphone.start(onFrame, onDisconnect);
  renderState("recording", stopStreaming);
}

renderState("idle", runSession);
