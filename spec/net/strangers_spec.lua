local Host = require("spec.support.host")
local certificates = require("spec.support.certificates")
local curl = require("spec.support.curl")
local system = require("spec.support.system")

local KiB, MiB = 2 ^ 10, 2 ^ 20

local KINDS = {
  nng = { "nng-body", "nng-head", "nng-unread" },
  stomp = { "stomp-head", "stomp-lines" },
  http = { "http-head", "http-lines" },
  webhook = { "http-lines", "small-body", "body", "huge-body", "chunked" },
}

local function start(pair, limits)
  local port = system.free_port()
  local url = (pair and "https" or "http") .. "://127.0.0.1:" .. port
  local host = Host.start({
    env = { MOONBEAN_TOKEN = "a-token-for-specs" },
    schemes = pair and { nng = "tls+tcp", stomp = "tls+tcp", http = "https" },
    config = { tls = pair, limits = limits, webhookUrl = url, webhooks = { ["/hook"] = "hooks" } },
  })
  host.webhook_port, host.webhook_url = port, url .. "/hook"
  return host
end

local function besiege(count, targets)
  local peers = system.spawn({ "python3", "spec/support/strangers.py", tostring(count), unpack(targets) })
  system.eventually(function() return peers:stdout():find("stuck") end, 60, function() return peers:stderr() end)
end

-- The commands find the other ports through the HTTP one. Each must be served well before a peer
-- would time out.
local function assert_serves(host, pair)
  local body, options = ("b"):rep(MiB), { env = { MOONBEAN_CA = pair and pair.certificate }, seconds = 20 }
  options.stdin = body
  local sent = host:command({ "send", "q" }, options)
  assert.equal(0, sent.status, sent.stderr)
  assert.is_true(host:command({ "receive", "q", "--limit", "1" }, options).stdout == body .. "\n")
  local args = { "--max-time", "20", pair and "--cacert", pair and pair.certificate }
  for _, text in ipairs({ "small", body }) do
    assert.is_true(curl.request(host.webhook_url, { body = text, args = args }).status < 300)
  end
end

describe("a thousand peers without a token #resources", function()
  for _, tls in ipairs({ false, true }) do
    it("hold under 64 MB, and keep no good client out: " .. (tls and "TLS" or "in the clear"), function()
      local pair, targets = tls and certificates.new() or nil, {}
      local host = start(pair)
      for way, kinds in pairs(KINDS) do
        local port = host[way .. "_port"]
        for _, kind in ipairs(kinds) do
          targets[#targets + 1] = port .. (tls and ":tls+" or ":") .. kind
        end
        targets[#targets + 1] = tls and port .. ":hello" or nil
      end
      besiege(1000, targets)
      assert_serves(host, pair)
      assert.is_true(host.process:figure("VmHWM") * KiB < 64e6, host.process:figure("VmHWM") .. " KiB")
    end)
  end
end)

describe("peers without a token #concurrent", function()
  it("give up their connections to others when a port is at its limit", function()
    local host = start(nil, { connections = 5 })
    local targets = {}
    for way in pairs(KINDS) do
      targets[#targets + 1] = host[way .. "_port"] .. ":silent"
    end
    besiege(4 * 8, targets)
    assert_serves(host)
  end)

  for _, case in ipairs({ { 40, MiB }, { 300, 60 * KiB }, { 300, 60 * KiB, "TLS" } }) do
    local count, size, tls = unpack(case)
    it(("are all served in a burst of %d webhooks of %d bytes %s"):format(count, size, tls or ""), function()
      local host = start(tls and certificates.new())
      local result = system.run({
        "curl", "-q", "--silent", "--noproxy", "*", "--insecure", "--write-out", "status %{http_code}\n",
        "--parallel", "--parallel-immediate", "--parallel-max", tostring(count),
        "--data-binary", "@" .. host:write("body", ("b"):rep(size)), host.webhook_url .. "?[1-" .. count .. "]",
      })
      assert.equal(count, select(2, result.stdout:gsub("status 20", "")), host:log())
    end)
  end
end)
