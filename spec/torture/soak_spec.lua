local Host = require("spec.support.host")
local flood = require("spec.torture.flood")
local scale = require("spec.torture.scale")
local tablex = require("pl.tablex")
local uv = require("luv")

local MIB = 1024 * 1024

describe("steady traffic with reloads #resources", function()
  it("leaves memory, threads, descriptors, the file and the WAL flat", function()
    local host = Host.start({ listeners = { flood = flood.LISTENER } })
    local send, settle = flood.connect(host)
    local rounds, batches, largest_wal, early = scale.pick(20, 1000), 20, 0, nil
    local function measure()
      return {
        memory = host.process:figure("VmRSS") / 1024,
        threads = host.process:figure("Threads"),
        descriptors = host.process:descriptors(),
        file = host:value("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size") / MIB,
      }
    end
    for round = 1, rounds do
      host:write_listener("flood", flood.LISTENER .. "\n-- " .. round)
      send()
      host:reload()
      for _ = 2, batches do
        send()
        largest_wal = math.max(largest_wal, uv.fs_stat(host.db .. "-wal").size / MIB)
      end
      settle()
      if round == rounds / 4 then early = measure() end
    end
    local late = measure()
    local changes = {}
    -- The file may hold one round's messages, should they ever all wait at once.
    for figure, slack in tablex.sort({ memory = 16, threads = 4, descriptors = 8, file = 8 }) do
      changes[#changes + 1] = ("%s %.3g to %.3g"):format(figure, early[figure], late[figure])
      assert(late[figure] <= early[figure] + slack, changes[#changes])
    end
    scale.report("| steady traffic | %s messages, %s reloads | from a quarter of the way to the end, sizes in MiB: %s; "
      .. "the WAL at most %.1f |", scale.figure(rounds * batches * flood.BATCH), scale.figure(rounds),
      table.concat(changes, ", "), largest_wal)
    assert.is_true(largest_wal < 64)
  end)
end)
