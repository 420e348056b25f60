// Builds elements and formats figures. A string always becomes text, and never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child != null));
  return node;
}

// Keeps the nodes whose item is unchanged, so that a refresh loses no selection or open row.
export function reconcile(parent, items, idOf, draw) {
  const old = new Map([...parent.children].map((node) => [node.dataset.id, node]));
  const nodes = items.map((item) => {
    const id = idOf(item), drawn = JSON.stringify(item), before = old.get(id);
    if (before?.drawn === drawn) return before;
    const node = Object.assign(draw(item), { drawn, open: before?.open });
    node.dataset.id = id;
    return node;
  });
  const kept = new Set(nodes);
  for (const node of old.values()) if (!kept.has(node)) node.remove();
  nodes.forEach((node, place) => {
    if (parent.children[place] !== node) parent.insertBefore(node, parent.children[place] ?? null);
  });
}

export const count = (number) => number.toLocaleString("en");

export function duration(ms) {
  if (ms == null) return "–";
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(2)} s`;
}

export function bytes(size) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(size || 1) / 3)));
  const value = size / 1000 ** power;
  return `${value.toFixed(power && value < 100 ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
