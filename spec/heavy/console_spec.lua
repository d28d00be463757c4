local Browser = require("spec.support.browser")
local Host = require("spec.support.host")
local curl = require("spec.support.curl")
local damage = require("spec.support.damaged_host")

local TOKEN = "an-admin-token-for-specs"
local MARKUP = [[<img src=x onerror="document.title='run'"><b id="markup">'&amp;]]

local LISTENERS = {
  orders = [[return {
    activationConfig = { destinationLookup = "orders", maxDeliveries = 1 },
    onMessage = function(message, ctx)
      local mended = io.open("mended")
      if mended then mended:close() elseif message.properties.why then error(message.properties.why, 0) end
      if message.replyTo then ctx:reply("echo " .. message.body) end
    end,
  }]],
}

describe("the console", function()
  local browser, host

  local function start(options)
    host = Host.start(options or { listeners = LISTENERS })
    browser:visit(host.http_url)
  end

  local function assert_no_markup()
    assert.same({ "Moonbean", 0 },
      browser:run("return [document.title, document.querySelectorAll('main img, #markup').length]"))
  end

  setup(function() browser = Browser.open() end)

  after_each(function()
    assert.same({}, browser:complaints())
    browser:visit("about:blank")
  end)

  it("draws rate, latency and depth as they change, with nothing from outside", function()
    start()
    browser:await("Messages a second")
    host:eventually(function()
      host:send_all({ { "orders", "x" }, { "unread", "x" } })
      return browser:run([[return [...document.querySelectorAll(".chart")].filter((chart) =>
        chart.querySelector(".first .line").getAttribute("d").includes("L") &&
        parseFloat(chart.querySelector(".legend .first b").textContent) > 0).length]]) == 3
    end)
    assert.same({}, browser:run([[return performance.getEntriesByType("resource").map((entry) => entry.name)
      .filter((name) => !name.startsWith(location.origin + "/"))]]))
  end)

  it("shows listeners' states and errors, and pauses, resumes and reloads them", function()
    start()
    host:send("orders", "x", { why = MARKUP })
    browser:await(MARKUP)
    browser:click("Pause")
    browser:await("paused")
    assert.equal("paused", host:listener("orders").state)
    browser:click("Resume")
    browser:await("running")
    host:write_listener("broken", "return {")
    browser:click("Reload scripts")
    browser:await("broken.lua:1:")
    assert_no_markup()
  end)

  it("browses messages, whose text stays text", function()
    start()
    local messages = { { MARKUP, MARKUP, { [MARKUP] = MARKUP, n = 0 } }, { MARKUP, "\255\254", { n = 1 } } }
    for n = 2, 60 do
      messages[n + 1] = { MARKUP, "number " .. n, { n = n } }
    end
    host:send_all(messages)
    browser:click("<img src=x")
    browser:click("<img src=x", "//details")
    browser:await("Properties")
    assert.equal(MARKUP, browser:run("return document.querySelector('pre.body').textContent"))
    browser:click("(binary)")
    browser:await("//4=")
    browser:click("Show more")
    browser:await("number 60")
    assert_no_markup()
    browser:type("selector", "n = 7")
    browser:click("Browse")
    host:eventually(function() return browser:run("return document.querySelectorAll('details').length") == 1 end)
    browser:type("selector", "n = = 7")
    browser:click("Browse")
    browser:await("column 5")
  end)

  it("shows dead letters with tracebacks, and retries and drops them", function()
    start()
    host:send_all({
      { "orders", "first", { why = MARKUP } },
      { "orders", "second", { why = MARKUP } },
      { "orders", "third", { why = MARKUP } },
      { "orders", "fourth", { why = "hopeless" } },
    })
    host:eventually(function() return host:depth("DLQ.orders") == 4 end)
    host:write("mended", "")
    browser:click("Dead letters")
    browser:click("Show")
    browser:click("second")
    browser:await("orders.lua:5")
    assert_no_markup()
    browser:click("Retry this one", "//details[@open]")
    browser:await("3 dead letters")
    browser:click("Retry", "//*[@class='group']")
    browser:await("Retried 2 dead letters")
    host:eventually(function() return host:listener("orders").acknowledged == 3 and not browser:text():find("<img") end)
    browser:click("Drop")
    browser:accept_dialogue()
    browser:await("0 dead letters")
    assert.equal(0, host:depth("DLQ.orders"))
  end)

  it("says what holds a listener, and for how long", function()
    local source = require("spec.support.caller").source({ rateLimit = "1/d" })
    start({ listeners = { caller = source }, files = { ["wait."] = "7200" } })
    host:send("q", "x")
    browser:await("backing off, 2 h left")
    browser:await("rate limited, 1 d left")
  end)

  it("drops one subscription's dead letter, and not the others of that message", function()
    local function subscriber(why)
      return ([[return {
        activationConfig = { destinationLookup = "/topic/t", maxDeliveries = 1 },
        onMessage = function() if not io.open("mended") then error(%q, 0) end end,
      }]]):format(why)
    end
    start({ listeners = { a = subscriber("alpha"), b = subscriber("beta"), c = subscriber("gamma\255") } })
    host:send("/topic/t", "shared")
    host:eventually(function() return host:depth("DLQ.t") == 3 end)
    host:write("mended", "")
    browser:click("Dead letters")
    local function group(reason)
      return ("//*[@class='group'][.//code[contains(., '%s')]]"):format(reason)
    end
    browser:click("Drop", group("gamma"))
    browser:accept_dialogue()
    browser:await("2 dead letters")
    browser:click("Show", group("beta"))
    browser:click("shared", group("beta"))
    browser:await("DL:")
    browser:click("Drop this one")
    browser:accept_dialogue()
    host:eventually(function() return not browser:text():find("beta") end)
    local left = curl.browse(host, "DLQ.t")
    assert.same({ 1, "a" }, { #left, left[1].properties.deadLetterListener })
  end)

  it("warns of damaged messages", function()
    host = damage.host_with_damaged_message("ledger")
    browser:visit(host.http_url)
    browser:await("Found damaged on disk, and set aside among the dead letters: 1 message.")
    browser:await("1 damaged")
  end)

  it("sends a test message, and shows a refusal or a reply", function()
    start()
    browser:click("Send")
    browser:type("destination", "trial?#")
    browser:type("headers", "region=a&b=é\npriority=high")
    browser:type("body", '{"id": 1}')
    browser:click("Send", "//form")
    browser:await("priority: expected 0 to 9")
    browser:type("headers", "region=a&b=é")
    browser:click("Send", "//form")
    browser:await("Sent ID:")
    local message = curl.browse(host, "trial?#")[1]
    assert.same({ '{"id": 1}', "application/json", { region = "a&b=é" } },
      { message.body, message.contentType, message.properties })
    browser:type("destination", "/queue/orders")
    browser:click("Wait for a reply")
    browser:click("Send", "//form")
    browser:await('echo {"id": 1}')
  end)

  it("refuses a destination that would become the name of a new queue", function()
    start()
    for _, spelling in ipairs({ "java:/jms/queue/orders", "topic://prices", "/queues/orders" }) do
      browser:visit(host.http_url)
      browser:click("Send")
      browser:type("destination", spelling)
      browser:click("Send", "//form")
      browser:await("Write the destination as NAME")
    end
    for _, destination in ipairs(host:status().destinations) do
      assert.equal(0, destination.depth)
    end
  end)

  it("asks for a token, and says when the host is gone", function()
    start({ listeners = LISTENERS, env = { MOONBEAN_TOKEN = TOKEN } })
    browser:type("token", "not-the-token-of-anybody")
    browser:click("Sign in")
    host:eventually(function() return browser:run("return !!document.querySelector('.gate .notice.bad')") end)
    browser:type("token", TOKEN)
    browser:click("Sign in")
    browser:await("running")
    host:stop()
    browser:await("The host does not answer")
    host:restart()
    browser:await("ready")
    browser:click("Sign out")
    browser:await("Sign in")
    assert.equal(0, browser:run("return sessionStorage.length"))
  end)

  it("is the only page that can send to its host", function()
    start()
    local other = Host.start()
    browser:visit(other.http_url .. "/healthz")
    browser:run([[return fetch(arguments[0], { method: "POST", body: "x", mode: "no-cors" }).then(() => true)]],
      host.http_url .. "/queue/foreign")
    assert.equal(0, host:depth("foreign"))
  end)
end)
