-- Load that keeps a host as busy as it can be, with a listener whose table does not grow.
local socket = require("socket")
local system = require("spec.support.system")

local flood = {}

flood.BATCH = 1000

flood.LISTENER = [[return {
  activationConfig = { destinationLookup = "flood" },
  migrations = { flood = "CREATE TABLE tally (slot INTEGER PRIMARY KEY, count)" },
  onMessage = function(message, ctx)
    local slot = message:json().slot
    ctx.db:exec("INSERT INTO tally VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1", slot)
    if slot % 10 == 0 then ctx:send("flood", { slot = slot + 1 }) end
  end,
}]]

--- Returns a function that sends one batch, after which two at most are unconfirmed, and another
--- that waits until all of them are handled exactly once.
function flood.connect(host)
  local frames = {}
  for slot = 1, flood.BATCH do
    local receipt = slot == flood.BATCH and "receipt:r\n" or ""
    frames[slot] = ('SEND\ndestination:flood\n%s\n{"slot":%d,"pad":"%s"}\0'):format(receipt, slot, ("x"):rep(200))
  end
  local batch, batches, confirmed = table.concat(frames), 0, 0
  local connection = assert(socket.connect("127.0.0.1", host.stomp_port))
  system.defer(function() connection:close() end)
  connection:settimeout(60)
  assert(connection:send("CONNECT\naccept-version:1.2\n\n\0"))

  local function await_receipts(count)
    while confirmed < count do
      if assert(connection:receive("*l")) == "receipt-id:r" then confirmed = confirmed + 1 end
    end
  end
  local function send()
    await_receipts(batches - 1)
    assert(connection:send(batch))
    batches = batches + 1
  end
  local function settle()
    await_receipts(batches)
    host:eventually(function() return host:depth("flood") == 0 end, 120)
    local handled = host:value("SELECT sum(count) FROM tally")
    assert(handled == batches * flood.BATCH * 11 / 10, ("%d handled of %d batches"):format(handled, batches))
  end
  return send, settle
end

return flood
