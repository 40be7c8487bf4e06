// Microphone capture as frames of 16-bit mono PCM.

const DRAIN_MS = 250; // for the audio that is still in the device's buffers when the user stops
const NATIVE_SAMPLE_RATES = [16000, 24000, 32000, 44100, 48000];
const FALLBACK_SAMPLE_RATE = 48000;
const CAPTURE_NODE_OPTIONS = { channelCount: 1, channelCountMode: "explicit", numberOfOutputs: 0 };
const INSECURE_CONTEXT_MESSAGE =
  "Browsers allow the microphone only over https or on localhost. Files still work.";
const MESSAGES_BY_ERROR_NAME = {
  NotAllowedError: "The microphone is blocked. Allow it in this site's settings, and try again.",
  NotFoundError: "No microphone was found.",
  NotReadableError: "The microphone could not be opened. Another program may be using it.",
};

/**
 * Request access to the microphone and start capturing. Rejects with a message for the user.
 * @returns {Promise<object>} `sampleRate` in Hz, and `start`, `drainAndClose` and `close`.
 */
export async function openMicrophone() {
  const mediaStream = await requestMediaStream();
  const [track] = mediaStream.getAudioTracks();
  const context = createAudioContext();
  let captureNode;
  const close = () => {
    if (captureNode) captureNode.port.onmessage = null;
    track.stop();
    if (context.state !== "closed") context.close();
  };
  try {
    await context.audioWorklet.addModule(new URL("capture-worklet.js", import.meta.url));
    captureNode = new AudioWorkletNode(context, "capture", CAPTURE_NODE_OPTIONS);
    context.createMediaStreamSource(mediaStream).connect(captureNode);
  } catch (error) {
    close();
    throw error;
  }
  return {
    sampleRate: context.sampleRate,
    /** Pass each Int16Array frame to `onFrame`, including those queued before this call. */
    start(onFrame, onDisconnect) {
      captureNode.port.onmessage = ({ data }) => onFrame(data);
      track.onended = onDisconnect;
    },
    async drainAndClose() {
      await new Promise((resolve) => setTimeout(resolve, DRAIN_MS));
      close();
    },
    close,
  };
}

async function requestMediaStream() {
  if (!isSecureContext) throw new Error(INSECURE_CONTEXT_MESSAGE);
  return navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    const message = MESSAGES_BY_ERROR_NAME[error.name];
    throw new Error(message ?? `The microphone failed: ${error.message}`);
  });
}

/** Prefer the device's native sample rate, because some browsers do not resample their input. */
function createAudioContext() {
  const context = new AudioContext();
  if (NATIVE_SAMPLE_RATES.includes(context.sampleRate)) return context;
  context.close();
  return new AudioContext({ sampleRate: FALLBACK_SAMPLE_RATE });
}
