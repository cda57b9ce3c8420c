// An audio worklet that posts the microphone's sound as 16-bit samples, 40 ms at a time.

const FRAME_SAMPLES = 960;

registerProcessor(
  "capture",
  class extends AudioWorkletProcessor {
    #samples = [];

    process([[channel = []]]) {
      for (const sample of channel) this.#samples.push(32767 * Math.max(-1, Math.min(1, sample)));
      if (this.#samples.length >= FRAME_SAMPLES) {
        this.port.postMessage(Int16Array.from(this.#samples.splice(0, FRAME_SAMPLES)).buffer);
      }
      return true;
    }
  },
);
