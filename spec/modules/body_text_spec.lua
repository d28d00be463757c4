local Host = require("spec.support.host")
local curl = require("spec.support.curl")
local listeners = require("spec.support.listeners")
local mime = require("mime")
local system = require("spec.support.system")

local LIMIT, ORDER = 200000, '{"total": 19.90, "name": "café"}'

local function filter(argv, text)
  local result = system.run(argv, { stdin = text })
  assert(result.status == 0, result.stderr)
  return result.stdout
end

local function gzip(text)
  return filter({ "gzip" }, text)
end

local function deflate(text, window_bits)
  return filter({ "python3", "-c", ([[import sys, zlib
sys.stdout.buffer.write(zlib.compress(sys.stdin.buffer.read(), wbits=%d))]]):format(window_bits) }, text)
end

local function recode(text, charset)
  return filter({ "iconv", "-f", "UTF-8", "-t", charset }, text)
end

describe("message:text() and message:json() #concurrent", function()
  local host, address

  setup(function()
    address = "http://127.0.0.1:" .. system.free_port()
    host = Host.start({
      config = { limits = { body = LIMIT }, webhookUrl = address, webhooks = { ["/in"] = "hooks" } },
      listeners = {
        probe = listeners.probe({ destinationLookup = "probe", maxDeliveries = 5 }),
        hooks = listeners.script({ destinationLookup = "hooks" }, [[
          ctx:send("seen", { body = require("moonbean.crypto").base64(message.body), text = message:text(),
            order = message:json({ decimals = "text" }) })
        ]]),
      },
    })
  end)

  it("undo a webhook's gzip, and leave its body as it came", function()
    local body = gzip(ORDER)
    assert.equal(200, curl.request(address .. "/in", { body = body, headers = { "Content-Encoding: gzip" } }).status)
    local sent = listeners.await(host, "seen", 1)[1].body
    assert.same({ body = mime.b64(body), text = ORDER, order = { total = 19.9, name = "café" } },
      (require("dkjson").decode(sent)))
    assert.matches('"total":19.90', sent, 1, true)
  end)

  it("read a body as each sender labels it", function()
    for name, case in pairs({
      plain = { ORDER },
      ["any letter case"] = { gzip(ORDER), ["Content-Encoding"] = "X-GZip" },
      ["no label, as a .gz file has"] = { gzip(ORDER) },
      ["joined and padded"] = { gzip(ORDER:sub(1, 9)) .. gzip(ORDER:sub(10)) .. "\0\0", ["content-encoding"] = "gzip" },
      deflate = { deflate(ORDER, 15), ["content-encoding"] = "deflate" },
      ["deflate with no header"] = { deflate(ORDER, -15), ["content-encoding"] = "deflate" },
      layers = { gzip(deflate(ORDER, 15)), ["content-encoding"] = "deflate , identity,gzip" },
      ["decompressed on the way"] = { ORDER, ["content-encoding"] = "gzip" },
      ["an AMQP client's charset"] = { ORDER, ["content-encoding"] = "utf-8" },
      ["a byte order mark"] = { gzip("\239\187\191" .. ORDER), ["content-encoding"] = "gzip" },
      latin1 = { recode(ORDER, "latin1"), ["content-type"] = 'application/json; Charset="ISO-8859-1"; v=1' },
      ["UTF-8 called latin1"] = { ORDER, ["content-type"] = "application/json;charset=ISO-8859-1" },
      ["UTF-16 with a mark"] = { gzip(recode(ORDER, "UTF-16")) },
      ["UTF-16 by name"] = { recode(ORDER, "UTF-16BE"), ["content-type"] = "text/plain; charset=utf-16be" },
    }) do
      local body = table.remove(case)
      assert.same({ ORDER, "café" },
        listeners.run(host, "probe", "return { message:text(), message:json().name }", case, body), name)
    end
  end)

  it("read up to limits.body", function()
    assert.equal(LIMIT, listeners.run(host, "probe", "return #message:text()", {}, gzip(("x"):rep(LIMIT))))
  end)

  it("reject a body that cannot be read at once, and say why", function()
    local packed = gzip(ORDER)
    for _, case in ipairs({
      { "more than limits.body, 200000 bytes", gzip((" "):rep(LIMIT) .. "1"), "gzip" },
      { "more than limits.body", gzip(gzip(("\0"):rep(5e7))), "gzip, gzip" },
      { "gzip data is damaged: it ends too soon", packed:sub(1, -5), "gzip" },
      { "gzip data is damaged: incorrect data check", packed:sub(1, -9) .. "crc!" .. packed:sub(-4), "gzip" },
      { "gzip data is damaged", packed .. "more", "gzip" },
      { "deflate data is damaged", "\255\255", "deflate" },
      { "it is not gzip data", "\255", "gzip" },
      { "content encoding is 'br'", "\139\1\128{}\3", "br" },
      { "more than 3 content encodings", packed, "gzip,gzip,gzip,gzip" },
      { "charset is 'ebcdic-us'", "\192\208", nil, "text/plain; charset=ebcdic-us" },
      { "not valid UTF-16", "\255\254{" },
    }) do
      for _, call in ipairs({ "message:text()", "message:json()" }) do
        local headers = { ["content-encoding"] = case[3], ["content-type"] = case[4] }
        assert.matches(case[1], listeners.fail(host, "probe", call, headers, case[2]), 1, true)
      end
    end
    assert.equal(0, host:listener("probe").failed)
  end)

  it("give the place of an error in the text, and not in its compressed form", function()
    assert.matches("not JSON: invalid JSON at line 2, column 1",
      listeners.fail(host, "probe", "message:json()", {}, gzip("[\n}")))
  end)
end)

