-- Turns jobs and their medians into tables.
--
-- A job is a `name`, a `title` and rows. A row is { label, trial, figure, unit }, by default the
-- trial's "rate" in messages/s. `against = { name, trial }` divides it by another trial's figure.
-- `must` and `aim` bound that ratio, or else the figure: from below for a rate, otherwise from above.
local report = {}

local HEADINGS = { "", "result", "peak memory", "against", "ratio", "must", "aim", "met" }

--- Three significant digits, with commas.
function report.number(value)
  if value < 100 then return ("%.3g"):format(value) end
  local digits = ("%d"):format(tonumber(("%.2e"):format(value)))
  return (digits:reverse():gsub("%d%d%d", "%0,"):gsub(",$", ""):reverse())
end

local function cells(row, medians)
  local figure, unit = row[3] or "rate", row[4] or "messages/s"
  local figures = medians[row[2]]
  if not figures then return nil end
  local value, is_rate = figures[figure], unit:find("/s$")
  local base = row.against and medians[row.against[2]] and medians[row.against[2]][figure]
  local judged = not row.against and value or base and value / base
  local function bound(limit)
    return limit and (is_rate and ">= " or "<= ") .. report.number(limit) or ""
  end
  local function meets(limit)
    return limit and (is_rate and judged >= limit or not is_rate and judged <= limit)
  end
  return {
    row[1],
    report.number(value) .. " " .. unit,
    is_rate and figures.peak and ("%.0f MB"):format(figures.peak) or "",
    base and row.against[1] .. ": " .. report.number(base) or "",
    base and ("%.2f"):format(judged) or "",
    bound(row.must),
    bound(row.aim),
    judged and row.must and (meets(row.aim) and "aim" or meets(row.must) and "must" or "MISSED") or "",
  }
end

--- A Markdown table that is aligned for a terminal too, less its empty columns. Nil if no row ran.
function report.table(job, medians)
  local rows, widths = { HEADINGS }, {}
  for _, row in ipairs(job) do
    rows[#rows + 1] = cells(row, medians)
  end
  if #rows == 1 then return nil end
  for index = 2, #rows do
    for column, text in ipairs(rows[index]) do
      if text ~= "" then widths[column] = math.max(widths[column] or #HEADINGS[column], #text) end
    end
  end
  local function line(cell)
    local parts = {}
    for column in ipairs(HEADINGS) do
      if widths[column] then parts[#parts + 1] = cell(column, widths[column]) end
    end
    return "| " .. table.concat(parts, " | ") .. " |\n"
  end
  local lines = {}
  for index, row in ipairs(rows) do
    lines[index] = line(function(column, width)
      return ("%" .. (column == 1 and "-" or "") .. width .. "s"):format(row[column])
    end)
  end
  table.insert(lines, 2, line(function(column, width) return ("-"):rep(width - 1) .. (column == 1 and "-" or ":") end))
  return ("### %s (`%s`)\n\n%s"):format(job.title, job.name, table.concat(lines))
end

--- A bar for each row of a job, as SVG.
function report.chart(job, medians)
  local LEFT, LONGEST, PITCH, TOP = 310, 370, 30, 48
  local most = 0
  for _, row in ipairs(job) do
    most = math.max(most, medians[row[2]].rate)
  end
  local height = TOP + #job * PITCH + 10
  local lines = {
    ('<svg xmlns="http://www.w3.org/2000/svg" width="760" height="%d" viewBox="0 0 760 %d"'):format(height, height)
      .. ' font-family="sans-serif" font-size="13" fill="#1f2430">',
    '<rect width="100%" height="100%" fill="#fff"/>',
    ('<text x="16" y="28" font-size="15" font-weight="bold">%s, in messages a second</text>'):format(job.title),
  }
  for index, row in ipairs(job) do
    local rate, y = medians[row[2]].rate, TOP + (index - 1) * PITCH
    local length = rate / most * LONGEST
    lines[#lines + 1] = ('<text x="%d" y="%d" text-anchor="end">%s</text>'):format(LEFT - 10, y + 15, row[1])
      .. ('<rect x="%d" y="%d" width="%.0f" height="21" rx="2" fill="%s"/>')
        :format(LEFT, y, length, row.must and "#5b4bdb" or "#a9afbd")
      .. ('<text x="%.0f" y="%d">%s</text>'):format(LEFT + length + 6, y + 15, report.number(rate))
  end
  return table.concat(lines, "\n") .. "\n</svg>\n"
end

return report
