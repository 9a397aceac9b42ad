// The latest plans, each with its cause.

import { byId, make, redraw, set } from "./dom.js";
import { ago } from "./format.js";
import { ribbon } from "./ribbon.js";

export function showChanges({ changes, now, serving, nextPlan }) {
  // By the gateway's clock, which the browser's need not agree with.
  const aged = changes.map((change) => ({ ...change, age: ago(now - change.at) }));
  const loading = nextPlan?.pipelines.map(({ terms = nextPlan }) => terms.epoch) ?? [];
  redraw(byId("changes"), list, aged, serving, loading);
}

function list(changes, serving, loading) {
  if (!changes.length) return make("li.empty", "None yet.");
  const badge = (tone, words) => set(make("span.badge", words), { "data-tone": tone });
  return changes.map(({ epoch, replica, at, age, reason, shards }) => {
    const when = new Date(at * 1000);
    const head = make(
      "header",
      make("b", `Epoch ${epoch}${replica ? `, replica ${replica}` : ""}`),
      serving.includes(epoch) && badge("good", "Serving"),
      loading.includes(epoch) && badge("busy", "Loading"),
      set(make("time", age), { datetime: when.toISOString(), title: when.toLocaleString() }),
    );
    return make("li", head, make("p", reason), ribbon(shards));
  });
}
