---@meta moonbean.native.naming
-- The names of headers and the spellings of destinations, from host/message/.

---@alias moonbean.DestinationKind "queue"|"topic"|"temporary"|"subscription"|"inbound"|"outbound"

local naming = {}

--- A header's name in a frame, by its name in Lua: `HEADER.dedupId` is "dedup-id".
---@type table<string, string>
naming.HEADER = {}

--- How the canonical names of each kind start, and those of the default dead-letter queues.
---@type table<moonbean.DestinationKind|"deadLetters", string>
naming.PREFIX = {}

---@type string
naming.DAMAGED_QUEUE = ""

--- Turns another broker's name for a header into ours, and returns any other name as it is.
---@param name string
---@return string
function naming.usual_header(name) end

--- A canonical destination's kind, and what follows its prefix. Text with no prefix has no kind.
---@param canonical string
---@return moonbean.DestinationKind?, string
function naming.split(canonical) end

--- What follows a STOMP, JNDI or URI prefix, and the kind if that states one. Nothing for an unknown prefix.
---@param text string
---@return string?, moonbean.DestinationKind?
function naming.read(text) end

--- The canonical name of what a consumer reads from, and the shared durable subscription if the text
--- spells one. Or nil and what is wrong.
---@param text string
---@param usual "queue"|"topic"|nil the kind of a name that states none
---@return string?, string?
function naming.source(text, usual) end

return naming
