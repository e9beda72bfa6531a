//! Toolchains where people keep them, each in a home folder that the test makes.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::{Cli, Tree, assert_mentions, installed};

const PREFIXES: &str = "import sys; print(sys.prefix, sys.base_prefix)";

/// Stands in for a program whose choice is all that is under test.
const SAYS_ITS_PATH: &str = "#!/bin/sh\necho \"$0\"";

/// Installs a real Python at `prefix`: the system's program, which finds its prefix by its library.
fn install_python(home: &Tree, prefix: &str) {
    let real = fs::canonicalize("/usr/bin/python3").unwrap();
    let name = real.file_name().unwrap().to_str().unwrap();
    home.program(&format!("{prefix}/bin/{name}"), fs::read(&real).unwrap());
    home.link(&format!("{prefix}/bin/python3"), name);
    home.link(&format!("{prefix}/lib/{name}"), format!("/usr/lib/{name}"));
}

fn make_venv(home: &Tree, base: &str, venv: &str, how: &str) {
    let mut python = Command::new(home.at(base).join("bin/python3"));
    assert!(python.args(["-m", "venv", "--without-pip", how]).arg(home.at(venv)).status().unwrap().success());
}

/// Every regular file named `canary` that a Python guest can see in the home folder.
fn canaries(home: &Tree, stockade: Cli) -> String {
    let code =
        format!("import os; assert os.system('find {} -type f -name canary') == 0", home.at("").display());
    stockade.snippet("python", &code)
}

fn line(home: &Tree, paths: &[&str]) -> String {
    paths.iter().map(|path| home.at(path).display().to_string()).collect::<Vec<_>>().join(" ") + "\n"
}

fn pyenv_home() -> Tree {
    let home = Tree::new(&[(".pyenv/version", "3.9.1\n")]);
    let shim = format!("#!/bin/sh\nexport PYENV_ROOT=\"{}\"\nexit 99", home.at(".pyenv").display());
    home.program(".pyenv/shims/python3", shim);
    for version in ["3.9.1", "3.12.2", "3.12.10"] {
        home.program(&format!(".pyenv/versions/{version}/bin/python3"), SAYS_ITS_PATH);
    }
    home
}

#[test]
fn a_venv_shows_itself_and_its_base_and_no_more_of_the_home_folder() {
    let bases = [
        (".pyenv/versions/3.11.7", ".pyenv/versions/3.11.7", "--symlinks"),
        (".pyenv/versions/3.11.7", ".pyenv/versions/3.11.7", "--copies"),
        (".local/share/uv/python/cpython-3.11.7", ".local/share/uv/python/cpython-3.11", "--symlinks"),
        ("miniforge/envs/ml", "miniforge/envs/ml", "--symlinks"),
    ];
    for (base, known_as, how) in bases {
        let private = ["canary", ".pyenv/canary", ".local/share/canary", "miniforge/canary", "my app/canary"];
        let home = Tree::new(&private.map(|name| (name, "")));
        home.write("miniforge/conda-meta/history", "");
        home.write("miniforge/envs/ml/conda-meta/history", "");
        install_python(&home, base);
        if known_as != base {
            home.link(known_as, home.at(base));
        }
        // In the project's own folder, beside its private files.
        make_venv(&home, known_as, "my app", how);
        home.write("my app/lib/canary", "");

        let stockade = || home.stockade().env("VIRTUAL_ENV", home.at("my app"));
        let prefixes = stockade().snippet("python", PREFIXES);
        assert!([base, known_as].iter().any(|base| prefixes == line(&home, &["my app", base])), "{prefixes}");
        assert_eq!(canaries(&home, stockade()), line(&home, &["my app/lib/canary"]));
    }
}

#[test]
fn a_venv_works_beneath_a_folder_that_is_a_link_in_the_sandbox() {
    let (home, venv) = (Tree::new(&[]), tempfile::tempdir_in("/var/tmp").unwrap());
    let mut make = std::process::Command::new("python3");
    assert!(make.args(["-m", "venv", "--without-pip"]).arg(venv.path()).status().unwrap().success());
    let prefix =
        home.stockade().env("VIRTUAL_ENV", venv.path()).snippet("python", "import sys; print(sys.prefix)");
    assert_eq!(prefix.trim_end(), venv.path().to_str().unwrap());
}

