// The microphone and the loudspeaker of a call over a WebSocket, which carries 16-bit sound at 24 kHz.

const RATE = 24000;

export class SocketAudio {
  #session;
  #context = new AudioContext({ sampleRate: RATE });
  #microphone = null;
  #playing = new Set();
  #playsUntil = 0;

  constructor(session) {
    this.#session = session;
    session.on("audio", ({ data }) => this.#play(new Int16Array(data)));
    session.on("audio_interrupted", () => this.#silence());
  }

  async openMicrophone() {
    this.#microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
    await this.#context.audioWorklet.addModule("capture.js");
    const capture = new AudioWorkletNode(this.#context, "capture", { numberOfOutputs: 0 });
    capture.port.onmessage = ({ data }) => {
      if (this.#session.transport.status === "connected") this.#session.sendAudio(data);
    };
    this.#context.createMediaStreamSource(this.#microphone).connect(capture);
  }

  close() {
    this.#microphone?.getTracks().forEach(track => track.stop());
    this.#context.close();
  }

  #play(samples) {
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(Float32Array.from(samples, sample => sample / 32768), 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    source.onended = () => this.#playing.delete(source);
    const start = Math.max(this.#playsUntil, this.#context.currentTime);
    source.start(start);
    this.#playsUntil = start + buffer.duration;
    this.#playing.add(source);
  }

  #silence() {
    this.#playing.forEach(source => source.stop());
    this.#playsUntil = 0;
  }
}
