// A row for each request, with a bar that shows where its time went.

import { byId, bytes, count, duration, element, reconcile } from "./dom.js";

const STAGES = {
  prepare: ["prepare", "Reading, templating and tokenising, in the router"],
  dispatch: ["dispatch", "Choosing workers and reaching them, failed attempts included"],
  decode_wait: ["decode wait", "Waiting for blocks, or a place, on the decode worker"],
  queue: ["queue", "Waiting on the prefill worker"],
  prefill: ["prefill", "Computing the prompt"],
  transfer: ["transfer", "The part of the handoff that the first token waited for"],
  generate: ["generate", "From the first token to the last"],
  unanswered: ["no token yet", "The workers report their stages with the first token"],
};

function swatch(stage, ...after) {
  const [name, meaning] = STAGES[stage];
  const node = element("span", "key", element("i", `stage ${stage}`), name, ...after);
  node.title = meaning;
  return node;
}

function stagesOf({ stages_ms, first_token_ms, total_ms }) {
  const known = Object.entries(stages_ms).filter(([stage]) => stage in STAGES);
  const rest = Math.max(0, total_ms - (first_token_ms ?? stages_ms.prepare ?? 0));
  return [...known, [first_token_ms == null ? "unanswered" : "generate", rest]];
}

function details(request) {
  const handoff = `${bytes(request.transferred_bytes)} in ${duration(request.transfer_ms)}`;
  const move = ({ kind, at_ms, worker }) => [kind, `from ${worker}, after ${duration(at_ms)}`];
  const facts = [
    ["request", request.id],
    ["trace", request.trace_id],
    ["model", request.model],
    ["API", request.api],
    ["prefill", request.prefill_worker ?? (request.first_token_ms && "on the decode worker")],
    ["decode", request.decode_worker],
    ["handoff", request.transport && `${request.transport}, ${handoff}`],
    ["preemptions", request.preemptions],
    ...request.moves.map(move),
    ["reason", request.reason],
  ].filter(([, value]) => value);
  const fact = ([name, value]) => element("span", "", element("span", "muted", `${name} `), value);
  const time = ([stage, ms]) => swatch(stage, element("b", "", duration(ms)));
  const times = element("p", "", ...stagesOf(request).map(time));
  return element("div", "details", times, element("p", "", ...facts.map(fact)));
}

function row({ request, prompt }) {
  const bar = element("span", "bar");
  for (const [stage, ms] of stagesOf(request)) {
    const part = bar.appendChild(element("i", `stage ${stage}`));
    part.style.setProperty("--ms", ms);
    part.title = `${STAGES[stage][0]}: ${duration(ms)}`;
  }
  const moved = request.moves.length ? `, ${request.moves.at(-1).kind}` : "";
  const mood = moved && request.outcome === "ok" ? "moved" : request.outcome;
  const figures = [request.prompt_tokens, request.cached_tokens, request.completion_tokens];
  const times = [request.first_token_ms, request.total_ms];
  const summary = element(
    "summary",
    "request",
    element("span", "muted", new Date(1000 * request.received_at).toLocaleTimeString("en-GB")),
    element("span", prompt ? "own" : "id", prompt ?? request.id.slice(0, 12)),
    element("span", `outcome ${mood}`, request.outcome + moved),
    ...[...figures.map(count), ...times.map(duration)].map((n) => element("span", "number", n)),
    bar,
  );
  return element("details", "", summary, details(request));
}

export function drawRequests(requests, prompts) {
  const list = byId("requests"), scale = (list.className = byId("scale").value);
  const rows = requests.map((request) => ({ request, prompt: prompts.get(request.id) }));
  reconcile(list, rows, ({ request }) => request.id, row);
  const origin = Math.min(...requests.map((request) => request.received_at));
  const start = (request) => (scale === "clock" ? 1000 * (request.received_at - origin) : 0);
  const length = (request) => (scale === "first" && request.first_token_ms) || request.total_ms;
  const span = Math.max(1, ...requests.map((request) => start(request) + length(request)));
  requests.forEach((request, n) => list.children[n].style.setProperty("--start", start(request)));
  list.style.setProperty("--span", span);
  const ticks = requests.length ? ["0", duration(span / 2), duration(span)] : [];
  byId("axis").replaceChildren(...ticks.map((text) => element("span", "", text)));
  byId("no-requests").hidden = requests.length > 0;
}

byId("legend").append(...Object.keys(STAGES).slice(0, -1).map((stage) => swatch(stage)));
