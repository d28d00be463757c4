-- What is particular to JetStream. adapter_contract_spec.lua has the rest.
local Host = require("spec.support.host")
local Nats = require("spec.brokers.nats")
local common = require("spec.brokers.common")
local operator = require("spec.brokers.nats_operator")
local system = require("spec.support.system")

local numbers, await_count, await_state = common.numbers, common.await_count, common.await_state
local start = common.start_host

describe("the nats adapter #concurrent", function()
  local server, name

  setup(function()
    server = Nats.new():start()
  end)

  before_each(function()
    name = common.name()
  end)

  local function listen(activation, more)
    activation = activation or {}
    activation.destinationLookup = activation.destinationLookup or name
    return start(server.connection, activation, more)
  end

  it("waits for its stream, and takes a new stream's messages for new ones", function()
    local host = listen()
    await_state(host, "inbound", "disconnected", "no stream holds the subject " .. name)
    for round = 1, 2 do
      server:create(name)
      server:publish(name, numbers(1, 5))
      await_count(host, 5 * round)
      server:api("STREAM.DELETE." .. name)
    end
  end)

  it("gives a message the stream's time and position, which a selector can use", function()
    server:create(name)
    server:publish(name, { { "a" }, { "b", { natsSequence = "99" } }, { "c" } })
    local stored = server:api("STREAM.MSG.GET." .. name, { seq = 2 }).message.time
    local host = listen({ messageSelector = "natsSequence = 2" }, { before = ([[
      body = table.concat({ body, message.properties.natsStream, message.properties.natsSequence,
        message.timestamp - require("moonbean.time").parse(%q) }, " ")]]):format(stored) })
    await_count(host, 1)
    assert.same({ "b " .. name .. " 2 0" }, common.seen(host))
  end)

  it("partitions by subject, with the local spelling of wildcards", function()
    server:create(name)
    for _, subject in ipairs({ ".eu.fr", ".us.ny", ".eu.de.north" }) do
      server:publish(name .. subject, { { subject } })
    end
    local host = listen({ destinationLookup = "/topic/" .. name .. ".eu.#", maxSession = 1 })
    await_count(host, 2)
    assert.same({ name .. ".eu.fr", name .. ".eu.de.north" }, host:column("SELECT destination FROM seen"))
  end)

  it("reads a blank header as blank, and dead-letters malformed ones", function()
    server:create(name)
    server:publish(name, { { "1", { a = "", b = "" } }, { "2", { a = "x\r\nno colon" } } })
    local host = listen({}, { before = 'body = ("[%s][%s]"):format(message.properties.a, message.properties.b)' })
    await_count(host, 1)
    assert.same({ "[][]" }, common.seen(host))
    host:eventually(function() return host:depth("DLQ." .. name) == 1 end)
  end)

  it("gives each host every new message of a non-durable subscription", function()
    server:create(name)
    server:publish(name, { { "old" } })
    local hosts = {}
    for index = 1, 2 do
      hosts[index] = listen({ destinationLookup = "/topic/" .. name, subscriptionDurability = "NonDurable" })
      await_state(hosts[index], "inbound", "connected")
    end
    server:publish(name, { { "new" } })
    for _, host in ipairs(hosts) do
      await_count(host, 1)
      assert.same({ "new" }, common.seen(host))
    end
  end)

  it("leaves the backlog to other hosts while its listener is slow", function()
    server:create(name)
    server:publish(name, numbers(1, 1000))
    local slow = listen({}, { before = 'ctx:sleep("1s")' })
    slow:eventually(function() return slow:value("SELECT count(*) FROM seen") >= 4 end)
    assert.is_true(common.link(slow, "inbound").inFlight <= 16)
    local quick = listen()
    quick:eventually(function() return quick:value("SELECT count(*) FROM seen") >= 950 end)
  end)

  it("hands back what it fetched at speed once its listener turns slow", function()
    server:create(name)
    server:publish(name, numbers(1, 20000))
    local host = listen({}, { before = 'if tonumber(body) > 10000 then ctx:sleep("1s") end' })
    host:eventually(function()
      return host:value("SELECT count(*) FROM seen") > 10000 and common.link(host, "inbound").inFlight < 600
    end, 90)
    assert.equal(0, host:value("SELECT count(*) - count(DISTINCT body) FROM seen"))
  end)

  it("keeps many sends in flight when asked, and has JetStream drop a repeated dedupId", function()
    local source = common.name()
    server:create(source)
    server:create(name)
    server:publish(source, numbers(1, 2000))
    local send = ('ctx:send(%q, body, { connection = "outside", dedupId = body })'):format(name)
    for _, subscription in ipairs({ "first", "second" }) do
      local host = start({ adapter = "nats", url = server.url, maxUnconfirmed = 256 },
        { destinationLookup = source, subscriptionName = subscription }, { after = send })
      host:eventually(function() return common.link(host, "outbound").forwarded == 2000 end)
    end
    assert.equal(2000, server:api("STREAM.INFO." .. name).state.messages)
  end)

  it("refuses a selector that would discard another consumer's messages", function()
    server:create(name, { retention = "workqueue" })
    await_state(listen({ messageSelector = "a = 1" }), "inbound", "disconnected", "is a work queue")

    name = common.name()
    server:create(name)
    await_state(listen({ messageSelector = "region = 'EU'" }), "inbound", "connected")
    await_state(listen({ messageSelector = "region = 'US'" }), "inbound", "disconnected", "a different selector")
    await_state(listen({ destinationLookup = name .. ".eu", messageSelector = "region = 'EU'" }), "inbound",
      "disconnected", "or destination")

    server:api(("CONSUMER.DURABLE.CREATE.%s.theirs"):format(name),
      { stream_name = name, config = { durable_name = "theirs", ack_policy = "explicit" } })
    await_state(listen({ subscriptionName = "theirs", messageSelector = "a = 1" }), "inbound", "disconnected",
      "its own subscriptionName")
  end)

  it("keeps its place when its selector is edited", function()
    server:create(name)
    server:publish(name, { { "1", { region = "EU" } }, { "2", { region = "US" } } })
    local host = listen({ messageSelector = "region = 'EU'" })
    host:eventually(function() return common.link(host, "inbound").skipped == 1 end)
    await_count(host, 1)
    host:write_listener("orders", common.listener({ destinationLookup = name, messageSelector = "region = 'US'" }))
    host:reload()
    server:publish(name, { { "3", { region = "US" } } })
    await_count(host, 2)
    assert.same({ "1", "3" }, common.seen(host))
  end)

  it("loses and repeats nothing over reloads that restart the link", function()
    server:create(name)
    server:publish(name, numbers(1, 20000))
    local host = listen()
    for round = 1, 5 do
      host:write_listener("orders", common.listener({ destinationLookup = name, maxSession = 4 + round }))
      host:reload()
    end
    await_count(host, 20000)
    assert.equal(20000, host:value("SELECT count(DISTINCT body) FROM seen"))
  end)

  it("handles each message once while retried dead letters join a backlog of lent ones", function()
    local total = 20000
    server:create(name)
    server:publish(name, numbers(1, total, function(number) return { priority = number % 3 } end))
    local host = listen({}, { after = [[
      assert(body % 97 > 0 or message.deliveryCount > 1, "once")
      if body % 101 == 0 and math.random(2) == 1 then ctx:reject("for now") end
    ]] })
    host:eventually(function()
      host:request("POST", "/api/dlq/retry?all=true", "")
      return host:value("SELECT count(*) FROM seen") >= total
    end, 90)
    assert.same({ { rows = total, bodies = total } },
      host:query("SELECT count(*) rows, count(DISTINCT body) bodies FROM seen"))
    host:eventually(function() return host:value("SELECT count(*) FROM moonbean_segments") == 0 end)
    assert.equal(0, host:depth("/inbound/orders"))
  end)

  it("dead-letters a message that kills the host, and no other", function()
    server:create(name)
    server:publish(name, numbers(1, 50))
    local host = listen({ maxDeliveries = 2 }, {
      before = 'if body == "7" then os.execute("kill -9 $PPID") end',
    })
    host:eventually(function()
      if not host.process:running() then host:launch() end
      return host:value("SELECT count(*) FROM seen") == 49 and host:depth("DLQ." .. name) == 1
    end, 90)
  end)

  it("replies to a requester's inbox, which no stream holds", function()
    server:create(name)
    listen({}, { after = 'ctx:reply("re " .. body)' })
    local replies = server:exchange(name, { { "ping", { ["reply-to"] = "_INBOX.requester" } } }, 2, "_INBOX.requester")
    assert.equal("re ping", replies[2].body)
  end)

  it("holds sends until their subject has a stream, and dead-letters one that is too large for it", function()
    local source = common.name()
    server:create(source)
    server:publish(source, { { "1" }, { ("x"):rep(2000) }, { "3" } })
    local host = listen({ destinationLookup = source, maxSession = 1 },
      { after = ('ctx:send(%q, body, { connection = "outside" })'):format(name) })
    await_state(host, "outbound", "disconnected", "no stream is available for the subject " .. name)
    server:create(name, { max_msg_size = 1000 })
    local messages = server:read(name, 2)
    assert.same({ "1", "3" }, { messages[1].body, messages[2].body })
    assert.equal(name .. " " .. messages[1].headers["dedup-id"], messages[1].headers["Nats-Msg-Id"])
    assert.equal(1, host:depth("DLQ.outside"))
  end)
end)

