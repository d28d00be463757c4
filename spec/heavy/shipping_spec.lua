-- The package and the image, each on a minimal Debian that is made from this machine's apt sources.
-- The package is built twice: on this machine, and on Debian 13 as the first stage of the image.
local List = require("pl.List")
local Postgres = require("spec.support.postgres")
local json = require("dkjson")
local manifests = require("spec.support.manifests")
local system = require("spec.support.system")
local uv = require("luv")

local BUILD_SECONDS = 900
local OWN_RELEASE = system.read("/etc/os-release"):match("VERSION_CODENAME=(%a+)")

local function succeed(argv, options)
  local result = system.run(argv, options or { seconds = BUILD_SECONDS })
  assert(result.status == 0, table.concat(argv, " ") .. ":\n" .. (result.stdout .. result.stderr):sub(-4000))
  return result.stdout
end

local function contains(text, part)
  assert(text:find(part, 1, true), ("%q is not in:\n%s"):format(part, text))
end

local function listener(version)
  return ([[return { activationConfig = { destinationLookup = "hello" }, onMessage = function(message, ctx)
    ctx.log:info("version %d got " .. message.body)
  end }]]):format(version)
end

describe("shipping", function()
  local storage

  local function podman_command(...)
    return { "podman", "--root", storage .. "/root", "--runroot", storage .. "/run", "--runtime", "runc", ... }
  end

  local function podman(...)
    return succeed(podman_command(...))
  end

  local function start_container(...)
    local id = podman("run", "--detach", "--pull=never", "--ulimit", "nofile=4096:4096",
      "--ulimit", "nproc=4096:4096", ...):match("%x+")
    system.defer(function() podman("rm", "--force", "--time", "0", id) end)
    return id
  end

  local function build(tag, ...)
    podman("build", "--format=docker", "--isolation=chroot", "--pull=never", "--network=host", "--tag", tag, ...)
  end

  local function import(release)
    local sources = "/etc/apt/sources.list.d/debian.sources"
    sources = uv.fs_stat(sources) and sources or "/etc/apt/sources.list"
    local adapted = system.write(storage .. sources, (system.read(sources):gsub(OWN_RELEASE, release)))
    succeed({ "mmdebstrap", "--quiet", "--variant=minbase", release, storage .. "/base.tar", adapted })
    podman("import", storage .. "/base.tar", release)
  end

  setup(function()
    storage = system.temporary_directory()
    system.defer(function() podman("rmi", "--all", "--force") end)
    import("trixie")
    build("moonbean", "--build-arg", "BASE=trixie", ".")
  end)

  local function assert_complete(container)
    local libraries, wanted = podman("exec", container, "/sbin/ldconfig", "-p"), {}
    for name in podman("exec", container, "grep", "-aoE", "lib[a-z]+[.]so[.0-9]+", "/usr/bin/moonbean"):gmatch("%S+") do
      contains(libraries, name .. " ")
      wanted[name:match("%a+")] = true
    end
    assert(wanted.libcurl and wanted.libnats and wanted.librdkafka and wanted.libpq and wanted.libz)
    podman("exec", container, "ls", "/usr/share/zoneinfo/Europe/Paris", "/usr/share/zoneinfo/tzdata.zi")
  end

  -- `prepare` returns a build's directory, and its instruction that makes /moonbean.deb.
  local function describe_package(release, prepare)
    describe("the package on " .. release, function()
      local machine

      local function shell(script)
        return podman("exec", machine, "sh", "-ec", script)
      end

      -- Installing needs the network; the host's default ports need to be away from it.
      setup(function()
        local directory, copy = prepare()
        system.write(directory .. "/Containerfile", ("FROM %s\n%s\n"):format(release, copy)
          .. "RUN apt-get -qq update && DEBIAN_FRONTEND=noninteractive apt-get -qq install /moonbean.deb"
          .. " && apt-get -qq install --no-install-recommends systemd\n")
        build("installed", directory)
      end)

      before_each(function()
        -- Debian 13's systemd cannot confine a service without that capability.
        machine = start_container("--network=none", "--workdir", "/root", "--systemd=always", "--cap-add=SYS_ADMIN",
          "installed", "/lib/systemd/systemd")
        system.eventually(function() shell("systemctl is-active multi-user.target") end)
      end)

      it("handles a first message in three commands", function()
        shell("moonbean new hello")
        shell("moonbean run >log 2>&1 &")
        system.eventually(function() shell("moonbean health --ready") end)
        shell([[moonbean send hello '{"id":1}']])
        system.eventually(function()
          assert.equal(1, json.decode(shell("moonbean status --json")).listeners[1].acknowledged)
        end)
      end)

      it("brings what `moonbean test` needs, and a LuaJIT that keeps every digit", function()
        shell("moonbean new hello; moonbean test")
        podman("cp", "spec/inside/numbers_spec.lua", machine .. ":/root")
        shell("moonbean test numbers_spec.lua")
      end)

      it("brings all that is loaded on first use", function() assert_complete(machine) end)

      it("has a service that reloads, outlasts an upgrade, and leaves its data after a purge", function()
        shell("systemctl enable --now moonbean; moonbean send hello kept")
        assert.equal("moonbean\n", shell("stat -c %U /var/lib/moonbean/moonbean.db"))
        shell(("echo '%s' >/etc/moonbean/listeners/hello.lua; systemctl reload moonbean"):format(listener(1)))
        system.eventually(function() contains(shell("journalctl -u moonbean"), "version 1 got kept") end)
        shell("dpkg --install /moonbean.deb; moonbean health --ready")
        assert.equal("640\n", shell("stat -c %a /etc/moonbean/moonbean.lua"))
        shell("dpkg --purge moonbean; test ! -e /etc/moonbean/moonbean.lua")
        assert.equal("inactive\n", shell("systemctl show --value --property=ActiveState moonbean"))
        shell("test -s /var/lib/moonbean/moonbean.db; test -s /etc/moonbean/listeners/hello.lua")
      end)
    end)
  end

  if OWN_RELEASE ~= "trixie" then
    describe_package("trixie", function()
      build("builder", "--build-arg", "BASE=trixie", "--target", "build", ".")
      return system.temporary_directory(), "COPY --from=builder /source/build/moonbean_*.deb /moonbean.deb"
    end)
  end

  describe("from a git clone that is then deleted", function()
    local shipped

    setup(function()
      shipped = system.temporary_directory()
      local clone = system.temporary_directory() .. "/moonbean"
      succeed({ "git", "clone", "--quiet", ".", clone })
      local package = succeed({ clone .. "/dev", "package" }, { seconds = BUILD_SECONDS, env = { BUILD_DIR = false } })
      succeed({ "cp", (package:gsub("\n", "")), shipped .. "/moonbean.deb" })
      succeed({ "cmake", "--install", clone .. "/build", "--prefix", shipped .. "/usr/local" })
      system.remove(clone)
    end)

    it("installs an executable that works anywhere", function()
      local moonbean, options = shipped .. "/usr/local/bin/moonbean", { cwd = system.temporary_directory() }
      succeed({ moonbean, "new", "hello" }, options)
      succeed({ moonbean, "check" }, options)
      succeed({ moonbean, "test" }, options)
    end)

    it("installs a manual page and a systemd unit", function()
      local page = succeed({ "zcat", shipped .. "/usr/local/share/man/man1/moonbean.1.gz" })
      assert.matches("^%.TH MOONBEAN 1", page)
      contains(page, "dlq")
      contains(system.read(shipped .. "/usr/local/lib/systemd/system/moonbean.service"), "ExecStart=moonbean run")
    end)

    describe_package(OWN_RELEASE, function()
      if OWN_RELEASE ~= "trixie" then import(OWN_RELEASE) end
      return shipped, "COPY moonbean.deb /"
    end)
  end)

  describe("the image", function()
    local listeners, volume

    local function logs(id)
      local result = system.run(podman_command("logs", id))
      return result.stdout .. result.stderr
    end

    local function await_log(id, text)
      system.eventually(function() contains(logs(id), text) end)
    end

    local function start(...)
      local arguments = { "--network=none", "--read-only", "--read-only-tmpfs=false", "--cap-drop=all",
        "--volume", volume .. ":/data", "--volume", listeners .. ":/listeners:ro", ... }
      arguments[#arguments + 1] = "moonbean"
      local id = start_container(unpack(arguments))
      await_log(id, "moonbean is ready")
      return id
    end

    -- Runs a command outside the container, but inside its network.
    local function beside(id, ...)
      local pid = podman("inspect", "--format", "{{.State.Pid}}", id):match("%d+")
      return succeed({ "nsenter", "--target", pid, "--net", ... })
    end

    -- Returns the HTTP status.
    local function post(id, token)
      return tonumber(beside(id, "curl", "--silent", "--output", "/dev/null", "--write-out", "%{http_code}",
        "--oauth2-bearer", token, "--data", "a post", "http://127.0.0.2:7480/queue/hello"))
    end

    local function start_from(arguments, command)
      local id = start_container("--network=none", unpack(List(arguments):extend(command)))
      await_log(id, "moonbean is ready")
      return id
    end

    -- Posts an event with the manual's commands, to an address other than the default. Returns the HTTP status.
    local function post_event(id, secret, payment)
      local script = system.read("docs/deployment.md"):match("\n(event=.-)```"):gsub("127.0.0.1", "127.0.0.2")
      return tonumber(beside(id, "env", "STRIPE_WEBHOOK_SECRET=" .. secret, "sh", "-c",
        "curl() { command curl -s -o /dev/null -w '%{http_code}' \"$@\"; }\n" .. script:gsub("_1", "_" .. payment)))
    end

    before_each(function()
      volume = podman("volume", "create"):match("%x+")
      listeners = system.temporary_directory()
      assert(uv.fs_chmod(listeners, tonumber("755", 8)))
      system.write(listeners .. "/hello.lua", listener(1))
    end)

    it("runs as PID 1 and not as root, with two volumes and no compiler", function()
      local id = start()
      local status = podman("exec", id, "cat", "/proc/1/status")
      assert.matches("^Name:%s+moonbean\n", status)
      assert.matches("\nUid:%s+10001%s", status)
      assert.same({ ["/data"] = {}, ["/listeners"] = {} },
        json.decode(podman("image", "inspect", "moonbean"))[1].Config.Volumes)
      podman("exec", id, "test", "!", "-e", "/usr/bin/gcc")
    end)

    it("has all that is loaded on first use", function() assert_complete(start()) end)

    it("takes a verified webhook as conf/compose.yaml runs it", function()
      local service = manifests.compose("conf/compose.yaml", { STRIPE_WEBHOOK_SECRET = "whsec_compose" }).moonbean
      local id = start_from(manifests.service_arguments(service))
      assert.equal(7481, service.ports[3].target)
      assert.same({ 401, 200 }, { post_event(id, "whsec_forged", 1), post_event(id, "whsec_compose", 2) })
      await_log(id, 'amount="12.50 EUR" id=pi_2')
      assert.is_nil(logs(id):find("pi_1"))
      start_from(manifests.service_arguments(manifests.compose("conf/compose.yaml").moonbean))
    end)

    it("takes a verified webhook as conf/kubernetes.yaml runs it, and follows its ConfigMaps", function()
      local objects = manifests.kubernetes("conf/kubernetes.yaml")
      local arguments, command, update = manifests.pod_arguments(objects, "StatefulSet/moonbean",
        { token = "a-token-from-a-secret-0123456789", stripe = "whsec_pod" })
      local id = start_from(arguments, command)
      assert.same({ 401, 200 }, { post_event(id, "whsec_forged", 1), post_event(id, "whsec_pod", 2) })
      await_log(id, "12.50 EUR")

      local lib, config = objects["ConfigMap/moonbean-lib"].data, objects["ConfigMap/moonbean-config"].data
      lib["money.lua"] = lib["money.lua"]:gsub("%%%.2f", "%%.3f")
      update()
      await_log(id, "listener replaced")
      assert.equal(200, post_event(id, "whsec_pod", 3))
      await_log(id, "12.500 EUR")
      config["moonbean.lua"] = config["moonbean.lua"]:gsub("os.getenv%b()", '"whsec_next"')
      update()
      system.eventually(function() return post_event(id, "whsec_next", 4) == 200 end)
    end)

    describe("as a cluster", function()
      local db

      before_each(function()
        local server = Postgres.start()
        server:query("CREATE ROLE shop LOGIN PASSWORD 'sesame'")
        db = server:database()
        server:query("ALTER DATABASE " .. db.name .. " OWNER TO shop")
        db.shop_url = server:url(db.name, "shop")
      end)

      -- The replicas share this machine's network, so each has a port of its own.
      local function prove(replicas, arguments_of)
        local ids = {}
        for index = 1, replicas do
          local arguments, command = arguments_of()
          ids[index] = start_container("--network=host", unpack(List(arguments):extend({ "--env",
            "SHOP_URL=" .. db.shop_url, "--env", "MOONBEAN_HTTP=http://127.0.0.1:" .. system.free_port(),
          }):extend(command)))
        end
        for _, id in ipairs(ids) do
          system.eventually(function() podman("exec", id, "moonbean", "health", "--ready") end, 90,
            function() return logs(id) end)
        end
        db:query("SELECT moonbean.send('orders', json_build_object('id', id)) FROM generate_series(1, 5000) id")
        podman("kill", ids[1])
        system.eventually(function() return db:value("SELECT count(DISTINCT id) FROM orders") == 5000 end, 90)
        assert.same({ 3, 5000 }, { replicas, db:value("SELECT count(*) FROM orders") })
      end

      it("runs as conf/cluster/compose.yaml says", function()
        local services = manifests.compose("conf/cluster/compose.yaml", { SHOP_PASSWORD = "sesame" })
        assert.equal("sesame", services.postgres.environment.POSTGRES_PASSWORD)
        prove(services.moonbean.deploy.replicas, function() return manifests.service_arguments(services.moonbean) end)
      end)

      it("runs as conf/cluster/kubernetes.yaml says", function()
        local objects, workload = manifests.kubernetes("conf/cluster/kubernetes.yaml"), "Deployment/moonbean-cluster"
        for name, file in pairs({ config = "moonbean.lua", listeners = "listeners/orders.lua" }) do
          objects["ConfigMap/moonbean-cluster-" .. name] =
            { data = { [file:match("[^/]*$")] = system.read("conf/cluster/" .. file) } }
        end
        prove(objects[workload].spec.replicas, function()
          return manifests.pod_arguments(objects, workload,
            { token = "a-token-from-a-secret-0123456789", url = db.shop_url, password = "sesame" })
        end)
      end)
    end)

    it("loads a C module from a mounted lib/, and Debian's in an image that is made as the manual says", function()
      local directory = system.temporary_directory()
      system.write(directory .. "/Containerfile", system.read("docs/modules.md"):match("```dockerfile\n(.-)```"))
      build("extended", directory)
      system.write(listeners .. "/lib/cjson.so", system.read(package.searchpath("cjson", package.cpath)))
      system.write(listeners .. "/hello.lua", listener(1):gsub("message.body",
        'require("cjson").encode({ require("lpeg").P(1):match(message.body) })'))
      local id = start_from({ "--read-only", "--volume", listeners .. ":/listeners:ro" }, { "extended" })
      podman("exec", id, "moonbean", "send", "hello", "news")
      await_log(id, "version 1 got [2]")
    end)

    it("passes its health check only while the host answers", function()
      podman("healthcheck", "run", (start()))
      assert.equal(1, system.run(podman_command("healthcheck", "run", start_container("--network=none",
        "--entrypoint", "sleep", "moonbean", "600"))).status)
    end)

    it("generates a token into the data volume, demands it, and never logs it", function()
      local id = start()
      local token = podman("exec", id, "cat", "/data/token"):match("%S+")
      assert.is_true(#token >= 32)
      assert.equal("600\n", podman("exec", id, "stat", "-c", "%a", "/data/token"))
      assert.equal(401, post(id, "wrong"))
      assert.equal(202, post(id, token))
      await_log(id, "version 1 got a post")
      assert.is_nil(logs(id):find(token, 1, true))
      podman("stop", id)
      assert.equal(202, post(start(), token))
    end)

    it("generates no token when it is given one, and ignores Kubernetes' variables", function()
      local token = "a-token-from-a-secret-0123456789"
      local id = start("--env", "MOONBEAN_TOKEN=" .. token, "--env", "MOONBEAN_PORT=tcp://127.0.0.9:7470",
        "--env", "MOONBEAN_PORT_7470_TCP=tcp://127.0.0.9:7470", "--env", "MOONBEAN_SERVICE_HOST=127.0.0.9",
        "--env", "MOONBEAN_SERVICE_PORT=7470", "--env", "MOONBEAN_SERVICE_PORT_HTTP=7480")
      assert.equal(202, post(id, token))
      podman("exec", id, "test", "!", "-e", "/data/token")
    end)

    it("reloads on HUP", function()
      local id = start()
      system.write(listeners .. "/hello.lua", listener(2))
      podman("kill", "--signal", "HUP", id)
      await_log(id, "reload finished")
      podman("exec", id, "moonbean", "send", "hello", "news")
      await_log(id, "version 2 got news")
    end)

    it("exits with 0 on TERM, and the next container finds the waiting messages", function()
      local id = start()
      podman("exec", id, "moonbean", "send", "later", "kept in the volume")
      podman("kill", "--signal", "TERM", id)
      assert.equal("0\n", podman("wait", id))
      contains(podman("exec", start(), "moonbean", "browse", "later"), "kept in the volume")
    end)
  end)
end)
