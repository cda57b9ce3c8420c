// Runs on the audio thread: resamples the microphone, and posts it in 16-bit frames of 20 ms.

const SILENCE = new Float32Array(128);

class Capture extends AudioWorkletProcessor {
  #frame;
  #filled = 0;
  #energy = 0;
  /** An output sample is the mean of this many input samples, which need not be a whole number. */
  #width;
  #sum = 0;
  #covered = 0;

  constructor({ processorOptions: { rate } }) {
    super();
    this.#frame = new Int16Array(rate / 50);
    this.#width = sampleRate / rate;
  }

  process([[input = SILENCE]]) {
    for (const sample of input) {
      let left = 1;
      while (this.#covered + left >= this.#width) {
        const share = this.#width - this.#covered;
        this.#emit((this.#sum + sample * share) / this.#width);
        left -= share;
        this.#sum = this.#covered = 0;
      }
      this.#sum += sample * left;
      this.#covered += left;
    }
    return true;
  }

  #emit(sample) {
    this.#frame[this.#filled++] = Math.round(32767 * Math.max(-1, Math.min(1, sample)));
    this.#energy += sample * sample;
    if (this.#filled < this.#frame.length) return;
    this.port.postMessage({ samples: this.#frame, level: Math.sqrt(this.#energy / this.#filled), time: currentTime });
    this.#filled = this.#energy = 0;
  }
}

registerProcessor("capture", Capture);
