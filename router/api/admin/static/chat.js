// The chat box.

import { call, events } from "./api.js";
import { byId, duration, element, reconcile } from "./dom.js";

const MAX_TOKENS = 256;

// By request id. The router lists no prompts, so the waterfall can show only this page's own.
export const prompts = new Map();
let history = [], replying = null;

export function offerModels(models) {
  reconcile(byId("model"), models, (name) => name, (name) => new Option(name, name));
  byId("model").hidden = models.length < 2;
}

function say(kind, text) {
  return byId("messages").appendChild(element("div", `message ${kind}`, text));
}

function summarise({ splitserve: route, usage }) {
  const { first_token_ms, total_ms } = route.timings;
  const speed = (1000 * (usage.completion_tokens - 1)) / (total_ms - first_token_ms);
  return [
    `first token ${duration(first_token_ms)}`,
    speed > 0 && `${speed.toFixed(0)} tokens/s`,
    route.prefill_worker ? `handoff by ${route.transport}` : "local prefill",
  ].filter(Boolean).join(" · ");
}

function imagePart(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve({ type: "image_url", image_url: { url: reader.result ?? "" } });
    reader.readAsDataURL(file);
  });
}

function showAttached() {
  const { length } = byId("images").files;
  byId("attach").textContent = length ? `${length} image${length > 1 ? "s" : ""}` : "Image";
}

function takeAttached() {
  const files = [...byId("images").files];
  byId("images").value = "";
  showAttached();
  return files;
}

async function ask(prompt, files, signal) {
  const before = history;
  say("user", [...files.map((file) => `[${file.name}]`), prompt].join(" "));
  const images = await Promise.all(files.map(imagePart));
  const asked = images.length ? [...images, { type: "text", text: prompt }] : prompt;
  const messages = [...before, { role: "user", content: asked }];
  const reply = say("assistant", null), model = byId("model").value;
  const thinking = reply.appendChild(element("span", "muted"));
  const answer = reply.appendChild(element("span"));
  const options = { stream: true, stream_options: { include_usage: true }, max_tokens: MAX_TOKENS };
  const body = JSON.stringify({ model, messages, ...options });
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal });
    for await (const chunk of events(response)) {
      prompts.set(chunk.id.split("-").pop(), prompt);
      const { content, reasoning_content } = chunk.choices[0]?.delta ?? {};
      if (reasoning_content) thinking.append(reasoning_content);
      if (content) answer.append(content);
      if (chunk.splitserve && chunk.usage) say("note muted", summarise(chunk));
    }
  } catch (error) {
    if (!signal.aborted) say("note problem", error.message);
  }
  if (!reply.textContent) reply.remove();
  else if (history === before) {
    history = [...messages, { role: "assistant", content: answer.textContent }];
  }
}

async function send() {
  const prompt = byId("prompt").value.trim();
  if (!prompt || replying) return;
  byId("prompt").value = "";
  byId("send").textContent = "Stop";
  replying = new AbortController();
  await ask(prompt, takeAttached(), replying.signal);
  replying = null;
  byId("send").textContent = "Send";
}

byId("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  if (replying) replying.abort();
  else send();
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
byId("attach").addEventListener("click", () => byId("images").click());
byId("images").addEventListener("change", showAttached);
byId("clear").addEventListener("click", () => {
  replying?.abort();
  history = [];
  takeAttached();
  prompts.clear();
  byId("messages").replaceChildren();
});
