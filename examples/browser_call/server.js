// The site's back end. It serves the page, and gives each visitor a client secret. Only it knows the API key.
//
//   RAY_OMNI_API_KEY=choose-a-secret ray-omni serve
//   npm install && RAY_OMNI_API_KEY=choose-a-secret npm start
//
// On any host but localhost, add the site to the service's allowed_origins.

import { readFile } from "node:fs/promises";
import { createServer } from "node:http";

const { RAY_OMNI_URL = "http://127.0.0.1:8000", RAY_OMNI_API_KEY = "", PORT = 5173 } = process.env;
const FILES = {
  "/": ["index.html", "text/html"],
  "/call.js": ["call.js", "text/javascript"],
  "/socket-audio.js": ["socket-audio.js", "text/javascript"],
  "/capture.js": ["capture.js", "text/javascript"],
  "/agents.js": ["node_modules/@openai/agents-realtime/dist/bundle/openai-realtime-agents.umd.js", "text/javascript"],
};

// A real site first checks who is asking. The page cannot change what `session` names.
async function makeSecret() {
  const session = { type: "realtime", instructions: "You are a helpful voice. Be brief.", max_output_tokens: 60 };
  const reply = await fetch(`${RAY_OMNI_URL}/v1/realtime/client_secrets`, {
    method: "POST",
    headers: { Authorization: `Bearer ${RAY_OMNI_API_KEY}`, "Content-Type": "application/json" },
    body: JSON.stringify({ expires_after: { seconds: 60 }, session }),
  });
  const { value, error } = await reply.json();
  if (error) throw new Error(error.message);
  return JSON.stringify({ secret: value, url: RAY_OMNI_URL });
}

async function answer({ method, url }) {
  if (method === "POST" && url === "/secret") return [200, "application/json", await makeSecret()];
  if (!Object.hasOwn(FILES, url)) return [404, "text/plain", "Not found."];
  const [name, type] = FILES[url];
  return [200, type, await readFile(new URL(name, import.meta.url))];
}

const server = createServer(async (request, response) => {
  const [status, type, body] = await answer(request).catch(error => [502, "text/plain", error.message]);
  response.writeHead(status, { "Content-Type": `${type}; charset=utf-8` }).end(body);
});
server.listen(PORT, "127.0.0.1", () => console.log(`Open http://127.0.0.1:${server.address().port}`));
