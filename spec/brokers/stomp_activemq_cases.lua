-- ActiveMQ's own cases, with a Java producer.
local Stomp = require("spec.brokers.stomp")
local assert = require("luassert")
local cases = require("spec.brokers.stomp_cases")
local common = require("spec.brokers.common")
local it = require("busted").it
local json = require("dkjson")

local KIND = { before = "body = message.properties.kind .. ' ' .. body" }

local function reasons(letters)
  local by_kind = {}
  for _, letter in ipairs(letters) do
    by_kind[letter.properties.kind] = letter.properties.deadLetterReason
  end
  return by_kind
end

return function(contract)
  it("reads a MapMessage as a JSON object, with every value as it was", function()
    local broker, name = contract.current()
    broker:jms(name, { "map", "empty-map" })
    local host = contract.start({ maxSession = 1 }, { before = [[local map = message:json()
      assert(not next(map) or map.id == 9223372036854775807LL)]] })
    common.await_count(host, 2)
    local bodies = common.seen(host)
    assert.same({
      name = 'Zoë <"&\'> \\ \1\r\n', price = "10.0", flag = "true", blank = "", id = 2 ^ 63, count = -3, short = 7,
      byte = -1, rate = 1.5e-7, nan = "NaN", float = 0.25, paid = true, grade = "A", raw = ("A"):rep(134) .. "==",
      nothing = "null", lines = { 1, "two", { sku = "007" } },
    }, (json.decode(bodies[1], 1, "null")))
    assert.equal("{}", bodies[2])
  end)

  for _, prefix in ipairs({ "queue://", "topic://" }) do
    it("dead-letters streams and objects from a " .. prefix .. ", and the broker keeps them", function()
      local broker, name = contract.current()
      local kept = broker:client():subscribe("/queue/ActiveMQ.DLQ")
      local host = cases.listen(contract, prefix .. name, { maxSession = 1, deadLetterQueue = "dead" }, KIND)
      host:stop()
      local ids = broker:jms(prefix .. name,
        { "first", "empty-map", "stream", "foreign-object", "second", "known-object", "empty-bytes", "emoji" })
      local why = reasons(cases.letters(host:restart(), "dead", 3))
      assert.matches("StreamMessage", why.stream)
      assert.matches("ObjectMessage of a class that the broker lacks", why["foreign-object"])
      assert.matches("is an ObjectMessage", why["known-object"])
      common.await_count(host, 5)
      assert.equal("first first,empty-map {},second second,empty-bytes ", table.concat(common.seen(host), ",", 1, 4))
      assert.equal("656D6F6A692061F09F9880007A", host:value("SELECT hex(body) FROM seen WHERE rowid = 5"))
      local missing = { [ids[3]] = true, [ids[4]] = true, [ids[6]] = true }
      while next(missing) do
        missing[kept:message().headers["message-id"]] = nil
      end
    end)

    it("handles each readable message once, among many that are not, on a " .. prefix, function()
      local broker, name = contract.current()
      local KINDS = { "text", "empty-map", "empty-map", "empty-bytes", "stream", "known-object", "foreign-object" }
      local kinds, readable, seed = {}, {}, 7
      for index = 1, 60 do
        seed = seed * 16807 % 2147483647
        kinds[index] = KINDS[seed % #KINDS + 1]
      end
      local host = cases.listen(contract, prefix .. name, { maxSession = 1, deadLetterQueue = "dead" },
        { before = "body = message.producerId" })
      host:stop()
      for index, id in ipairs(broker:jms(prefix .. name, kinds)) do
        if not kinds[index]:find("stream") and not kinds[index]:find("object") then readable[#readable + 1] = id end
      end
      cases.letters(host:restart(), "dead", #kinds - #readable)
      common.await_count(host, #readable)
      table.sort(readable)
      assert.same(readable, host:column("SELECT body FROM seen ORDER BY body"))
    end)
  end

  it("reads a deep queue's maps behind an object that the broker can't convert", function()
    local broker, name = contract.current()
    local kinds = { "foreign-object" }
    for index = 2, 801 do
      kinds[index] = "empty-map"
    end
    broker:jms(name, kinds)
    local host = contract.start()
    common.await_count(host, 800)
    assert.same({ "{}" }, host:column("SELECT DISTINCT body FROM seen"))
    assert.matches("ObjectMessage", cases.letters(host, "DLQ." .. name, 1)[1].properties.deadLetterReason)
  end)

  it("takes an empty text from a STOMP client, and from Java once streams are ruled out", function()
    local broker, name = contract.current()
    broker:client():call("SEND", { destination = "/queue/" .. name, kind = "stomp" })
    local host = contract.start({}, KIND)
    common.await_count(host, 1)
    assert.same({ "stomp " }, common.seen(host))
    host:stop()
    broker:jms(name, { "empty-text", "empty-map" })
    host = cases.start_with(contract, { acceptEmpty = true }, { maxSession = 1 }, KIND)
    common.await_count(host, 2)
    assert.same({ "empty-text ", "empty-map {}" }, common.seen(host))
  end)

  it("has nothing converted or deserialised when maps is false", function()
    local broker, name = contract.current()
    broker:jms(name, { "foreign-object", "map", "text" })
    local host = cases.start_with(contract, { maps = false })
    assert.matches("maps is false", reasons(cases.letters(host, "DLQ." .. name, 2)).map)
    common.await_count(host, 1)
    assert.equal(0, common.link(host, "inbound").failures)
  end)

  it("reads text, and dead-letters a map, on a broker that lacks XStream", function()
    local _, name = contract.current()
    local bare = Stomp.activemq(true):start()
    bare:jms(name, { "first", "map", "second" })
    local host = cases.start_with(contract, bare.connection, { maxSession = 1 })
    assert.matches("lacks XStream", reasons(cases.letters(host, "DLQ." .. name, 1)).map)
    common.await_count(host, 2)
    assert.same({ "first", "second" }, common.seen(host))
  end)

  it("correlates a reply by the Java requester's JMSMessageID", function()
    local broker, name = contract.current()
    local host = cases.listen(contract, name, {}, { before = "body = message.producerId; ctx:reply('done')" })
    local lines = broker:jms(name, { "request" })
    assert.matches("^ID:", lines[1])
    assert.equal(lines[1], lines[2])
    assert.same({ lines[1] }, common.seen(host))
  end)

  it("leaves advisories as JSON", function()
    local broker, name = contract.current()
    local host = cases.listen(contract, "/topic/ActiveMQ.Advisory.Consumer.Queue." .. name,
      { subscriptionDurability = "NonDurable" })
    broker:client():subscribe("/queue/" .. name)
    common.await_count(host, 1)
    assert.is_table(json.decode(common.seen(host)[1]).ConsumerInfo)
  end)

  it("keeps ActiveMQ's own spellings, and refuses what it would misread", function()
    local broker, name = contract.current()
    local host = cases.listen(contract, ("/queue/%s.*,/queue/%s-other"):format(name, name))
    broker:publish(name .. ".a", { { "1" } })
    broker:publish(name .. "-other", { { "2" } })
    common.await_count(host, 2)
    common.await_state(contract.start({ destinationLookup = "/topic/a,b.#" }), "inbound", "disconnected", "'a,b.#'")
    common.await_state(contract.start({ destinationLookup = "/queue/a.#" }), "inbound", "disconnected", "/queue/a.#")
  end)
end
