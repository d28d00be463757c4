local Host = require("spec.support.host")
local common = require("spec.brokers.common")
local curl = require("spec.support.curl")
local system = require("spec.support.system")
local uv = require("luv")

local FORGED, AT_ONCE, CONNECTIONS = 1000000, 250, 8
local SECRET = "the-secret-of-this-spec"

local function post(path, header, body)
  return (curl.post_text(path, body):gsub("\r\n", "\r\n" .. header .. "\r\n", 1))
end

describe("a million forged webhooks", function()
  it("leave the database and the log as they were, and genuine ones get through meanwhile", function()
    local port, now, wrong = system.free_port(), os.time(), ("0"):rep(64)
    local forgeries, webhooks = {
      github = "X-Hub-Signature-256: sha256=" .. wrong,
      stripe = ("Stripe-Signature: t=%d,v1=%s"):format(now, wrong),
      slack = ("X-Slack-Request-Timestamp: %d\r\nX-Slack-Signature: v0=%s"):format(now, wrong),
      standard = ("webhook-id: a\r\nwebhook-timestamp: %d\r\nwebhook-signature: v1,%s="):format(now, ("A"):rep(43)),
    }, {}
    for scheme in pairs(forgeries) do
      webhooks["/" .. scheme] = { destination = "events", verify = scheme, secret = SECRET }
    end
    webhooks["/standard"].secret = "whsec_c2VjcmV0"
    local host = Host.start({ config = { webhookUrl = "http://127.0.0.1:" .. port, webhooks = webhooks } })

    local function sizes()
      return { uv.fs_stat(host.db).size, uv.fs_stat(host.db .. "-wal").size }
    end
    local connections, schemes = {}, require("pl.tablex").keys(forgeries)
    for index = 1, CONNECTIONS do
      connections[index] = curl.connect(port)
    end
    local refused, genuine, sender = 0, {}, curl.connect(port)
    local function send_genuine()
      local body = ('{"number":%d}'):format(#genuine + 1)
      local digest = common.run({ "openssl", "dgst", "-sha256", "-hmac", SECRET, "-r" }, body):match("%x+")
      return post("/github", "X-Hub-Signature-256: sha256=" .. digest, body), body
    end
    -- Every connection has forgeries waiting when `meanwhile` runs.
    local function forge(meanwhile)
      for index, connection in ipairs(connections) do
        local scheme, requests = schemes[index % #schemes + 1], {}
        for number = 1, AT_ONCE do
          requests[number] = post("/" .. scheme, forgeries[scheme], ('{"id":"%d-%d"}'):format(index, refused + number))
        end
        assert(connection:send(table.concat(requests)))
      end
      if meanwhile then meanwhile() end
      for _, connection in ipairs(connections) do
        for _ = 1, AT_ONCE do
          local status = assert(connection:receive("*l"))
          local length = 0
          for line in function() return assert(connection:receive("*l")) end do
            if line == "" then break end
            length = line:match("^Content%-Length: (%d+)") or length
          end
          assert(connection:receive(tonumber(length)))
          if not status:find("^HTTP/1.1 401") then error(status) end
        end
      end
      refused = refused + CONNECTIONS * AT_ONCE
    end

    forge()
    local log, memory_kib = host:log(), host.process:figure("VmRSS")
    while refused < FORGED do
      local before = sizes()
      for _ = 1, 24 do
        forge()
      end
      assert.same(before, sizes())
      local request, body = send_genuine()
      forge(function()
        assert(sender:send(request))
        assert.equal(200, curl.receive(sender).status)
      end)
      genuine[#genuine + 1] = body
    end
    assert.same(genuine, select(2, curl.browse(host, "events")))
    assert.equal(#genuine, host:value("SELECT sum(depth) FROM moonbean_queues"))
    assert.is_true(#host:log() - #log < 10000)
    assert.is_true(host.process:figure("VmRSS") - memory_kib < 8000)
  end)
end)
