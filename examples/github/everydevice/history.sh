#!/usr/bin/env bash
# Keeps the history folder in the repository, under a ref that clones do not fetch.
#
#   history.sh fetch DIR            put the history in DIR
#   history.sh record DIR FILE...   add trunk's results to it, and push it
set -euo pipefail

ref=refs/everydevice/history
action=$1
folder=$2
shift 2

fetch() {
  git fetch --quiet origin '+refs/everydevice/*:refs/everydevice/*'
  stored=$(git for-each-ref --format='%(objectname)' "$ref")
  mkdir -p "$folder"
  if [ -n "$stored" ]; then
    git archive "$stored" | tar -x -C "$folder"
  fi
}

# The commit has no parent, so pruned runs free their space. The lease refuses it if another run pushed first.
push() {
  local index commit
  index=$(mktemp -d)/index
  GIT_INDEX_FILE=$index git --work-tree="$folder" add --all --force &&
    commit=$(git -c user.name=everydevice -c user.email=everydevice@invalid \
      commit-tree -m "Test history" "$(GIT_INDEX_FILE=$index git write-tree)") &&
    git push --quiet --force-with-lease="$ref:$stored" origin "$commit:$ref"
}

case $action in
  fetch) fetch ;;
  record)
    # Folders merge by union, so whoever loses a race fetches again and loses nothing.
    for pause in 0 1 2 4 8 16; do
      sleep "$pause"
      fetch
      everydevice record --history "$folder" -- "$@"
      everydevice prune --history "$folder" --keep 1000
      if push; then exit 0; fi
    done
    exit 1
    ;;
  *) echo "history.sh: unknown action: $action" >&2; exit 2 ;;
esac
