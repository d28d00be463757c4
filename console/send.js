// Sends a test message.
import { call, post } from "./api.js";
import { button, card, field, form, h, notice } from "./dom.js";

const REPLY_TIMEOUT_MS = 10000;

function path(destination) {
  const [, kind = "queue", name] = destination.trim().match(/^(?:\/?(queue|topic|temp-queue)\/)?(.*)$/);
  // Any other spelling would become the name of a new queue.
  if (/^(\/|java:|jms\/|(queue|topic):\/\/)/i.test(name)) {
    throw new Error("Write the destination as NAME, /queue/NAME or /topic/NAME.");
  }
  return `${kind}/${encodeURIComponent(name)}`;
}

function parameters(text) {
  const query = new URLSearchParams();
  for (const line of text.split("\n").filter((each) => each.trim())) {
    const [, name, value] = line.match(/^([^=]+)=(.*)$/) ?? [];
    if (!name) throw new Error(`“${line}” is not name=value.`);
    query.append(name.trim(), value.trim());
  }
  return query;
}

export function send({ status }) {
  const known = status.destinations.filter((each) => ["queue", "topic"].includes(each.kind) && !each.deadLetterQueue);
  const destination = h("input", { name: "destination", class: "mono", list: "known", required: true, placeholder: "/queue/orders" });
  const type = h("input", { name: "type", class: "mono", value: "application/json" });
  const headers = h("textarea", { name: "headers", class: "mono", rows: 3, placeholder: "region=EU\npriority=7" });
  const body = h("textarea", { name: "body", class: "mono", rows: 9, placeholder: '{"id": 1}', spellcheck: "false" });
  const shared = status.connections.filter((each) => each.adapter === "postgres" && each.direction === "outbound");
  const connection = h("select", { name: "connection" }, h("option", { value: "" }, "This host's store"),
    shared.map((each) => h("option", { value: each.connection }, each.connection)));
  const wait = h("input", { name: "wait", type: "checkbox" });
  const result = h("div", { id: "result" });

  async function share(query) {
    if (wait.checked) throw new Error("A reply can be awaited only from this host's store.");
    const message = { body: body.value, headers: { "content-type": type.value || null, ...Object.fromEntries(query) } };
    await call("send", { connection: connection.value, destination: destination.value.trim(), messages: [message] });
    return [notice(`Sent it to ${connection.value}.`, "good")];
  }

  async function submit() {
    const query = parameters(headers.value);
    if (connection.value) return share(query);
    if (wait.checked) query.set("reply-timeout", REPLY_TIMEOUT_MS);
    const response = await post(`${path(destination.value)}?${query}`, body.value, type.value || "text/plain");
    if (response.status === 200) return [notice("A reply came.", "good"), h("pre", {}, await response.text())];
    return [notice(`Sent ${(await response.json()).id ?? "it"}.`, "good")];
  }
  const go = button("Send", async () => {
    result.replaceChildren();
    if (!destination.reportValidity()) return;
    result.replaceChildren(...(await submit().catch((error) => [notice(error.message, "bad")])));
  }, "primary");
  go.type = "submit"; // so that Enter clicks it

  const element = h("div", { class: "page narrow" }, card("Send a message", null,
    form({ class: "stack" }, () => {},
      h("div", { class: "columns" }, field("Destination", destination), field("Content type", type)),
      shared.length > 0 && field("Connection", connection),
      h("datalist", { id: "known" }, known.map(({ name }) => h("option", { value: name }))),
      field("Headers and properties", headers, "One name=value on each line."),
      field("Body", body),
      h("div", { class: "tools" }, go, h("label", { class: "check" }, wait, "Wait for a reply")),
      result)));
  return { element };
}
