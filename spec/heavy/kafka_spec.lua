-- What is particular to Kafka. adapter_contract_spec.lua has the rest.
local Host = require("spec.support.host")
local Kafka = require("spec.brokers.kafka")
local common = require("spec.brokers.common")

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
