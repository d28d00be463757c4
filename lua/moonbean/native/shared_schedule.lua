---@meta moonbean.native.shared_schedule
-- Calls moonbean.advance_schedule in PostgreSQL, on another thread. Times are epoch seconds.

---@class moonbean.ScheduleQuestion
---@field name string
---@field destination string
---@field times string
---@field known number? with `due`, to fire it
---@field due number?
---@field body string?
---@field headers string a JSON object

---@class moonbean.ScheduleAnswer
---@field error string? if set, the rest mean nothing
---@field reached integer
---@field clockMs number the server's clock, less process.monotonic_ms

---@class moonbean.ScheduleVisit

local shared_schedule = {}

--- A visit that is collected as garbage is cancelled.
---@param connection string
---@param questions moonbean.ScheduleQuestion[] each is a transaction
---@return moonbean.ScheduleVisit?, string?
function shared_schedule.start(connection, questions) end

--- Waits for a moment. Returns them once, in the order of the questions, or nil if they have not come.
---@param visit moonbean.ScheduleVisit
---@return moonbean.ScheduleAnswer[]?
function shared_schedule.answers(visit) end

return shared_schedule
