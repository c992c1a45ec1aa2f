name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  test:
    uses: ./.github/workflows/test.yml

  # On Debian 12, for the kernel that the tests boot and for the oldest C library that is supported.
  server:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: rust:1.95-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v5
      - run: scripts/packages skopeo umoci
      - run: scripts/package --url "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
      - name: Check that the tag is the version
        run: test "$(target/release/aenv --version)" = "aenv ${GITHUB_REF_NAME#v}"
      - run: scripts/image
      - uses: actions/upload-artifact@v4
        with:
          name: server
          path: dist
          compression-level: 0

  client:
    strategy:
      matrix:
        runner: [macos-latest, ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo build --release --locked --package aenv --no-default-features
      - name: Pack
        run: |
          scripts/licences --no-default-features --package aenv >THIRD-PARTY
          platform=$(echo "$(uname -m)-$(uname -s)" | tr '[:upper:]' '[:lower:]')
          tar -czf "aenv-client-${GITHUB_REF_NAME#v}-$platform.tar.gz" LICENSE THIRD-PARTY -C target/release aenv
      - uses: actions/upload-artifact@v4
        with:
          name: client-${{ matrix.runner }}
          path: aenv-client-*.tar.gz

  publish:
    needs: [test, server, client]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Push the image
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}
          skopeo login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          skopeo copy "docker-archive:dist/aenv-${GITHUB_REF_NAME#v}-image.tar" "docker://$image:${GITHUB_REF_NAME#v}"
          sed -i "s|^  repository: \"\"|  repository: $image|" deploy/helm/aenv/values.yaml
      - name: Publish the files
        run: |
          helm package deploy/helm/aenv --destination dist
          cp deploy/compose/compose.yaml dist
          (cd dist && sha256sum aenv-client-* ./*.tgz compose.yaml >>SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
