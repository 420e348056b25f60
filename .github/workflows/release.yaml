# A tag such as v0.1.0 publishes the wheels with the release, and the images and chart to ghcr.io.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      images: ${{ steps.names.outputs.images }}
    steps:
      - uses: actions/checkout@v5
      - name: Check that the tag, the package and the chart agree
        id: names
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$version\"" pyproject.toml
          grep -Fx "version: $version" helm/splitserve/Chart.yaml
          grep -Fx "appVersion: $version" helm/splitserve/Chart.yaml
          {
            echo "version=$version"
            echo "images=ghcr.io/${GITHUB_REPOSITORY,,}"
          } >> "$GITHUB_OUTPUT"

  wheels:
    needs: version
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - name: Build
        env:
          # The kernels use the stable ABI, so one wheel serves every later Python.
          CIBW_BUILD: cp311-manylinux_*
        run: pipx run 'cibuildwheel>=3,<4' --output-dir dist
      - name: Check that the C kernels were built
        run: unzip -l dist/*.whl | grep 'splitserve/kernels/_native.*\.so'
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: dist/*.whl

  images:
    needs: [version, wheels]
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        include:
          - {variant: router, target: router, device: cpu}
          - {variant: cpu, target: worker, device: cpu}
          - {variant: cuda, target: worker, device: cuda}
    env:
      IMAGE: ${{ needs.version.outputs.images }}:${{ needs.version.outputs.version }}-${{ matrix.variant }}
    steps:
      - uses: actions/checkout@v5
      - name: Make room for the CUDA libraries
        if: matrix.device == 'cuda'
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - name: Build
        run: >-
          docker build --tag "$IMAGE" --target ${{ matrix.target }}
          --build-arg DEVICE=${{ matrix.device }}
          --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
      - name: Push
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker push "$IMAGE"

  release:
    needs: [version, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      IMAGES: ${{ needs.version.outputs.images }}
    steps:
      - uses: actions/checkout@v5
      - uses: azure/setup-helm@v4
      - uses: actions/download-artifact@v5
        with:
          path: dist
          pattern: wheel-*
          merge-multiple: true
      - name: Build the source archive
        run: pipx run build --sdist
      - name: Publish the chart, with these images as its default
        run: |
          sed -i "s|^  repository: splitserve$|  repository: $IMAGES|" helm/splitserve/values.yaml
          grep -Fx "  repository: $IMAGES" helm/splitserve/values.yaml
          helm lint --strict helm/splitserve --values helm/examples/cpu.yaml
          helm package helm/splitserve --destination dist
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          helm push dist/*.tgz "oci://$IMAGES/chart"
      - name: Publish the release
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
