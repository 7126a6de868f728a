name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install the oldest supported Rust
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
          rustup default "$version"
      # The tests that start a kubelet need root.
      - run: sudo env "PATH=$PATH" "HOME=$HOME" "SUDO_UID=$UID" bash .ci/run

  build:
    strategy:
      matrix:
        include:
          - { arch: amd64, runner: ubuntu-24.04 }
          - { arch: arm64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - name: Build the image, and take the binary from it
        run: |
          docker build --tag "sidecar-dns:$ARCH" .
          docker run --rm "sidecar-dns:$ARCH" -version
          mkdir dist
          docker cp "$(docker create "sidecar-dns:$ARCH"):/sidecar-dns" sidecar-dns
          tar -czf "dist/sidecar-dns-linux-$ARCH.tar.gz" sidecar-dns LICENSE
          docker save "sidecar-dns:$ARCH" | gzip >"dist/sidecar-dns-image-$ARCH.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: dist

  release:
    if: github.ref_type == 'tag'
    needs: [test, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
          path: dist
      - uses: azure/setup-helm@v4
      - name: Package the chart and the kubectl plugin
        run: |
          version=${GITHUB_REF_NAME#v}
          helm package deploy/chart --version "$version" --app-version "$version" --destination dist
          cp deploy/kubectl-sidecar_dns dist
      - name: Publish the binaries, the image archives and the chart
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd dist && sha256sum -- *.tar.gz *.tgz kubectl-* >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --generate-notes dist/*
      - name: Push one image for both architectures, under the name in deploy/settings
        if: vars.REGISTRY_USER != ''
        env:
          REGISTRY_USER: ${{ vars.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          name=$(sed -n 's/^ *newName: //p' deploy/settings/kustomization.yaml)
          image=$name:${GITHUB_REF_NAME#v}
          docker login --username "$REGISTRY_USER" --password-stdin "${name%%/*}" <<<"$REGISTRY_PASSWORD"
          for arch in amd64 arm64; do
            docker load --input "dist/sidecar-dns-image-$arch.tar.gz"
            docker tag "sidecar-dns:$arch" "$image-$arch"
            docker push "$image-$arch"
          done
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
