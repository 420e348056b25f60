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

async function ask(prompt, signal) {
  const before = history, messages = [...before, { role: "user", content: prompt }];
  say("user", prompt);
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
  await ask(prompt, replying.signal);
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
byId("clear").addEventListener("click", () => {
  replying?.abort();
  history = [];
  prompts.clear();
  byId("messages").replaceChildren();
});
