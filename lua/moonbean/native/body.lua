---@meta moonbean.native.body
-- Bodies as text, and files of lines.

local body = {}

--- The property that names a body's compression, in lower case.
body.ENCODING_PROPERTY = "content-encoding"

--- How much of a file's start `file_problem` can use.
body.SIGNATURE_BYTES = 512

--- What `message:text()` gives, or nil and why not.
---@param content string
---@param encoding string?
---@param content_type string?
---@return string?, string?
function body.text(content, encoding, content_type) end

--- Why a file that starts so is not made of lines, as a phrase that follows its name.
---@param start string
---@return string?
function body.file_problem(start) end

--- The same, going by its first line that is not blank.
---@param line string
---@return string?
function body.first_line_problem(line) end

return body
