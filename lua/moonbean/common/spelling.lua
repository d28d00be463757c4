-- Finds what a misspelled word was meant to be.
local spelling = {}

-- Edits, where swapping two neighbours counts as one.
local function distance(a, b)
  local older, previous = {}, {}
  for j = 0, #b do
    previous[j] = j
  end
  for i = 1, #a do
    local row = { [0] = i }
    for j = 1, #b do
      row[j] = math.min(previous[j] + 1, row[j - 1] + 1, previous[j - 1] + (a:byte(i) == b:byte(j) and 0 or 1))
      if i > 1 and j > 1 and a:byte(i) == b:byte(j - 1) and a:byte(i - 1) == b:byte(j) then
        row[j] = math.min(row[j], older[j - 2] + 1)
      end
    end
    older, previous = previous, row
  end
  return previous[#b]
end

--- A word that starts or ends another, as `selector` does `messageSelector`, is near to it.
---@param word string
---@param known string[]
---@return string?
function spelling.nearest(word, known)
  word = word:sub(1, 64):lower()
  local best, least = nil, math.huge
  for _, candidate in ipairs(known) do
    local lower = candidate:lower()
    local edits = distance(word, lower)
    if #word >= 3 and (lower:sub(1, #word) == word or lower:sub(-#word) == word) then
      edits = math.min(edits, 0.5)
    end
    if edits < least then best, least = candidate, edits end
  end
  return best
end

--- "; did you mean X?", or nothing if no word is known.
---@param word string
---@param known string[]
---@return string
function spelling.hint(word, known)
  local nearest = spelling.nearest(word, known)
  return nearest and ("; did you mean %s?"):format(nearest) or ""
end

return spelling