/// A venv in a project that is mounted writable is the guest's to rearrange before the next run.
#[test]
fn a_venv_leads_to_nothing_but_a_python() {
    let home = Tree::new(&[("private/lib/canary", "")]);
    home.program("private/bin/canary", "");
    home.write("venv/pyvenv.cfg", format!("home = {}", home.at("private/bin").display()));
    home.program("venv/bin/python3", "#!/bin/sh\nexec /usr/bin/python3 \"$@\"");
    home.link("venv/share", home.at("private"));
    let stockade = || home.stockade().env("VIRTUAL_ENV", home.at("venv"));
    assert_eq!(canaries(&home, stockade()), "");

    fs::remove_file(home.at("venv/bin/python3")).unwrap();
    home.link("venv/bin/python3", home.at("private/bin/canary"));
    let message = stockade().refused("language_unavailable", &["--lang", "python", "-c", ""]);
    assert_mentions(&message, &["private/bin/canary", "not a Python"]);
}

#[test]
fn a_toolchain_is_read_only_and_on_the_guests_path() {
    let home = Tree::new(&[]);
    install_python(&home, "python");
    fs::set_permissions(home.at("python/lib"), Permissions::from_mode(0o777)).unwrap();
    let code = "import shutil, sys
try: open(sys.prefix + '/lib/new', 'w')
except OSError: print(shutil.which('python3'))";
    let printed = home.stockade().path(&[home.at("python/bin")]).snippet("python", code);
    assert_eq!(printed, line(&home, &["python/bin/python3"]));
}

#[test]
fn a_toolchain_that_only_its_owner_may_read_runs() {
    let home = Tree::new(&[]);
    install_python(&home, "python");
    fs::set_permissions(home.at("python"), Permissions::from_mode(0o700)).unwrap();
    let printed = home.stockade().path(&[home.at("python/bin")]).snippet("python", PREFIXES);
    assert_eq!(printed, line(&home, &["python", "python"]));
}

#[test]
fn a_program_in_a_shared_folder_comes_alone() {
    for prefix in [".", ".local", ".cargo"] {
        let home = Tree::new(&[(&format!("{prefix}/lib/canary"), ""), (&format!("{prefix}/bin/canary"), "")]);
        home.program(&format!("{prefix}/bin/python3"), "#!/bin/sh\nexec /usr/bin/python3 \"$@\"");
        assert_eq!(canaries(&home, home.stockade().path(&[home.at(prefix).join("bin")])), "");
    }
}

#[test]
fn pyenv_chooses_by_its_variable_or_its_version_file() {
    let home = pyenv_home();
    home.write(".python-version", "3.12.2");
    let stockade = |version| home.stockade().path(&[home.at(".pyenv/shims")]).env("PYENV_VERSION", version);
    for (asked, chosen) in [("", "3.9.1"), ("3.12.2:3.9.1", "3.12.2"), ("3.12", "3.12.10")] {
        let expected = line(&home, &[&format!(".pyenv/versions/{chosen}/bin/python3")]);
        assert_eq!(stockade(asked).snippet("python", ""), expected);
    }
    assert_eq!(stockade("system").snippet("python", PREFIXES), "/usr /usr\n");
    let message = stockade("3.1").refused("language_unavailable", &["--lang", "python", "-c", ""]);
    assert_mentions(&message, &["\"3.1\"", "PYENV_VERSION"]);
}

#[test]
fn a_command_with_a_version_in_its_name_brings_its_toolchain() {
    let home = pyenv_home();
    home.program(".pyenv/versions/3.9.1/bin/pip3.9", SAYS_ITS_PATH);
    home.write(".pyenv/versions/3.9.1/lib/libpython3.so", "");
    let printed = home.stockade().path(&[home.at(".pyenv/shims")]).printed("exec", &["--", "pip3.9"]);
    assert_eq!(printed, line(&home, &[".pyenv/versions/3.9.1/bin/pip3.9"]));
}

