// The first page: charts, listeners, destinations and connections.
import { call } from "./api.js";
import { chart, linear, logarithmic } from "./chart.js";
import { button, card, h, link, notice, pill, table, toast, update } from "./dom.js";
import { ago, compact, count, duration, fullName, moment, plural } from "./format.js";
import { samples } from "./history.js";

const DESTINATIONS_SHOWN = 100;
const TONES = {
  running: "good", connected: "good", paused: "warn", draining: "warn", connecting: "warn", idle: "",
  held: "warn", failed: "bad", disconnected: "bad",
};

const state = (subject) => pill(subject.state, TONES[subject.state]);
const figure = (number, tone = "") => h("span", { class: number ? tone : "faint" }, count(number));
const problem = (label, text, tone) =>
  h("div", { class: `problem ${tone}` }, h("span", {}, label), h("code", {}, text));

const HOLDS = {
  threads: "threads left behind", dataSource: "data source down", circuitBreaker: "circuit breaker open",
  backOff: "backing off", fullDestination: "destination full", rateLimit: "rate limited",
  maxSessionPerKey: "at maxSessionPerKey",
};

function hold({ reason, keys, untilTime, cause }, nowMs) {
  const left = untilTime > nowMs && `${duration(untilTime - nowMs)} left`;
  const title = cause ?? (untilTime ? `until ${moment(untilTime)}` : "");
  const text = [HOLDS[reason], keys && plural(keys, "key"), left].filter(Boolean).join(", ");
  return reason in HOLDS && h("div", { class: "faint", title }, text);
}

function listenerTable(status, refresh) {
  const rates = samples.at(-1)?.listenerRates;
  const mean = ({ handlerTime: times }) => {
    const calls = times?.counts.reduce((total, each) => total + each);
    return calls ? (1000 * times.sumSeconds) / calls : null;
  };
  const toggle = (listener) => {
    const [label, route] = listener.state === "paused" ? ["Resume", "resume"] : ["Pause", "pause"];
    return button(label, () => call(route, { listener: listener.name }).then(refresh));
  };
  return table([
    ["Listener", (listener) => h("b", { title: listener.path }, listener.name)],
    ["State", (listener) => [state(listener), ...listener.holds.map((each) => hold(each, status.time))]],
    ["Destination", (listener) => h("code", {}, listener.destination ?? "–")],
    ["Busy", (listener) => (listener.maxSession ? `${listener.busy} / ${listener.maxSession}` : "–"), "number"],
    ["Per second", (listener) => figure(rates?.get(listener.name)), "number"],
    ["Mean time", (listener) => duration(mean(listener)), "number"],
    ["Handled", (listener) => figure(listener.acknowledged), "number"],
    ["Failed", (listener) => figure(listener.failed, "warn"), "number"],
    ["Dead", (listener) => figure(listener.deadLettered, "bad"), "number"],
    ["", (listener) => listener.state !== "failed" && toggle(listener), "actions"],
  ], status.listeners, (listener) => (listener.loadError || listener.lastError) && [
    listener.loadError && problem("Failed to load", listener.loadError, "bad"),
    listener.lastError && problem(`Last error, ${ago(listener.lastErrorTime, status.time)}`, listener.lastError, "warn"),
  ]);
}

function destinationTable(destinations) {
  const name = (queue) => {
    const text = h("code", {}, fullName(queue));
    return [
      queue.kind === "topic" ? text : link("messages", fullName(queue), text),
      queue.estimated && pill("depth estimated"),
      queue.orphan && pill("orphan", "warn"),
      queue.damaged > 0 && pill(`${count(queue.damaged)} damaged`, "bad"),
      queue.depth >= queue.maxDepth && pill("full", "bad"),
    ];
  };
  const consumers = ({ consumers: names, kind }) => {
    if (names.length === 0) return h("span", { class: "faint" }, kind === "topic" ? "its subscriptions" : "none");
    return names.length > 3 ? plural(names.length, "consumer") : names.join(", ");
  };
  return table([
    ["Destination", name],
    ["Consumers", consumers],
    ["Depth", (queue) => figure(queue.depth, queue.deadLetterQueue ? "bad" : "strong"), "number"],
    ["Oldest", (queue) => (queue.depth ? duration(queue.oldestAgeMs) : figure()), "number"],
    ["In flight", (queue) => figure(queue.inFlight), "number"],
    ["Delayed", (queue) => figure(queue.delayed), "number"],
    ["Retrying", (queue) => figure(queue.retrying, "warn"), "number"],
    ["Unmatched", (queue) => figure(queue.unmatched, "warn"), "number"],
    ["Received", (queue) => figure(queue.enqueued), "number"],
  ], destinations);
}

