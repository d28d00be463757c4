local Host = require("spec.support.host")
local stomp = require("spec.support.stomp")

-- A consumer that does something at random, and knows what the host must then think it holds.
local function new_actor(host, finished)
  local mode = math.random(2) == 1 and "client" or "client-individual"
  local client = stomp.connect(host, { ["accept-version"] = "1." .. math.random(0, 2) })
  client:subscribe("work", { ack = mode, ["prefetch-count"] = math.random(5) })
  local held, claimed, transaction = {}, {}, nil

  local function finish(messages)
    for _, message in ipairs(messages) do
      assert(not finished[message.body], "acknowledged twice: " .. message.body)
      finished[message.body] = true
    end
  end

  local function acknowledge()
    local last, taken = math.random(#held), transaction and claimed or {}
    client:ack(held[last], transaction)
    for index = last, mode == "client" and 1 or last, -1 do
      taken[#taken + 1] = table.remove(held, index)
    end
    if not transaction then finish(taken) end
  end

  local function end_transaction(command)
    client:call(command, transaction)
    if command == "COMMIT" then finish(claimed) else table.move(claimed, 1, #claimed, #held + 1, held) end
    table.sort(held, function(a, b) return a.order < b.order end)
    claimed, transaction = {}, nil
  end

  local received, subscribed = 0, true
  --- Returns false once its connection is gone.
  return function()
    for message in function() return client:read(0) end do
      assert(not finished[message.body], "delivered after its acknowledgement: " .. message.body)
      received = received + 1
      held[#held + 1], message.order = message, received
    end
    local roll = math.random(100)
    if roll <= 4 and subscribed then
      subscribed = false
      client:call("UNSUBSCRIBE", { id = "work" })
    elseif roll <= 60 then
      if held[1] then acknowledge() end
    elseif roll <= 92 and transaction then
      end_transaction(roll % 3 == 0 and "ABORT" or "COMMIT")
    elseif roll <= 92 then
      transaction = { transaction = "t" }
      client:call("BEGIN", transaction)
    elseif roll <= 95 then
      client:disconnect()
    elseif roll <= 97 then
      client:raw("nonsense\n")
    else
      client:close()
    end
    return roll <= 92
  end
end

describe("STOMP consumers that acknowledge, abort, unsubscribe and vanish at random #concurrent", function()
  for seed = 1, 2 do
    it("leave exactly what they did not acknowledge, with seed " .. seed, function()
      math.randomseed(seed)
      local host, finished, count = Host.start(), {}, 400
      local messages = {}
      for index = 1, count do
        messages[index] = { "work", tostring(index) }
      end
      host:send_all(messages)
      local actors = {}
      for _ = 1, 500 do
        local index = math.random(3)
        actors[index] = actors[index] or new_actor(host, finished)
        if not actors[index]() then actors[index] = nil end
      end
      assert.is_not_nil(next(finished))
      host:restart()
      local left = host:depth("work") + host:depth("DLQ.work")
      for _, body in ipairs((stomp.connect(host):subscribe("work"):subscribe("DLQ.work"):bodies(left))) do
        assert.is_nil(finished[body])
        finished[body] = true
      end
      for index = 1, count do
        assert(finished[tostring(index)], "lost: " .. index)
      end
    end)
  end
end)
