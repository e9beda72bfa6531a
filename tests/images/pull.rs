//! Pulls from Debian's docker-registry, and of what skopeo writes.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::command::Cli;
use crate::images::registry::{Auth, PASSWORD, REFRESH_TOKEN, Registry, USER};
use crate::images::{ARCHITECTURE, Compression, Damage, Image, Layer, Layout};
use crate::support;

fn small(content: &str) -> Image {
    Image::from_scratch().layer(Layer::new().file("a", content))
}

fn login(registry: &Registry, password: &str) -> Value {
    json!({ "auths": { &registry.address: { "auth": STANDARD.encode(format!("{USER}:{password}")) } } })
}

#[test]
fn an_image_is_pulled_once_and_a_pull_follows_its_tag() {
    let Some((registry, image)) = Registry::start(Auth::None).zip(Image::from_busybox()) else { return };
    let layers = [Compression::Zstd, Compression::Plain]
        .map(|how| Layer::new().file(&format!("{how:?}"), "1").compressed(how));
    let layout = layers.into_iter().fold(image, Image::layer).build();
    let (cli, name) = (Cli::new(), registry.push(&layout.reference(), "team/app:1"));
    let read = |name| cli.stdout("exec", &["--image", name, "--", "cat", "/Zstd", "/Plain"]);
    assert_eq!(read(&name), "11");

    let moved = small("2").build();
    registry.push(&moved.reference(), "team/app:1");
    assert_eq!(read(&name), "11");
    assert_eq!(cli.stdout("image pull", &[&name]), format!("{name} {}\n", moved.digest()));

    let pinned = format!("{}/team/app@{}", registry.address, layout.digest());
    assert_eq!(cli.pull(&[&pinned]), layout.digest());
    cli.fails("image pull", &[&name.replace("app:1", "app:2")], "not_found", "answered 404");
    drop(registry);
    assert_eq!(read(&pinned), "11");
    cli.fails("image pull", &[&name], "unavailable", "cannot reach");
    assert_eq!(cli.listed(), [name, pinned]);
}

#[test]
fn an_index_leads_to_this_platform_or_names_those_that_it_has() {
    let Some(registry) = Registry::start(Auth::None) else { return };
    let (cli, layout) = (Cli::new(), Layout::new());
    let [attestation, other, ours] = [("unknown", "unknown"), ("linux", "s390x"), ("linux", ARCHITECTURE)]
        .map(|(os, architecture)| small("1").platform(os, architecture).write(&layout));
    let index = layout.add_index(&[
        attestation.clone(),
        other.clone(),
        layout.add_index(std::slice::from_ref(&ours)),
    ]);
    let push = |descriptor| {
        layout.tag("latest", descriptor);
        registry.push(&layout.reference(), "app:1")
    };
    assert_eq!(cli.pull(&[&push(index)]), ours["digest"]);
    assert_eq!(cli.pull(&[&format!("{}/app@{}", registry.address, layout.digest())]), ours["digest"]);
    for descriptor in [layout.add_index(&[attestation, other.clone()]), other] {
        let cause = format!("needs an image for linux/{ARCHITECTURE}, and it has only linux/s390x.");
        cli.fails("image pull", &[&push(descriptor)], "invalid_request", &cause);
    }
}

#[test]
fn what_skopeo_writes_is_read() {
    let Some(registry) = Registry::start(Auth::None).filter(|_| support::has_program("skopeo")) else {
        return;
    };
    let Some(image) = Image::from_busybox() else { return };
    let (cli, layout) = (Cli::new(), image.config("Env", json!(["A=b"])).build());
    let archive = format!("docker-archive:{}/saved.tar:app:1", cli.home().display());
    let schema_2 = format!("{}/app:1", registry.address);
    for (to, name) in [(archive.clone(), archive), (format!("docker://{schema_2}"), schema_2)] {
        let copy = ["copy", "--format=v2s2", "--dest-tls-verify=false", &layout.reference(), &to];
        let out = Command::new("skopeo").args(copy).output().unwrap();
        assert!(out.status.success(), "{out:?}");
        assert_eq!(Cli::new().stdout("exec", &["--image", &name, "--", "/bin/sh", "-c", "echo $A"]), "b\n");
    }
}

