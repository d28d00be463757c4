---@meta
-- What a listener sees, for the Lua language server. `moonbean new` copies this beside the scripts.
-- Put `---@type moonbean.MessageListener` above a script's `return` to have it all completed.

--- Milliseconds, or text with a unit: "250ms", "5s", "10m", "24h".
---@alias moonbean.Duration number|string
---@alias moonbean.DeliveryMode "PERSISTENT"|"NON_PERSISTENT"

---@class moonbean.MessageListener
---@field name string? the file's name by default
---@field identity string? what its once keys, pause and subscription are stored under; its first name by default
---@field activationConfig moonbean.ActivationConfig
---@field migrations table<string, string>? SQL by name; each runs once, in the order of the names
---@field onMessage (fun(message: moonbean.Message, ctx: moonbean.Context): any, moonbean.SendOptions?)?
---@field onMessages (fun(messages: moonbean.Message[], ctx: moonbean.Context): any, moonbean.SendOptions?)? for batches
---@field onStart (fun(ctx: moonbean.Context): any)? once for each instance
---@field onStop (fun(ctx: moonbean.Context): any)? once for each instance

---@class moonbean.ActivationConfig
---@field destinationLookup string? required: "orders", "/queue/orders" or "/topic/prices.#"
---@field destinationType "queue"|"topic"|string|nil from the name by default
---@field messageSelector string? such as "region = 'EU' AND amount > 100"
---@field subscriptionDurability "Durable"|"NonDurable"|nil Durable by default
---@field subscriptionName string? the listener's identity by default
---@field clientId string?
---@field shareSubscriptions boolean? lets several consumers share one subscription
---@field connectionFactoryLookup string? a connection in the configuration
---@field dataSourceLookup string? a postgres connection, for ctx.db and the migrations
---@field isolation "serializable"|"repeatable read"|"read committed"|nil there; serializable by default
---@field transactionAttribute "REQUIRED"|"NOT_SUPPORTED"|nil REQUIRED by default
---@field transactionManagement "CONTAINER"|"BEAN"|nil BEAN gives ctx:transaction
---@field acknowledgeMode "Auto-acknowledge"|"Dups-ok-acknowledge"|nil both do the same
---@field maxSession integer? the most instances at once: 4 by default, and 1 for strict order
---@field rateLimit string|false|nil the most calls started on this host, evenly spaced: "10/s", "600/m"
---@field rateBurst integer? how many of those may go at once: 1 by default
---@field limitKey string|false|nil a property: rateLimit, maxSessionPerKey and ctx:backOff apply to each of its values
---@field maxSessionPerKey integer|false|nil the most calls at once for one value, and 1 for strict order within it
---@field circuitBreaker { failures: integer?, pause: moonbean.Duration? }|boolean|nil 10 and 30s by default
---@field maxDeliveries integer? then the message is dead-lettered: 15 by default
---@field redeliveryDelay moonbean.Duration? 1s by default
---@field redeliveryMultiplier number? 2 by default
---@field maxRedeliveryDelay moonbean.Duration? 10m by default
---@field deadLetterQueue string? DLQ. and the destination's name by default
---@field timeout moonbean.Duration? for one call: 30s by default
---@field writerTimeout moonbean.Duration? for holding the database's writer: 2s by default
---@field memoryLimit number|string|nil for each instance: "128MiB" by default
---@field deliveryActive boolean? false deploys it paused
---@field jit boolean? compiles hot code; true by default
---@field batchSize integer? the most messages for one call of onMessages: 100 by default
---@field batchWait moonbean.Duration? how long the oldest may wait for a batch to fill: 0 by default
---@field batchKey string? a property; a batch holds one of its values
---@field outgoing string|{ destination: string, connection: string? }|nil gets what the handler returns

---@class moonbean.Message
---@field id string
---@field body string the bytes as they were sent
---@field properties table<string, any> strings, if they came as headers
---@field destination string
---@field timestamp number epoch milliseconds
---@field correlationId string?
---@field producerId string? the id that its producer gave it on an outside broker, such as a JMSMessageID
---@field replyTo string?
---@field type string?
---@field contentType string?
---@field priority integer 0 to 9
---@field expiration number epoch milliseconds, or 0 for never
---@field deliveryTime number epoch milliseconds
---@field deliveryMode moonbean.DeliveryMode
---@field groupId string?
---@field redelivered boolean
---@field deliveryCount integer from 1
---@field text fun(self: moonbean.Message): string the body, decompressed; a failure that is not caught rejects it
---@field json fun(self: moonbean.Message, options: { decimals: "text"|"number"|nil }?): any decodes that text
---@field reject fun(self: moonbean.Message, reason: string) dead-letters it; the rest of a batch goes on

