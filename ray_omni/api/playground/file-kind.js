// Tells audio, images and video apart by content. A browser goes by the name, and calls every WebM file a video.

const SIGNATURES = [
  ["image", /^(\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftypavi[fs])/s],
  ["audio", /^(RIFF....WAVE|ID3[\x02-\x04]|\xff[\xe2\xe3\xf0-\xfb]|fLaC|FORM....AIF|caff\0|#!AMR)/s],
  ["video", /^(RIFF....AVI |FLV\x01|\0\0\x01\xba|OggS.{24}\x80theora)/s],
  ["audio", /^OggS/],
];
const HEAD_BYTES = 2 ** 16;

/** Bytes as a string with one character for each. */
async function read(file, start, length) {
  const bytes = new Uint8Array(await file.slice(start, start + length).arrayBuffer());
  return Array.from(bytes, byte => String.fromCharCode(byte)).join("");
}

/** The start and end of each MP4 box of this type that lies directly in the range. */
async function* boxes(file, [start, end], type) {
  while (start + 8 <= end) {
    const head = await read(file, start, 16);
    const number = (from, to) => [...head.slice(from, to)].reduce((sum, byte) => sum * 256 + byte.charCodeAt(0), 0);
    const [size, skip] = number(0, 4) === 1 ? [number(8, 16), 16] : [number(0, 4) || end - start, 8];
    if (size < skip) return;
    if (head.slice(4, 8) === type) yield [start + skip, Math.min(start + size, end)];
    start += size;
  }
}

async function hasVideoTrack(file, range = [0, file.size], path = ["moov", "trak", "mdia", "hdlr"]) {
  if (!path.length) return (await read(file, range[0] + 8, 4)) === "vide";
  for await (const box of boxes(file, range, path[0])) {
    if (await hasVideoTrack(file, box, path.slice(1))) return true;
  }
  return false;
}

/** "audio", "image", "video", or undefined for anything else. */
export async function kindOf(file) {
  const head = await read(file, 0, HEAD_BYTES);
  const [known] = SIGNATURES.find(([, signature]) => signature.test(head)) ?? [];
  if (known) return known;
  if (head.startsWith("\x1a\x45\xdf\xa3")) {
    // Matroska names each track's codec before its first cluster.
    const [tracks] = head.split("\x1f\x43\xb6\x75");
    if (/\x86.V_[A-Z]/s.test(tracks)) return "video";
    if (/\x86.A_[A-Z]/s.test(tracks)) return "audio";
  }
  if (head.slice(4, 8) === "ftyp" && !file.type.startsWith("image/")) {
    return (await hasVideoTrack(file)) ? "video" : "audio";
  }
  // The server knows more formats, and has the last word.
  return ["audio", "image", "video"].find(kind => file.type.startsWith(`${kind}/`));
}
