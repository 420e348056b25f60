# The long matrices and soaks, and every container test on the images that a release publishes.
name: slow

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  slow:
    uses: ./.github/workflows/checks.yaml
    with:
      markers: slow or docker
      minutes: 300
