local failure = require("moonbean.common.failure")
local input = require("moonbean.cli.input")
local messages = require("moonbean.cli.messages")
local naming = require("moonbean.native.naming")
local process = require("moonbean.native.process")
local remote = require("moonbean.cli.remote")
local shared_sender = require("moonbean.cli.shared_sender")
local tables = require("moonbean.common.tables")
local terminal = require("moonbean.cli.terminal")

local must = failure.must

local PROGRESS_MS = 1000

local function send_lines(sender, path, limit, headers)
  local id, started_ms, reports = headers[naming.HEADER.dedupId], process.monotonic_ms(), 0
  input.lines(path, limit, {
    line = function(body, number)
      -- An empty id is none. Numbered, it would be one that every file shares.
      if id and id ~= "" then
        headers[naming.HEADER.dedupId] = id .. ":" .. number
        sender:headers(headers)
      end
      must(sender:send(body))
    end,
    pause = function(idle)
      if idle then must(sender:flush()) end
      local elapsed_ms = process.monotonic_ms() - started_ms
      if elapsed_ms >= (reports + 1) * PROGRESS_MS then
        local count = sender:confirmed()
        reports = math.floor(elapsed_ms / PROGRESS_MS)
        terminal.progress(("%s sent, %d a second"):format(terminal.count(count, "message"), count * 1000 / elapsed_ms))
      end
    end,
  })
  return true
end

---@type moonbean.Command
return {
  summary = "Send a message, or one for each line of a file.",
  description = [[
With no BODY, standard input is the body. The command succeeds once every message is on disk. --url
may also be the host's NNG address.

With --lines, blank lines are skipped, and a failure says how many messages were sent. Add --dedup-id
to make the file safe to send again: each line's id is then ID:NUMBER.]],
  arguments = { "DESTINATION", "[BODY]" },
  options = remote.options(tables.joined({
    { name = "lines", value = "FILE", help = "send each line of a JSON Lines or text file; - is standard input" },
    { name = "reply-to", value = "DESTINATION", help = "where a reply should go" },
    { name = "connection", value = "NAME", help = "send to a queue or topic in this PostgreSQL connection" },
  }, messages.HEADER_OPTIONS)),
  run = function(options, arguments)
    local destination, body = unpack(arguments)
    if body and options.lines then failure.usage("give a BODY or --lines, not both") end
    local headers = messages.headers(destination, options)
    local host = remote.open(options)
    local sender = options.connection and shared_sender(host, options.connection) or host:sender()
    sender:headers(headers)
    local _, problem = failure.catch(function()
      if options.lines then return send_lines(sender, options.lines, host.body_limit, headers) end
      must(sender:send(body or input.body(host.body_limit)))
    end)
    -- After a bad line too, so that the count is exact.
    local flushed, refusal = sender:flush()
    local count = sender:confirmed()
    sender:close()
    terminal.progress(nil)
    local sent = terminal.count(count, "message")
    if problem or not flushed then
      problem = problem or refusal
      return nil, options.lines and ("%s (%s confirmed)"):format(problem, sent) or problem
    end
    host:show({ destination = destination, sent = count }, "sent %s to %s", sent, destination)
  end,
}
