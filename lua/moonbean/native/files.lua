---@meta moonbean.native.files
-- What the io library lacks. Failures return nil, text that names the path, and the errno.

local files = {}

--- The errno of a path that does not exist.
files.MISSING = 2

--- The names that do not start with a dot, in no particular order.
---@param directory string
---@return string[]?, string?, integer?
function files.list(directory) end

--- Symbolic links are followed.
---@param path string
---@return "file"|"directory"|"other"|nil, string?, integer?
function files.kind(path) end

--- The absolute path, with no symbolic link in it.
---@param path string
---@return string?, string?, integer?
function files.resolve(path) end

--- Succeeds if the path exists already.
---@param path string
---@return true?, string?, integer?
function files.make_directory(path) end

--- Writes a whole file that only its owner can read.
---@param path string
---@param text string
---@return true?, string?, integer?
function files.write_secret(path, text) end

--- A descriptor for `read`, open until the process ends.
---@param path string
---@return integer?, string?, integer?
function files.open(path) end

--- Waits for some bytes, and returns "" at the end.
---@param descriptor integer
---@return string?, string?, integer?
function files.read(descriptor) end

return files
