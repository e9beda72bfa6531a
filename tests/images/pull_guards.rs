//! Registries that misbehave. Each aims only at a canary: another listener of the test's own.

use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use crate::command::Cli;
use crate::images::http_server::{HttpServer, Request, respond};
use crate::images::registry::{PASSWORD, USER, basic_authorization};
use crate::images::{Image, Layer, Layout};

const BASIC: &str = "WWW-Authenticate: Basic realm=\"test\"";

fn layout() -> Arc<Layout> {
    Image::from_scratch().layer(Layer::new().file("a", "1")).build().into()
}

/// What a registry would send for `latest` or a digest.
pub fn content(layout: &Layout, request: &Request) -> Vec<u8> {
    let name = request.path.rsplit('/').next().unwrap();
    let digest = if name == "latest" { layout.digest() } else { name.into() };
    std::fs::read(layout.blob(&json!({ "digest": digest }))).unwrap()
}

pub fn name(registry: &HttpServer) -> String {
    format!("{}/app:latest", registry.address)
}

fn logged_in_to(registry: &HttpServer) -> Cli {
    let (cli, entry) = (Cli::new(), json!({ "username": USER, "password": PASSWORD }));
    cli.write(".docker/config.json", json!({ "auths": { registry.address.to_string(): entry } }).to_string());
    cli
}

fn redirect(stream: &mut TcpStream, to: &str) {
    respond(stream, 307, &[&format!("Location: {to}")], "");
}

#[test]
fn a_redirect_or_a_token_realm_cannot_aim_the_host_at_another_address() {
    let (cli, canary) = (Cli::new(), HttpServer::start(|_, stream| respond(stream, 404, &[], "")));
    let port = canary.address.port();
    for origin in ["http://127.0.0.1", "https://127.0.0.1", "http://localhost", "http://[::ffff:127.0.0.1]"] {
        let realm = format!("WWW-Authenticate: Bearer realm=\"{origin}:{port}/\"");
        for (status, header) in [(302, format!("Location: {origin}:{port}/")), (401, realm)] {
            let registry = HttpServer::start(move |_, stream| respond(stream, status, &[&header], ""));
            cli.fails("image pull", &[&name(&registry)], "permission_denied", "refused a connection to");
        }
    }
    assert_eq!(canary.connections(), 0);
}

#[test]
fn a_layers_own_urls_are_never_followed() {
    let (layout, canary) = (layout(), HttpServer::start(|_, stream| respond(stream, 404, &[], "")));
    let mut manifest = layout.manifest();
    manifest["layers"][0]["urls"] = json!([format!("http://{}/layer", canary.address)]);
    layout.tag("latest", layout.add_json(&manifest));
    let layer = manifest["layers"][0]["digest"].as_str().unwrap().to_owned();
    let registry = HttpServer::start(move |request, stream| {
        respond(
            stream,
            if request.path.ends_with(&layer) { 404 } else { 200 },
            &[],
            content(&layout, request),
        );
    });
    let allow = format!("--allow-private-host={}", canary.address);
    Cli::new().fails("image pull", &[&allow, &name(&registry)], "not_found", "cannot pull layer 1");
    assert_eq!(canary.connections(), 0);
}

#[test]
fn credentials_do_not_cross_a_redirect() {
    let layout = layout();
    let digest = layout.digest();
    let storage = HttpServer::start(move |request, stream| match request.path.contains("/app/") {
        true => respond(stream, 200, &[], content(&layout, request)),
        false => respond(
            stream,
            401,
            &[&format!("WWW-Authenticate: Bearer realm=\"http://{}/\"", request.header("host").unwrap())],
            "",
        ),
    });
    let address = storage.address;
    let registry = HttpServer::start(move |request, stream| {
        match request.header("authorization") == Some(&basic_authorization())
            || request.path.contains("/other/")
        {
            true => redirect(stream, &format!("http://{address}{}", request.path)),
            false => respond(stream, 401, &[BASIC], ""),
        }
    });
    let (cli, allow) = (logged_in_to(&registry), format!("--allow-private-host={address}"));
    assert_eq!(cli.pull(&[&allow, &name(&registry)]), digest);
    cli.fails("image pull", &[&allow, &format!("{}/other", registry.address)], "unavailable", "answered 401");
    let requests = storage.requests();
    assert!(
        requests.len() == 4 && requests.iter().all(|request| request.header("authorization").is_none()),
        "{requests:?}"
    );
}

#[test]
fn a_token_that_expires_during_a_pull_is_replaced() {
    let (layout, current) = (layout(), AtomicUsize::new(0));
    let digest = layout.digest();
    let registry = HttpServer::start(move |request, stream| {
        let token = current.load(Ordering::SeqCst).to_string();
        if request.path.starts_with("/token") {
            respond(stream, 200, &[], json!({ "token": token }).to_string());
        } else if request.header("authorization") == Some(&format!("Bearer {token}")) {
            current.fetch_add(1, Ordering::SeqCst);
            respond(stream, 200, &[], content(&layout, request));
        } else {
            let realm = format!(
                "WWW-Authenticate: Bearer realm=\"http://{}/token\"",
                request.header("host").unwrap()
            );
            respond(stream, 401, &[&realm], "");
        }
    });
    assert_eq!(Cli::new().pull(&[&name(&registry)]), digest);
}

#[test]
fn a_bad_answer_is_refused_with_its_cause() {
    fn token(request: &Request, stream: &mut TcpStream, body: &[u8]) {
        let realm =
            format!("WWW-Authenticate: Bearer realm=\"http://{}/token\"", request.header("host").unwrap());
        respond(stream, if request.path.starts_with("/token") { 200 } else { 401 }, &[&realm], body);
    }
    type Answer = fn(&Request, &mut TcpStream);
    let cases: [(Answer, &str, &str); 9] = [
        (
            |_, stream| respond(stream, 429, &["Retry-After: 30"], ""),
            "unavailable",
            "rate limit for pulls. Try again in 30 s",
        ),
        (|_, stream| respond(stream, 503, &[], PASSWORD), "unavailable", "answered 503"),
        (|_, stream| respond(stream, 200, &[], "<html>"), "invalid_request", "cannot read its manifest"),
        (|_, stream| respond(stream, 200, &[], vec![b' '; 5 << 20]), "too_large", "manifest is over 4 MiB"),
        (
            |request, stream| token(request, stream, &vec![b' '; 1 << 20]),
            "unavailable",
            "token of over 256 KiB",
        ),
        (
            |request, stream| token(request, stream, br#"{"token": "a\r\nb: c"}"#),
            "unavailable",
            "sent no token",
        ),
        (|_, stream| redirect(stream, "again"), "unavailable", "8 redirects"),
        (|_, stream| redirect(stream, "file:///nonexistent"), "unavailable", "bad URL"),
        (|_, _| (), "unavailable", "no HTTP answer"),
    ];
    for (answer, code, cause) in cases {
        let registry = HttpServer::start(answer);
        assert!(
            !logged_in_to(&registry).fails("image pull", &[&name(&registry)], code, cause).contains(PASSWORD)
        );
    }
}
