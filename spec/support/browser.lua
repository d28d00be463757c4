-- Drives a headless Chromium through ChromeDriver. It ends with the test or block that opened it.
local curl = require("spec.support.curl")
local json = require("dkjson")
local mime = require("mime")
local system = require("spec.support.system")
local uv = require("luv")

local Browser = {}
Browser.__index = Browser

local NOTHING = setmetatable({}, { __jsontype = "object" })

local function command(url, body, method)
  local response = curl.request(url, { body = body, args = method and { "--request", method } })
  local value = json.decode(response.body).value
  assert(response.status == 200, type(value) == "table" and value.message)
  return value
end

--- `flags` are more for Chromium.
function Browser.open(flags)
  local port = system.free_port()
  local address = "http://127.0.0.1:" .. port
  system.spawn({ "chromedriver", "--port=" .. port })
  system.eventually(function() return command(address .. "/status").ready end)
  local args = {
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--disable-dev-shm-usage", "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--window-size=1360,1000",
    "--user-data-dir=" .. system.temporary_directory(), unpack(flags or {}),
  }
  if uv.getuid() == 0 then args[#args + 1] = "--no-sandbox" end
  local wanted = { ["goog:chromeOptions"] = { args = args }, ["goog:loggingPrefs"] = { browser = "ALL" } }
  local session = command(address .. "/session", { capabilities = { alwaysMatch = wanted } }).sessionId
  local self = setmetatable({ url = address .. "/session/" .. session }, Browser)
  system.defer(function() command(self.url, nil, "DELETE") end)
  return self
end

--- One WebDriver command. With a body it is a POST.
function Browser:call(path, body)
  return command(self.url .. path, body)
end

function Browser:visit(url)
  self:call("/url", { url = url })
end

--- Runs the body of a JavaScript function in the page.
function Browser:run(script, ...)
  return self:call("/execute/sync", { script = script, args = { ... } })
end

local function element(self, xpath)
  return system.eventually(function()
    return "/element/" .. select(2, next(self:call("/element", { using = "xpath", value = xpath })))
  end)
end

--- Clicks the button, link or line that has this text, inside whatever an XPath names.
function Browser:click(text, within)
  local xpath = ("%s//*[self::button or self::a or self::summary or self::label][contains(., '%s')]")
  self:call(element(self, xpath:format(within or "", text)) .. "/click", NOTHING)
end

function Browser:type(name, text)
  local path = element(self, ("//*[@name='%s']"):format(name))
  self:call(path .. "/clear", NOTHING)
  self:call(path .. "/value", { text = text })
end

function Browser:accept_dialogue()
  system.eventually(function() self:call("/alert/accept", NOTHING) end)
end

function Browser:text()
  return self:run("return document.body.innerText")
end

--- Waits until the page shows this plain text.
function Browser:await(text)
  system.eventually(function()
    local shown = self:text()
    assert(shown:find(text, 1, true), ("the page lacks %q:\n%s"):format(text, shown))
  end)
end

--- What the page has logged since the last call, less requests that failed.
function Browser:complaints()
  local texts = {}
  for _, entry in ipairs(self:call("/se/log", { type = "browser" })) do
    if entry.source ~= "network" and entry.level == "SEVERE" then texts[#texts + 1] = entry.message end
  end
  return texts
end

function Browser:screenshot(path)
  system.write(path, (mime.unb64(self:call("/screenshot"))))
end

return Browser
