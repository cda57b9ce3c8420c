// Keeps attached files in the browser's database. If that is full or forbidden, the page works without it.

/** A file of a tab that was closed is removed once it is this old. */
const KEPT_MS = 24 * 3600 * 1000;

/** The key of each file that this tab has stored. A key begins with the time, so the oldest sort first. */
const keys = new Map();

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("ray-omni-playground");
  opening.onupgradeneeded = () => opening.result.createObjectStore("files");
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = reject;
}).catch(() => null);

/** Makes one request, and gives its result once it is committed. A request that fails gives null. */
async function transact(makeRequest) {
  try {
    const transaction = (await database).transaction("files", "readwrite", { durability: "relaxed" });
    const request = makeRequest(transaction.objectStore("files"));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = reject;
    });
    return request.result;
  } catch {
    return null;
  }
}

export const keyOf = file => keys.get(file);

/** A reload cancels a write that is under way, so a file is safe only once this has ended. */
export async function store(file) {
  const key = await transact(files => files.put(file, [Date.now(), Math.random()]));
  if (key) keys.set(file, key);
}

export async function retrieve(key) {
  const file = await transact(files => files.get(key));
  if (file) keys.set(file, key);
  return file;
}

/** Removes this tab's files, but for those in the set `wanted`. */
export function keepOnly(wanted) {
  for (const [file, key] of keys) {
    if (wanted.has(file)) continue;
    transact(files => files.delete(key));
    keys.delete(file);
  }
}

export function removeOld() {
  transact(files => files.delete(IDBKeyRange.upperBound([Date.now() - KEPT_MS])));
}
