# Obeys /everydevice commands. It checks out trunk alone, and reads the comment from the event's file.
name: everydevice bot

on:
  issue_comment:
    types: [created]

permissions: {}

jobs:
  bot:
    if: >-
      github.event.issue.pull_request
      && (contains(github.event.comment.body, '/everydevice') || contains(github.event.comment.body, '@everydevice'))
    runs-on: ubuntu-latest
    timeout-minutes: 130 # a merge waits two hours for pending jobs
    permissions:
      actions: write # reruns
      contents: write # merges and reverts
      pull-requests: write # replies and labels
      statuses: write # pending during a rerun; a forced merge
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.repository.default_branch }}
          persist-credentials: false
      - uses: ./.github/everydevice
      - name: Obey
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: everydevice bot --tests-workflow everydevice-tests.yml --verdict-workflow everydevice-verdict.yml
