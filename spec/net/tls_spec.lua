local Host = require("spec.support.host")
local certificates = require("spec.support.certificates")
local nng = require("spec.support.nng")
local stomp = require("spec.support.stomp")
local system = require("spec.support.system")

local SCHEMES = { stomp = "tls+tcp", nng = "tls+tcp" }

describe("TLS on the STOMP and NNG ports #concurrent", function()
  local host, pair

  before_each(function()
    pair = certificates.new()
    host = Host.start({ schemes = SCHEMES, config = { tls = pair } })
  end)

  local function url(way)
    return "tls+tcp://localhost:" .. host[way .. "_port"]
  end

  local function send(trusted, body)
    return host:command({ "send", "q", "--url", url("nng"), "--ca", trusted.certificate }, { stdin = body or "x" })
  end

  local function receiver(trusted, count)
    return host:spawn({
      "receive", "q", "--limit", tostring(count), "--url", url("stomp"), "--ca", trusted.certificate,
    })
  end

  it("carries a large body in and out, and a frame from nngcat", function()
    local body = ("0123456789"):rep(600000)
    assert.equal(0, send(pair, body).status)
    local reply = assert(nng.request(url("nng"), "SEND\ndestination:q\n\nlast", "--cacert", pair.certificate))
    assert.equal("RECEIPT", reply.command)
    local process = receiver(pair, 2)
    assert.equal(0, process:wait())
    assert.is_true(process:stdout() == body .. "\nlast\n")
  end)

  it("is verified by its IP address too", function()
    assert.equal(0, host:command({ "send", "q", "x", "--ca", pair.certificate }).status)
    assert.equal("x\n", host:command({ "receive", "q", "--limit", "1", "--ca", pair.certificate }).stdout)
    local named = certificates.new("DNS:localhost")
    host:configure({ tls = named })
    host:reload()
    assert.matches("IP address mismatch", host:command({ "send", "q", "x", "--ca", named.certificate }).stderr)
  end)

  it("takes nothing in the clear", function()
    local client = stomp.open(host)
    client:raw(stomp.frame("CONNECT") .. stomp.frame("SEND", { destination = "q" }))
    client.socket:settimeout(30)
    local all, _, partial = client.socket:receive("*a")
    assert.not_matches("CONNECTED", all or partial)
    assert.is_nil(nng.connect(host))
    assert.equal(0, host:depth("q"))
  end)

  it("is not trusted by the command line under another name", function()
    local other = certificates.new("DNS:other.example")
    host:configure({ tls = other })
    host:reload()
    assert.matches("not trusted", send(other).stderr)
    local process = receiver(other, 1)
    assert.not_equal(0, process:wait())
    assert.matches("not trusted", process:stderr())
  end)

  it("takes a new certificate on a reload, and keeps STOMP connections", function()
    local old, renewed = pair, certificates.new()
    local listening = receiver(old, 2)
    assert.equal(0, send(old, "before").status)
    host:eventually(function() return listening:stdout() == "before\n" end)
    host:configure({ tls = renewed })
    host:reload()
    assert.matches("not trusted", send(old).stderr)
    assert.not_equal(0, receiver(old, 1):wait())
    assert.equal(0, send(renewed, "after").status)
    assert.equal(0, listening:wait())
    assert.equal("before\nafter\n", listening:stdout())
  end)

  it("keeps its certificate if the new key does not match", function()
    host:configure({ tls = { certificate = pair.certificate, key = certificates.new().key } })
    assert.matches("key values mismatch", host:reload())
    assert.equal(0, send(pair).status)
    assert.equal(0, receiver(pair, 1):wait())
  end)
end)

describe("a TLS address", function()
  it("hangs up on a peer that never shakes hands, without spinning #resources", function()
    local config = { tls = certificates.new(), limits = { stallTimeout = "500ms" } }
    local host = Host.start({ schemes = SCHEMES, config = config })
    local before = host.process:cpu_seconds()
    assert.same({ nil, "closed" }, { stomp.open(host):read() })
    assert.is_true(host.process:cpu_seconds() - before < 0.1)
  end)

  it("is refused without a usable certificate", function()
    local junk = system.write(system.temporary_directory() .. "/junk.pem", "not a certificate")
    for cause, config in pairs({ tls = {}, ["junk.pem"] = { tls = { certificate = junk, key = junk } } }) do
      local host = Host.new({ schemes = SCHEMES, config = config }):launch()
      assert.not_equal(0, host.process:wait())
      assert.matches(cause, host:log(), 1, true)
    end
  end)
end)