function connectionTable(links) {
  return table([
    ["Connection", (each) => h("b", {}, each.connection)],
    ["State", state],
    ["Adapter", (each) => each.adapter],
    ["Direction", (each) => (each.direction === "inbound" ? `to ${each.listener}` : `${each.direction} ${each.listener ?? ""}`)],
    ["In flight", (each) => figure(each.inFlight), "number"],
    ["Received", (each) => figure(each.received), "number"],
    ["Forwarded", (each) => figure(each.forwarded), "number"],
    ["Failures", (each) => figure(each.failures, "warn"), "number"],
    ["Lost", (each) => figure(each.lost, "bad"), "number"],
  ], links, (each) => (each.lastError || each.lastLoss) && [
    each.lastLoss && problem("Last loss", each.lastLoss, "bad"),
    each.lastError && problem("Last error", each.lastError, "warn"),
  ]);
}

async function reload() {
  const { ok, listeners, errors } = await call("reload");
  const changed = listeners.filter(({ result }) => result !== "unchanged");
  const lines = [...errors, ...changed.map(({ name, result }) => `${name}: ${result}`)];
  toast(lines.join("\n") || "Reloaded, and nothing had changed.", ok ? "good" : "bad");
}

export function overview({ refresh }) {
  const charts = [
    chart("Messages a second", [
      { key: "handled", label: "Handled", colour: "first", filled: true },
      { key: "received", label: "Received", colour: "second" },
      { key: "failed", label: "Failed", colour: "alarm" },
    ], compact, linear),
    chart("Latency", [
      { key: "handlerMean", label: "Handler", colour: "first", filled: true },
      { key: "handlerP99", label: "Handler p99", colour: "third" },
      { key: "commitMean", label: "Commit", colour: "second" },
    ], duration, logarithmic),
    chart("Depth", [
      { key: "backlog", label: "Backlog", colour: "first", filled: true },
      { key: "dead", label: "Dead letters", colour: "alarm" },
    ], compact, linear),
  ];
  const [listeners, destinations, connections] = [h("div"), h("div"), h("div")];
  const filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter destinations", oninput: refresh });
  const element = h("div", { class: "page" },
    h("div", { class: "charts" }, charts.map((each) => each.element)),
    card("Listeners", button("Reload scripts", () => reload().then(refresh)), listeners),
    card("Destinations", filter, destinations),
    connections);

  function show(status) {
    for (const each of charts) each.draw();
    update(listeners, status.listeners.length
      ? listenerTable(status, refresh)
      : notice("No listeners yet. Make one with “moonbean new NAME”, then reload."));
    const wanted = filter.value.toLowerCase();
    const matching = status.destinations.filter((queue) => fullName(queue).toLowerCase().includes(wanted));
    const hidden = matching.length - DESTINATIONS_SHOWN;
    if (hidden > 0) matching.sort((a, b) => b.depth - a.depth);
    update(destinations,
      matching.length ? destinationTable(matching.slice(0, DESTINATIONS_SHOWN)) : notice("No destinations."),
      hidden > 0 && notice(`These are the deepest. Use the filter to find the other ${count(hidden)}.`));
    update(connections, status.connections.length > 0 && card("Connections", null, connectionTable(status.connections)));
  }
  return { element, show };
}
