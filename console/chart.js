// A line chart of the recent samples. Pointing at it shows the values at that moment.
import { h, svg, update } from "./dom.js";
import { samples, WINDOW_MS } from "./history.js";

const WIDTH = 600, HEIGHT = 200;
const SHORTEST_MS = 30e3;

// A scale makes room for the largest value. It gives the labels of the three grid lines, and how far
// up a value is, from 0 to 1.
export function linear(largest) {
  const power = 10 ** Math.floor(Math.log10(Math.max(largest, 2)));
  const top = power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= Math.max(largest, 2));
  return { labels: [top, top / 2, 0], height: (value) => value / top };
}

export function logarithmic(largest) {
  const top = 10 ** Math.ceil(Math.log10(Math.max(largest, 10)));
  return { labels: [top, top / 1e2, top / 1e4], height: (value) => Math.max(0, 1 + Math.log10(value / top) / 4) };
}

// Splits the samples where a series has no value.
function stretches(key) {
  const runs = [[]];
  for (const sample of samples) {
    if (sample[key] == null) runs.push([]);
    else runs.at(-1).push(sample);
  }
  return runs.filter((run) => run.length);
}

function plot({ key, colour, filled }, x, y) {
  const line = (run) => run.map((sample) => `${x(sample).toFixed(1)},${y(sample[key]).toFixed(1)}`).join("L");
  const runs = stretches(key);
  const area = (run) => `M${x(run[0])},${HEIGHT}L${line(run)}V${HEIGHT}Z`;
  return svg("g", { class: colour },
    svg("path", { class: "area", d: filled ? runs.map(area).join("") : "" }),
    svg("path", { class: "line", d: runs.map((run) => `M${line(run)}h0`).join("") }));
}

// Each series is { key, label, colour, filled }.
export function chart(title, series, format, scale) {
  const legend = h("div", { class: "legend" }), axis = h("div", { class: "axis" }), times = h("div", { class: "times" });
  const picture = svg("svg", {
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": title,
  });
  let pointer = null;

  function draw() {
    const end = samples.at(-1)?.time ?? 0;
    const span = Math.min(WINDOW_MS, Math.max(SHORTEST_MS, end - (samples[0]?.time ?? 0)));
    const values = samples.flatMap((sample) => series.map(({ key }) => sample[key] ?? 0));
    const { labels, height } = scale(Math.max(0, ...values));
    const x = (sample) => WIDTH * (1 - (end - sample.time) / span);
    const y = (value) => HEIGHT * (1 - height(value));
    const pointed = pointer == null ? null : samples.find((sample) => x(sample) >= pointer);
    const shown = pointed ?? samples.at(-1);
    update(picture,
      svg("path", { class: "grid", d: `M0,0H${WIDTH}M0,${HEIGHT / 2}H${WIDTH}M0,${HEIGHT}H${WIDTH}` }),
      series.toReversed().map((each) => plot(each, x, y)),
      pointed && svg("path", { class: "cursor", d: `M${x(pointed)},0V${HEIGHT}` }));
    update(axis, labels.map((value) => h("span", {}, format(value))));
    update(times, h("span", {}, `${Math.round(span / 1000)} s ago`), h("span", {}, "now"));
    update(legend, series.map(({ key, label, colour }) => h("div", { class: colour },
      h("span", {}, label), h("b", {}, shown?.[key] == null ? "–" : format(shown[key])))));
  }

  picture.onpointermove = picture.onpointerleave = (event) => {
    const { left, width } = picture.getBoundingClientRect();
    pointer = event.type === "pointermove" ? (WIDTH * (event.clientX - left)) / width : null;
    draw();
  };
  const element = h("section", { class: "card chart" },
    h("h2", {}, title), legend, h("div", { class: "plot" }, axis, picture, times));
  return { element, draw };
}
