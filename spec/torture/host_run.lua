-- One process of a host, with a count of the signs in its log so far.
local Run = {}
Run.__index = Run

local SIGNS = { "faulty disk: %a+", "restarting" }
local DAMAGE = { "malformed", "damaged", "not a database" }

function Run.launch(host)
  local process = host:launch().process
  return setmetatable({ process = process, log = assert(io.open(process.stderr_path)), rest = "", counts = {} }, Run)
end

local function read_line(self, line)
  for _, sign in ipairs(SIGNS) do
    local found = line:match(sign)
    if found then self.counts[found] = self:count(found) + 1 end
  end
  for _, word in ipairs(DAMAGE) do
    assert(not line:find(word, 1, true), "corrupt: " .. line)
  end
  if line:find("moonbean is ready") then self.state = "ready" end
  if line:find("moonbean is not ready") then self.state = "not ready" end
  if line:find("restarting") then self.state = nil end
end

--- Reads what is new in the log. `state` becomes "ready", "not ready", or nil while the host starts.
function Run:follow()
  self.rest = (self.rest .. self.log:read("*a")):gsub("([^\n]*)\n", function(line)
    read_line(self, line)
    return ""
  end)
end

function Run:count(sign)
  return self.counts[sign] or 0
end

return Run
