-- The host's status in Prometheus' text format.
local json = require("moonbean.json")

local metrics = { CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8" }

--- One metric. `from` is a field of the subject or a function of it; a subject whose value is nil
--- has no sample. `outcomes` spreads several fields over the label "outcome".
---@class moonbean.Metric
---@field [1] string the name, less its prefix
---@field [2] "gauge"|"counter"|"histogram"
---@field [3] string the help
---@field from (string|fun(subject: any): any)?
---@field outcomes string[]?

local function state_is(wanted)
  return function(subject) return subject.state == wanted end
end

-- The outcomes whose label is not spelled as their field.
local OUTCOME_LABELS = { deadLettered = "dead_lettered", duplicates = "duplicate" }

---@type moonbean.Metric[]
local HOST = {
  { "ready", "gauge", "Whether every listener has loaded, and producers are not refused.", from = "ready" },
  { "start_time_seconds", "gauge", "When the host started.", from = function(host) return host.startedAt / 1000 end },
  { "refusing", "gauge", "Whether the database makes the host refuse producers.",
    from = function(host) return host.refusing ~= nil end },
  { "database_bytes", "gauge", "Size of the database file.", from = "databaseBytes" },
  { "wal_bytes", "gauge", "Size of the write-ahead log.", from = "walBytes" },
  { "commit_duration_seconds", "histogram", "Time taken by one group commit.", from = "commitTime" },
  { "writer_wait_seconds", "histogram", "Time spent waiting for the database's writer.", from = "writerWait" },
}

---@type moonbean.Metric[]
local DESTINATION = {
  { "depth", "gauge", "Messages that are not finished.", from = "depth" },
  { "in_flight", "gauge", "Messages that a consumer holds.", from = "inFlight" },
  { "delayed", "gauge", "Messages that are not due yet.", from = "delayed" },
  { "retrying", "gauge", "Messages that await a retry.", from = "retrying" },
  { "unmatched", "gauge", "Waiting messages that no selector wants.", from = "unmatched" },
  { "oldest_age_seconds", "gauge", "Age of the oldest message, or 0.",
    from = function(queue) return (queue.oldestAgeMs or 0) / 1000 end },
  { "consumers", "gauge", "Listeners and remote consumers.", from = function(queue) return #queue.consumers end },
  { "max_depth", "gauge", "The declared maxDepth.", from = "maxDepth" },
  { "orphan", "gauge", "Whether a durable subscription has no consumer.", from = "orphan" },
  { "dead_letters", "gauge", "Messages in a dead-letter queue.",
    from = function(queue) return queue.deadLetterQueue and queue.depth or nil end },
  { "damaged_total", "counter", "Messages that were found damaged on disk.", from = "damaged" },
  { "enqueued_total", "counter", "Messages accepted.", from = "enqueued" },
  { "outcomes_total", "counter", "What became of messages and their deliveries.",
    outcomes = { "acknowledged", "failed", "deadLettered", "expired", "unwanted", "duplicates" } },
}

---@type moonbean.Metric[]
local LISTENER = {
  { "running", "gauge", "Whether the listener takes messages.", from = state_is("running") },
  { "paused", "gauge", "Whether the listener is paused.", from = state_is("paused") },
  { "load_failed", "gauge", "Whether the script failed to load the last time.",
    from = function(listener) return listener.loadError ~= nil end },
  { "instances", "gauge", "Lua states.", from = "instances" },
  { "busy_instances", "gauge", "Lua states that are in a call.", from = "busy" },
  { "outcomes_total", "counter", "How calls of onMessage ended.",
    outcomes = { "acknowledged", "failed", "deadLettered", "snoozed" } },
  { "handler_duration_seconds", "histogram", "Time taken by one call of onMessage.", from = "handlerTime" },
}

---@type moonbean.Metric[]
local CONNECTION = {
  { "up", "gauge", "Whether the link is neither connecting nor disconnected.",
    from = function(link) return link.state ~= "connecting" and link.state ~= "disconnected" end },
  { "in_flight", "gauge", "Messages fetched or forwarded, and not yet acknowledged.", from = "inFlight" },
  { "failures_total", "counter", "Connections lost or refused.", from = "failures" },
  { "lost_total", "counter", "Messages that were discarded before the listener got them.", from = "lost" },
  { "outcomes_total", "counter", "Messages that crossed the link.",
    outcomes = { "received", "acknowledged", "skipped", "forwarded", "rejected" } },
}

local ESCAPES = { ["\\"] = "\\\\", ['"'] = '\\"', ["\n"] = "\\n" }

local function label(name, value)
  -- A name that comes from a file need not be UTF-8, and a label must be.
  local text = value:find("[\128-\255]") and json.decode(json.encode(value, { lossy = true })) or value
  return name .. '="' .. text:gsub('[\\"\n]', ESCAPES) .. '"'
end

local function sample(lines, name, labels, extra, value)
  if value == nil then return end
  if type(value) == "boolean" then value = value and 1 or 0 end
  local all = labels and extra and labels .. "," .. extra or labels or extra
  lines[#lines + 1] = (all and name .. "{" .. all .. "}" or name) .. (" %.16g\n"):format(value)
end

---@param histogram moonbean.Histogram
local function buckets(lines, name, labels, histogram)
  local total = 0
  for index, count in ipairs(histogram.counts) do
    total = total + count
    local bound = histogram.bounds[index]
    sample(lines, name .. "_bucket", labels, bound and ('le="%.12g"'):format(bound) or 'le="+Inf"', total)
  end
  sample(lines, name .. "_sum", labels, nil, histogram.sumSeconds)
  sample(lines, name .. "_count", labels, nil, total)
end

---@param metric moonbean.Metric
local function samples(lines, name, metric, subject, labels)
  local from = metric.from
  if metric.outcomes then
    for _, field in ipairs(metric.outcomes) do
      sample(lines, name, labels, 'outcome="' .. (OUTCOME_LABELS[field] or field) .. '"', subject[field])
    end
  elseif metric[2] == "histogram" then
    if subject[from] then buckets(lines, name, labels, subject[from]) end
  elseif type(from) == "function" then
    sample(lines, name, labels, nil, from(subject))
  else
    sample(lines, name, labels, nil, subject[from])
  end
end

---@param family moonbean.Metric[]
---@param labelled fun(subject: any): string?
local function render_family(lines, prefix, family, subjects, labelled)
  local labels = {}
  for index, subject in ipairs(subjects) do
    labels[index] = labelled(subject)
  end
  for _, metric in ipairs(family) do
    local name = prefix .. metric[1]
    lines[#lines + 1] = ("# HELP %s %s\n# TYPE %s %s\n"):format(name, metric[3], name, metric[2])
    for index, subject in ipairs(subjects) do
      samples(lines, name, metric, subject, labels[index])
    end
  end
end

---@param status moonbean.HostStatus
---@return string
function metrics.render(status)
  -- Temporary queues come and go with single requests, and each name would be a new series.
  local lines, lasting = {}, {}
  for _, destination in ipairs(status.destinations) do
    if destination.kind ~= "temporary" then lasting[#lasting + 1] = destination end
  end
  local build = { { "build_info", "gauge", "The version, as a label.", from = function() return 1 end } }
  render_family(lines, "moonbean_", build, { status }, function() return label("version", status.version) end)
  render_family(lines, "moonbean_", HOST, { status }, function() end)
  render_family(lines, "moonbean_destination_", DESTINATION, lasting, function(destination)
    return label("destination", destination.name)
  end)
  render_family(lines, "moonbean_listener_", LISTENER, status.listeners, function(listener)
    return label("listener", listener.name)
  end)
  render_family(lines, "moonbean_connection_", CONNECTION, status.connections, function(link)
    return label("connection", link.connection) .. "," .. label("direction", link.direction) .. ","
      .. label("listener", link.listener or "")
  end)
  return table.concat(lines)
end

return metrics
