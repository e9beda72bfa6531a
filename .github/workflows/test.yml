name: Test

on:
  push:
    branches: [main]
  pull_request:
  # For release.yml.
  workflow_call:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

# The runner sets CI=true, so a test that cannot run fails.
jobs:
  host:
    name: ${{ matrix.arch }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - arch: x86_64
            runner: ubuntu-24.04
            command: scripts/test --no-guests
          # What `scripts/test-release aarch64` runs under emulation.
          - arch: aarch64
            runner: ubuntu-24.04-arm
            command: >-
              eval "$(scripts/install-toolchains)" &&
              cargo test --locked --no-fail-fast --test guards --test workloads
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - name: Prepare the runner
        run: |
          # Some tests run without root, and Ubuntu would deny them capabilities in user namespaces.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          # An empty cgroup, which systemd leaves alone because it is no unit's.
          sudo mkdir /sys/fs/cgroup/stockade-tests
          echo +memory +pids +cpu | sudo tee /sys/fs/cgroup/cgroup.subtree_control
      - name: Test as root
        env:
          STOCKADE_TEST_CGROUP: /sys/fs/cgroup/stockade-tests
          COMMAND: ${{ matrix.command }}
        run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" bash -c "$COMMAND"

  # These need Debian 12's package lists, but no privilege and no KVM.
  guests:
    runs-on: ubuntu-24.04
    container: rust:1.95-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: scripts/fuzz --check --seed 1 --count 60
      - run: scripts/test-kernels --quick service

  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: scripts/test-release advisories
