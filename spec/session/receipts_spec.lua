local Host = require("spec.support.host")
local curl = require("spec.support.curl")
local disk = require("spec.torture.disk")
local nng = require("spec.support.nng")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")

-- Handlers that are in progress keep commits coming while the host gets over a failed one.
local LISTENERS = {
  writing = [[return {
    activationConfig = { destinationLookup = "writing", maxSession = 8 },
    migrations = { t = "CREATE TABLE t (x)" },
    onMessage = function(message, ctx)
      ctx:sleep(10)
      ctx.db:exec("INSERT INTO t VALUES (?)", message.body)
    end,
  }]],
  slow = [[return {
    activationConfig = { destinationLookup = "slow", maxSession = 8 },
    onMessage = function(message, ctx) ctx:sleep(tonumber(message.body)) end,
  }]],
}

local function framed(reply)
  return reply.command == "RECEIPT", reply.headers.code, reply.body
end

local function post(port, path, body)
  local connection = curl.connect(port, curl.post_text(path, body))
  return function()
    local response = curl.receive(connection)
    connection:close()
    return response.status < 300, response.json.code, response.json.error
  end
end

-- Each starts a send, and returns what waits for its outcome: whether it is confirmed, or else the
-- code and the text of its refusal.
local WAYS = {
  stomp = function(host, body)
    local client = stomp.connect(host)
    client:write("SEND", { destination = "kept", receipt = "r" }, body)
    return function()
      local reply = client:read()
      client:close()
      return framed(reply)
    end
  end,
  nng = function(host, body)
    local connection = nng.connect(host)
    connection:write(stomp.frame("SEND", { destination = "kept" }, body))
    return function()
      local reply = connection:read()
      connection.socket:close()
      return framed(reply)
    end
  end,
  http = function(host, body) return post(host.http_port, "/queue/kept", body) end,
  webhook = function(host, body) return post(host.webhook_port, "/kept", body) end,
}

describe("a disk that is full for a few milliseconds #concurrent", function()
  it("leaves every confirmed message stored, and every refusal with its cause, on each way in", function()
    math.randomseed(9)
    local port = system.free_port()
    local host = Host.start({
      wrapper = disk.wrapper(),
      listeners = LISTENERS,
      config = { webhookUrl = "http://127.0.0.1:" .. port, webhooks = { ["/kept"] = "kept" } },
    })
    host.webhook_port = port
    local backlog = {}
    for index = 1, 4000 do
      backlog[index] = index % 8 == 0 and { "slow", tostring(math.random(100, 300)) } or { "writing", "x" }
    end
    host:send_all(backlog)

    local confirmed, refusals, count = {}, {}, 0
    local function send_on_each_way(sends)
      for way, start in pairs(WAYS) do
        count = count + 1
        local body = way .. count
        sends[#sends + 1] = { way = way, body = body, await = start(host, body) }
      end
    end
    local function settle(sends)
      for _, send in ipairs(sends) do
        local stored, code, text = send.await()
        confirmed[send.body] = stored
        if not stored then
          refusals[send.way] = true
          assert.same({ send.way, "no_space" }, { send.way, code })
          assert.matches("disk", text)
        end
      end
    end

    local rounds = 0
    while rounds < 4 or not (refusals.stomp and refusals.nng and refusals.http and refusals.webhook) do
      rounds = rounds + 1
      assert(rounds <= 100, "the full disk refused nothing")
      local sends = {}
      disk.set(host, "full", true)
      for step = 1, 25 do
        send_on_each_way(sends)
        system.sleep(0.01)
        if step == rounds % 3 + 1 then disk.set(host, "full", false) end
      end
      settle(sends)
    end
    -- The pause after a failed commit can outlast a round, so all of those may have been refused.
    local deadline, last = system.now() + 30, {}
    while not (last[1] and confirmed[last[1].body]) do
      assert(system.now() < deadline, "the host has not recovered")
      last = {}
      send_on_each_way(last)
      settle(last)
      system.sleep(0.01)
    end

    host:kill()
    host:restart()
    local stored = {}
    for _, body in ipairs(select(2, curl.browse(host, "kept"))) do
      assert.is_nil(stored[body], body)
      stored[body] = true
    end
    for body, was_confirmed in pairs(confirmed) do
      assert.equal(was_confirmed, stored[body] == true, body)
    end
  end)
end)
