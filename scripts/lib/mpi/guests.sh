#!/usr/bin/env bash
# What each of two guests does: the first runs the tests, and the second what guest-agent leaves.
set -u
# shellcheck source=/dev/null
source "$RXE_OUT/environment"
if ((RXE_HOST == 1)); then
  until [[ -e $RXE_OUT/ready ]]; do sleep 0.2; done
  trap 'touch "$RXE_OUT/over"' EXIT
  python3 -B -m unittest -v "$@"
else
  touch "$RXE_OUT/ready"
  shopt -s nullglob
  until [[ -e $RXE_OUT/over ]]; do
    for command in "$RXE_OUT"/command.*; do
      line=$(<"$command")
      rm "$command"
      sh -c "$line" &
    done
    sleep 0.3
  done
fi
