local Host = require("spec.support.host")
local certificates = require("spec.support.certificates")
local json = require("dkjson")
local socket = require("socket")
local system = require("spec.support.system")

-- Makes the request that the message describes, and records the reply or the error.
local CALLER = [[
local crypto, json = require("moonbean.crypto"), require("moonbean.json")
return {
  activationConfig = { destinationLookup = "calls", maxSession = 1 },
  migrations = { ["001"] = "CREATE TABLE results (id TEXT, result TEXT)" },
  onMessage = function(message, ctx)
    local ok, reply = pcall(ctx.http.request, ctx.http, message:json())
    if ok then reply.hex = crypto.hex(reply.body) end
    local result = json.encode(ok and reply or { error = tostring(reply) }, { lossy = true })
    ctx.db:exec("INSERT INTO results VALUES (?, ?)", message.properties.call, result)
  end,
}]]

local calls = 0

local function call(host, request, meanwhile)
  calls = calls + 1
  host:send("calls", request, { call = calls })
  if meanwhile then meanwhile() end
  return (json.decode(host:eventually(function()
    return host:value(("SELECT result FROM results WHERE id = '%d'"):format(calls))
  end)))
end

local function start_host(authorities)
  return Host.start({ listeners = { caller = CALLER }, env = { no_proxy = "*", SSL_CERT_FILE = authorities or false } })
end

local function start_peer(...)
  local peer = system.spawn({ "/usr/bin/python3", "spec/support/http_peer.py", ... })
  return system.eventually(function() return peer:stdout():match("(%d+)\n") end)
end

describe("ctx.http", function()
  local host, base

  setup(function()
    host, base = start_host(), "http://127.0.0.1:" .. start_peer()
  end)

  local function echo(request)
    request.url = base .. "/echo"
    local reply = call(host, request)
    assert.is_nil(reply.error)
    return json.decode(reply.body)
  end

  it("sends the method, the headers and the body's bytes, and nothing of its own guessing", function()
    local seen = echo({ method = "put", headers = { ["X-Key"] = "é", ["X-Empty"] = "" }, body = "a\0b" })
    assert.same({ "PUT", "610062", "" }, { seen.method, seen.hex, seen.headers["x-empty"] })
    assert.is_nil(seen.headers["content-type"])
    seen = echo({ body = "{}", headers = { ["content-type"] = "application/json", ["Content-Length"] = "1" } })
    assert.same({ "POST", "7b7d", "application/json" }, { seen.method, seen.hex, seen.headers["content-type"] })
    assert.equal("0", echo({ method = "POST" }).headers["content-length"])
    assert.equal("", call(host, { method = "HEAD", url = base .. "/echo" }).body)
  end)

  it("reuses its connection, and carries nothing else over", function()
    local first, second = echo({ method = "DELETE", body = "x", headers = { authorization = "a" } }), echo({})
    assert.equal(first.port, second.port)
    assert.same({ "GET", "" }, { second.method, second.hex })
    assert.is_nil(second.headers.authorization)
  end)

  it("returns any status, with headers in lower case and repeats joined", function()
    local reply = call(host, { url = base .. "/headers" })
    assert.same({ 404, "6100ff" }, { reply.status, reply.hex })
    assert.same({ ["x-twice"] = "a, b", ["set-cookie"] = "a=1\nb=2", ["x-folded"] = "a b",
      ["transfer-encoding"] = "chunked" }, reply.headers)
    assert.equal(302, call(host, { url = base .. "/redirect" }).status)
  end)

  it("refuses text that would add a header or a request", function()
    local url = base .. "/echo"
    assert.matches("line break", call(host, { url = url, headers = { a = "1\r\nb: 2" } }).error)
    assert.matches("not a header name", call(host, { url = url, headers = { ["a: 1\r\nb"] = "2" } }).error)
    assert.matches("method", call(host, { url = url, method = "GET / HTTP/1.1\r\n" }).error)
    assert.matches("control character", call(host, { url = url .. "\r\nb:2" }).error)
  end)

  it("speaks only http and https", function()
    for _, url in ipairs({ "file://" .. host.dir .. "/moonbean.lua", (base:gsub("http", "ftp")), base:sub(8) }) do
      assert.matches("must start with http:// or https://", call(host, { url = url }).error)
    end
  end)

  it("bounds a reply", function()
    assert.matches("body is over the limit", call(host, { url = base .. "/endless-body" }).error)
    assert.matches("headers are over the limit", call(host, { url = base .. "/endless-headers" }).error)
  end)

  it("asks for a compressed reply, and decompresses it within the limit", function()
    assert.equal("gzip, deflate", echo({}).headers["accept-encoding"])
    assert.equal("identity", echo({ headers = { ["Accept-Encoding"] = "identity" } }).headers["accept-encoding"])
    assert.is_nil(echo({ headers = { range = "bytes=0-1" } }).headers["accept-encoding"])
    for _, path in ipairs({ "/gzip", "/deflate", "/gzip-twice" }) do
      local reply = call(host, { url = base .. path })
      assert.same({ "6100ff" }, { reply.hex, reply.headers["content-encoding"], reply.headers["content-length"] }, path)
    end
    assert.matches("more than limits.body", call(host, { url = base .. "/gzip-bomb" }).error)
    assert.matches("gzip data is damaged: it ends too soon", call(host, { url = base .. "/gzip-cut" }).error)
  end)

  it("leaves any other reply as it came, with its Content-Encoding", function()
    for path, start in pairs({
      ["/unknown"] = "^6100ff$", ["/gzip-file"] = "^1f8b", ["/gzip-part"] = "^1f8b$", ["/gzip-empty"] = "^$",
    }) do
      local reply = call(host, { url = base .. path })
      assert.matches(start, reply.hex)
      assert.is_string(reply.headers["content-encoding"])
    end
  end)

  it("raises when no whole reply comes, without quoting the URL's secrets", function()
    assert.matches("timed out", call(host, { url = base .. "/slow", timeout = "100ms" }).error)
    assert.matches("7 bytes [rm]", call(host, { url = base .. "/cut" }).error) -- remaining, or missing
    local problem = call(host, { url = ("http://me:secret@127.0.0.1:%d/?key=secret"):format(system.free_port()) }).error
    assert.matches("connect", problem)
    assert.not_matches("secret", problem)
  end)

  it("raises when the server hangs up among the headers", function()
    local server = assert(socket.bind("127.0.0.1", 0))
    system.defer(function() server:close() end)
    server:settimeout(30)
    for _, part in ipairs({ "HTTP/1.1 200 OK\r\n", "HTTP/1.1 200 OK\r\nX-A: b\r\nContent-Le" }) do
      local reply = call(host, { url = "http://127.0.0.1:" .. select(2, server:getsockname()) }, function()
        local connection = assert(server:accept())
        repeat until assert(connection:receive()) == ""
        connection:send(part)
        connection:close()
      end)
      assert.same({ "string" }, { type(reply.error), reply.status })
    end
  end)

  it("takes a whole number as a header's value", function()
    assert.equal("12345678901234", echo({ headers = { ["x-id"] = 12345678901234 } }).headers["x-id"])
  end)

  it("verifies the certificate and its name", function()
    local key, certificate = host.dir .. "/key.pem", host.dir .. "/certificate.pem"
    assert.equal(0, system.run({
      "openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2",
      "-subj", "/CN=peer", "-addext", "subjectAltName=DNS:localhost", "-keyout", key, "-out", certificate,
    }).status)
    local port, trusting = start_peer(certificate, key), start_host(certificate)
    assert.matches("certificate", call(host, { url = "https://localhost:" .. port }).error)
    assert.equal(200, call(trusting, { url = "https://localhost:" .. port }).status)
    assert.matches("subject name", call(trusting, { url = "https://127.0.0.1:" .. port }).error)
  end)
end)

