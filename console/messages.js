// Browses a queue without consuming from it.
import { card, field, form, h, notice } from "./dom.js";
import { count, fullName } from "./format.js";
import { messageList } from "./message_list.js";

export function messages({ status, argument }) {
  const queues = status.destinations.filter((queue) => queue.kind !== "topic");
  const chosen = argument || queues.filter((queue) => queue.depth > 0).map(fullName)[0];
  const list = h("div");
  const queue = h("select", { name: "queue", onchange: browse }, queues.map((each) =>
    h("option", { value: fullName(each), selected: fullName(each) === chosen }, `${fullName(each)} (${count(each.depth)})`)));
  const selector = h("input", { name: "selector", class: "mono", placeholder: "region = 'EU' AND amount > 100" });

  function browse() {
    if (!queue.value) return list.replaceChildren(notice("There are no queues yet."));
    history.replaceState(null, "", `#messages/${encodeURIComponent(queue.value)}`);
    const { name, connection } = queues[queue.selectedIndex];
    const args = { destination: name, connection, local: !connection, selector: selector.value.trim() || undefined };
    list.replaceChildren(messageList("browse", args));
  }
  browse();
  const search = form({ class: "bar" }, browse,
    field("Queue", queue), field("Selector", selector), h("button", { class: "primary" }, "Browse"));
  return { element: h("div", { class: "page" }, card("Messages", null, search, list)) };
}
