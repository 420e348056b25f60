# Runs .ci/run on each change.
name: checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
    inputs:
      markers:
        description: Which tests to run, as for `pytest -m`
        type: string
        required: true
      minutes:
        description: The time limit
        type: number
        required: true

permissions:
  contents: read

jobs:
  run:
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ inputs.minutes || 30 }}
    # The script needs Debian. The tests mount their files in containers and enter their networks,
    # so the Docker engine runs in here too.
    container:
      image: python:3.11-bookworm
      options: --privileged --init --shm-size 2g
      volumes: [/var/lib/docker]
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Start a Docker engine
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends docker.io
          nohup dockerd --host unix:///run/tests-docker.sock > /tmp/dockerd.log 2>&1 &
          echo DOCKER_HOST=unix:///run/tests-docker.sock >> "$GITHUB_ENV"
      - name: Check
        env:
          MARKERS: ${{ inputs.markers || 'not slow' }}
        run: |
          git config --global --add safe.directory "$PWD"
          .ci/run -m "$MARKERS"
