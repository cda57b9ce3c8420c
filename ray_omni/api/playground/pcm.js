// Sound as the server sends and takes it: 16-bit mono at 24 kHz.

export const RATE = 24000;

export function fromBase64(text) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Int16Array(bytes.buffer);
}

export function toBase64(chunks) {
  return btoa(chunks.map(({ buffer }) => String.fromCharCode.apply(null, new Uint8Array(buffer))).join(""));
}

export function toWav(chunks) {
  const size = chunks.reduce((sum, chunk) => sum + chunk.byteLength, 0);
  const u16 = (...values) => Uint16Array.from(values), u32 = (...values) => Uint32Array.from(values);
  const format = ["fmt ", u32(16), u16(1, 1), u32(RATE, 2 * RATE), u16(2, 16)];
  return new Blob(["RIFF", u32(36 + size), "WAVE", ...format, "data", u32(size), ...chunks], { type: "audio/wav" });
}
