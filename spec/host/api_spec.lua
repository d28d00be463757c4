local Host = require("spec.support.host")
local curl = require("spec.support.curl")
local json = require("dkjson")
local mime = require("mime")
local system = require("spec.support.system")

local api = curl.api

-- Fails with its message's `why` until the file "mended" exists.
local function fragile(settings)
  return ([[return {
    activationConfig = { maxDeliveries = 1, %s },
    onMessage = function(message)
      local mended = io.open("mended")
      if mended then return mended:close() end
      error(message.properties.why, 0)
    end,
  }]]):format(settings)
end

local function numbered(destination, count, headers)
  local messages = {}
  for index = 1, count do
    messages[index] = { destination, tostring(index), headers or { n = index } }
  end
  return messages
end

local function assert_refused(host, status, text, path, body)
  local response = curl.request(host.http_url .. "/api/" .. path, { body = body or "" })
  assert.equal(status, response.status, path)
  assert.matches(text, response.json.error, 1, true)
end

describe("the management API #concurrent", function()
  local host

  setup(function()
    host = Host.start({ listeners = { news = fragile('destinationLookup = "/topic/news"') } })
  end)

  it("tells clients where the other ways in are", function()
    local info = api(host, "info")
    assert.same({ nng = host.nng_url, stomp = host.stomp_url, http = host.http_url }, info.urls)
    assert.equal(16 * 1024 * 1024, info.limits.body)
  end)

  it("writes empty lists as lists", function()
    host:send("lonely", "x")
    local body = curl.request(host.http_url .. "/api/status").body
    for _, name in ipairs({ "consumers", "connections", "errors" }) do
      assert.matches(('"%s":[]'):format(name), body, 1, true)
    end
  end)

  it("browses in pages, by selector and by id, and takes nothing", function()
    host:send_all(numbered("paged", 250))
    local bodies, pages, cursor = {}, 0, nil
    repeat
      local page = api(host, "browse", { destination = "paged", cursor = cursor })
      for _, message in ipairs(page.messages) do
        bodies[#bodies + 1] = tonumber(message.body)
        assert.equal(#bodies, bodies[#bodies])
      end
      pages, cursor = pages + 1, page.cursor
    until not cursor
    assert.same({ 250, 3, 250 }, { #bodies, pages, host:depth("paged") })
    local last = curl.request(host.http_url .. "/api/browse?destination=paged&selector=n+>+248").json.messages
    assert.same({ "249", "250" }, { last[1].body, last[2].body, last[3] })
    local query = ("/api/browse?destination=paged&id=%s&id=%s"):format(last[2].id, last[1].id)
    assert.same(last, curl.request(host.http_url .. query).json.messages)
  end)

  it("ends a page early when its messages are large", function()
    for _ = 1, 3 do
      host:send("bulky", ("x"):rep(3e6))
    end
    local body = curl.request(host.http_url .. "/api/browse?destination=bulky", { args = { "--head" } })
    assert.is_true(tonumber(body.headers["content-length"]) < 7e6)
  end)

  it("gives a binary body in base64, and cuts text between characters", function()
    host:send_all({ { "mixed", "\0\255\254" }, { "mixed", "a€€" }, { "mixed", "nul\0" } })
    local whole = curl.browse(host, "mixed")
    assert.same({ nil, "\0\255\254" }, { whole[1].body, (mime.unb64(whole[1].bodyBase64)) })
    assert.equal("nul\0", whole[3].body)
    local cut = api(host, "browse", { destination = "mixed", bodyLimit = 6 }).messages[2]
    assert.same({ "a€", 7 }, { cut.body, cut.bodyBytes })
  end)

  it("purges by selector, by id and up to a limit, or only counts", function()
    host:send_all(numbered("stale", 10))
    local function purge(arguments)
      arguments.destination = "stale"
      return api(host, "purge", arguments)
    end
    assert.same({ count = 3, dryRun = true, missing = {} }, purge({ selector = "n > 7", dryRun = true }))
    assert.equal(2, purge({ limit = 2, dryRun = true }).count)
    assert.equal(3, purge({ selector = "n > 7" }).count)
    assert.equal(2, purge({ limit = 2 }).count)
    assert.same({ count = 1, dryRun = false, missing = { "ID:none" } },
      purge({ ids = { curl.browse(host, "stale")[2].id, "ID:none" } }))
    assert.same({ "3", "5", "6", "7" }, select(2, curl.browse(host, "stale")))
    assert.equal(4, purge({}).count)
  end)

  it("refuses unclear arguments, which could otherwise select everything", function()
    host:send("precious", "x")
    for body, text in pairs({
      ['{"selecter":"a = 1"}'] = "selecter: unknown argument; /api/purge takes destination, selector",
      ['{"selector":" "}'] = "selector: expected text that is not blank",
      ['{"selector":"a ="}'] = "column",
      ['{"ids":[]}'] = "ids: expected a list of one or more",
      ['{"ids":"ID:1"}'] = "ids: expected a list",
      ['{"limit":0}'] = "limit: expected a whole number above 0",
      ['{"dryRun":"yes"}'] = "dryRun: expected true or false",
      ['{"destination":"other"}'] = "destination: given twice",
      ["[1]"] = "not a JSON object",
      ["[]"] = "not a JSON object",
      ["dryRun=true"] = "the body is not JSON",
    }) do
      assert_refused(host, 400, text, "purge?destination=precious", body)
    end
    local response = curl.request(host.http_url .. "/api/purge?destination=precious")
    assert.same({ 405, "POST", 1 }, { response.status, response.headers.allow, host:depth("precious") })
    assert_refused(host, 400, "destination: required", "purge")
    assert_refused(host, 400, "is a topic", "browse?destination=/topic/news")
    assert_refused(host, 400, "cursor", "browse?destination=precious&cursor=zz")
    assert_refused(host, 400, "cursor", "browse?destination=precious&cursor=2f71756575652f70726563696f75730a78")
    assert_refused(host, 404, "/queue/absent", "browse?destination=absent")
    assert_refused(host, 404, "nothing at /api/absent", "absent")
  end)

  it("backs up the database", function()
    local path = host.dir .. "/copy.db"
    local result = api(host, "backup", { path = path })
    assert.same({ path = path, bytes = #system.read(path) }, result)
    assert_refused(host, 409, "copy.db", "backup", { path = path })
  end)

  it("pauses, resumes, reloads and unsubscribes", function()
    assert.same({ listener = "news", paused = true }, api(host, "pause", { listener = "news" }))
    host:send("/topic/news", "x", { why = "no" })
    assert.same({ "paused", 1 }, { host:listener("news").state, host:depth("/subscription/news") })
    assert_refused(host, 404, "absent", "resume?listener=absent")
    assert_refused(host, 409, "news", "unsubscribe?name=news")
    host:write_listener("news", nil)
    host:write_listener("broken", "return {")
    local reload, results = api(host, "reload"), {}
    for _, listener in ipairs(reload.listeners) do
      results[listener.name] = listener.result
    end
    assert.same({ false, { news = "removed", broken = "failed" } }, { reload.ok, results })
    assert.equal("failed", host:listener("broken").state)
    assert.matches("broken.lua:1", host:listener("broken").loadError, 1, true)
    assert.same({ name = "news", count = 1 }, api(host, "unsubscribe", { name = "/subscription/news" }))
  end)
end)

describe("the API for dead letters #concurrent", function()
  local host

  before_each(function()
    host = Host.start({
      listeners = {
        usual = fragile('destinationLookup = "usual"'),
        custom = fragile('destinationLookup = "custom", deadLetterQueue = "problems"'),
      },
    })
    host:send("problems", "not a dead letter")
    host:send_all(numbered("usual", 7, { why = "timed out" }))
    host:send_all(numbered("usual", 2, { why = "bad \255 card" }))
    host:send_all(numbered("custom", 3, { why = "timed out" }))
    host:eventually(function() return api(host, "dlq/list").count == 12 end)
  end)

  it("groups them by reason, across queues", function()
    local groups = {}
    for index, group in ipairs(api(host, "dlq/list").groups) do
      groups[index] = { group.count, group.queue, group.listener, group.reason, #group.ids }
    end
    assert.same({
      { 7, "/queue/DLQ.usual", "usual", "timed out", 5 },
      { 3, "/queue/problems", "custom", "timed out", 3 },
      { 2, "/queue/DLQ.usual", "usual", "bad \239\191\189 card", 2 },
    }, groups)
    assert.equal(5, api(host, "dlq/list", { limit = 1 }).others)
    local first = api(host, "dlq/show", { limit = 10 })
    local rest = api(host, "dlq/show", { cursor = first.cursor })
    assert.same({ 10, 2 }, { #first.messages, #rest.messages, rest.cursor })
    assert.matches("usual.lua", first.messages[1].properties.deadLetterTrace, 1, true)
  end)

  it("counts in a dry run just those that a retry would send back", function()
    host:query("INSERT INTO moonbean_outbox (destination, body, headers) VALUES ('q', '', 'not JSON')")
    host:eventually(function() return api(host, "dlq/list").count == 13 end)
    assert.equal(12, api(host, "dlq/retry", { all = true, dryRun = true }).count)
    assert.equal(13, api(host, "dlq/list").count)
    host:write("mended", "")
    assert.equal(12, api(host, "dlq/retry", { all = true }).count)
  end)

  it("retries or drops those that are chosen, and no other message", function()
    assert_refused(host, 400, "choose the dead letters", "dlq/drop")
    assert_refused(host, 400, "choose the dead letters", "dlq/drop", { all = true, selector = "a = 1" })
    for _, name in ipairs({ "ids", "selector", "limit", "dryRun" }) do
      local status, body = host:request("POST", "/api/purge?destination=problems", ('{"%s":null}'):format(name))
      assert.equal(400, status)
      assert.matches(name .. ": is null", body)
    end
    assert_refused(host, 400, "column 5", "dlq/drop", { selector = "TRUE) OR (TRUE" })
    assert.equal(12, api(host, "dlq/drop", { all = true, dryRun = true }).count)
    assert.equal(2, api(host, "dlq/drop", { selector = "deadLetterReason LIKE 'bad%'" }).count)
    assert.equal(1, api(host, "dlq/drop", { ids = { api(host, "dlq/list").groups[1].ids[1] } }).count)
    host:write("mended", "")
    assert.equal(7, api(host, "dlq/retry", { all = true, limit = 7 }).count)
    host:eventually(function()
      assert.same({ 6, 1 }, { host:listener("usual").acknowledged, host:listener("custom").acknowledged })
    end)
    assert.equal(2, api(host, "dlq/drop", { all = true, queue = "problems" }).count)
    assert.same({ "not a dead letter" }, select(2, curl.browse(host, "problems")))
  end)
end)

describe("slow API calls #concurrent", function()
  it("hold up neither status, metrics, health checks nor sends", function()
    local host = Host.start()
    host:write_listener("slow", [[return {
      activationConfig = { destinationLookup = "slow" },
      onStart = function(ctx) while not io.open("go") do ctx:sleep(10) end end,
      onMessage = function() end,
    }]])
    local reloads = {}
    for index = 1, 8 do
      reloads[index] = curl.connect(host.http_port, curl.post_text("/api/reload", ""))
    end
    host:eventually(function() return host:status().reloading end)
    assert.same({ 200, 200, 202 },
      { host:request("GET", "/metrics"), host:request("GET", "/readyz"), (host:request("POST", "/queue/q", "x")) })
    table.remove(reloads):close()
    host:write("go", "")
    for _, connection in ipairs(reloads) do
      assert.is_true(curl.receive(connection).json.ok)
    end
  end)
end)

describe("/metrics", function()
  it("counts what happened, whatever a destination is called", function()
    local host = Host.start({ listeners = { orders = fragile('destinationLookup = "orders"') } })
    host:send('a"b\\é', "x", { delay = 600000 })
    host:send("orders", "x", { why = "no" })
    host:eventually(function() return host:depth("DLQ.orders") == 1 end)
    host:write("mended", "")
    host:send_all(numbered("orders", 3))
    host:eventually(function()
      local samples = {}
      for name, value in curl.request(host.http_url .. "/metrics").body:gmatch("\nmoonbean_([^\n]+) (%S+)") do
        samples[name] = tonumber(value)
      end
      for name, value in pairs({
        ["ready"] = 1,
        ['destination_depth{destination="/queue/a\\"b\\\\é"}'] = 1,
        ['destination_oldest_age_seconds{destination="/queue/orders"}'] = 0,
        ['destination_enqueued_total{destination="/queue/orders"}'] = 4,
        ['destination_dead_letters{destination="/queue/DLQ.orders"}'] = 1,
        ['listener_outcomes_total{listener="orders",outcome="acknowledged"}'] = 3,
        ['listener_outcomes_total{listener="orders",outcome="dead_lettered"}'] = 1,
        ['listener_handler_duration_seconds_bucket{listener="orders",le="+Inf"}'] = 4,
      }) do
        assert.equal(value, samples[name], name .. " in " .. json.encode(samples))
      end
      for _, name in ipairs({ "wal_bytes", "commit_duration_seconds_sum", "writer_wait_seconds_count" }) do
        assert.is_true(samples[name] > 0, name)
      end
    end)
  end)
end)

describe("the console's files", function()
  it("come from the executable under a strict policy, and no other file does", function()
    local host = Host.start()
    local page = curl.request(host.http_url .. "/")
    assert.equal(system.read("console/index.html"), page.body)
    assert.matches("^default%-src 'none'; script%-src 'self';", page.headers["content-security-policy"])
    assert.equal("text/javascript; charset=utf-8", curl.request(host.http_url .. "/main.js").headers["content-type"])
    assert.equal(404, curl.request(host.http_url .. "/../moonbean/host/api.lua", { args = { "--path-as-is" } }).status)
  end)
end)
