-- The host's status in Prometheus' text format.
local holds = require("moonbean.host.api.holds")
local json = require("moonbean.json")
local status = require("moonbean.host.api.status")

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

local SUBJECTS_PER_STEP = 2048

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
  { "timers", "gauge", "Keyed timers that are not due yet.", from = function(host) return host.timers.waiting end },
  { "timers_fired_total", "counter", "Keyed timers that fell due.",
    from = function(host) return host.timers.fired end },
  { "timers_withdrawn_total", "counter", "Keyed timers that were cancelled or replaced.",
    from = function(host) return host.timers.withdrawn end },
  { "step_results", "gauge", "Results of ctx:step that are kept for unfinished messages and dead letters.",
    from = function(host) return host.steps.kept end },
  { "steps_total", "counter", "Results of ctx:step that were stored.",
    from = function(host) return host.steps.stored end },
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
  { "data_source_commits_total", "counter", "Transactions committed in PostgreSQL.", from = "commits" },
  { "data_source_conflicts_total", "counter", "Transactions that met another, and ran again.", from = "conflicts" },
  { "data_source_repeats_total", "counter", "Redeliveries that had already taken effect.", from = "repeatsSkipped" },
  { "data_source_connections", "gauge", "The host's connections to its data source.", from = "dataSourceConnections" },
  { "data_source_busy_connections", "gauge", "Those that are in use.", from = "dataSourceConnectionsInUse" },
  { "long_holds_total", "counter", "Calls that held the database's writer for 250 ms or more.", from = "longHolds" },
  { "handler_duration_seconds", "histogram", "Time taken by one call of onMessage.", from = "handlerTime" },
}

---@type moonbean.Metric[]
local HOLD = {
  { "held", "gauge", "Whether this reason holds the whole listener.", from = "whole" },
  { "held_keys", "gauge", "How many values of its limitKey this reason holds.", from = "keys" },
  { "held_until_seconds", "gauge", "When the hold ends, or the next try is due.",
    from = function(hold) return hold.untilTime and hold.untilTime / 1000 end },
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

---@type moonbean.Metric[]
local SCHEDULE = {
  { "next_time_seconds", "gauge", "When the schedule is next due.",
    from = function(schedule) return schedule.nextTime and schedule.nextTime / 1000 end },
  { "held", "gauge", "Whether a failure holds it up.", from = function(schedule) return schedule.lastError ~= nil end },
}

local function label(name, value)
  -- A name that comes from a file need not be UTF-8, and a label must be.
  local text = value:find("[\128-\255]") and json.decode(json.encode(value, { lossy = true })) or value
  return name .. '="' .. text:gsub('[\\"\n]', ESCAPES) .. '"'
end

--- One metric's values, for each subject in turn. The text groups samples by metric, and numbers
--- take far less room than the subjects or the text would.
---@class moonbean.MetricColumn
---@field metric moonbean.Metric
---@field from string|fun(subject: any): any
---@field outcome string? a label
---@field values (number|moonbean.Histogram|false)[]

---@class moonbean.MetricFamily
---@field prefix string
---@field columns moonbean.MetricColumn[]
---@field labels string[] each subject's
local Family = {}
Family.__index = Family

---@param list moonbean.Metric[]
---@return moonbean.MetricFamily
local function new_family(prefix, list)
  local columns = {}
  for _, metric in ipairs(list) do
    for _, from in ipairs(metric.outcomes or { metric.from }) do
      local outcome = metric.outcomes and label("outcome", OUTCOME_LABELS[from] or from)
      columns[#columns + 1] = { metric = metric, from = from, outcome = outcome, values = {} }
    end
  end
  return setmetatable({ prefix = prefix, columns = columns, labels = {} }, Family)
end

---@param labels string
function Family:add(subject, labels)
  local index = #self.labels + 1
  self.labels[index] = labels
  for _, column in ipairs(self.columns) do
    local value
    if type(column.from) == "function" then value = column.from(subject) else value = subject[column.from] end
    if type(value) == "boolean" then value = value and 1 or 0 end
    column.values[index] = value or false
  end
  return self
end

---@param extra string?
local function sample(write, name, labels, extra, value)
  local text = (" %.16g\n"):format(value)
  if labels == "" and not extra then return write(name, text) end
  write(name, "{", labels, extra and labels ~= "" and "," or "", extra or "", "}", text)
end

---@param histogram moonbean.Histogram
local function buckets(write, name, labels, histogram)
  local total = 0
  for index, count in ipairs(histogram.counts) do
    total = total + count
    local bound = histogram.bounds[index]
    sample(write, name .. "_bucket", labels, bound and ('le="%.12g"'):format(bound) or 'le="+Inf"', total)
  end
  sample(write, name .. "_sum", labels, nil, histogram.sumSeconds)
  sample(write, name .. "_count", labels, nil, total)
end

---@param request moonbean.ApiRequest
function Family:write(request)
  local write, previous = request.write, nil
  for _, column in ipairs(self.columns) do
    local metric = column.metric
    local name = self.prefix .. metric[1]
    if metric ~= previous then write(("# HELP %s %s\n# TYPE %s %s\n"):format(name, metric[3], name, metric[2])) end
    previous = metric
    for index, labels in ipairs(self.labels) do
      local value = column.values[index]
      if type(value) == "table" then
        buckets(write, name, labels, value)
      elseif value then
        sample(write, name, labels, column.outcome, value)
      end
      if index % SUBJECTS_PER_STEP == 0 then request.rest() end
    end
  end
end

-- Every reason has its samples, so that a series does not start with the hold.
---@param listener moonbean.ListenerReport
local function add_holds(family, listener)
  for _, reason in ipairs(holds.REASONS) do
    local sum = { whole = false }
    for _, hold in ipairs(listener.holds) do
      if hold.reason == reason then
        sum = { whole = sum.whole or not hold.keys, keys = hold.keys, untilTime = sum.untilTime or hold.untilTime }
      end
    end
    family:add(sum, label("listener", listener.name) .. "," .. label("reason", reason))
  end
end

---@param request moonbean.ApiRequest
function metrics.write(request)
  local destinations, seen = new_family("moonbean_destination_", DESTINATION), {}
  local host = status.collect(request, function(destination)
    -- Temporary queues come and go with single requests, and each name would be a new series.
    if destination.kind == "temporary" then return end
    -- One that is deleted and made again meanwhile comes twice.
    local labels = label("destination", destination.name)
      .. (destination.connection and "," .. label("connection", destination.connection) or "")
    if not seen[labels] then destinations:add(destination, labels) end
    seen[labels] = true
  end)
  local listeners, held = new_family("moonbean_listener_", LISTENER), new_family("moonbean_listener_", HOLD)
  for _, listener in ipairs(host.listeners) do
    listeners:add(listener, label("listener", listener.name))
    add_holds(held, listener)
  end
  local connections = new_family("moonbean_connection_", CONNECTION)
  for _, link in ipairs(host.connections) do
    connections:add(link, label("connection", link.connection) .. "," .. label("direction", link.direction) .. ","
      .. label("listener", link.listener or ""))
  end
  local schedules = new_family("moonbean_schedule_", SCHEDULE)
  for _, schedule in ipairs(host.schedules) do
    schedules:add(schedule, label("schedule", schedule.name))
  end
  local build = { { "build_info", "gauge", "The version, as a label.", from = function() return 1 end } }
  new_family("moonbean_", build):add(host, label("version", host.version)):write(request)
  new_family("moonbean_", HOST):add(host, ""):write(request)
  destinations:write(request)
  listeners:write(request)
  held:write(request)
  connections:write(request)
  schedules:write(request)
end

return metrics