#[test]
fn rustup_chooses_by_its_variable_or_its_settings() {
    let host = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    let home = Tree::new(&[(".rustup/settings.toml", &format!("default_toolchain = \"stable-{host}\""))]);
    home.program(".cargo/bin/rustup", "#!/bin/sh\nexit 99");
    home.link(".cargo/bin/rustc", "rustup");
    let toolchain = |name: &str| format!(".rustup/toolchains/{name}-{host}");
    for name in ["stable", "nightly", "nightly-2025-01-01"] {
        home.program(&format!("{}/bin/rustc", toolchain(name)), "");
        home.program(&format!("{}/bin/cargo", toolchain(name)), SAYS_ITS_PATH);
        home.write(&format!("{}/lib/std", toolchain(name)), "");
    }
    home.write("rust-toolchain.toml", "[toolchain]\nchannel = \"nightly\"");
    let stockade = |name| home.stockade().path(&[home.at(".cargo/bin")]).env("RUSTUP_TOOLCHAIN", name);
    for (asked, chosen) in [("", "stable"), ("nightly", "nightly")] {
        let expected = line(&home, &[&format!("{}/bin/cargo", toolchain(chosen))]);
        assert_eq!(stockade(asked).printed("exec", &["--", "cargo"]), expected);
    }
    let message = stockade("beta").refused("language_unavailable", &["--lang", "rust", "-c", ""]);
    assert_mentions(&message, &["\"beta\"", "RUSTUP_TOOLCHAIN"]);
}

#[test]
fn nvm_gives_the_node_on_the_path() {
    let home = Tree::new(&[(".nvm/versions/node/v20.1.0/lib/node_modules/npm/cli.js", "")]);
    home.program(
        ".nvm/versions/node/v20.1.0/bin/node",
        "#!/bin/sh\nls \"${0%/*}/../lib\" \"${0%/*}/../..\" | xargs -n9",
    );
    home.program(".nvm/versions/node/v22.0.0/bin/node", "");
    let printed = home.stockade().path(&[home.at(".nvm/versions/node/v20.1.0/bin")]).snippet("js", "");
    assert_mentions(&printed, &[": node_modules", ": v20.1.0"]);
    assert!(!printed.contains("v22"), "{printed}");
}

#[test]
fn a_conda_prefix_brings_its_libraries() {
    if !crate::skip::has_toolchain("node") {
        return;
    }
    let code = "console.log(process.execPath, new Intl.NumberFormat('de').format(1234.5))";
    let printed = Cli::new().path(&[installed("node/bin")]).snippet("js", code);
    assert_eq!(printed, format!("{} 1.234,5\n", installed("node/bin/node").display()));
}

#[test]
fn java_home_comes_before_the_path() {
    let home = Tree::new(&[("jdk-21/lib/modules", "")]);
    home.program("jdk-21/bin/javac", "#!/bin/sh");
    home.program("jdk-21/bin/java", SAYS_ITS_PATH);
    home.link("current", "jdk-21");
    let printed = home.stockade().env("JAVA_HOME", home.at("current")).snippet("java", "");
    assert_eq!(printed, line(&home, &["jdk-21/bin/java"]));
}

#[test]
fn dotnet_in_the_home_folder_keeps_the_users_certificates_out() {
    let home = Tree::new(&[(".dotnet/corefx/cryptography/key.pfx", "")]);
    home.program(".dotnet/dotnet", "#!/bin/sh\nls \"$DOTNET_ROOT\"");
    let stockade = || home.stockade().env("DOTNET_ROOT", home.at(".dotnet"));
    let message = stockade().refused("language_unavailable", &["--lang", "c#", "-c", ""]);
    assert_mentions(&message, &["csc.dll", "install the .NET SDK"]);

    home.write(".dotnet/sdk/10.0.100/Roslyn/bincore/csc.dll", "");
    home.write(".dotnet/packs/Microsoft.NETCore.App.Ref/10.0.0/ref/net10.0/System.dll", "");
    assert_eq!(stockade().snippet("c#", ""), "dotnet\npacks\nsdk\n");
}

#[test]
fn the_working_directory_chooses_nothing() {
    let home = Tree::new(&[("venv/pyvenv.cfg", "")]);
    for planted in ["python3", "bin/python3", "venv/bin/python3"] {
        home.program(planted, SAYS_ITS_PATH);
    }
    let stockade = home.stockade().env("PATH", ".::bin:/usr/bin").env("VIRTUAL_ENV", "venv");
    assert_eq!(stockade.snippet("python", PREFIXES), "/usr /usr\n");
}

#[test]
fn nothing_that_is_found_runs_on_the_host() {
    let home = Tree::new(&[]);
    home.program(
        "bin/python3",
        format!("#!/bin/sh\ntouch '{}'\necho Python 3.77.1", home.at("ran").display()),
    );
    let listing = home.stockade().path(&[home.at("bin")]).json("languages", &[]);
    assert_mentions(&listing.to_string(), &["\"3.77.1\""]);
    assert!(!home.at("ran").exists());
}
