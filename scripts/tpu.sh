#!/usr/bin/env bash
# Run xlatune on a Cloud TPU VM or slice, from your own machine.
set -euo pipefail

usage() {
    cat <<'END'
usage: scripts/tpu.sh COMMAND --name NAME --zone ZONE [options] [-- run.yaml --setting value ...]

  create    Ask for the TPU, and wait for it
  install   Install xlatune on every worker
  start     Start `xlatune sft` on every worker, with the words after --
  logs      Follow the first worker's log
  stop      Save and stop
  delete    Delete the TPU
  run       All of these, making the TPU anew after each pre-emption. Needs a gs:// output_dir

  --type TYPE       v5e-8 (default), v6e-32, v4-8 ...
  --spot            A Spot TPU, which costs less and can be pre-empted
  --project ID      Default: gcloud's
  --runtime NAME    Default: the one for the type
  --source SPEC     Where pip finds xlatune, such as git+https://... Default: this clone
  --copy FILE       A file that the run needs, put in its working folder. A run.yaml is copied anyway
  --keep            Leave the TPU when `run` ends
  --poll SECONDS    Between looks at the TPU; default 30
  --dry-run         Print gcloud's commands, and run none

HF_TOKEN and WANDB_API_KEY are passed on in a file, never on a command line.
END
}

fail() {
    echo "tpu.sh: $*" >&2
    exit 2
}

say() { echo "tpu.sh: $*" >&2; }

clone=$(cd "$(dirname "$0")/.." && pwd)
command=${1:---help}
name='' zone='' type=v5e-8 project='' runtime='' source='' poll=30 spot='' keep='' dry=''
copies=() words=()
case $command in -h | --help) usage && exit ;; esac
shift
while (($#)); do
    case $1 in
        --spot) spot=1 ;;
        --keep) keep=1 ;;
        --dry-run) dry=1 ;;
        --name | --zone | --type | --project | --runtime | --source | --poll | --copy)
            (($# > 1)) || fail "$1 needs a value."
            if [[ $1 == --copy ]]; then copies+=("$2"); else printf -v "${1#--}" %s "$2"; fi
            shift
            ;;
        --) shift && words=("$@") && break ;;
        *) fail "There is no option $1. Settings for xlatune go after --." ;;
    esac
    shift
done
[[ $name && $zone ]] || fail "Give --name and --zone."
[[ $name =~ ^[a-z][a-z0-9-]*$ ]] || fail "--name takes lower-case letters, digits and hyphens."
if [[ ${words[0]:-} && ${words[0]} != -* ]]; then
    copies+=("${words[0]}")
    settings_file=${words[0]}
    words[0]=$(basename "${words[0]}")
fi
for file in ${copies[@]+"${copies[@]}"}; do [[ -f $file ]] || fail "There is no file $file."; done
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

tpus() {
    local call=(gcloud compute tpus "$@" "--zone=$zone" ${project:+"--project=$project"} --quiet)
    if [[ $dry ]]; then
        printf '%q ' "${call[@]}" >&2
        echo >&2
    else
        "${call[@]}" </dev/null
    fi
}

on() { tpus tpu-vm ssh "$name" "--worker=$1" "--command=bash xlatune-job/worker.sh $2"; }

# NONE if there is no such TPU, and UNKNOWN if gcloud cannot say.
state() {
    tpus queued-resources describe "$name" '--format=value(state.state)' 2>"$scratch/error" && return
    if grep -qE 'NOT_FOUND|not found' "$scratch/error"; then echo NONE; else echo UNKNOWN; fi
}

