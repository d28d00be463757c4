---@meta moonbean.native.client
-- The command line's clients. Failures return nil, text and a code. Every call blocks.

---@class moonbean.ClientOptions
---@field url string of the host's NNG port for a sender, and of its STOMP port for a session
---@field token string?
---@field ca string? a PEM file of authorities for tls+tcp; the system's by default
---@field timeoutMs number? how long the host may take to answer; 30 s by default

--- Sends over NNG in atomic batches, in order, filling one while the one before is in flight. Each
--- has a dedup id, so a resend never duplicates. After a failure only `confirmed` and `close` work.
---@class moonbean.Sender
local Sender = {} -- luacheck: ignore 241

--- Sets the headers, by their frame names and `destination` included, of the messages that follow.
---@param headers table<string, string>
function Sender:headers(headers) end

--- Adds a message, and sends the batch if that fills it.
---@param body string
---@return true?, string?, moonbean.FaultCode?
function Sender:send(body) end

--- Sends what is left, and waits until all is confirmed. Call it when the input pauses, too.
---@return true?, string?, moonbean.FaultCode?
function Sender:flush() end

--- How many messages are confirmed: always the first so many.
---@return number
function Sender:confirmed() end

function Sender:close() end

---@class moonbean.Frame
---@field command string
---@field headers table<string, string>
---@field body string

--- A STOMP 1.2 connection. To make a request, SEND with `reply-to:/temp-queue/NAME`: the reply is
--- the next MESSAGE. To receive, SUBSCRIBE with `ack:client`, ACK with `id` set to the MESSAGE's
--- `ack` header, and end with a DISCONNECT that has a `receipt`: prefetched messages then go back
--- at no cost in attempts.
---@class moonbean.Session
local Session = {} -- luacheck: ignore 241

--- Queues a frame, which leaves when `read` next has to wait.
---@param command string
---@param headers table<string, string>
---@param body string?
function Session:write(command, headers, body) end

--- The next frame, or false if none came in time. An ERROR frame is a failure.
---@param timeoutMs number
---@return moonbean.Frame|false|nil, string?, moonbean.FaultCode?
function Session:read(timeoutMs) end

function Session:close() end

local client = {}

---@param options moonbean.ClientOptions
---@return moonbean.Sender?, string?, moonbean.FaultCode?
function client.sender(options) end

---@param options moonbean.ClientOptions
---@return moonbean.Session?, string?, moonbean.FaultCode?
function client.session(options) end

return client
