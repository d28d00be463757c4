---@meta moonbean.native.broker
-- The broker, for cold code in any of the host's Lua states. Failures return nil, text and a code.

---@alias moonbean.Broker lightuserdata
---@alias moonbean.FaultCode
---| "invalid"
---| "too_large"
---| "denied"
---| "not_found"
---| "conflict"
---| "full"
---| "over_quota"
---| "no_space"
---| "unavailable"
---| "damaged"
---| "system"

---@class moonbean.Histogram
---@field bounds number[] upper bounds in seconds
---@field counts number[] for each bucket alone; one more than the bounds
---@field sumSeconds number

---@class moonbean.QueueStatus
---@field name string canonical; also /subscription/, /inbound/ and /outbound/ names
---@field kind "queue"|"topic"|"temporary"|"subscription"|"inbound"|"outbound"|"pending"
---@field depth number every message that is not finished, the next three included
---@field inFlight number
---@field delayed number
---@field retrying number
---@field lastError string? of the messages in retry
---@field unmatched number waiting messages that no consumer's selector wants
---@field oldestAgeMs number?
---@field consumers string[]
---@field maxDepth number?
---@field topic string? a subscription's pattern
---@field selector string? a subscription's
---@field durable boolean?
---@field orphan boolean? a durable subscription with no consumer
---@field expired number since the database was made
---@field unwanted number since the database was made: published to a topic, and no subscription wanted it
---@field enqueued number this and the rest count from the host's start
---@field acknowledged number
---@field failed number
---@field deadLettered number
---@field duplicates number
---@field waitingForRoomIn string? the full queue that holds up one of its listeners
---@field damaged number found damaged on disk, and set aside

--- One reason why a listener, or some of its keys, gets no message now.
---@class moonbean.Hold
---@field listener string?
---@field reason moonbean.HoldReason
---@field untilTime number? when it ends, or the next try is due
---@field keys number? how many it holds, unless it holds the whole listener
---@field cause string?

---@alias moonbean.HoldReason
---| "paused"
---| "threads"
---| "dataSource"
---| "circuitBreaker"
---| "backOff"
---| "fullDestination"
---| "rateLimit"
---| "maxSessionPerKey"

---@class moonbean.BrokerStatus
---@field destinations moonbean.QueueStatus[]
---@field holds moonbean.Hold[] of those destinations' listeners
---@field nextPage number? unless these are the last destinations
---@field databaseBytes number
---@field walBytes number
---@field timers { waiting: number, fired: number, withdrawn: number } the last two since the host started
---@field steps { kept: number, stored: number } results that are kept now, and those stored since then
---@field walHeld string? what keeps the WAL from being emptied
---@field refusing string? why producers are being refused
---@field commitTime moonbean.Histogram
---@field writerWait moonbean.Histogram

--- A stored message: the fields of a listener's `message`, as a plain table.
---@class moonbean.StoredMessage
---@field id string
---@field letterId string? a dead letter's own id: the letters of one published message share `id`
---@field body string
---@field bodyBytes number the whole body's length
---@field properties table<string, any>
---@field destination string
---@field timestamp number
---@field correlationId string?
---@field replyTo string?
---@field type string?
---@field contentType string?
---@field groupId string?
---@field priority number
---@field expiration number
---@field deliveryTime number
---@field deliveryMode "PERSISTENT"|"NON_PERSISTENT"
---@field deliveryCount number attempts used so far
---@field state "waiting"|"delayed"|"retrying"|"in flight"

---@class moonbean.Walk
---@field connection string? the PostgreSQL connection that has the queue
---@field queue string a canonical name, as in the status
---@field action "browse"|"remove"|"retry"|"move" `retry` sends dead letters back and skips other messages
---@field target string? where `move` sends them; canonical
---@field selector string?
---@field ids string[]? of messages or of letters
---@field limit number? the most messages to match in this step
---@field dryRun boolean? only counts what the action would change
---@field bodyLimit number? bodies are cut to this length
---@field cursor string? from the step before

local broker = {}

---@param options { path: string, dedupWindowMs: number?, diskReserveBytes: number? }
---@return moonbean.Broker?, string?, moonbean.FaultCode?
function broker.open(options) end

---@param handle moonbean.Broker
function broker.close(handle) end

--- Replaces the declared destinations. Names are canonical.
---@param handle moonbean.Broker
---@param policies { destination: string, maxDepth: number?, expiryQueue: string? }[]
function broker.declare(handle, policies) end

--- The canonical spelling of a destination.
---@param text string
---@param pattern boolean? admits topic wildcards
---@return string?, string?, moonbean.FaultCode?
function broker.destination(text, pattern) end

--- Sends messages and stores values in one commit, and waits for it.
---@param handle moonbean.Broker
---@param messages { headers: table<string, string>, body: string }[] headers by their frame names
---@param values table<string, string|false>? for `read`; false deletes
---@return true?, string?, moonbean.FaultCode?
function broker.commit(handle, messages, values) end

---@param handle moonbean.Broker
---@param key string
---@return string?
function broker.read(handle, key) end

---@param handle moonbean.Broker
---@param page { after: number?, limit: number? }? only so many destinations, after a `nextPage`
---@return moonbean.BrokerStatus
function broker.status(handle, page) end

--- Only the status's `refusing`, which is cheap.
---@param handle moonbean.Broker
---@return string?
function broker.refusal(handle) end

--- One bounded step through a queue, in delivery order, of the messages that were there at the
--- first step. `remove` and `retry` skip messages in flight, and return once they are committed.
--- `messages` is filled for `browse` alone; `cursor` is nil at the end.
---@param handle moonbean.Broker
---@param walk moonbean.Walk
---@return { count: number, messages: moonbean.StoredMessage[], cursor: string? }?, string?, moonbean.FaultCode?
function broker.walk(handle, walk) end

--- Deletes a queue, a topic or a durable subscription that has no consumer, and returns how many
--- messages it held. That is on disk once a later `commit`, which may be empty, has succeeded.
---@param handle moonbean.Broker
---@param name string canonical
---@param onlyIfEmpty boolean?
---@return number?, string?, moonbean.FaultCode?
function broker.delete(handle, name, onlyIfEmpty) end

--- Makes a queue's retries and snoozes due, ends its listeners' back-offs, and has their open
--- breakers probe. Returns how many messages it brought forward.
---@param handle moonbean.Broker
---@param name string canonical
---@return number?, string?, moonbean.FaultCode?
function broker.retry_now(handle, name) end

--- Milliseconds until a retry is next due or a hold next ends; very many if there is none.
---@param handle moonbean.Broker
---@return number
function broker.due_in(handle) end

--- Moves the clocks forwards and acts on whatever falls due, for users' tests.
---@param handle moonbean.Broker
---@param milliseconds number
function broker.advance(handle, milliseconds) end

return broker
