#!/usr/bin/env bash
# What tpu.sh does on each worker of the TPU. It lies in the job's folder there.
set -euo pipefail
cd "$(dirname "$0")"
job=$PWD
chmod go-rwx .

is_running() { ! flock --nonblock lock true; }

# All workers' output arrives in one stream.
labelled() { sed --unbuffered "s/^/[$HOSTNAME] /"; }

case $1 in
    install)
        # The TPU images have Python 3.10, so uv fetches a newer one.
        export PATH=$PATH:$HOME/.local/bin
        command -v uv >/dev/null || python3 -m pip install --quiet --user uv
        if [[ -f source.tar.gz ]]; then
            rm -rf source && mkdir source && tar -C source -xzf source.tar.gz && rm source.tar.gz
        fi
        [[ -d venv ]] || uv venv --quiet --python 3.12 venv
        uv pip install --quiet --python venv/bin/python --reinstall-package xlatune --requirement requirements.txt
        ;;
    start)
        ! cmp --quiet request started || exit 0 # gcloud sends a command again if its connection breaks
        exec 9>lock
        flock --wait 5 9 || { echo "A run is already going on here." >&2 && exit 1; }
        rm -f status
        cp request started
        touch log
        setsid nohup bash "$job/worker.sh" train >>log 2>&1 </dev/null &
        ;;
    train)
        # shellcheck source=/dev/null
        source secrets
        mapfile -d '' words <words
        # torch_xla links to libpython, which the system's loader does not find beside uv's Python.
        LD_LIBRARY_PATH=$(venv/bin/python -c 'import sys; print(sys.base_prefix)')/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
        export LD_LIBRARY_PATH
        (cd work && exec "$job/venv/bin/python" -m xlatune sft "${words[@]}") &
        echo $! >pid
        wait $! && status=0 || status=$?
        echo "$status" >status
        ;;
    status) # and for how many seconds its log has not grown
        if is_running; then status=running; else status=$(cat status 2>/dev/null) || status=gone; fi
        echo "xlatune-status $status $(($(date +%s) - $(stat --format=%Y log 2>/dev/null || echo 0)))"
        ;;
    stop)
        is_running || exit 0
        kill "$(cat pid)" 2>/dev/null || true # another worker's signal may have ended it
        flock --wait "$2" lock true && exit
        kill -KILL "$(cat pid)"
        echo "The run did not stop in $2 s, and was killed. Its earlier checkpoints are unharmed." | labelled >&2
        ;;
    logs) tail --lines=+1 --follow --pid="$(cat pid)" log | labelled ;;
    tail) tail --lines=30 log | labelled ;;
esac
