local arguments = require("moonbean.cli.arguments")
local events = require("moonbean.native.events")
local failure = require("moonbean.common.failure")
local messages = require("moonbean.cli.messages")
local process = require("moonbean.native.process")
local remote = require("moonbean.cli.remote")
local rules = require("moonbean.common.rules")
local terminal = require("moonbean.cli.terminal")
local units = require("moonbean.common.units")

local must = failure.must

local PREFETCH, ACK_EVERY = 1000, 250
local SIGNAL_CHECK_MS, HOST_TIMEOUT_MS = 200, 30000

-- An orderly end gives back what was fetched and not written, at no cost in attempts.
local function disconnect(session)
  session:write("DISCONNECT", { receipt = "end" })
  local frame, problem
  repeat
    frame, problem = session:read(HOST_TIMEOUT_MS)
  until not frame or frame.command == "RECEIPT"
  session:close()
  return frame, problem or "the host did not confirm the acknowledgements"
end

-- Each message is acknowledged only once it has been written out.
local function consume(session, options)
  local signals, count, unacknowledged = must(events.catch_signals()), 0, nil
  local last_ms = process.monotonic_ms()
  local function acknowledge()
    terminal.flush()
    if unacknowledged then
      session:write("ACK", { id = unacknowledged })
      unacknowledged, last_ms = nil, process.monotonic_ms()
    end
    return next(events.take_signals(signals)) == nil
  end
  while count ~= options.limit do
    local frame = must(session:read(unacknowledged and 0 or math.min(SIGNAL_CHECK_MS, options.timeout or math.huge)))
    if frame then
      messages.print_frame(frame, options.json)
      count, unacknowledged = count + 1, frame.headers.ack
      -- The last acknowledgement would otherwise bring more messages, and leave them marked as redelivered.
      if count == options.limit then session:write("UNSUBSCRIBE", { id = "0" }) end
    end
    if not frame or count % ACK_EVERY == 0 then
      if not acknowledge() then return end
      if not frame and process.monotonic_ms() - last_ms >= (options.timeout or math.huge) then break end
    end
  end
  acknowledge()
  if count < (options.limit or 1) then
    failure.raise("%s, then none for %s", terminal.count(count, "message"), units.show_duration(options.timeout))
  end
end

---@type moonbean.Command
return {
  summary = "Take messages from a queue or a topic, and print them.",
  description = [[
Each body is followed by a newline; --json prints one object a line, with the headers. A message is
acknowledged once it has been written. The command runs until it is interrupted, or as --limit and
--timeout say. It fails if it times out with fewer messages than --limit, or with none. --url may
also be the host's STOMP address.]],
  arguments = { "DESTINATION" },
  options = remote.options({
    messages.SELECTOR,
    messages.limit("stop after this many messages"),
    { name = "timeout", value = "DURATION", rule = arguments.duration, help = "stop when none has come for this long" },
    { name = "subscription", value = "NAME", rule = rules.text,
      help = "use a topic's durable subscription of this name" },
  }),
  run = function(options, given)
    local session = remote.open(options):session()
    session:write("SUBSCRIBE", {
      id = "0",
      destination = given[1],
      ack = "client",
      selector = options.selector,
      ["prefetch-count"] = ("%d"):format(math.min(options.limit or PREFETCH, PREFETCH)),
      ["durable-subscription-name"] = options.subscription,
    })
    local _, problem = failure.catch(consume, session, options)
    local receipt, unconfirmed = disconnect(session)
    if problem or not receipt then return nil, problem or unconfirmed end
  end,
}
