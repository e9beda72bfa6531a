use std::os::unix::fs::symlink;

use super::*;
use crate::policy::packages::Index;

/// A folder that stands for `/`, with the home folder `home` and Node.js beneath `node`.
struct Machine(tempfile::TempDir);

impl Machine {
    fn new() -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        machine.write("node/lib/node_modules/npm/bin/npm-cli.js", "");
        symlink("../lib/node_modules/npm/bin/npm-cli.js", machine.place("node/bin/npm")).unwrap();
        machine
    }

    /// A path whose folder exists.
    fn place(&self, file: &str) -> PathBuf {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn fill(&self, text: &str) -> String {
        text.replace("ROOT", self.0.path().to_str().unwrap())
    }

    fn write(&self, file: &str, text: &str) -> &Self {
        fs::write(self.place(file), self.fill(text)).unwrap();
        self
    }

    fn host(&self, variables: &[(&str, &str)]) -> HostSettings {
        let all = [("HOME", "ROOT/home")].iter().chain(variables);
        HostSettings {
            variables: all.map(|(name, value)| (name.to_string(), self.fill(value).into())).collect(),
            root: self.0.path().into(),
            node: |host| Some(host.root.join("node/bin/node")),
        }
    }

    /// Each source as one line, and then "default" if the public index is used.
    fn listed(&self, manager: Manager, variables: &[(&str, &str)]) -> Vec<String> {
        let line = |(role, source): &(String, PackageSource)| match source {
            PackageSource::Index(Index { authorization: Some(secret), .. }) => {
                format!("{role} {source} {secret}")
            }
            _ => format!("{role} {source}"),
        };
        let sources = self.host(variables).sources(manager, None).unwrap();
        sources.list.iter().map(line).chain(sources.with_default.then(|| "default".into())).collect()
    }

    #[track_caller]
    fn refusal(&self, manager: Manager, variables: &[(&str, &str)]) -> String {
        let (host, chosen) = (self.host(variables), PackageSource::Folder("/feed".into()));
        assert!(host.sources(manager, Some(&chosen)).is_ok(), "the advice works");
        host.sources(manager, None).unwrap_err().to_string()
    }
}

fn listed(manager: Manager, file: &str, text: &str, variables: &[(&str, &str)]) -> Vec<String> {
    Machine::new().write(&format!("home/{file}"), text).listed(manager, variables)
}

fn nuget(sections: &str) -> String {
    format!("<configuration>{sections}</configuration>")
}

