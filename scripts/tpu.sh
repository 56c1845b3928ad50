#!/usr/bin/env bash
# Run xlatune on a Cloud TPU VM or slice, from your own machine.
set -euo pipefail

usage() {
    cat <<'END'
usage: scripts/tpu.sh COMMAND --name NAME --zone ZONE [options] [-- run.yaml --setting value ...]

  create    Ask for the TPU, and wait for it
  install   Install xlatune on every worker
  start     Start `xlatune sft` on every worker, with the words after --
  logs      Follow every worker's log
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
  --wait MINUTES    For a TPU to come free; default 1440
  --silence MINUTES After which a run whose logs do not grow is given up; default 180
  --retries COUNT   Pre-emptions that `run` outlasts; default 50
  --no-check        Leave out `run`'s check of the settings, the bucket, the data and the estimate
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
name='' zone='' type=v5e-8 project='' runtime='' source='' spot='' keep='' dry='' unchecked=''
poll=30 wait=1440 silence=180 retries=50
# Seconds that one call of gcloud may take, and looks in a row that may bring no answer.
patience=${XLATUNE_GCLOUD_SECONDS:-900} looks=20
copies=() words=()
case $command in -h | --help) usage && exit ;; esac
shift
while (($#)); do
    case $1 in
        --spot) spot=1 ;;
        --keep) keep=1 ;;
        --dry-run) dry=1 ;;
        --no-check) unchecked=1 ;;
        --name | --zone | --type | --project | --runtime | --source | --poll | --wait | --silence | --retries | --copy)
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
[[ $wait$silence$retries$patience =~ ^[0-9]+$ ]] || fail "--wait, --silence and --retries take whole numbers."
if [[ ${words[0]:-} && ${words[0]} != -* ]]; then
    copies+=("${words[0]}")
    settings_file=${words[0]}
    words[0]=$(basename "${words[0]}")
fi
for file in ${copies[@]+"${copies[@]}"}; do [[ -f $file ]] || fail "There is no file $file."; done
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# within SECONDS COMMAND ...; with 0 there is no limit. macOS has no `timeout`.
within() (
    set -m # so that each job has a process group, in which gcloud's own children end with it
    "${@:2}" </dev/null &
    job=$!
    timer=''
    if (($1)); then
        (sleep "$1" && say "No answer in $1 s." && kill -- "-$job") >/dev/null </dev/null &
        timer=$!
    fi
    set +m
    trap 'kill -- "-$job" ${timer:+"-$timer"} 2>/dev/null || true' EXIT
    trap 'exit 130' INT TERM
    wait "$job" 2>/dev/null
)

tpus() {
    local call=(gcloud compute tpus "$@" "--zone=$zone" ${project:+"--project=$project"} --quiet)
    if [[ $dry ]]; then
        printf '%q ' "${call[@]}" >&2
        echo >&2
    else
        within "${limit:-$patience}" "${call[@]}"
    fi
}

# Which worker is process 0 is not known beforehand, so every command goes to all.
on_all() { tpus tpu-vm ssh "$name" --worker=all "--command=bash xlatune-job/worker.sh $*"; }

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
    local now=NONE deadline=$((SECONDS + 60 * wait))
    [[ $dry ]] || now=$(state)
    [[ $now != UNKNOWN ]] || fail "gcloud cannot reach the TPU API: $(cat "$scratch/error")"
    if [[ $now == FAILED ]]; then delete && now=NONE; fi
    until [[ $now == ACTIVE ]]; do
        case $now in
            FAILED) delete && fail "The request failed. Check the quota for $type in $zone." ;;
            SUSPENDED) delete && request ;;
            NONE) request ;;
            *) say "Waiting: $now." ;;
        esac
        [[ -z $dry ]] || return 0
        sleep "$poll"
        now=$(state)
        if [[ $now != ACTIVE ]] && ((SECONDS >= deadline)); then
            delete
            fail "No $type came free in $zone in $wait minutes. Try another zone, or a longer --wait."
        fi
    done
}

