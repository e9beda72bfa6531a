use super::*;

/// Each source as one line, from a home with one file, and variables.
fn listed(manager: Manager, file: &str, text: &str, variables: &[(&str, &str)]) -> Vec<String> {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join(file);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
    let fixed = [("HOME", home.path().to_str().unwrap()), ("npm_config_globalconfig", "/dev/null")];
    let host = Host(fixed.iter().chain(variables).map(|(a, b)| (a.to_string(), b.to_string())).collect());
    let line = |(role, source): &(String, Source)| match source {
        Source::Index(Index { authorization: Some(secret), .. }) => format!("{role} {source} {secret}"),
        _ => format!("{role} {source}"),
    };
    host.sources(manager, None).unwrap().list.iter().map(line).collect()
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
