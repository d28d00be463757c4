-- Makes HTTP requests with the curl program, and over plain sockets where curl is too well-behaved.
local json = require("dkjson")
local socket = require("socket")
local system = require("spec.support.system")

local curl = {}

local function read_head(text)
  local response = { status = tonumber(text:match("^HTTP/1%.1 (%d+)")), headers = {} }
  for name, value in text:gmatch("\n([^:\r\n]+): ([^\r\n]*)") do
    response.headers[name:lower()] = value
  end
  return response
end

local function with_body(response, body)
  response.body = body
  if response.headers["content-type"] == "application/json" then response.json = json.decode(body) end
  return response
end

--- Options: `body` (a table goes as JSON), `headers` (a list of lines), `token`, and more `args`.
--- Returns `{ status, headers, body, json, continued }`.
function curl.request(url, options)
  options = options or {}
  local argv = { "curl", "-qg", "--silent", "--show-error", "--noproxy", "*", "--dump-header", "/dev/stderr" }
  local function add(...)
    for _, argument in ipairs({ ... }) do
      argv[#argv + 1] = argument
    end
  end
  local body = type(options.body) == "table" and json.encode(options.body) or options.body
  if body then add("--data-binary", "@-") end
  if options.token then add("--header", "Authorization: Bearer " .. options.token) end
  for _, header in ipairs(options.headers or {}) do
    add("--header", header)
  end
  add(url, unpack(options.args or {}))
  local result = system.run(argv, { stdin = body })
  assert(result.status == 0, result.stderr)
  local head, continues = result.stderr:gsub("^HTTP/1.1 100 Continue\r\n\r\n", "")
  local response = read_head(head)
  response.continued = continues > 0
  return with_body(response, result.stdout)
end

--- Calls a route of the management API, which must succeed, and returns its JSON.
function curl.api(host, route, arguments)
  local body = setmetatable(arguments or {}, { __jsontype = "object" })
  local response = curl.request(host.http_url .. "/api/" .. route, { body = body, token = host.token })
  assert(response.status == 200, response.body)
  return response.json
end

--- The messages in a queue, and their bodies.
function curl.browse(host, destination)
  local messages, bodies = curl.api(host, "browse", { destination = destination, limit = 10000 }).messages, {}
  for index, message in ipairs(messages) do
    bodies[index] = message.body
  end
  return messages, bodies
end

--- A connection that has sent `text`, and closes with the test.
function curl.connect(port, text)
  local connection = assert(socket.connect("127.0.0.1", port))
  system.defer(function() connection:close() end)
  connection:settimeout(30)
  connection:setoption("tcp-nodelay", true)
  if text then assert(connection:send(text)) end
  return connection
end

--- Reads one response from such a connection.
function curl.receive(connection)
  local lines = {}
  repeat
    lines[#lines + 1] = assert(connection:receive("*l"))
  until lines[#lines] == ""
  local response = read_head(table.concat(lines, "\n"))
  local length = tonumber(response.headers["content-length"] or 0)
  return with_body(response, length > 0 and assert(connection:receive(length)) or "")
end

--- The text of a POST. `length` may announce more than `body` holds.
function curl.post_text(path, body, length)
  return ("POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"):format(path, length or #body) .. body
end

return curl