---@class moonbean.SendOptions
---@field properties table<string, any>? strings, numbers and booleans
---@field priority integer? 0 to 9: 4 by default
---@field timeToLive moonbean.Duration?
---@field deliveryDelay moonbean.Duration?
---@field deliveryMode moonbean.DeliveryMode?
---@field correlationId string|integer|nil
---@field replyTo string?
---@field type string?
---@field contentType string?
---@field groupId string|integer|nil one message of a group is handled at a time
---@field dedupId string|integer|nil a repeat within the dedup window is dropped
---@field connection string? sends to an outside system

--- Parameters are positional, or one table for `:named` ones.
---@class moonbean.Database
---@field exec fun(self: moonbean.Database, sql: string, ...: any): integer, integer? rows changed, and any last rowid
---@field write fun(self: moonbean.Database, sql: string, ...: any) does not wait; its failure fails the message
---@field query fun(self: moonbean.Database, sql: string, ...: any): table[] all rows
---@field row fun(self: moonbean.Database, sql: string, ...: any): table? the first row
---@field value fun(self: moonbean.Database, sql: string, ...: any): any the first row's first column
---@field peek fun(self: moonbean.Database, sql: string, ...: any): table[] committed rows, without taking the writer
---@field each fun(self: moonbean.Database, sql: string, ...: any): fun(): table? the same, one at a time

---@class moonbean.Log
---@field debug fun(self: moonbean.Log, text: string, fields: table?)
---@field info fun(self: moonbean.Log, text: string, fields: table?)
---@field warn fun(self: moonbean.Log, text: string, fields: table?)
---@field error fun(self: moonbean.Log, text: string, fields: table?)

---@class moonbean.OutgoingRequest
---@field url string http or https
---@field method string? GET by default, or POST with a body
---@field headers table<string, string|integer>?
---@field body string|table|nil a table goes as JSON
---@field timeout moonbean.Duration?
---@field ca string? the only authorities to trust: PEM text, or the path of a PEM file
---@field certificate string? the client's own, likewise
---@field key string? its private key, unless `certificate` holds that too

---@class moonbean.IncomingReply
---@field status integer
---@field headers table<string, string> names in lower case
---@field body string

---@class moonbean.HttpClient
---@field request fun(self: moonbean.HttpClient, request: moonbean.OutgoingRequest): moonbean.IncomingReply

--- Valid only during the call that it was passed to.
---@class moonbean.Context
---@field db moonbean.Database
---@field log moonbean.Log
---@field http moonbean.HttpClient blocks, so use it before `db`; raises only if no reply came
---@field settings table listeners.NAME.settings in the configuration
local Context = {}

-- luacheck: no unused args

--- Sends when the handler commits.
---@param destination string
---@param body string|table a table goes as JSON
---@param options moonbean.SendOptions?
function Context:send(destination, body, options) end

--- Sends to the message's replyTo, correlated with it.
---@param body string|table
---@param options moonbean.SendOptions?
function Context:reply(body, options) end

--- Rolls back when the handler returns. The message comes again after the redelivery delay.
function Context:setRollbackOnly() end

--- Ends the call, rolls back, and dead-letters the message at once.
---@param reason string
function Context:reject(reason) end

--- Ends the call and rolls back. The message comes again later, and loses no attempt.
---@param delay moonbean.Duration
function Context:snooze(delay) end

--- Snoozes the message, and holds the listener as long; or with a limitKey, the message's key.
---@param delay moonbean.Duration? or a Retry-After header: text that is seconds or a date. 1s by default
function Context:backOff(delay) end

--- False if this listener has already committed with this key.
---@param key string|number
---@param keepFor moonbean.Duration? for ever by default
---@return boolean
function Context:once(key, keepFor) end

--- Undoes `once`.
---@param key string|number
function Context:forget(key) end

--- Sends after the delay, unless a handler first cancels the key or schedules it again.
---@param key string|number shared by all the listeners of the database
---@param delay moonbean.Duration
---@param destination string
---@param body (string|table)? a table goes as JSON
---@param options moonbean.SendOptions? without deliveryDelay
function Context:schedule(key, delay, destination, body, options) end

--- Withdraws the key's timer when the handler commits, even if its message is waiting in a queue.
---@param key string|number
function Context:cancel(key) end

--- Runs `work` and stores what it returns. Later attempts get that without running it. Use it before `db`.
---@param name string|number
---@param work fun(): ...
---@return any ...
function Context:step(name, work) end

--- Blocks, so call it before using `db`.
---@param duration moonbean.Duration
function Context:sleep(duration) end

--- With transactionManagement = "BEAN": commits what `work` does, or rolls it back if it raises.
---@param work function
---@return any ...
function Context:transaction(work) end

return Context
