#!/bin/bash
# What every worker of a TPU VM runs, as root: `start` at each boot, and `shut_down` at each shutdown. tpuctl adds
# the call as the last line. All that differs between runs is read from the metadata, and so stays text.
set -uo pipefail

fetch() {
  curl --silent --show-error --max-time 60 --retry 5 --retry-connrefused "$@"
}

metadata() {
  fetch --fail --header 'Metadata-Flavor: Google' \
    "http://${GCE_METADATA_HOST:-metadata.google.internal}/computeMetadata/v1/instance/$1"
}

token() {
  metadata service-accounts/default/token | sed -n 's/.*"access_token" *: *"\([^"]*\)".*/\1/p'
}

# The token goes through a pipe, where no list of processes shows it.
call() {
  printf 'Authorization: Bearer %s\n' "$(token)" | fetch --header @- "$@"
}

# For what goes wrong where tpuctl's own code cannot say so.
leave_note() {
  call --output /dev/null --header 'Content-Type: text/plain' --data-raw "$2" "$(metadata attributes/tpuctl-notes)$1"
}

run_image() {
  local image registry slice
  image=$(metadata attributes/tpuctl-image) && registry=$(metadata attributes/tpuctl-registry) || return
  if ! docker image inspect "$image" >/dev/null 2>&1; then
    if [ "$registry" != none ]; then
      token | docker login --username oauth2accesstoken --password-stdin "$registry" >/dev/null 2>&1
    fi
    docker pull --quiet "$image" || return
  fi
  slice=$(metadata attributes/tpu-env | sed -n "s/^MEGASCALE_SLICE_ID: *'\{0,1\}\([0-9]*\).*/\1/p") || return
  docker rm --force tpuctl >/dev/null 2>&1
  # The chips' devices are root's, and libtpu pins memory.
  docker run --name tpuctl --init --stop-timeout 22 --privileged --user 0 --network host --ipc host \
    --ulimit memlock=-1 "$image" python -m tpuctl.backends.vm_keeper \
    "$(metadata attributes/tpuctl-run-folder)" "$(metadata attributes/tpuctl-resume)" \
    "${slice:-0}" "$(metadata attributes/agent-worker-number)" "$(metadata network-interfaces/0/ip)"
}

# It asks until the queued resource is gone, which as a rule ends this machine first.
release() {
  local answer
  while true; do
    answer=$(call --request DELETE --write-out ' HTTP %{http_code}' "$(metadata attributes/tpuctl-resource)?force=true")
    case $answer in
      *'HTTP 404') return ;;
      *'HTTP 403') leave_note release "$answer" ;;
    esac
    sleep 30
  done
}

start() {
  local output status failures=0
  until output=$(run_image 2>&1); do
    status=$?
    printf '%s\n' "$output"
    if [ "$status" = 143 ]; then
      sleep 60 # The machine is going down. If it is still here after this, only Docker was.
    elif [ $((++failures)) -lt 5 ]; then
      sleep 15
    else
      leave_note start "$(printf '%s\n' "$output" | tail -n 20)"
      break
    fi
  done
  release
}

shut_down() {
  docker stop tpuctl
  if [ "$(metadata preempted)" = TRUE ]; then
    leave_note preempted 'Google took the machine back.'
    release
  fi
}
