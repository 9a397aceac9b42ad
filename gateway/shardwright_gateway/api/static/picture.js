// The pipeline: its shards and links, the plan that is loading, and the nodes that are left out.

import { bar, byId, make, redraw, set } from "./dom.js";
import { bytes, counted, number, percent, sentence } from "./format.js";
import { hue, ribbon, span } from "./ribbon.js";
import { layOut } from "./route.js";

const TONES = { Healthy: "good", Degraded: "warn", Recovering: "busy", Failed: "bad" };
const GRADES = { good: "good", warn: "lossy", bad: "very lossy", none: "not measured" };
const NAMES_SHOWN = 12;

const layOutAll = () => document.querySelectorAll(".route").forEach(layOut);
// In the next frame, because a new layout changes the height of what is observed.
new ResizeObserver(() => requestAnimationFrame(layOutAll)).observe(byId("plan"));

export function showPipeline({ plan, nextPlan, excluded, quantization, asleep }) {
  redraw(byId("summary"), String, plan ? summary(plan) : "");
  redraw(byId("legend"), legend, plan && quantization);
  redraw(byId("plan"), picture, plan, quantization, asleep);
  redraw(byId("next-plan"), coming, nextPlan, quantization);
  redraw(byId("left-out"), leftOut, excluded.length ? excluded : ((nextPlan ?? plan)?.excluded ?? []));
  layOutAll();
}

function summary(plan) {
  const { epoch, pipelines } = plan;
  const shards = pipelines.flatMap((pipeline) => pipeline.shards);
  const replicas = pipelines.length > 1 ? ` in ${pipelines.length} replicas` : "";
  const split = `${counted(shards.at(-1).layerEnd, "layer")} on ${counted(shards.length, "shard")}${replicas}`;
  return `Epoch ${epoch} · ${split}${pipelines.length > 1 ? "" : ` · ${capacity(plan)}`}`;
}

// A plan leaves out the precision of a KV cache that is Full.
function capacity({ maxSeqLen, cacheTokens, cachePrecision = "Full" }) {
  return `context of ${number(maxSeqLen)} tokens · KV cache of ${number(cacheTokens)} tokens at ${cachePrecision}`;
}

function gaveWay({ concessions = [] }) {
  const row = ({ message, remedy }) => make("li", `${message}; `, make("span.why", sentence(remedy)));
  const title = make("h4", "Because memory is short");
  return concessions.length > 0 && make("div.gave-way", title, make("ul", concessions.map(row)));
}

function legend(limits) {
  const entry = (tone, words) => set(make("li", make("i.wire"), words), { "data-tone": tone });
  return limits && [
    entry("good", `delivers ${percent(limits.int8Below)} or more`),
    entry("warn", `${percent(limits.int4Below)} or more`),
    entry("bad", "less"),
  ];
}

function picture(plan, limits, asleep) {
  if (!plan) return make("p.empty", asleep ? "It has no workers until the next request." : "There is no plan yet.");
  return plan.pipelines.map(({ shards, replica = 0, terms = plan, drainingSince }) => {
    const own = plan.pipelines.length > 1 ? ` · ${capacity(terms)}` : "";
    const about = `epoch ${terms.epoch}${drainingSince ? ", letting its answers end" : ""}${own}`;
    const isNamed = plan.pipelines.length > 1 || replica > 0 || drainingSince > 0;
    const title = isNamed && make("h3", `Replica ${replica} `, make("span", about));
    const onward = (shard, index) => link(shard, shards[index + 1], limits);
    const way = shards.map((shard, index) => [card(shard), onward(shard, index)]);
    const route = make("div.route", gateway("prompt"), entrance(), way, gateway("answer"));
    return [title, ribbon(shards), route, gaveWay(terms)];
  });
}

function coming(plan, limits) {
  if (!plan) return null;
  const about = [plan.reason, plan.pipelines.length === 1 && capacity(plan)].filter(Boolean).join(" · ");
  return [make("h3", `Loading epoch ${plan.epoch} `, make("span", about)), picture(plan, limits)];
}

const gateway = (role) => make("div.gateway", make("b", "gateway"), make("span", role));

function card(shard) {
  const { node, name, state, progress, memoryBytes, budgetBytes } = shard;
  const device = shard.device ?? (shard.resource === "memory" ? "CPU" : shard.resource);
  const place = name === node ? device : `${name} · ${device}`;
  const element = make(
    "article.shard",
    make("header", make("h4", node), state && set(make("span.badge", state), { "data-tone": TONES[state] ?? "none" })),
    set(make("p.device", place), { title: place }),
    make(
      "p.layers",
      make("span", "Layers ", make("b", span(shard)), "rank" in shard && `, rank ${shard.rank}`),
      set(make("span.precision", shard.weights), { title: "The precision of its weights", "data-of": shard.weights }),
    ),
    gauge("memory", "Memory", memoryBytes, budgetBytes),
    shard.hostMemoryBytes && hostRam(shard),
    progress && gauge("progress", "Loaded", progress.loadedBytes, progress.totalBytes),
  );
  return set(element, { "data-state": state ?? "", "--hue": hue(node) });
}

function hostRam({ hostMemoryBytes, expertsInRam, layerStart }) {
  const row = (label, value) => make("p", make("span", label), make("span", value));
  const inRam = { layerStart, layerEnd: layerStart + expertsInRam };
  const experts = expertsInRam > 0 && row("Experts in RAM", `layers ${span(inRam)}`);
  return make("div.gauge.host", row("Host RAM", bytes(hostMemoryBytes)), experts);
}

function gauge(kind, label, part, whole) {
  const words = make("p", make("span", label), make("span", `${bytes(part)} of ${bytes(whole)}`));
  return make("div.gauge", words, bar(kind, label, part, whole));
}

// The plan has no ratio for the link into the first shard.
const entrance = () =>
  set(make("div.link", make("b"), make("i.wire"), make("span", "tokens")), { "data-tone": "none" });

function link(shard, next, { int8Below, int4Below }) {
  const ratio = shard.deliveryRatio ?? null;
  const tone = ratio === null ? "none" : ratio >= int8Below ? "good" : ratio >= int4Below ? "warn" : "bad";
  const carried = next?.rank ? `${shard.sums ?? shard.link} sums` : shard.link;
  const [figure, load] = [ratio === null ? "–" : percent(ratio), next ? carried : "tokens"];
  const delivery = ratio === null ? GRADES.none : `${GRADES[tone]}, delivers ${figure}`;
  const words = `Link from ${shard.node} to ${next?.node ?? "the gateway"}: ${delivery}; sends ${load}`;
  const element = make("div.link", make("b", figure), make("i.wire"), make("span", load));
  return set(element, { "data-tone": tone, role: "img", "aria-label": words, title: words });
}

// By reason, since a large cluster leaves out hundreds of nodes for a few.
function leftOut(excluded) {
  const groups = new Map(excluded.map(({ reason }) => [reason, []]));
  for (const { node, reason } of excluded) groups.get(reason).push(node);
  const chips = (nodes) => nodes.map((node) => make("span.node", node));
  const row = ([reason, nodes]) => {
    const rest = nodes.slice(NAMES_SHOWN);
    const more = rest.length > 0 && make("details", make("summary", `${rest.length} more`), chips(rest));
    return make("li", chips(nodes.slice(0, NAMES_SHOWN)), make("span.why", reason), more);
  };
  const fewestFirst = [...groups].sort((a, b) => a[1].length - b[1].length);
  return groups.size > 0 && [make("h3", "Left out"), make("ul", fewestFirst.map(row))];
}
