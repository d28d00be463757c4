local Host = require("spec.support.host")
local json = require("dkjson")
local program = require("spec.support.program")
local system = require("spec.support.system")

local contains, lacks, output, refused = program.contains, program.lacks, program.output, program.refused

local HOSTILE = "\27]0;title\7\27[2J\194\155\226\128\174\255"

local function harmless(text)
  assert.is_nil(text:find("[%z\1-\8\11-\31\127\255]") or text:find("\194\155"), text)
  return text
end

local function bodies(host, queue)
  local list = {}
  for index, message in ipairs(host:json({ "browse", queue, "--limit", "100000" }).messages) do
    list[index] = message.body
  end
  return list
end

describe("a command", function()
  it("finds a port that is on another loopback address than HTTP", function()
    local host = Host.new()
    host.http_url = "http://127.0.0.2:" .. host.http_port
    output(host:restart():command({ "send", "q", "found" }))
    assert.same({ "found" }, bodies(host, "q"))
  end)
end)

describe("the command line", function()
  local function run(...)
    return system.run({ Host.executable, ... }, { cwd = "/", env = { LUA_PATH = "", LUA_CPATH = "" } })
  end

  it("describes every command, with no module from outside the executable", function()
    local overview, manual = output(run("--help")), output(run("help", "--man"))
    for name in ("run new check test schema send request receive browse purge status dlq pause resume reload"
      .. " unsubscribe backup health"):gmatch("%a+") do
      contains(overview, "\n  " .. name .. " ")
      contains(output(run(name, "--help")), "usage: moonbean " .. name)
      contains(manual, "\n.SS moonbean " .. name)
    end
    assert.matches("^moonbean %d+%.%d+%.%d+\n$", output(run("--version")))
    contains(output(run("schema")), "moonbean_outbox")
  end)

  for cause, words in pairs({
    ["usage: moonbean COMMAND"] = {},
    ["unknown command stauts; did you mean status?"] = { "stauts" },
    ["a command must come before --url"] = { "--url", "x", "status" },
    ["unknown option --listners; did you mean --listeners?"] = { "run", "--listners=x" },
    ["--db needs a value"] = { "run", "--db", "--watch" },
    ["--watch takes no value"] = { "run", "--watch=no" },
    ["unexpected argument extra"] = { "status", "extra" },
    ["DESTINATION is missing"] = { "send" },
    ["expected NAME=VALUE"] = { "send", "a", "b", "-p", "region" },
    ["destination belongs to the protocol"] = { "send", "a", "b", "-p", "destination=c" },
    ["priority is given twice"] = { "send", "a", "b", "-ppriority=1", "--priority", "2" },
    ["dedup-id is given twice"] = { "send", "a", "--lines", "b", "-p_AMQ_DUPL_ID=1", "--dedup-id", "2" },
    ["reply-to is given twice"] = { "send", "a", "b", "-preply-to=c", "--reply-to", "d" },
    ["a BODY or --lines, not both"] = { "send", "a", "b", "--lines", "c" },
    ["--timeout: needs a unit"] = { "request", "a", "b", "--timeout", "5" },
    ["--limit: expected at least 1"] = { "purge", "a", "--limit", "0" },
    ["--selector: is empty"] = { "purge", "a", "--selector", "" },
    ["--selector is given twice"] = { "purge", "a", "--selector", "a = 1", "--selector", "b = 2" },
    ["--subscription: is empty"] = { "receive", "/topic/a", "--subscription", "" },
    ["--url: is empty"] = { "status", "--url", "", "extra" },
    ["expected list, show, retry or drop"] = { "dlq", "purge" },
    ["give one of IDs, --selector and --all"] = { "dlq", "drop" },
  }) do
    it("exits 2 with: " .. cause, function() refused(run(unpack(words)), 2, cause) end)
  end

  it("exits 1 if no host answers", function()
    local host = Host.new()
    for _, words in ipairs({ { "status" }, { "health" }, { "send", "a", "b" }, { "receive", "a" } }) do
      refused(host:command(words), 1, "no answer from a host at " .. host.http_url)
    end
    refused(host:command({ "send", "a", "b", "--url", host.nng_url }), 1, host.nng_url)
  end)
end)