describe("a file that is not made of lines", function()
  local host

  setup(function()
    host = Host.start()
  end)

  local function refusals(text)
    local result = host:command({ "send", "lines", "--lines", "-" }, { stdin = text })
    local response = curl.request(host.http_url .. "/queue/lines",
      { body = text, headers = { "Content-Type: application/jsonl" } })
    assert.same({ 1, 400, 0 }, { result.status, response.status, host:depth("lines") })
    return { result.stderr, response.json.error }
  end

  it("is refused by `send --lines` and as a batch, before anything is sent", function()
    local lines = ('{"id": 1}\n'):rep(100)
    host:write("orders.jsonl", lines)
    math.randomseed(3)
    local function python(module, call)
      return filter({ "python3", "-c", ("import sys, %s; data = sys.stdin.buffer; %s"):format(module, call) }, lines)
    end
    for _, case in ipairs({
      { "compressed with gzip; pipe it through zcat", gzip(lines) },
      { "compressed with bzip2", python("bz2", "sys.stdout.buffer.write(bz2.compress(data.read()))") },
      { "compressed with xz", python("lzma", "sys.stdout.buffer.write(lzma.compress(data.read()))") },
      { "compressed with zstd", "\40\181\47\253\4\88\17\0\0{}\n" },
      { "compressed with zlib", deflate(lines, 15) },
      { "a zip archive", python("zipfile", "zipfile.ZipFile(sys.stdout.buffer, 'w').writestr('a', data.read())") },
      { "a tar archive", filter({ "tar", "-C", host.dir, "-c", "orders.jsonl" }) },
      { "an SQLite database", system.read(host.db) },
      { "a PDF document", "%PDF-1.7\n1 0 obj\n" },
      { "saved as UTF-16", recode(lines, "UTF-16LE") },
      { "saved as UTF-32", recode(lines, "UTF-32") },
      { "binary data", ("."):rep(2000):gsub(".", function() return string.char(math.random(0, 255)) end) },
    }) do
      for _, refusal in ipairs(refusals(case[2])) do
        assert.matches(case[1], refusal, 1, true)
      end
    end
  end)

  it("stops `send --lines` where joined logs turn to gzip", function()
    local result = host:command({ "send", "joined", "--lines", "-" }, { stdin = ("a\n"):rep(2000) .. gzip("b\n") })
    assert.matches("line 2001 of standard input is compressed with gzip.*2,?000 messages confirmed", result.stderr)
  end)

  it("is told from text with colours, field separators or an old charset", function()
    local text = "\27[31mred\27[0m\n8=FIX.4.2\0019=5\00135=0\001\na\31b\30\ncaf\233\n"
    assert.equal(4, host:json({ "send", "odd", "--lines", "-" }, { stdin = text }).sent)
  end)
end)