describe("a secured NATS server", function()
  local function state_with(connection)
    local host = Host.start({ config = { connections = { outside = connection } } })
    local link = host:eventually(function()
      local link = common.link(host, "outbound")
      return link.state ~= "connecting" and link
    end)
    assert.not_matches("sesame", host:log() .. (link.lastError or ""))
    return link.lastError or link.state
  end

  it("takes a user and password, or a token", function()
    local url = Nats.new('authorization { user: shop, password: "open-sesame" }'):start().url
    assert.equal("connected", state_with({ adapter = "nats", url = url, user = "shop", password = "open-sesame" }))
    assert.matches("Auth", state_with({ adapter = "nats", url = url, user = "shop", password = "shut-sesame" }))
    url = Nats.new('authorization { token: "open-sesame" }'):start().url
    assert.equal("connected", state_with({ adapter = "nats", url = url, token = "open-sesame" }))
    assert.matches("Auth", state_with({ adapter = "nats", url = url, token = "shut-sesame" }))
  end)

  it("takes a .creds file, however its lines end", function()
    local settings, credentials = operator.new()
    local url = Nats.new(settings):start().url
    assert.equal("connected", state_with({ adapter = "nats", url = url, credentials = credentials }))
    system.write(credentials, "\239\187\191" .. system.read(credentials):gsub("\n", "\r\n"))
    assert.equal("connected", state_with({ adapter = "nats", url = url, credentials = credentials }))
    assert.matches("Auth", state_with({ adapter = "nats", url = url, credentials = select(2, operator.new()) }))
    system.write(credentials, "open-sesame")
    assert.matches("JWT and seed", state_with({ adapter = "nats", url = url, credentials = credentials }))
  end)

  it("is checked by its certificate and name, and checks the host's", function()
    local own, client = common.certificate("localhost"), common.certificate("shop")
    local port = Nats.new(("tls { cert_file: %q, key_file: %q, ca_file: %q, verify: true, timeout: 10 }")
      :format(own.certificate, own.key, client.certificate)):start().port
    local function try(host, tls)
      return state_with({ adapter = "nats", url = ("tls://%s:%d"):format(host, port), tls = tls })
    end
    local mutual = { ca = own.certificate, certificate = client.certificate, key = client.key }
    assert.equal("connected", try("localhost", mutual))
    assert.matches("SSL", try("127.0.0.1", mutual))
    assert.matches("SSL", try("localhost", client))
    assert.matches("cannot connect", try("localhost", { ca = own.certificate }))
  end)

  it("is never spoken to in the clear when TLS was asked for", function()
    local url = Nats.new():start().url
    assert.matches("[Ss]ecure", state_with({ adapter = "nats", url = url, tls = true }))
  end)
end)

