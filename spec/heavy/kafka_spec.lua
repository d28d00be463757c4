-- What is particular to Kafka. adapter_contract_spec.lua has the rest.
local Host = require("spec.support.host")
local Kafka = require("spec.brokers.kafka")
local common = require("spec.brokers.common")
local json = require("dkjson")
local listeners = require("spec.support.listeners")
local system = require("spec.support.system")

local numbers, await_count, await_state = common.numbers, common.await_count, common.await_state

local function start(connection, activation, more)
  activation.destinationLookup = "orders"
  return Host.start({
    listeners = { orders = common.listener(activation, more) },
    config = { connections = { outside = connection } },
  })
end

local function assert_partitions_in_order(host)
  local last = {}
  for _, body in ipairs(common.seen(host)) do
    local number = tonumber(body)
    local partition = math.floor(number / 10000)
    assert.is_true(number > (last[partition] or 0), body)
    last[partition] = number
  end
end

describe("the kafka adapter", function()
  local function filled(count)
    local cluster = Kafka.new()
    for partition = 0, 3 do
      cluster:publish("orders", numbers(partition * 10000 + 1, partition * 10000 + count), partition)
    end
    return cluster
  end

  it("keeps each partition's order through retries", function()
    local host = start(filled(300).connection, {},
      { before = 'ctx:sleep(1) assert(body % 50 ~= 0 or message.deliveryCount > 1, "once")' })
    await_count(host, 1200)
    assert_partitions_in_order(host)
  end)

  it("lets other partitions pass one that is stuck with a long backlog", function()
    local host = start(filled(5000).connection, {},
      { before = 'if body == "1" and not io.open("go") then ctx:snooze(100) end' })
    await_count(host, 15000)
    assert.is_true(common.link(host, "inbound").inFlight < 5000)
    host:write("go", "")
    await_count(host, 20000)
    assert_partitions_in_order(host)
  end)

  it("shares partitions with a host that joins", function()
    local connection, slowly = filled(1500).connection, { before = 'if not io.open("hurry") then ctx:sleep(50) end' }
    local hosts = { start(connection, {}, slowly) }
    hosts[1]:eventually(function() return hosts[1]:value("SELECT count(*) FROM seen") > 0 end, 90)
    hosts[2] = start(connection, {}, slowly)
    hosts[2]:eventually(function() return hosts[2]:value("SELECT count(*) FROM seen") > 0 end, 90)
    hosts[1]:write("hurry", "")
    hosts[2]:write("hurry", "")
    hosts[1]:eventually(function()
      return hosts[1]:value(("ATTACH '%s' AS other; SELECT count(*) FROM (SELECT body FROM seen UNION "
        .. "SELECT body FROM other.seen)"):format(hosts[2].db)) == 6000
    end, 90)
    assert_partitions_in_order(hosts[1])
    assert_partitions_in_order(hosts[2])
  end)

  it("refuses to join a group that selects differently", function()
    local connection = filled(5).connection
    local first = start(connection, { messageSelector = "kafkaPartition = 0" })
    await_count(first, 5)
    first:stop()
    await_state(start(connection, { messageSelector = "kafkaPartition = 1" }), "inbound", "disconnected",
      "a different selector")
  end)

  it("takes a new topic's messages for new ones, at the same offsets", function()
    local host = start(filled(5).connection, {})
    await_count(host, 20)
    host:configure({ connections = { outside = filled(5).connection } })
    host:reload()
    await_count(host, 40)
  end)

  -- The mock keeps 5 MiB of each partition.
  local function overflow(cluster, partition)
    local messages = {}
    for index = 1, 1000 do
      messages[index] = { ("x"):rep(10000) }
    end
    cluster:publish("orders", messages, partition)
    return cluster:first_offset("orders", partition)
  end

  it("reports what retention takes from a paused listener, and from a host that is down", function()
    local cluster = Kafka.new()
    cluster:publish("orders", numbers(1, 10))
    local host = start(cluster.connection, {}, { before = "body = #body" })
    await_count(host, 10)
    host:json({ "pause", "orders" })
    await_state(host, "inbound", "paused")
    local lost = overflow(cluster, 0) - 10
    host:json({ "resume", "orders" })
    await_count(host, 1010 - lost)
    common.await_loss(host, lost, ("offsets 10 to %d of orders/0"):format(lost + 9))

    -- The group has never had a message from this partition.
    host:stop()
    local more = overflow(cluster, 1)
    await_count(host:restart(), 2010 - lost - more)
    common.await_loss(host, more, "orders/1")
  end)

  it("skips only what is older than a group that starts at the latest offset", function()
    local cluster = filled(5)
    cluster.connection.properties = { ["auto.offset.reset"] = "latest" }
    local host = start(cluster.connection, {}, { before = "body = #body" })
    await_state(host, "inbound", "connected")
    host:stop()
    cluster:publish("orders", { { "while down" } }, 1)
    local lost = overflow(cluster, 0) - 5
    await_count(host:restart(), 1001 - lost)
    common.await_loss(host, lost, "orders/0")
  end)

  it("sends a group as the key", function()
    local cluster = filled(1)
    start(cluster.connection, {},
      { after = 'ctx:send("out", body, { connection = "outside", groupId = "k" .. body })' })
    for _, message in ipairs(cluster:read("out", 4)) do
      assert.equal("k" .. message.body, message.key)
    end
  end)

  it("gives a message its record's time and position, whatever its headers say", function()
    local cluster = Kafka.new()
    cluster:publish("orders", { { "a" }, { "b", { kafkaOffset = "99" } } }, 2)
    local record = json.decode(common.run({ "kcat", "-b", cluster.address, "-Ct", "orders", "-p2", "-o1", "-Jc1" }))
    local host = start(cluster.connection, {}, { before = [[body = table.concat({ message.destination,
      message.properties.kafkaPartition, message.properties.kafkaOffset, message.timestamp }, " ")]] })
    await_count(host, 2)
    assert.equal(("orders 2 1 %d"):format(record.ts), common.seen(host)[2])
  end)

  it("sends a body as large as limits.body, and names a smaller limit of the connection's own", function()
    local cluster, size = Kafka.new(), 3e6
    local function forward(properties)
      cluster.connection.properties = properties
      local host = Host.start({
        config = { connections = { outside = cluster.connection }, limits = { body = size } },
        listeners = { forwarder = listeners.script({ destinationLookup = "local" },
          'ctx:send("large", message.body, { connection = "outside", properties = message.properties })') },
      })
      host:send("local", ("x"):rep(size), { note = ("n"):rep(60000) })
      return host
    end
    forward()
    assert.equal(size, #cluster:read("large", 1)[1].body)
    local letter = listeners.await(forward({ ["message.max.bytes"] = 1e6 }), "DLQ.outside", 1)[1]
    assert.matches("message.max.bytes in the connection's properties", letter.properties.deadLetterReason, 1, true)
  end)

  it("blames librdkafka for a SCRAM login that Kafka 4 refuses, if it is one that sends the wrong nonce", function()
    local broker = system.spawn({ "python3", "spec/brokers/kafka_scram.py" })
    local port = system.eventually(function() return broker:stdout():match("^(%d+)\n") end)
    local host = start({ adapter = "kafka", url = "127.0.0.1:" .. port, user = "shop", password = "sesame",
      mechanism = "SCRAM-SHA-256" }, {})
    for _, direction in ipairs({ "inbound", "outbound" }) do
      local problem = await_state(host, direction, "disconnected", "invalid credentials").lastError
      assert.equal(broker:stdout():match("(%a+) nonce") == "wrong", problem:find("librdkafka .* takes 2%.6%.1") ~= nil)
    end
  end)

  it("speaks TLS in both directions, and checks the certificate", function()
    local tls = common.certificate("127.0.0.1")
    local connection = Kafka.new(tls).connection
    connection.tls = true
    await_state(start(connection, {}), "outbound", "disconnected", "certificate")
    connection.tls = { ca = tls.certificate }
    local host = Host.start({
      config = { connections = { outside = connection } },
      listeners = {
        orders = common.listener({ destinationLookup = "orders" }),
        forwarder = [[return { activationConfig = { destinationLookup = "local" },
          onMessage = function(message, ctx) ctx:send("orders", message.body, { connection = "outside" }) end }]],
      },
    })
    host:send("local", "secure")
    await_count(host, 1)
  end)

  -- The mock has no SASL, so this is as far as it can go.
  it("asks for SASL when it has a user, and never shows the password", function()
    local connection = Kafka.new().connection
    connection.user, connection.password, connection.mechanism = "shop", "open-sesame", "scram-sha-256"
    local host = start(connection, {})
    local link = await_state(host, "outbound", "disconnected", "SASL")
    assert.not_matches("sesame", host:log() .. link.lastError)
  end)
end)