describe("against a host", function()
  local host

  setup(function()
    host = Host.start({
      config = { limits = { body = "64KiB" }, destinations = { small = { maxDepth = 1 } } },
      listeners = {
        echo = [[return {
          activationConfig = { destinationLookup = "echo" },
          onMessage = function(message, ctx) ctx:reply(message.body:upper(), { properties = { n = 1 } }) end,
        }]],
      },
    })
  end)

  describe("send", function()
    it("takes a body, properties and headers", function()
      assert.equal("sent 1 message to headers\n", output(host:command({
        "send", "headers", "-5", "-p", "region=EU", "-p", "note=a=b:c\nd", "--priority", "7", "--group", "g",
        "--ttl", "1h", "--content-type=text/plain", "--correlation-id", "c", "--reply-to", "back",
      })))
      local message = host:json({ "browse", "headers" }).messages[1]
      assert.same({ "-5", "EU", "a=b:c\nd", 7, "g", 3600000, "text/plain", "c", "back" }, {
        message.body, message.properties.region, message.properties.note, message.priority, message.groupId,
        message.expiration - message.timestamp, message.contentType, message.correlationId, message.replyTo,
      })
    end)

    it("carries standard input byte for byte, through receive", function()
      local body = "\239\187\191a\r\n\0\255\n"
      output(host:command({ "send", "binary", "--url", host.nng_url }, { stdin = body }))
      assert.equal(body .. "\n", output(host:command({ "receive", "binary", "--limit", "1" })))
    end)

    it("finds the host where the same variable or file would make one listen, and uses no proxy", function()
      local proxy = "http://127.0.0.1:" .. system.free_port()
      local env = { MOONBEAN_URL = false, MOONBEAN_HTTP = host.http_url, http_proxy = proxy, no_proxy = false,
        NO_PROXY = false }
      output(host:command({ "send", "found", "1" }, { env = env }))
      host:write("client.lua", ("return { http = %q, users = { a = { token = os.getenv('UNSET') } } }")
        :format(host.http_url))
      output(host:command({ "send", "found", "2", "--conf", "client.lua" }, { env = { MOONBEAN_URL = false } }))
      output(host:command({ "send", "found", "3", "--url", "localhost:" .. host.http_port .. "/" }))
      assert.same({ "1", "2", "3" }, bodies(host, "found"))
    end)

    it("reports a refusal", function()
      output(host:command({ "send", "small", "1" }))
      refused(host:command({ "send", "small", "2" }), 1, "/queue/small")
      refused(host:command({ "send", "/nowhere/x", "1" }), 1, "must start with /queue/")
      refused(host:command({ "send", "big" }, { stdin = ("x"):rep(65537) }), 1, "limit of 64 KiB")
    end)
  end)

  describe("send --lines", function()
    it("sends the same lines however the file is saved", function()
      math.randomseed(11)
      for round = 1, 4 do
        local lines, parts = {}, { round % 2 == 0 and "\239\187\191" or "" }
        for index = 1, 300 do
          lines[index] = (' {"n":%d,"pad":"%s"}'):format(index, ("é"):rep(math.random(0, 2) ^ 9))
          parts[#parts + 1] = lines[index] .. ({ "\n", "\r\n", "\n\n", "\r\n \t\r\n" })[math.random(4)]
        end
        local text, queue = table.concat(parts), "lines" .. round
        host:write("lines", round > 2 and text:gsub("%s+$", "") or text)
        assert.equal(300, host:json({ "send", queue, "--lines", "lines" }).sent)
        assert.same(lines, bodies(host, queue))
      end
    end)

    for cause, text in pairs({
      ["is saved as UTF-16"] = "\255\254{\0}\0\n\0",
      ["ends its lines with CR alone"] = "{}\r{}\r",
      ["holds JSON that is spread over lines"] = '{\n  "id": 1\n}\n',
    }) do
      it("refuses a file that " .. cause, function()
        refused(host:command({ "send", "refused", "--lines", "-" }, { stdin = text }), 1, cause)
        assert.equal(0, host:depth("refused"))
      end)
    end

    it("stops at a line that is too long, and says what was sent", function()
      host:write("long", "a\n\nb\n" .. ("x"):rep(70000) .. "\nc")
      refused(host:command({ "send", "long", "--lines", "long" }), 1,
        "line 4 of long is longer than the limit of 64 KiB for a body (2 messages confirmed)")
      assert.same({ "a", "b" }, bodies(host, "long"))
      refused(host:command({ "send", "long", "--lines", "absent" }), 1, "cannot read absent")
    end)

    it("can send a file again without repeats, given --dedup-id", function()
      for _, text in ipairs({ "same\nsame\n", "same\nsame\nmore\n" }) do
        output(host:command({ "send", "again", "--lines", "-", "--dedup-id", "file" }, { stdin = text }))
      end
      assert.same({ "same", "same", "more" }, bodies(host, "again"))
    end)

    it("takes an empty --dedup-id for none, and numbers an id under either of its names", function()
      for _, text in ipairs({ "a\n", "b\n" }) do
        output(host:command({ "send", "unset", "--lines", "-", "--dedup-id", "" }, { stdin = text }))
        output(host:command({ "send", "alias", "--lines", "-", "-p_AMQ_DUPL_ID=file" }, { stdin = "1\n" .. text }))
      end
      assert.same({ { "a", "b" }, { "1", "a" } }, { bodies(host, "unset"), bodies(host, "alias") })
    end)

    it("sends a slow stream's lines as they come, and shows progress", function()
      local script = '(echo 1; until [ -e go ]; do sleep 0.02; done; sleep 1; echo 2)'
        .. ' | "$0" send slow --lines - --url "$1"'
      local sender = system.spawn({ "sh", "-c", script, Host.executable, host.http_url }, { cwd = host.dir })
      host:eventually(function() return host:depth("slow") == 1 end)
      host:write("go", "")
      assert.equal(0, sender:wait())
      assert.matches("messages? sent, %d+ a second\n", sender:stderr())
      assert.equal("sent 2 messages to slow\n", sender:stdout())
    end)
  end)

  it("request prints the reply, or fails without one", function()
    assert.equal("HELLO\n", output(host:command({ "request", "echo", "hello" })))
    local reply = host:json({ "request", "echo", "--correlation-id", "c" }, { stdin = "\255" })
    assert.same({ "/w==", "1", "c" }, { reply.bodyBase64, reply.headers.n, reply.headers["correlation-id"] })
    refused(host:command({ "request", "silence", "hello", "--timeout", "50ms" }), 1, "no reply within 50ms")
  end)

  describe("receive", function()
    it("takes only what it prints, and the rest keep their attempts", function()
      output(host:command({ "send", "taken", "--lines", "-" }, { stdin = program.numbers(1500) }))
      assert.equal(program.numbers(1200), output(host:command({ "receive", "taken", "--limit", "1200" })))
      local first = host:json({ "browse", "taken" }).messages[1]
      assert.same({ 300, "1201", 0 }, { host:depth("taken"), first.body, first.deliveryCount })
    end)

    it("takes a selector and a timeout", function()
      host:send_all({ { "picked", "no", { n = 1 } }, { "picked", "yes", { n = 2 } } })
      local message = host:json({ "receive", "picked", "--selector", "n > 1", "--limit", "1" })
      assert.same({ "yes", "2" }, { message.body, message.headers.n })
      refused(host:command({ "receive", "picked", "--selector", "n > 1", "--timeout", "50ms" }), 1, "0 messages")
      refused(host:command({ "receive", "picked", "--selector", "n >" }), 1, "column")
    end)

    it("acknowledges nothing that it could not write", function()
      host:send("unwritten", "kept")
      local script = '"$0" receive unwritten --url "$1" >/dev/full'
      refused(system.run({ "sh", "-c", script, Host.executable, host.http_url }), 1, "cannot write the output")
      assert.equal(1, host:depth("unwritten"))
    end)

    it("follows a topic until it is interrupted, and unsubscribe ends its subscription", function()
      local receiver = host:spawn({ "receive", "/topic/news", "--subscription", "reader" })
      host:eventually(function() return host:destination("/subscription/reader") end)
      host:send("/topic/news", "first")
      host:eventually(function() return receiver:stdout() == "first\n" end)
      assert.equal(1, host:command({ "unsubscribe", "reader" }).status)
      receiver:signal("INT")
      assert.equal(0, receiver:wait())
      host:send("/topic/news", "second")
      contains(output(host:command({ "status" })), "! /subscription/reader is an orphan")
      assert.equal("deleted the subscription reader and its 1 message\n",
        output(host:command({ "unsubscribe", "/subscription/reader" })))
      refused(host:command({ "unsubscribe", "reader" }), 1, "reader")
    end)
  end)

  it("browse aligns its columns, wide characters included", function()
    host:send_all({ { "aligned", "one", { city = "東京" } }, { "aligned", "two", { city = "Rome" } } })
    local lines = output(host:command({ "browse", "aligned" })):gsub("東京", "1234"):gmatch("[^\n]+")
    local column = lines():find("BODY")
    assert.same({ column, column }, { lines():find("one$"), (lines():find("two$")) })
  end)

  it("browse pages, and says when there is more", function()
    output(host:command({ "send", "many", "--lines", "-" }, { stdin = program.numbers(2500) }))
    assert.equal(program.numbers(2500), table.concat(bodies(host, "many"), "\n") .. "\n")
    local page = host:json({ "browse", "many" })
    assert.same({ 100, true }, { #page.messages, page.more })
    refused(host:command({ "browse", "many", page.messages[1].id, "ID:absent" }), 1, "not found: ID:absent")
  end)

  it("purge deletes what is chosen", function()
    host:send_all({ { "purged", "a", { n = 1 } }, { "purged", "b", { n = 2 } }, { "purged", "c", { n = 3 } } })
    assert.equal("would delete 3 messages from purged\n", output(host:command({ "purge", "purged", "--dry-run" })))
    assert.equal(1, host:json({ "purge", "purged", "--selector", "n = 2" }).count)
    assert.same({ "a", "c" }, bodies(host, "purged"))
    assert.equal("deleted 2 messages from purged\n", output(host:command({ "purge", "purged" })))
    assert.equal("no messages\n", output(host:command({ "browse", "purged" })))
  end)

  it("receive escapes a body on a terminal", function()
    host:send("tty", HOSTILE)
    local line = ("'%s' receive tty --limit 1 --url %s"):format(Host.executable, host.http_url)
    local shown = output(system.run({ "script", "-qec", line, "/dev/null" }))
    contains(harmless((shown:gsub("\r\n", "\n"))), "\\x1b]0;title\\x07")
  end)
end)

describe("operating", function()
  local FUSSY = program.recorder("jobs", {
    activation = "maxDeliveries = 1",
    before = "if not ctx.settings.mended then error(message.properties.why, 0) end",
  })

  it("dlq lists by reason, shows, retries and drops", function()
    local host = Host.start({ listeners = { fussy = FUSSY } })
    assert.equal("no dead letters\n", output(host:command({ "dlq", "list" })))
    host:send_all({
      { "jobs", "1", { why = "no stock" } }, { "jobs", "2", { why = "no stock" } },
      { "jobs", "3", { why = "no stock" } }, { "jobs", "4", { why = "bad card" } },
    })
    host:eventually(function() return host:depth("DLQ.jobs") == 4 end)
    local listing = output(host:command({ "dlq", "list" }))
    assert.matches("\n +3  /queue/DLQ.jobs  fussy [^\n]*no stock\n +1  [^\n]*bad card\n$", listing)
    local id = listing:match("(ID:%S+)[^\n]*bad card")
    local shown = output(host:command({ "dlq", "show", id }))
    assert.matches("deadLetterReason +[^\n]*bad card\n", shown)
    assert.matches("body +4\n", shown)
    contains(shown, "listeners/fussy.lua:6")
    assert.equal("would drop 4 dead letters\n", output(host:command({ "dlq", "drop", "--all", "--dry-run" })))
    assert.equal("dropped 1 dead letter\n", output(host:command({ "dlq", "drop", id })))
    refused(host:command({ "dlq", "retry", id }), 1, "not found: " .. id)
    host:configure({ listeners = { fussy = { settings = { mended = true } } } })
    host:reload()
    assert.equal(2, host:json({ "dlq", "retry", "--selector", "deadLetterReason LIKE '%stock'", "--limit", "2" }).count)
    assert.equal("retried 1 dead letter\n", output(host:command({ "dlq", "retry", "--all" })))
    host:eventually(function() assert.same({ "1", "2", "3" }, host:column("SELECT body FROM seen ORDER BY 1")) end)
  end)

  it("shows every dead letter that has one of the ids", function()
    local failing = program.recorder("/topic/news", { before = "ctx:reject('no')" })
    local host = Host.start({ listeners = { a = failing, b = failing } })
    for count, body in ipairs({ "1", "2" }) do
      host:send("/topic/news", body)
      host:eventually(function() return host:depth("DLQ.news") == 2 * count end)
    end
    local all = host:json({ "browse", "DLQ.news" })
    assert.same(all, host:json({ "browse", "DLQ.news", all.messages[1].id, all.messages[3].id }))
    assert.equal(2, #host:json({ "dlq", "show", all.messages[1].id }).messages)
  end)

  it("prints nothing that a terminal would obey", function()
    local echoing = program.recorder("jobs", { activation = "maxDeliveries = 1", before = "error(message.body)" })
    local host = Host.start({ listeners = { echoing = echoing } })
    host:send("jobs", HOSTILE, { ["x\27[1m"] = "\27[2J", JMSXGroupID = "\27[5m" })
    host:eventually(function() return host:depth("DLQ.jobs") == 1 end)
    for _, words in ipairs({ { "status" }, { "browse", "DLQ.jobs" }, { "dlq", "list" }, { "dlq", "show" } }) do
      local shown = harmless(output(host:command(words)))
      contains(shown, "\\x1b]0;title")
      lacks(shown, "\226\128\174")
      assert.is_table(json.decode(harmless(output(host:command({ words[1], "--json", words[2] })))))
    end
    harmless(host:command({ "pause", HOSTILE }).stderr)
  end)

  it("status shows depths and what needs attention", function()
    local host = Host.start({
      config = { connections = { away = { adapter = "stomp", url = "tcp://127.0.0.1:" .. system.free_port() } } },
      listeners = {
        flaky = program.recorder("jobs", {
          activation = [[messageSelector = "n = 1", redeliveryDelay = "1h"]], before = "error('try later', 0)",
        }),
        outside = program.recorder("/queue/theirs", { activation = 'connectionFactoryLookup = "away"' }),
      },
    })
    contains(host:log(), "every listener on /queue/jobs has a selector")
    host:send_all({ { "jobs", "a", { n = 1 } }, { "jobs", "b", { n = 2 } } })
    host:write_listener("typo", "retrun {}")
    host:reload()
    host:eventually(function()
      local shown = output(host:command({ "status" }))
      assert.matches("\nflaky +running +/queue/jobs ", shown)
      assert.matches("\n/queue/jobs +2 ", shown)
      assert.matches("\naway +stomp +inbound +outside +disconnected", shown)
      contains(shown, "! /queue/jobs has 1 message in retry: try later")
      contains(shown, "! /queue/jobs has 1 message that no selector wants")
      contains(shown, "! typo failed to load: listeners/typo.lua:1:")
    end)
  end)

  it("reload fails for a listener whose connection has gone, until it is back", function()
    local config = { connections = { drop = { adapter = "files", directory = "drop" } } }
    local host = Host.start({
      config = config,
      files = { ["drop/.keep"] = "" },
      listeners = { outside = program.recorder(".", { activation = 'connectionFactoryLookup = "drop"' }) },
    })
    host:configure({})
    refused(host:command({ "reload" }), 1, "the configuration has no connection drop")
    host:configure(config)
    assert.equal("unchanged", host:json({ "reload" }).listeners[1].result)
  end)

  it("backup makes a copy from which a host starts", function()
    local host = Host.start({ listeners = { jobs = program.recorder("jobs") } })
    program.probe(host, "jobs")
    host:send("waiting", "kept")
    assert.matches("^wrote /.*/copy.db %(", output(host:command({ "backup", "copy.db" })))
    refused(host:command({ "backup", "copy.db" }), 1, "copy.db")
    refused(host:command({ "backup", "caf\233.db" }), 2, "path: is not UTF-8")
    host:send("waiting", "later")
    host:kill()
    local env = { MOONBEAN_URL = false, MOONBEAN_HTTP = "off" }
    output(host:command({ "backup", "offline.db", "--db", host.db }, { env = env }))
    for copy, expected in pairs({ ["copy.db"] = { "kept" }, ["offline.db"] = { "kept", "later" } }) do
      local restored = Host.start({ files = { ["moonbean.db"] = system.read(host.dir .. "/" .. copy) } })
      assert.same(expected, bodies(restored, "waiting"))
      assert.equal(1, restored:value("SELECT count(*) FROM seen"))
    end
  end)

  it("works over TLS, given the authority", function()
    local host = Host.new({
      schemes = { nng = "tls+tcp", stomp = "tls+tcp", http = "https" },
      config = { tls = { certificate = "host.crt", key = "host.key" } },
      env = { MOONBEAN_TOKEN = "secret" },
    })
    output(system.run({
      "openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=host",
      "-addext", "subjectAltName=DNS:localhost", "-keyout", "host.key", "-out", "host.crt",
    }, { cwd = host.dir }))
    host:restart()
    local env = { MOONBEAN_URL = "https://localhost:" .. host.http_port }
    refused(host:command({ "status" }, { env = env }), 1, "certificate")
    env.MOONBEAN_CA = "host.crt"
    output(host:command({ "send", "jobs", "private" }, { env = env }))
    assert.equal("private\n", output(host:command({ "receive", "jobs", "--limit", "1" }, { env = env })))
  end)
end)