#[test]
fn a_damaged_image_is_refused_and_leaves_nothing() {
    let Some(registry) = Registry::start(Auth::None) else { return };
    let cli = Cli::new();
    for (damage, cause) in
        [(Damage::WrongDigest, "should have the digest"), (Damage::TruncatedBlob, "truncated")]
    {
        let layout = small(cause).build();
        let name = registry.push(&layout.reference(), "app:1");
        damage.apply_to(&registry.blob(layout.manifest()["layers"][0]["digest"].as_str().unwrap()));
        cli.fails("image pull", &[&name], "invalid_request", cause);
    }
    for (damage, cause) in
        [(Damage::WrongDiffId, "does not have the digest"), (Damage::TruncatedArchive, "layer 1")]
    {
        let layout = Image::from_scratch().layer(Layer::new().file("a", cause).damaged(damage)).build();
        cli.fails("image pull", &[&registry.push(&layout.reference(), "app:1")], "invalid_request", cause);
    }
    let (layout, other) = (small("1").build(), small("2").build());
    registry.push(&layout.reference(), "app:1");
    registry.push(&other.reference(), "app:2");
    std::fs::copy(registry.blob(&other.digest()), registry.blob(&layout.digest())).unwrap();
    let pinned = format!("{}/app@{}", registry.address, layout.digest());
    cli.fails("image pull", &[&pinned], "invalid_request", &format!("has {}", other.digest()));
    assert_eq!((cli.listed(), cli.stored()), (vec![], vec![]));
}

#[test]
fn a_password_comes_from_dockers_config_and_goes_over_tls() {
    let Some(registry) = Registry::with_tls(Auth::Htpasswd) else { return };
    let layout = small("1").build();
    let name = registry.push(&layout.reference(), "app:1");
    Cli::new().fails("image pull", &[&name], "permission_denied", "is not trusted");

    let cli = Cli::new().env("SSL_CERT_FILE", registry.certificate());
    cli.fails("image pull", &[&name], "permission_denied", &format!("`docker login {}`", registry.address));
    for (config, cause) in [
        (login(&registry, "hunter2"), "the credentials are wrong"),
        (json!({ "auths": "hunter2" }), "is not Docker's configuration"),
        (json!({ "credsStore": "absent" }), "docker-credential-absent cannot be run"),
    ] {
        cli.write(".docker/config.json", config.to_string());
        assert!(!cli.fails("image pull", &[&name], "permission_denied", cause).contains("hunter2"));
    }
    cli.write(
        "elsewhere/config.json",
        format!("\u{feff}{:#}", login(&registry, PASSWORD)).replace('\n', "\r\n"),
    );
    let folder = cli.home().join("elsewhere");
    assert_eq!(cli.env("DOCKER_CONFIG", folder).pull(&[&name]), layout.digest());
}

#[test]
fn a_token_comes_from_a_server_that_the_caller_allows() {
    let Some(registry) = Registry::start(Auth::Token) else { return };
    let (layout, token_server) = (small("1").build(), registry.token_server.as_ref().unwrap());
    let [public, private] = ["public:1", "private:1"].map(|name| registry.push(&layout.reference(), name));
    let helpers = tempfile::tempdir().unwrap();
    let cli = Cli::new().env("PATH", format!("{}:/usr/bin:/bin", helpers.path().display()));
    cli.fails("image pull", &[&public], "permission_denied", "--allow-private-host");
    assert_eq!(token_server.connections(), 0);

    // A helper that is missing does not keep a public image out.
    cli.write(".docker/config.json", r#"{"credsStore": "absent"}"#);
    let allow = format!("--allow-private-host={}", token_server.address);
    assert_eq!(cli.pull(&[&allow, &public]), layout.digest());
    let [request] = &token_server.requests()[..] else { panic!("one token serves the whole pull") };
    assert_eq!(request.path, "/token?service=test&scope=repository%3Apublic%3Apull");
    cli.fails("image pull", &[&allow, &private], "permission_denied", "it needs credentials");

    let answer = json!({ "Username": USER, "Secret": PASSWORD });
    let script = format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {}' ] && echo '{answer}'\n", registry.address);
    let script = cli.write("helper", script);
    std::fs::set_permissions(&script, std::fs::Permissions::from_mode(0o755)).unwrap();
    std::os::unix::fs::symlink(script, helpers.path().join("docker-credential-test")).unwrap();
    for config in [
        login(&registry, PASSWORD),
        json!({ "auths": { format!("http://{}/v2/", registry.address): { "identitytoken": REFRESH_TOKEN } } }),
        json!({ "credsStore": "absent", "credHelpers": { &registry.address: "test" } }),
    ] {
        cli.write(".docker/config.json", config.to_string());
        assert_eq!(cli.pull(&[&allow, &private]), layout.digest());
    }
    cli.write(".docker/config.json", login(&registry, "wrong").to_string());
    cli.fails("image pull", &[&allow, &private], "permission_denied", "the credentials are wrong");
}
