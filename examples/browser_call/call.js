// Holds a call through OpenAI's Agents SDK. Only the address is ours.

import { SocketAudio } from "./socket-audio.js";

const { RealtimeAgent, RealtimeSession } = window.OpenAIAgentsRealtime;
const $ = id => document.getElementById(id);

function show(history) {
  const lines = history.filter(item => item.type === "message").map(item => {
    const text = item.content.map(part => part.transcript ?? part.text ?? "").join("");
    return Object.assign(document.createElement("li"), { className: item.role, textContent: text || "…" });
  });
  $("turns").replaceChildren(...lines);
}

function showState(status, isCalling) {
  $("status").textContent = status;
  $("call").disabled = isCalling;
  $("hang-up").disabled = !isCalling;
}

async function call() {
  const transport = $("transport").value;
  const session = new RealtimeSession(new RealtimeAgent({ name: "Voice" }), { transport, tracingDisabled: true });
  // Over WebRTC the SDK opens the microphone and plays the answers. Over a WebSocket the page must.
  const audio = transport === "websocket" ? new SocketAudio(session) : null;
  const end = status => {
    session.close();
    audio?.close();
    showState(status, false);
  };
  window.session = session; // For the browser's console.
  session.on("history_updated", show);
  session.on("error", ({ error }) => ($("status").textContent = error?.error?.message ?? "Something went wrong."));
  $("hang-up").onclick = () => end("The call has ended.");
  showState("Connecting…", true);
  try {
    const reply = await fetch("/secret", { method: "POST" });
    if (!reply.ok) throw new Error(await reply.text());
    const { secret, url } = await reply.json();
    const address = audio ? `${url.replace(/^http/, "ws")}/v1/realtime` : `${url}/v1/realtime/calls`;
    await session.connect({ apiKey: secret, url: address });
    await audio?.openMicrophone();
    showState("Connected. Start talking.", true);
  } catch (error) {
    end(`The call failed. ${error.message ?? ""}`);
  }
}

$("call").onclick = call;
