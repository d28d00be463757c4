// A list of messages that open to show their headers, properties, body and traceback.
import { call } from "./api.js";
import { button, h, notice, pill } from "./dom.js";
import { moment, size } from "./format.js";

const PAGE = { limit: 50, bodyLimit: 16384 };
const TONES = { waiting: "", delayed: "", retrying: "warn", "in flight": "good" };

function facts(title, pairs) {
  const known = pairs.filter(([, value]) => value != null);
  return known.length > 0 && h("div", {}, h("h3", {}, title),
    h("dl", {}, known.map(([name, value]) => [h("dt", {}, name), h("dd", {}, String(value))])));
}

function body(message) {
  const binary = message.body == null;
  const cut = message.bodyBytes > PAGE.bodyLimit ? `, of which the first ${size(PAGE.bodyLimit)}` : "";
  return [
    h("h3", {}, `Body (${size(message.bodyBytes)}${cut}${binary ? ", in base64" : ""})`),
    h("pre", { class: "body" }, binary ? message.bodyBase64 : message.body),
  ];
}

function detail(message, actions) {
  const { deadLetterTrace: trace, ...properties } = message.properties;
  if (typeof properties.deadLetterTime === "number") properties.deadLetterTime = moment(properties.deadLetterTime);
  return h("div", { class: "detail" },
    h("div", { class: "columns" },
      facts("Headers", [
        ["id", message.id], ["letterId", message.letterId],
        ["destination", message.destination], ["contentType", message.contentType],
        ["priority", message.priority], ["deliveryMode", message.deliveryMode],
        ["deliveryCount", message.deliveryCount], ["correlationId", message.correlationId],
        ["replyTo", message.replyTo], ["type", message.type], ["groupId", message.groupId],
        ["deliveryTime", message.deliveryTime > message.timestamp ? moment(message.deliveryTime) : null],
        ["expiration", message.expiration ? moment(message.expiration) : null],
      ]),
      facts("Properties", Object.entries(properties).sort(([a], [b]) => a.localeCompare(b)))),
    body(message),
    trace ? [h("h3", {}, "Traceback"), h("pre", { class: "trace" }, trace)] : null,
    actions && h("div", { class: "tools" }, actions(message)));
}

function row(message, actions) {
  return h("details", { class: "message" },
    h("summary", {},
      h("time", {}, moment(message.timestamp)),
      h("code", {}, message.body?.slice(0, 300) ?? "(binary)"),
      !actions && pill(message.state, TONES[message.state]),
      h("span", { class: "size" }, size(message.bodyBytes))),
    detail(message, actions));
}

// Shows what a route returns, a page at a time. `actions` makes the buttons for one message.
export function messageList(route, args, actions) {
  const rows = h("div"), foot = h("div", {}, notice("Loading…"));
  async function load(cursor) {
    try {
      const page = await call(route, { ...args, ...PAGE, cursor });
      rows.append(...page.messages.map((message) => row(message, actions)));
      if (page.cursor) foot.replaceChildren(h("div", { class: "more" }, button("Show more", () => load(page.cursor))));
      else foot.replaceChildren(rows.hasChildNodes() ? "" : notice("No messages."));
    } catch (error) {
      foot.replaceChildren(notice(error.message, "bad"));
    }
  }
  load();
  return h("div", {}, rows, foot);
}
