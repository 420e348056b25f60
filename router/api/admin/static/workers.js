// A card for each worker, and a wire for each pair that has moved state.

import { byId, bytes, count, element, reconcile } from "./dom.js";

const MOST_LABELS = 6;

function meter(name, held, cached, total) {
  const part = (kind, amount) => {
    const node = element("i", kind);
    node.style.width = `${(100 * amount) / total}%`;
    return node;
  };
  const kept = cached ? `, ${count(cached)} cached` : "";
  const figures = element("span", "", `${count(held)} held${kept} of ${count(total)}`);
  const bar = element("div", "meter", part("held", held), part("cached", cached));
  return element("div", "use", element("span", "", name), figures, bar);
}

function layoutOf({ tp, pp, dp, ep, block_size, kv_dtype }) {
  const parts = [`TP ${tp}`, `PP ${pp}`, dp > 1 && `DP ${dp}`, ep && "EP"];
  return [...parts, `block ${block_size}`, kv_dtype].filter(Boolean).join(" · ");
}

function card(worker) {
  const name = element("b", "", worker.id ?? worker.address);
  const state = element("span", `badge ${worker.state}`, worker.state);
  const node = element("article", `worker ${worker.role}`, element("h3", "", name, state));
  const line = (kind, text) => text && node.append(element("p", kind, text));
  node.dataset.state = worker.state;
  line("muted", [worker.id && worker.address, worker.model].filter(Boolean).join(" · "));
  line("muted", worker.layout && layoutOf(worker.layout));
  line("problem", worker.problem);
  if (worker.state === "dead" || !worker.id) return node;
  const figure = (kind) => element("span", "", element("b", "", count(worker[kind])), ` ${kind}`);
  node.append(element("p", "load", ...["running", "waiting", "leases"].map(figure)));
  for (const [label, held, cached, total] of [
    ["KV blocks", worker.blocks_held, worker.blocks_cached, worker.blocks_total],
    ["State slots", worker.state_slots_held, 0, worker.state_slots_total],
    ["Host tier", 0, worker.host_blocks_used, worker.host_blocks_total],
  ]) {
    if (total) node.append(meter(label, held, cached, total));
  }
  return node;
}

function label({ source, target, transport, handoffs, bytes: size, seconds }) {
  const node = element(
    "div",
    "link",
    element("b", "", `${transport} · ${bytes(size / seconds)}/s`),
    `${count(handoffs)} handoff${handoffs === 1 ? "" : "s"}, ${bytes(size)}`,
  );
  node.title = `${source} → ${target}`;
  return node;
}

function drawTransfers(transfers, workers) {
  const frame = byId("between").getBoundingClientRect(), middles = new Map();
  const cards = [...document.querySelectorAll(".worker")];
  for (const { id, address, role } of workers) {
    const box = cards.find((node) => node.dataset.id === role + address).getBoundingClientRect();
    middles.set(id, box.top + box.height / 2 - frame.top);
  }
  const shown = transfers
    .filter(({ source, target }) => middles.has(source) && middles.has(target))
    .map((pair) => ({ pair, from: middles.get(pair.source), to: middles.get(pair.target) }))
    .sort((one, other) => other.pair.bytes - one.pair.bytes);
  const wire = ({ pair, from, to }) => {
    const path = document.createElementNS(byId("wires").namespaceURI, "path"), end = frame.width;
    path.setAttribute("d", `M0 ${from} C${end / 2} ${from} ${end / 2} ${to} ${end} ${to}`);
    path.setAttribute("stroke-width", 1.5 + (4 * pair.bytes) / (shown[0].pair.bytes || 1));
    return path;
  };
  byId("wires").replaceChildren(...shown.map(wire));
  // Each sits on its wire, or below the label that is in its way.
  let free = 0;
  const labels = shown
    .slice(0, MOST_LABELS)
    .sort((one, other) => one.from + one.to - other.from - other.to)
    .map(({ pair, from, to }) => {
      const node = label(pair), top = Math.max(free, (from + to) / 2 - 22);
      node.style.top = `${top}px`;
      free = top + 48;
      return node;
    });
  byId("transfers").replaceChildren(...labels);
}

export function drawFleet(workers, transfers, namesModels) {
  const cards = workers.map((worker) => ({ ...worker, model: namesModels && worker.model }));
  for (const role of ["encode", "prefill", "decode"]) {
    const own = cards.filter((worker) => worker.role === role);
    reconcile(byId(role), own, (worker) => role + worker.address, card);
  }
  byId("map").classList.toggle("aggregated", !byId("prefill").children.length);
  drawTransfers(transfers, workers);
}
