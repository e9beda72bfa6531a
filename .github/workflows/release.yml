# A tag such as v0.2.0 makes a draft release, with a binary and a wheel for each architecture.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yml

  build:
    name: ${{ matrix.arch }}
    strategy:
      matrix:
        include:
          - arch: x86_64
            runner: ubuntu-24.04
          - arch: aarch64
            runner: ubuntu-24.04-arm
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    env:
      ARCHIVE: stockade-${{ github.ref_name }}-${{ matrix.arch }}-linux
    steps:
      - uses: actions/checkout@v4
      # In a manylinux container, so that the command needs only glibc 2.28. pyproject.toml names the profile.
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.arch }}
          manylinux: "2_28"
          rust-toolchain: "1.95"
          maturin-version: v1.16.0
          args: --out wheels
      - name: Take the command out of the wheel
        run: |
          mkdir "$ARCHIVE" dist
          unzip -j wheels/*.whl '*.data/scripts/stockade' -d "$ARCHIVE"
          cp -r LICENSE README.md packaging "$ARCHIVE"
          tar -czf "dist/$ARCHIVE.tar.gz" "$ARCHIVE"
          cp wheels/*.whl dist
      - name: Check its version, and run a snippet
        run: |
          test "$("$ARCHIVE/stockade" --version)" = "stockade ${GITHUB_REF_NAME#v}"
          test "$(sudo "$ARCHIVE/stockade" run --lang python -c 'print(6 * 7)')" = 42
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: dist
          if-no-files-found: error

  draft:
    needs: [test, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum -- *.tar.gz *.whl >SHA256SUMS
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ./*