create() {
    case $type in
        v6e-*) : "${runtime:=v2-alpha-tpuv6e}" ;;
        v5e-* | v5litepod-*) : "${runtime:=v2-alpha-tpuv5-lite}" ;;
        v5p-*) : "${runtime:=v2-alpha-tpuv5}" ;;
        *) : "${runtime:=tpu-ubuntu2204-base}" ;;
    esac
    local now=NONE
    [[ $dry ]] || now=$(state)
    case $now in
        UNKNOWN) fail "gcloud cannot reach the TPU API: $(cat "$scratch/error")" ;;
        SUSPEND* | FAILED) delete && now=NONE ;;
    esac
    if [[ $now == NONE ]]; then
        tpus queued-resources create "$name" "--node-id=$name" "--accelerator-type=${type/#v5e-/v5litepod-}" \
            "--runtime-version=$runtime" --scopes=https://www.googleapis.com/auth/cloud-platform ${spot:+--spot}
    fi
    until [[ $dry ]] || { now=$(state) && [[ $now == ACTIVE ]]; }; do
        [[ $now != FAILED && $now != NONE ]] || fail "The request failed. Check the quota for $type in $zone."
        [[ $now != SUSPEND* ]] || { create && return; }
        say "Waiting: $now."
        sleep "$poll"
    done
}

send() {
    local job=$scratch/xlatune-job variable
    rm -rf "$job"
    (umask 077 && mkdir -p "$job/work" && : >"$job/secrets") || return
    cp "$clone/scripts/worker.sh" "$job" || return
    for variable in HF_TOKEN WANDB_API_KEY; do
        [[ -z ${!variable:-} ]] || printf 'export %s=%q\n' "$variable" "${!variable}" >>"$job/secrets"
    done
    if [[ $1 == start ]]; then
        printf '%s\0' "${words[@]}" >"$job/words"
        ((${#copies[@]} == 0)) || cp -- "${copies[@]}" "$job/work" || return
    elif [[ $source ]]; then
        printf 'xlatune[tpu,gcs] @ %s\n' "$source" >"$job/requirements.txt"
    else
        tar -C "$clone" --exclude=__pycache__ -czf "$job/source.tar.gz" \
            setup.cfg pyproject.toml README.md LICENSE xlatune gpu_backend || return
        echo './source[tpu,gcs]' >"$job/requirements.txt"
    fi
    tpus tpu-vm scp --recurse "$job" "$name:" --worker=all && on all "$1"
}

delete() { tpus queued-resources delete "$name" --force; }

# Prints the run's exit status, or nothing if the TPU was taken away first.
outcome() {
    local status misses=0
    while [[ $(state) =~ ^(ACTIVE|UNKNOWN)$ ]]; do
        status=$(on 0 status) || status=running
        # A pre-emption sends SIGTERM or cuts the power, some time before the TPU's state shows it.
        if [[ $status == 143 || $status == gone ]] && ((++misses < 10)); then status=running; fi
        [[ $status == running ]] || { echo "$status" && return; }
        sleep "$poll"
    done
}

run() {
    local status=''
    until [[ $status ]]; do
        create
        if send install && send start; then
            [[ $dry ]] && status=0 || status=$(outcome)
        elif [[ $(state) == ACTIVE ]]; then
            status=failed
        fi
        [[ $status ]] || say "The TPU was pre-empted. Making it anew; the run will resume from its last checkpoint."
    done
    [[ $status == 0 ]] || on 0 tail >&2 || true
    [[ $keep ]] || delete
    [[ $status == 0 ]] || { say "The run ended with status $status." && exit 1; }
    [[ $dry ]] || say "The run has ended well."
}

[[ $command != start && $command != run ]] || ((${#words[@]})) || fail "Give the run's settings after --."
case $command in
    create | delete) "$command" ;;
    install | start) send "$command" ;;
    logs) on 0 logs ;;
    stop) on all stop ;;
    run)
        given=" ${words[*]} $(cat "${settings_file:-/dev/null}")"
        [[ $given =~ output[_-]dir[=:\ ]+[\"\']?gs:// ]] || fail "run deletes the TPU, so output_dir must be a gs:// URL."
        run
        ;;
    *) fail "There is no command $command. See --help." ;;
esac