# It expires, so that no TPU starts to be billed after this script has gone.
request() {
    tpus queued-resources create "$name" "--node-id=$name" "--accelerator-type=${type/#v5e-/v5litepod-}" \
        "--runtime-version=$runtime" --scopes=https://www.googleapis.com/auth/cloud-platform \
        "--valid-until-duration=$((wait + 10))m" ${spot:+--spot}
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
        echo "$(date +%s) $$ $RANDOM" >"$job/request"
        ((${#copies[@]} == 0)) || cp -- "${copies[@]}" "$job/work" || return
    elif [[ $source ]]; then
        printf 'xlatune[tpu,gcs] @ %s\n' "$source" >"$job/requirements.txt"
    else
        tar -C "$clone" --exclude=__pycache__ -czf "$job/source.tar.gz" \
            setup.cfg pyproject.toml README.md LICENSE xlatune gpu_backend || return
        echo './source[tpu,gcs]' >"$job/requirements.txt"
    fi
    tpus tpu-vm scp --recurse "$job" "$name:" --worker=all && limit=$((2 * patience)) on_all "$1"
}

delete() {
    tpus queued-resources delete "$name" --force && return
    [[ $(state) == NONE ]] || fail "$name could not be deleted, and may still be billed. Run: tpu.sh delete --name $name --zone $zone"
}

is_there() { [[ $(state) =~ ^(ACTIVE|UNKNOWN)$ ]]; }

# One look at all workers. Prints running, silent, unreachable, gone, uneven or an exit status.
look() {
    local answers reached=1 statuses quiet failure
    answers=$(on_all status 2>"$scratch/ssh") || reached=''
    statuses=$(awk '$1 == "xlatune-status" { print $2 }' <<<"$answers" | sort -u)
    quiet=$(awk '$1 == "xlatune-status" { print $3 }' <<<"$answers" | sort -n | head -n 1)
    failure=$(grep -vxE 'running|gone|0|143' <<<"$statuses" | head -n 1) || true
    if [[ -z $reached || -z $statuses ]]; then echo unreachable
    elif grep -qx gone <<<"$statuses"; then echo gone
    elif grep -qx 143 <<<"$statuses"; then echo 143
    elif [[ $failure ]]; then echo "$failure"
    elif [[ $statuses == running ]]; then ((quiet < 60 * silence)) && echo running || echo silent
    elif [[ $statuses == 0 ]]; then echo 0
    else echo uneven
    fi
}

# Prints how the run ended, or nothing if the TPU was taken away first.
outcome() {
    local status misses=0
    while is_there; do
        status=$(look)
        case $status in
            running) misses=0 ;;
            # A pre-emption sends SIGTERM or cuts the power, some time before the TPU's state shows it.
            143 | gone | unreachable | uneven) ((++misses < looks)) || { echo "$status" && return; } ;;
            *) echo "$status" && return ;;
        esac
        sleep "$poll"
    done
}

explain() {
    case $1 in
        unreachable) say "A worker did not answer $looks times in a row:" && tail -n 5 "$scratch/ssh" >&2 ;;
        silent) say "No worker's log has grown for $silence minutes. If that is as it should be, raise --silence." ;;
        gone) say "A worker has lost its run without an exit status, as after a reboot." ;;
        uneven) say "Some workers have finished, and others never did." ;;
        failed) say "xlatune could not be installed or started." ;;
        *) say "The run ended with status $1." ;;
    esac
}

# On several workers gcloud refuses to go on if an agent holds other keys, and not its own.
check_agent() {
    local held own key=~/.ssh/google_compute_engine
    [[ $type =~ -([0-9]+)$ ]] && ((BASH_REMATCH[1] > 8)) && held=$(ssh-add -l 2>/dev/null) || return 0
    own=$(ssh-keygen -lf "$key" 2>/dev/null | cut -d ' ' -f 2) && [[ $held == *"$own"* ]] && return
    fail "ssh-agent lacks gcloud's key. Run: gcloud compute config-ssh && ssh-add $key"
}

check() {
    local python work=$scratch/check
    check_agent
    mkdir "$work" && { ((${#copies[@]} == 0)) || cp -- "${copies[@]}" "$work"; }
    for python in "$(command -v python3 || true)" "$clone/.venv/bin/python"; do
        (cd "$work" && "$python" -c 'from importlib import metadata; metadata.version("xlatune")' 2>/dev/null) || continue
        (cd "$work" && PYTHONPATH=$clone "$python" -m xlatune.plan.preflight "$type" "${words[@]}") && return
        fail "No TPU was asked for. --no-check leaves this check out."
    done
    say "warning: xlatune is not installed here, so the run is not checked before it is billed."
}

run() {
    local status='' left=$retries
    [[ $dry || $unchecked || $(state) == ACTIVE ]] || check
    until [[ $status ]]; do
        create
        if send install && send start; then
            [[ $dry ]] && status=0 || status=$(outcome)
        else
            for _ in 1 2 3 4; do is_there && sleep "$poll"; done
            ! is_there || status=failed
        fi
        [[ -z $status ]] || break
        ((left-- > 0)) || { delete && say "The TPU was pre-empted more than $retries times." && exit 1; }
        say "The TPU was pre-empted. Making it anew; the run will resume from its last checkpoint."
    done
    if [[ $status != 0 ]]; then
        on_all stop $((patience / 2)) || true
        on_all tail >&2 || true
        explain "$status"
    fi
    [[ $keep ]] || delete
    [[ $status == 0 ]] || exit 1
    [[ $dry ]] || say "The run has ended well."
}

[[ $command != start && $command != run ]] || ((${#words[@]})) || fail "Give the run's settings after --."
case $command in
    create | delete) "$command" ;;
    install | start) send "$command" ;;
    logs) limit=0 on_all logs ;;
    stop) on_all stop $((patience / 2)) ;;
    run)
        given=" ${words[*]} $(cat "${settings_file:-/dev/null}")"
        [[ $given =~ output[_-]dir[=:\ ]+[\"\']?gs:// ]] || fail "run deletes the TPU, so output_dir must be a gs:// URL."
        run
        ;;
    *) fail "There is no command $command. See --help." ;;
esac