describe("ctx.http with a private authority and client certificates", function()
  local host, url, server, ada, bob

  setup(function()
    server, ada, bob = certificates.new(), certificates.new("DNS:ada"), certificates.new("DNS:bob")
    host = start_host()
    url = "https://localhost:" .. start_peer(server.certificate, server.key, ada.certificate)
  end)

  -- Whom the server saw, or the error.
  local function try(ca, certificate, key)
    local reply = call(host, { url = url, ca = ca, certificate = certificate, key = key })
    return reply.error or json.decode(reply.body).client.subjectAltName[1][2], not reply.error
  end

  it("takes files, or their text as people save it", function()
    local function saved(path) return "\239\187\191" .. system.read(path):gsub("\n", "\r\n") end
    assert.equal("ada", try(server.certificate, ada.certificate, ada.key))
    assert.equal("ada", try(saved(server.certificate), saved(ada.certificate), saved(ada.key)))
    host:write("both.pem", system.read(ada.key) .. system.read(ada.certificate))
    assert.equal("ada", try(server.certificate, "both.pem"))
  end)

  it("never lends one request's trust or identity to the next", function()
    for _, other in ipairs({
      { nil, ada.certificate, ada.key },
      { bob.certificate, ada.certificate, ada.key },
      { server.certificate },
      { server.certificate, bob.certificate, bob.key },
    }) do
      assert.equal("ada", try(server.certificate, ada.certificate, ada.key))
      assert.is_false(select(2, try(unpack(other, 1, 3))))
    end
  end)

  it("trusts the given authority alone, and a renewed file at once", function()
    local trusting = start_host(server.certificate)
    local address = "https://localhost:" .. start_peer(server.certificate, server.key)
    assert.equal(200, call(trusting, { url = address }).status)
    for _, authority in ipairs({ server, bob, server }) do
      trusting:write("ca.pem", system.read(authority.certificate))
      assert.equal(authority == server and 200 or nil, call(trusting, { url = address, ca = "ca.pem" }).status)
    end
  end)

  it("names what is wrong with one, and never quotes a key", function()
    local key = system.read(ada.key)
    local secret = key:match("\n([^\n]+)")
    local function openssl(...) return system.run({ "openssl", ... }).stdout end
    host:write("binary.der", openssl("x509", "-in", ada.certificate, "-outform", "der"))
    for _, case in ipairs({
      { "ca: cannot read absent.pem: No such file", "absent.pem" },
      { "ca: cannot read /: Is a directory", "/" },
      { "ca is not PEM", "binary.der" },
      { "a key needs its certificate", nil, nil, ada.key },
      { "certificate holds no private key", nil, ada.certificate },
      { "key holds no private key", nil, ada.certificate, ada.certificate },
      { "key: cannot read its file", nil, ada.certificate, secret },
      { "key has lost its line breaks", nil, ada.certificate, (key:gsub("\n", "\\n")) },
      { "key is encrypted", nil, ada.certificate, openssl("pkey", "-in", ada.key, "-aes128", "-passout", "pass:abcd") },
      { "private key", nil, ada.certificate, system.read(bob.key) },
    }) do
      local problem = try(unpack(case, 2, 4))
      assert.matches(case[1], problem, 1, true)
      assert.not_matches(secret, problem, 1, true)
    end
    assert.matches("need a url that starts with https", call(host, { url = "http://localhost:1", ca = "a" }).error)
  end)
end)
