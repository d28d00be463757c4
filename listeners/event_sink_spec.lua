local json = require("moonbean.json")
local testing = require("moonbean.testing")

describe("the event sink", function()
  local host, posted, status

  before_each(function()
    host = testing.start("event_sink", { settings = { url = "https://api.example/bulk" }, realTime = false })
    posted, status = {}, 200
    host:fakeHttp(function(request)
      if request.body:find("forbidden") then return { status = 422, body = "a forbidden event" } end
      if status == 200 then posted[#posted + 1] = #json.decode(request.body) end
      return { status = status }
    end)
  end)

  local function send(count)
    for n = 1, count do
      host:send("events", { n = n })
    end
  end

  it("posts 500 at a time, and the rest after five seconds", function()
    send(520)
    host:advance("5s")
    assert.same({ 500, 20 }, posted)
  end)

  it("posts a batch again, whole, after a failure", function()
    status = 503
    send(30)
    host:advance("5s")
    status = 200
    host:advance("2s")
    assert.same({ 30 }, posted)
  end)

  it("dead-letters only the events that are unreadable or refused", function()
    send(5)
    host:send("events", "{ not JSON")
    host:send("events", { kind = "forbidden" })
    send(5)
    host:advance("5s")
    assert.equal(2, #host:deadLetters())
    assert.same({}, host:messages("events"))
  end)
end)
