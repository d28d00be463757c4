-- Posts events to a bulk API, 500 at a time, or whatever has come after five seconds. It needs
--   listeners = { event_sink = { settings = { url = "https://..." } } }

---@type moonbean.MessageListener
return {
  activationConfig = { destinationLookup = "events", batchSize = 500, batchWait = "5s" },

  onMessages = function(messages, ctx)
    local events = {}
    for _, message in ipairs(messages) do
      local readable, event = pcall(message.json, message)
      if readable then
        -- A crash just after the post repeats it, so each event carries an id to be known by.
        events[#events + 1] = { id = message.id, event = event }
      else
        message:reject(tostring(event))
      end
    end
    if #events == 0 then return end
    local reply = ctx.http:request({ url = assert(ctx.settings.url, "no url is set"), body = events })
    if reply.status == 429 then return ctx:backOff(reply.headers["retry-after"] or "30s") end
    -- The batch is split at once, until the event that the API refuses is alone.
    if reply.status == 400 or reply.status == 422 then return ctx:reject(reply.body) end
    if reply.status >= 300 then error("the API answered " .. reply.status) end
  end,
}