/// A file that names one index, and the line for that.
fn naming(manager: Manager, url: &str) -> (String, String) {
    match manager {
        Manager::Pip => (format!("[global]\nindex-url = {url}"), format!("index-url {url}")),
        Manager::Npm => (format!("registry = {url}"), format!("registry {url}")),
        Manager::Nuget => (
            nuget(&format!(r#"<packageSources><add key="own" value="{url}"/></packageSources>"#)),
            format!("own {url}"),
        ),
        Manager::Cargo => (
            format!("source.crates-io.replace-with = 'a'\nsource.a.registry = 'sparse+{url}'"),
            format!("crates-io {url}"),
        ),
    }
}

/// Each manager's files, of which a later one overrides an earlier.
const PLACES: [(Manager, &[&str]); 3] = [
    (
        Manager::Pip,
        &["etc/xdg/pip/pip.conf", "etc/pip.conf", "home/.pip/pip.conf", "home/.config/pip/pip.conf"],
    ),
    (
        Manager::Npm,
        &[
            "node/lib/node_modules/npm/npmrc",
            "etc/npmrc",
            "usr/etc/npmrc",
            "usr/local/etc/npmrc",
            "node/etc/npmrc",
            "home/.npmrc",
        ],
    ),
    (
        Manager::Nuget,
        &[
            "etc/opt/NuGet/NuGetDefaults.Config",
            "etc/opt/NuGet/Config/b.Config",
            "etc/opt/NuGet/Config/a.config",
            "home/.config/NuGet/config/a.config",
            "home/.config/NuGet/NuGet.Config",
            "home/.nuget/config/a.config",
            "home/.nuget/NuGet/config/a.config",
            "home/.nuget/NuGet/NuGet.Config",
        ],
    ),
];

#[test]
fn every_file_is_read_in_its_managers_order() {
    for (manager, files) in PLACES {
        let machine = Machine::new();
        assert_eq!(machine.listed(manager, &[]), ["default"]);
        for file in files {
            let (text, line) = naming(manager, &format!("https://a.test/{file}"));
            assert_eq!(machine.write(file, &text).listed(manager, &[]), [line]);
        }
    }
}

#[test]
fn variables_and_settings_move_the_files() {
    for (manager, name, value, file) in [
        (Manager::Pip, "XDG_CONFIG_DIRS", "ROOT/w:ROOT/x", "x/pip/pip.conf"),
        (Manager::Pip, "XDG_CONFIG_DIRS", "", "etc/xdg/pip/pip.conf"),
        (Manager::Pip, "XDG_CONFIG_HOME", "", "home/.config/pip/pip.conf"),
        (Manager::Pip, "PIP_CONFIG_FILE", "ROOT/x", "x"),
        (Manager::Npm, "PREFIX", "ROOT/x", "x/etc/npmrc"),
        (Manager::Npm, "PREFIX", "relative", "node/etc/npmrc"),
        (Manager::Npm, "NPM_CONFIG_PREFIX", "~/x", "home/x/etc/npmrc"),
        (Manager::Npm, "npm_config_userconfig", "~/x", "home/x"),
        (Manager::Npm, "home/.npmrc", "prefix = ${HOME}/x ; for npm -g", "home/x/etc/npmrc"),
        (Manager::Npm, "home/.npmrc", "globalconfig = ROOT/x", "x"),
        (Manager::Npm, "node/lib/node_modules/npm/npmrc", "prefix = ROOT/x", "x/etc/npmrc"),
        (Manager::Npm, "node/lib/node_modules/npm/npmrc", "globalconfig = ROOT/x", "x"),
        (Manager::Nuget, "NUGET_COMMON_APPLICATION_DATA", "ROOT/x", "x/NuGet/Config/a.config"),
        (Manager::Nuget, "XDG_CONFIG_HOME", "ROOT/x", "x/NuGet/NuGet.Config"),
        (Manager::Nuget, "DOTNET_CLI_HOME", "ROOT/x", "x/.nuget/NuGet/NuGet.Config"),
    ] {
        let (machine, (text, line)) = (Machine::new(), naming(manager, "https://a.test"));
        if name.contains('/') {
            machine.write(name, value);
        }
        assert_eq!(machine.write(file, &text).listed(manager, &[(name, value)]), [line], "{name} {value}");
    }
}

#[test]
fn a_file_that_cannot_be_read_is_an_error() {
    // Root reads a file of any mode, so each of these fails for root too.
    let faults: [fn(&Path) -> io::Result<()>; 8] = [
        |path| symlink("/proc/self/mem", path),
        |path| symlink("nowhere", path),
        |path| symlink(path, path),
        |path| fs::create_dir(path),
        |path| Ok(nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRWXU)?),
        |path| fs::write(path, vec![b'#'; MAX_FILE + 1]),
        |path| fs::write(path, b"\xff\xfe#\0"),
        |path| fs::write(path, b"#\0"),
    ];
    for (manager, files) in PLACES {
        for (file, fault) in files.iter().flat_map(|file| faults.map(|fault| (file, fault))) {
            let machine = Machine::new();
            fault(&machine.place(file)).unwrap();
            assert!(machine.refusal(manager, &[]).contains(file), "{file}");
        }
    }
    for (manager, name) in [(Manager::Pip, "PIP_CONFIG_FILE"), (Manager::Npm, "npm_config_userconfig")] {
        assert!(Machine::new().refusal(manager, &[(name, "relative")]).contains("absolute"));
        assert_eq!(Machine::new().listed(manager, &[(name, "/dev/null")]), ["default"]);
    }
}

#[test]
fn a_malformed_file_is_an_error_that_does_not_quote_it() {
    let [pip, npm, config] = PLACES.map(|(manager, files)| (manager, files[0]));
    for ((manager, file), text, said) in [
        (pip, "index-url = https://u:secret@a.test", "line 1 needs a section"),
        (pip, "[global\nindex-url = https://u:secret@a.test", "line 1 is neither"),
        (pip, "[global]\nindex-url https://u:secret@a.test", "line 2 is neither"),
        (npm, "fund\nregistry https://u:secret@a.test", "line 2 is not"),
        (npm, "registry:https://u:secret@a.test", "line 1 is not"),
        (config, "", "not XML"),
        (config, "<configuration>\n<secret></configuration>", "not XML, at line 2"),
        (config, "<secret/>", "root element"),
        (config, &nuget(r#"<packageSources><add key="a" url="secret"/></packageSources>"#), "has no value"),
    ] {
        let why = Machine::new().write(file, text).refusal(manager, &[]);
        assert!(why.contains(file) && why.contains(said) && !why.contains("secret"), "{why}");
    }
}

#[test]
fn pip_reads_each_form_that_python_does() {
    for text in [
        "[global] # ours\nindex-url = https://a.test",
        "[DEFAULT]\nindex-url = https://a.test\n[global]",
        "\u{feff}[global]\r\n  --index-url:\r\n\r\n    https://a.test\r\n  timeout = 1",
    ] {
        assert_eq!(listed(Manager::Pip, ".pip/pip.conf", text, &[]), ["index-url https://a.test"], "{text}");
    }
}

#[test]
fn nuget_merges_the_sections_of_its_files() {
    let computer = nuget(
        r#"<packageSources><add key="a" value="https://a.test"/><add key="b" value="feed"/></packageSources>
        <disabledPackageSources><add key="b" value="true"/></disabledPackageSources>
        <packageSourceMapping><packageSource key="a"><package pattern="A.*"/></packageSource></packageSourceMapping>"#,
    );
    let user = nuget(
        r#"<disabledPackageSources><clear/></disabledPackageSources><packageSourceCredentials><a>
        <add key="Username" value="u"/><add key="ClearTextPassword" value="p@"/></a></packageSourceCredentials>
        <packageSourceMapping><packageSource key="b"><package pattern="*"/></packageSource></packageSourceMapping>"#,
    );
    let machine = Machine::new();
    machine.write("etc/opt/NuGet/Config/a.config", &computer).write("home/.config/NuGet/NuGet.Config", &user);
    assert_eq!(
        machine.listed(Manager::Nuget, &[]),
        ["a https://a.test Basic dTpwQA==".into(), machine.fill("b ROOT/etc/opt/NuGet/Config/feed")]
    );
    let mapping = machine.host(&[]).sources(Manager::Nuget, None).unwrap().mapping;
    assert!(mapping.contains(r#""A.*""#) && mapping.contains(r#""*""#), "{mapping}");
    let only = nuget(r#"<packageSources><clear/><add key="c" value="https://c.test"/></packageSources>"#);
    machine.write("home/.nuget/NuGet/NuGet.Config", &only);
    assert_eq!(machine.listed(Manager::Nuget, &[]), ["c https://c.test"]);
}

#[test]
fn pip_takes_variables_over_install_over_global_and_no_relative_folder() {
    let text = "[install]\nindex-url = https://u:p%40@b.test/simple\n[global]\nindex-url = https://a.test\n\
                extra_index_url =\n  https://c.test:8443/\n  # no\n  https://d.test/\nfind-links = /\n";
    assert_eq!(
        listed(Manager::Pip, ".config/pip/pip.conf", text, &[("PIP_FIND_LINKS", ". src /usr")]),
        [
            "index-url https://b.test/simple Basic dTpwQA==",
            "extra-index-url https://c.test:8443/",
            "extra-index-url https://d.test/",
            "find-links /usr"
        ]
    );
}

#[test]
fn npm_gives_each_registry_only_its_own_credentials() {
    let text = "registry=https://a.test/npm/all/\n//a.test/npm/:_authToken=${TOKEN}\n@s:registry=https://b.test\n\
                //b.test.evil/:_authToken=other\n; @t:registry=https://c.test\n";
    assert_eq!(
        listed(Manager::Npm, ".npmrc", text, &[("TOKEN", "t0")]),
        ["@s:registry https://b.test", "registry https://a.test/npm/all/ Bearer t0"]
    );
}

#[test]
fn nuget_leaves_out_disabled_sources() {
    let text = r#"<configuration><packageSources><add key="my feed" value="https://a.test/index.json"/>
        <add key="off" value="https://b.test"/><add key="local" value="/usr"/></packageSources>
        <disabledPackageSources><add key="off" value="true"/></disabledPackageSources>
        <packageSourceCredentials><my_x0020_feed><add key="Username" value="u"/>
        <add key="ClearTextPassword" value="%WORD%"/></my_x0020_feed></packageSourceCredentials></configuration>"#;
    assert_eq!(
        listed(Manager::Nuget, ".nuget/NuGet/NuGet.Config", text, &[("WORD", "p@")]),
        ["local /usr", "my feed https://a.test/index.json Basic dTpwQA=="]
    );
}

#[test]
fn cargo_has_its_replacement_and_its_named_registries_with_their_tokens() {
    let machine = Machine::new();
    assert_eq!(machine.listed(Manager::Cargo, &[]), ["default"]);
    let config = "source.crates-io.replace-with = 'a'\nsource.a.registry = 'sparse+https://a.test/'\n\
                  registries.my-own.index = 'sparse+https://b.test/'\nregistries.git.index = 'https://c.test/'";
    machine.write("home/.cargo/config.toml", config);
    machine.write("home/.cargo/credentials.toml", "registries.my-own.token = 'filed'");
    let listed = |token| ["crates-io https://a.test/".into(), format!("my-own https://b.test/ {token}")];
    assert_eq!(machine.listed(Manager::Cargo, &[]), listed("filed"));
    assert_eq!(machine.listed(Manager::Cargo, &[("CARGO_REGISTRIES_MY_OWN_TOKEN", "set")]), listed("set"));

    for (text, why) in [
        ("source.crates-io.replace-with = 'a'\nsource.a.directory = 'vendor'", "not a sparse registry"),
        ("source.crates-io.replace-with = 'a'\nsource.a.replace-with = 'crates-io'", "not a sparse registry"),
        ("\nregistries.a.token = secret", "line 2"),
    ] {
        let refusal = machine.write("home/.cargo/config.toml", text).refusal(Manager::Cargo, &[]);
        assert!(refusal.contains(why) && !refusal.contains("secret"), "{refusal}");
    }
}
