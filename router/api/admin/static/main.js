// Polls the router, and hands what it says to each part of the page.

import { get, hasKey, setKey } from "./api.js";
import { offerModels, prompts } from "./chat.js";
import { byId } from "./dom.js";
import { drawRequests } from "./waterfall.js";
import { drawFleet } from "./workers.js";

const PAUSE_MS = 1000;
let latest = 0, timer;

function showHealth(text, state) {
  Object.assign(byId("health"), { textContent: text, className: `badge ${state}` });
}

function draw(workers, activity, models) {
  const serves = (model) =>
    workers.some((w) => w.model === model && w.role === "decode" && w.state === "ready");
  if (models.every(serves)) showHealth("serving", "ready");
  else if (models.some(serves)) showHealth("degraded", "draining");
  else showHealth("no decode worker", "dead");
  byId("models").textContent = models.join(", ");
  offerModels(models);
  drawFleet(workers, activity.transfers, models.length > 1);
  drawRequests(activity.requests, prompts);
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++latest, wanted = encodeURIComponent(byId("find").value.trim());
  const answers = Promise.all(["v1/workers", `v1/activity?id=${wanted}`, "v1/models"].map(get));
  const [{ value, reason }] = await Promise.allSettled([answers]);
  if (turn !== latest) return;
  const isLocked = [401, 403].includes(reason?.status);
  byId("login").hidden = !isLocked;
  byId("main").hidden = isLocked;
  byId("main").classList.toggle("stale", !value);
  if (isLocked) {
    showHealth("locked", "");
    const refusal = reason.status === 401 ? "That key is wrong." : "This page is not for tenants.";
    byId("login-problem").textContent = hasKey() ? refusal : "";
    return;
  }
  if (!document.hidden) timer = setTimeout(refresh, PAUSE_MS);
  if (value) draw(value[0], value[1], value[2].data.map((model) => model.id));
  else showHealth("the router does not answer", "dead");
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  refresh();
});
for (const id of ["find", "scale"]) byId(id).addEventListener("input", refresh);
document.addEventListener("visibilitychange", refresh);
refresh();
