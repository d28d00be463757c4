-- Turns the Compose and Kubernetes files of conf/ into arguments for `podman run`, up to and past the image.
local common = require("spec.brokers.common")
local conda = require("spec.support.conda")
local json = require("dkjson")
local system = require("spec.support.system")
local uv = require("luv")

local manifests = {}

local function add(list, ...)
  table.move({ ... }, 1, select("#", ...), #list + 1, list)
end

local function open_directory(mode)
  local directory = system.temporary_directory()
  assert(uv.fs_chmod(directory, tonumber(mode, 8)))
  return directory
end

--- The services of a Compose file, as Compose itself checks and completes them.
function manifests.compose(path, variables)
  local result = system.run({ conda("docker-compose", "5") .. "docker-compose", "--file", path, "config",
    "--format", "json" }, { env = variables })
  assert(result.status == 0 and result.stderr == "", result.stderr)
  return json.decode(result.stdout).services
end

function manifests.service_arguments(service)
  local arguments = { service.read_only and "--read-only" or "--read-only=false" }
  for name, value in pairs(service.environment) do
    add(arguments, "--env", name .. "=" .. value)
  end
  for _, volume in ipairs(service.volumes) do
    local source = volume.type == "bind" and volume.source or open_directory("777")
    add(arguments, "--volume", source .. ":" .. volume.target .. (volume.read_only and ":ro" or ""))
  end
  return arguments, { service.image, unpack(service.command or {}) }
end

--- The objects of a Kubernetes file, by "Kind/name".
function manifests.kubernetes(path)
  local objects = {}
  for _, object in ipairs((json.decode(common.run({ "/usr/bin/python3", "-c",
    "import json, sys, yaml; json.dump(list(yaml.safe_load_all(sys.stdin)), sys.stdout)" }, system.read(path))))) do
    objects[object.kind .. "/" .. object.metadata.name] = object
  end
  return objects
end

local versions = 0

-- As the kubelet writes a volume: each name is a link through ..data, which is swapped in one step.
local function project(directory, files)
  versions = versions + 1
  local old, new = uv.fs_readlink(directory .. "/..data"), "..2027_01_04." .. versions
  for path, text in pairs(files) do
    system.write(("%s/%s/%s"):format(directory, new, path), text)
  end
  assert(uv.fs_symlink(new, directory .. "/..data_tmp"))
  assert(os.rename(directory .. "/..data_tmp", directory .. "/..data"))
  for path in pairs(files) do
    local top = path:match("^[^/]+")
    uv.fs_symlink("..data/" .. top, directory .. "/" .. top)
  end
  if old then system.remove(directory .. "/" .. old) end
end

local function files_of(objects, volume)
  local files = {}
  for _, source in ipairs(volume.projected and volume.projected.sources or { volume }) do
    local data = objects["ConfigMap/" .. source.configMap.name].data
    for _, item in ipairs(source.configMap.items or {}) do
      files[item.path] = assert(data[item.key])
    end
    for key, text in pairs(source.configMap.items and {} or data) do
      files[key] = text
    end
  end
  return files
end

--- `secret` holds the Secret's values. The third result writes the ConfigMaps' volumes again.
function manifests.pod_arguments(objects, workload, secret)
  local pod = objects[workload].spec.template.spec
  local container, projected = pod.containers[1], {}
  assert(container.securityContext.readOnlyRootFilesystem)
  local arguments = { "--read-only", "--read-only-tmpfs=false", "--cap-drop=all" }
  for _, variable in ipairs(container.env) do
    add(arguments, "--env", variable.name .. "=" .. (variable.value or secret[variable.valueFrom.secretKeyRef.key]))
  end
  for _, mount in ipairs(container.volumeMounts) do
    local directory = open_directory(mount.readOnly and "755" or "777")
    for _, volume in ipairs(pod.volumes) do
      if volume.name == mount.name and not volume.emptyDir then projected[directory] = volume end
    end
    add(arguments, "--volume", directory .. ":" .. mount.mountPath .. (mount.readOnly and ":ro" or ""))
  end
  local function update()
    for directory, volume in pairs(projected) do
      project(directory, files_of(objects, volume))
    end
  end
  update()
  return arguments, { container.image:match("^[^:]+"), unpack(container.args) }, update
end

return manifests
