// Calls the host. URLs are relative, so the console also works below a proxy's path.

// The token lasts as long as the tab.
export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (text) => (text ? sessionStorage.setItem("token", text) : sessionStorage.removeItem("token")),
};

export async function post(path, body, contentType) {
  const headers = { "Content-Type": contentType };
  // A header holds bytes, and the host expects UTF-8.
  if (token.get()) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(token.get()))}`;
  const response = await fetch(path, { method: "POST", headers, body });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({ error: `HTTP status ${response.status}` }));
  throw Object.assign(new Error(error), { status: response.status });
}

// A 64-bit integer keeps its digits, as text.
function exact(_, value, context) {
  return Number.isInteger(value) && !Number.isSafeInteger(value) ? (context?.source ?? value) : value;
}

export async function call(route, args = {}) {
  const response = await post(`api/${route}`, JSON.stringify(args), "application/json");
  return JSON.parse(await response.text(), exact);
}
