// An AudioWorklet processor that converts the microphone's samples to frames of 16-bit PCM.

const FRAME_SECONDS = 0.04;
const INT16_MAX = 32767;

class CaptureProcessor extends AudioWorkletProcessor {
  frame = new Int16Array(Math.round(sampleRate * FRAME_SECONDS));
  sampleCount = 0;

  process([[samples = []]]) {
    for (const sample of samples) {
      this.frame[this.sampleCount++] = Math.max(-1, Math.min(1, sample)) * INT16_MAX;
      if (this.sampleCount === this.frame.length) {
        this.port.postMessage(this.frame);
        this.sampleCount = 0;
      }
    }
    return true;
  }
}

registerProcessor("capture", CaptureProcessor);
