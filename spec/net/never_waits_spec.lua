local Host = require("spec.support.host")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")
local uv = require("luv")

-- Far longer than an answer takes. Whatever would block the host lasts until the spec ends it.
local PATIENCE_SECONDS = 10

local function assert_answers(host)
  local client = stomp.open(host)
  client:write("CONNECT", { ["accept-version"] = "1.2" })
  client:expect("CONNECTED", PATIENCE_SECONDS)
  client:close()
  assert.equal(200, (host:request("GET", "/healthz")))
end

describe("the network thread #concurrent", function()
  it("serves others while a durable UNSUBSCRIBE waits for another program's write lock", function()
    local host = Host.start()
    local durable = { id = "news", ["durable-subscription-name"] = "reader" }
    local client = stomp.connect(host):subscribe("/topic/news", durable)
    local holder = system.spawn({ "sqlite3", "-cmd", ".timeout 20000", host.db }, {
      stdin = "BEGIN IMMEDIATE;\n.shell echo held; sleep 60\n",
    })
    host:eventually(function() return holder:stdout():find("held") end)
    -- This send's commit takes the writer, and waits with it for the lock.
    local producer = stomp.connect(host)
    producer:write("SEND", { destination = "orders", receipt = "sent" }, "x")
    assert.is_nil((producer:read(0.2)))

    durable.receipt = "deleted"
    client:write("UNSUBSCRIBE", durable)
    assert.is_nil((client:read(0.2)))
    assert_answers(host)

    holder:kill()
    assert.equal("deleted", client:expect("RECEIPT").headers["receipt-id"])
    assert.equal("sent", producer:expect("RECEIPT").headers["receipt-id"])
    host:kill()
    assert.is_nil(host:restart():destination("/subscription/reader"))
  end)

  it("serves clients while nothing reads the log, and the log loses nothing", function()
    local lines, gate = 2000, system.temporary_directory() .. "/gate"
    -- The host keeps the shell's process id. Its log's reader does not begin until the gate exists.
    local script = 'exec "$@" 2> >(until [ -e "$0" ]; do sleep 0.05; done; exec cat >&2)'
    local host = Host.new({
      wrapper = { "bash", "-c", script, gate },
      listeners = {
        loud = ([[return {
          activationConfig = { destinationLookup = "loud" },
          onMessage = function()
            for number = 1, %d do
              print("line " .. number .. " " .. ("x"):rep(1000))
              if number == 30 then io.open("logging", "w"):close() end
            end
          end,
        }]]):format(lines),
      },
    }):launch()
    system.defer(function() system.write(gate, "") end)
    host:eventually(function() return host:request("GET", "/readyz") == 200 end)
    local producer = stomp.connect(host)
    producer:write("SEND", { destination = "loud" }, "")
    host:eventually(function() return uv.fs_stat(host.dir .. "/logging") end)

    for _ = 1, 20 do
      local client = stomp.open(host)
      client:write("NONSENSE") -- which the network thread logs
      client:expect("ERROR", PATIENCE_SECONDS)
      client:close()
      system.sleep(0.01)
    end
    assert_answers(host)

    system.write(gate, "")
    host:await_log("line " .. lines .. " ")
    local count = 0
    for number in host:log():gmatch("INFO  line (%d+) x+ listener=loud") do
      count = count + 1
      assert.equal(count, tonumber(number))
    end
    assert.equal(lines, count)
    assert.equal(20, select(2, host:log():gsub("closing a STOMP connection", "")))
  end)
end)