describe("three hosts on a three-node cluster of nats-server 2.10", function()
  local TOTAL, STEP = 12000, 200

  local function start_cluster()
    local ports, routes, servers = {}, {}, {}
    for index = 1, 3 do
      ports[index] = system.free_port()
      routes[index] = ('"nats://127.0.0.1:%d"'):format(ports[index])
    end
    for index = 1, 3 do
      servers[index] = Nats.new(('server_name: "%d"\ncluster { name: shop, listen: "127.0.0.1:%d", routes: [%s] }')
        :format(index, ports[index], table.concat(routes, ", ")), true):start()
    end
    return servers
  end

  it("lose nothing when one host and one server are killed under load", function()
    local servers, hosts = start_cluster(), {}
    servers[1]:create("orders", { num_replicas = 3, subjects = { "orders" } })
    for index = 1, 3 do
      hosts[index] = start({ adapter = "nats", url = { servers[1].url, servers[2].url, servers[3].url }, lease = "5s" },
        { destinationLookup = "orders" }, { before = "ctx:sleep(1)" })
      await_state(hosts[index], "inbound", "connected")
    end

    local entry = servers[1]
    for first = 1, TOTAL, STEP do
      if first == TOTAL / 2 + 1 then
        hosts[1]:eventually(function() return hosts[1]:value("SELECT count(*) FROM seen") > 0 end)
        local leader = tonumber(entry:api("CONSUMER.INFO.orders.orders").cluster.leader)
        hosts[1]:kill()
        servers[leader]:stop()
        entry = servers[leader % 3 + 1]
      end
      local batch = numbers(first, first + STEP - 1, function(number) return { ["Nats-Msg-Id"] = number } end)
      system.eventually(function() entry:publish("orders", batch) end, 120)
    end

    system.eventually(function()
      local handled, count = {}, 0
      for _, host in ipairs(hosts) do
        for _, body in ipairs(common.seen(host)) do
          count, handled[body] = count + (handled[body] and 0 or 1), true
        end
      end
      assert.equal(TOTAL, count)
    end, 180)
    for _, host in ipairs(hosts) do
      assert.is_true(host:value("SELECT count(*) FROM seen") > 0)
      assert.not_matches("were lost", host:log())
      assert.equal(0, host:value("SELECT count(*) - count(DISTINCT body) FROM seen"))
    end
  end)
end)
