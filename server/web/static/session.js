// A client for the /v1/realtime WebSocket protocol.

import { openWebSocket, sendRequest } from "./api.js";
import { fetchMetrics } from "./metrics.js";

const MAX_BUFFERED_SECONDS = 60;
const GOING_AWAY_CLOSE_CODE = 1001;
const CONNECTION_LOST_MESSAGE = "The connection to the server was lost.";
const SHUTDOWN_MESSAGE = "The server is shutting down.";
const HANDSHAKE_REJECTED_MESSAGE =
  "The server refused the websocket. A proxy must pass it on, with Host and X-Forwarded-Proto.";

/** One realtime transcription session. Create it with `RealtimeSession.open`. */
export class RealtimeSession {
  #socket;
  #sampleRate;
  #listener;
  #completion = Promise.withResolvers();
  #pendingTurnCount = 0; // committed turns that have no final transcript yet
  #isBufferCleared = false;

  /** Resolves after `finish` once every final transcript has arrived. Rejects on any failure. */
  finished = this.#completion.promise;

  /**
   * Connect to the server. Rejects with a message for the user.
   * @param {number} sampleRate Of the frames for `appendAudio`, in Hz.
   * @param {object} listener Has `onDelta(confirmedText, partialText)` and `onFinal(text)`.
   */
  static async open(sampleRate, listener) {
    const socket = openWebSocket("v1/realtime");
    const isOpen = await new Promise((resolve) => {
      socket.onopen = () => resolve(true);
      socket.onclose = () => resolve(false);
    });
    if (!isOpen) throw new Error(await diagnoseHandshakeFailure());
    return new RealtimeSession(socket, sampleRate, listener);
  }

  constructor(socket, sampleRate, listener) {
    this.#socket = socket;
    this.#sampleRate = sampleRate;
    this.#listener = listener;
    socket.onmessage = ({ data }) => this.#handleEvent(JSON.parse(data));
    socket.onclose = ({ code }) =>
      this.#fail(code === GOING_AWAY_CLOSE_CODE ? SHUTDOWN_MESSAGE : CONNECTION_LOST_MESSAGE);
  }

  /** Send the audio format and the `transcription` options: model, language and keywords. */
  configure(transcription) {
    const input = { format: { type: "audio/pcm", rate: this.#sampleRate }, transcription };
    this.#sendEvent({ type: "session.update", session: { audio: { input } } });
  }

  /** Send an Int16Array `frame`. Fails the session if over MAX_BUFFERED_SECONDS are unsent. */
  appendAudio(frame) {
    const maxBufferedBytes = MAX_BUFFERED_SECONDS * this.#sampleRate * frame.BYTES_PER_ELEMENT;
    if (this.#socket.bufferedAmount > maxBufferedBytes) {
      this.#fail("The server or the network cannot keep up.");
    } else if (this.#socket.readyState === WebSocket.OPEN) {
      this.#socket.send(frame);
    }
  }

  /** Commit the open turn. `clear` is a barrier: every `committed` event precedes `cleared`. */
  finish() {
    this.#sendEvent({ type: "input_audio_buffer.commit" });
    this.#sendEvent({ type: "input_audio_buffer.clear" });
  }

  close() {
    this.#socket.close();
  }

  #sendEvent(event) {
    this.#socket.send(JSON.stringify(event));
  }

  #fail(message) {
    this.#completion.reject(new Error(message));
  }

  #handleEvent(event) {
    switch (event.type.split(".").at(-1)) {
      case "delta":
        this.#listener.onDelta(event.delta, event.tentative);
        break;
      case "committed":
        this.#pendingTurnCount++;
        break;
      case "completed":
        this.#pendingTurnCount--;
        this.#listener.onFinal(event.transcript);
        break;
      case "failed":
        this.#fail(event.error.message);
        break;
      case "cleared":
        this.#isBufferCleared = true;
        break;
      case "error":
        // Errors are fatal: after a rejected session.update the server has the wrong sample rate.
        if (event.error.code !== "input_audio_buffer_commit_empty") this.#fail(event.error.message);
    }
    if (this.#isBufferCleared && this.#pendingTurnCount === 0) this.#completion.resolve();
  }
}

/** Return the likely cause. Browsers do not expose the HTTP status of a rejected handshake. */
async function diagnoseHandshakeFailure() {
  await sendRequest("health");
  const metrics = await fetchMetrics();
  const isAtCapacity = metrics.get("streams_active") >= metrics.get("streams_limit");
  return isAtCapacity ? "The server is full. Try again shortly." : HANDSHAKE_REJECTED_MESSAGE;
}
