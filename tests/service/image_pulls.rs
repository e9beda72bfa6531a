//! Each tenant's cache of images, and the pulls that fill it, in a service that has given up root.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde_json::json;

use crate::client::{Answer, Client, sh};
use crate::harness::Server;
use crate::images::{app, in_image};
use crate::support::wait_until;
use crate::test_images::http_server::{HttpServer, respond};
use crate::test_images::registry::{Auth, PASSWORD, Registry, USER};
use crate::test_images::{Image, Layer, MANIFEST};
use crate::{POLICY, both, prepared, start, tenant};

fn names(client: &Client) -> Vec<String> {
    let listed = client.get("/v1/images").json(200);
    listed["images"].as_array().unwrap().iter().map(|image| image["name"].as_str().unwrap().into()).collect()
}

/// The folders of a tenant's layers, whole or not.
fn layers(server: &Server, tenant: &str) -> usize {
    let paths = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let starts =
        |path: &std::path::Path, start: &str| path.file_name().unwrap().to_str().unwrap().starts_with(start);
    let cache = paths(server.state()).find(|path| starts(path, "images-1")).unwrap();
    paths(cache).filter(|path| path.is_dir() && starts(path, tenant)).count()
}

#[test]
fn a_tenant_pulls_with_its_own_login_and_learns_nothing_of_anothers_image() {
    let (Some(registry), Some(layout)) = (Registry::start(Auth::Htpasswd), app("secret")) else { return };
    let (image, address) = (registry.push(&layout.reference(), "private:1"), &registry.address);
    let terms = format!("images = ['{address}/*']\n");
    let login = format!("[tenants.acme.registries.'{address}']\nuser = '{USER}'\npassword_file = 'token'\n");
    let config = tenant("acme", &(terms.clone() + &login)) + &tenant("bolt", &terms);
    let mut server = prepared();
    let docker = json!({"auths": {address: {"auth": BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"))}}});
    let operators = crate::support::public_folder();
    fs::write(operators.path().join("config.json"), docker.to_string()).unwrap();
    server.write("token", "expired");
    fs::set_permissions(server.path("token"), Permissions::from_mode(0o600)).unwrap();
    let mut serve = server.serve();
    serve.env("DOCKER_CONFIG", operators.path()).args(["--log-level", "debug"]);
    server.configure(&config).launch(serve);
    let (acme, bolt) = (server.client("acme"), server.client("bolt"));

    let by_digest = format!("{address}/private@{}", layout.digest());
    let what_bolt_sees = || {
        let refusal = |image: &String| {
            let removed = bolt.delete(&format!("/v1/images?image={image}")).error(404, "not_found");
            (bolt.run(in_image(image, "cat /mark")).error(403, "permission_denied"), removed)
        };
        (names(&bolt), [&image, &by_digest].map(refusal))
    };
    let before = what_bolt_sees();
    acme.run(in_image(&image, "true")).error(403, "permission_denied");
    server.write("token", format!("\u{feff}{PASSWORD}\r\n")).reload(&config);
    for image in [&image, &by_digest] {
        assert_eq!(acme.run(in_image(image, "cat /mark")).stdout(), "secret");
    }
    assert_eq!(what_bolt_sees(), before);
    assert_eq!((names(&acme).len(), layers(&server, "bolt")), (2, 0));
    assert!(!server.log().contains(PASSWORD) && !server.log().contains("expired"));
}

#[test]
fn images_are_pulled_once_outlast_a_restart_and_are_evicted_and_removed() {
    let (Some(registry), Some(one), Some(two)) = (Registry::start(Auth::None), app("one"), app("two")) else {
        return;
    };
    let image = registry.push(&one.reference(), "app:1");
    let mut server = prepared();
    server.write("patient.toml", format!("{POLICY}[image]\ncache = '8MiB'\n"));
    let mut server = server.started(&both(&format!("images = ['{}/*']\nmax_queued = 8", registry.address)));
    let run = |client: &Client| client.open("POST", "/v1/run", in_image(&image, "cat /mark").to_string());
    let racing = ["acme", "bolt", "acme", "bolt", "acme", "acme"].map(|name| run(&server.client(name)));
    racing.into_iter().for_each(|stream| assert_eq!(Answer::read(stream).stdout(), "one"));
    let layer = format!("\"GET /v2/app/blobs/{} ", one.manifest()["layers"][0]["digest"].as_str().unwrap());
    wait_until("the registry has logged it", || registry.log().matches(&layer).count() >= 2);

    let acme = server.client("acme");
    let changed = acme.sandbox(json!({"image": image}));
    acme.exec(&changed, sh("echo saved > /tmp/file")).stdout();
    let resume = json!({"image": image, "snapshot": acme.save(&changed).id()});
    registry.push(&two.reference(), "app:1");
    server.signal(Signal::KILL);
    server.wait();
    server.launch(server.serve());
    let (acme, bolt) = (server.client("acme"), server.client("bolt"));
    let sandbox = acme.sandbox(json!({"image": image}));
    assert_eq!(
        acme.post("/v1/images", json!({"image": image, "if_missing": true})).json(200)["digest"],
        one.digest()
    );
    assert_eq!(acme.post("/v1/images", json!({"image": image})).json(200)["digest"], two.digest());
    assert_eq!([&acme, &bolt].map(|client| Answer::read(run(client)).stdout()), ["two", "one"]);
    assert_eq!(registry.log().matches(&layer).count(), 2);

    let fork = acme.post(&format!("{}/fork", acme.sandbox(resume.clone())), json!({})).id();
    assert_eq!(acme.exec(&format!("/v1/sandboxes/{fork}"), sh("cat /tmp/file /mark")).stdout(), "saved\none");
    bolt.post("/v1/sandboxes", resume).error(404, "not_found");

    acme.delete(&format!("/v1/images?image={image}")).is(204);
    assert_eq!((names(&acme), names(&bolt)), (vec![], vec![image.clone()]));
    assert_eq!(acme.exec(&sandbox, sh("cat /mark")).stdout(), "one");
    // The pool gives up its sandboxes of the image, but may be building one just then.
    wait_until("the layers are gone", || {
        bolt.post("/v1/images", json!({"image": image, "if_missing": true})).is(200);
        bolt.delete(&format!("/v1/images?image={image}")).is(204);
        layers(&server, "bolt") == 0
    });

    let large = |name: &str, mib: usize| {
        let layout = Image::from_scratch().layer(Layer::new().file(name, vec![1; mib << 20])).build();
        json!({"image": registry.push(&layout.reference(), &format!("{name}:1"))})
    };
    let pulled = ["a", "b"].map(|name| bolt.post("/v1/images", large(name, 5)).json(200));
    assert_eq!(
        (names(&bolt), layers(&server, "bolt")),
        (vec![pulled[1]["name"].as_str().unwrap().to_owned()], 1)
    );
    let refusal = bolt.post("/v1/images", large("c", 9)).error(413, "too_large").to_string();
    assert!(!refusal.contains(server.path("").to_str().unwrap()), "{refusal}");
    let missing = bolt.run(in_image(&format!("{}/missing:1", registry.address), "true"));
    assert_eq!(missing.error(400, "not_found")["field"], "image");
}

#[test]
fn stalled_pulls_are_bounded_hold_up_no_other_tenant_and_stop_when_their_clients_leave() {
    let (Some(registry), Some(layout)) = (Registry::start(Auth::None), app("one")) else { return };
    let image = registry.push(&layout.reference(), "app:1");
    let manifest = layout.manifest();
    let config = fs::read(layout.blob(&manifest["config"])).unwrap();
    let open = Arc::new(AtomicUsize::new(0));
    let stalling = HttpServer::start({
        let open = open.clone();
        move |request, stream| match request.path.rsplit('/').next().unwrap() {
            "latest" => respond(stream, 200, &[&format!("Content-Type: {MANIFEST}")], manifest.to_string()),
            "broken" => respond(stream, 500, &[], ""),
            digest if manifest["config"]["digest"] == digest => respond(stream, 200, &[], &config),
            _ => {
                stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
                open.fetch_add(1, Ordering::SeqCst);
                let _ = stream.read(&mut [0]);
                open.fetch_sub(1, Ordering::SeqCst);
            }
        }
    });
    let server = start(&both(&format!("images = ['{}/*', '{image}']\nmax_concurrent = 1", stalling.address)));
    let (acme, bolt) = (server.client("acme"), server.client("bolt"));
    let broken = acme.post("/v1/images", json!({"image": format!("{}/a:broken", stalling.address)}));
    assert!(broken.error(502, "unavailable")["message"].as_str().unwrap().contains("answered 500"));

    let named = |name| json!({"image": format!("{}/{name}", stalling.address)});
    let waiting = [
        acme.open("POST", "/v1/images", named("a").to_string()),
        acme.open("POST", "/v1/sandboxes", named("b").to_string()),
        acme.open("POST", "/v1/run", crate::client::with(sh("true"), named("c")).to_string()),
    ];
    let manifests = || stalling.requests().iter().filter(|request| request.path.ends_with("/latest")).count();
    wait_until("two pulls have begun", || manifests() == 2 && open.load(Ordering::SeqCst) > 0);
    assert_eq!(bolt.run(in_image(&image, "cat /mark")).stdout(), "one");
    acme.run(sh("true")).stdout();
    assert_eq!(manifests(), 2);

    drop(waiting);
    server.until_metric("memory_reserved_bytes", 0);
    wait_until("the downloads have stopped", || open.load(Ordering::SeqCst) == 0);
    assert_eq!(names(&acme), [""; 0]);
    assert_eq!(acme.run(in_image(&image, "cat /mark")).stdout(), "one");
}
