//! Running in images, and which images and users a tenant may choose.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::client::{EVENTS, sh, with};
use crate::harness::{self, Server};
use crate::support::{is_root, skip, wait_until};
use crate::test_images::registry::{Auth, Registry};
use crate::test_images::{Image, Layer, Layout};
use crate::{POLICY, prepared, start, tenant};

/// Busybox with the user `app`, whose workspace is `/srv/app`.
pub fn app(mark: &str) -> Option<Layout> {
    let passwd = "root:x:0:0::/root:/bin/sh\napp:x:500:500::/srv/app:/bin/sh\nother:x:501:501::/:/bin/sh\n";
    let layer = Layer::new().file("etc/passwd", passwd).file("mark", mark).folder("srv");
    let image = Image::from_busybox()?.layer(layer.owner(500, 500).folder("srv/app"));
    Some(image.config("User", "app").config("WorkingDir", "/srv/app").build())
}

pub fn in_image(image: &str, line: &str) -> Value {
    with(sh(line), json!({"image": image}))
}

/// `acme` has the policies `patient` and `rooted`.
fn with_root_policy(terms: &str) -> Server {
    let mut server = prepared();
    server.write("rooted.toml", format!("{POLICY}[image]\nallow_root = true\n"));
    server.started(&harness::tenant("acme", &format!("policies = ['patient.toml', 'rooted.toml']\n{terms}")))
}

#[test]
fn runs_and_sandboxes_go_by_their_image_and_the_audit_log_names_it() {
    let (Some(registry), Some(layout)) = (Registry::start(Auth::None), app("one")) else { return };
    let name = registry.push(&layout.reference(), "team/app:latest");
    let server = start(&tenant("acme", &format!("images = ['{}/team/*']", registry.address)));
    let (acme, short) = (server.client("acme"), name.trim_end_matches(":latest"));

    let answer = acme.run(in_image(short, "cat /mark; echo; id -un; pwd"));
    assert_eq!(answer.stdout(), "one\napp\n/srv/app\n");
    assert_eq!(answer.json(200)["enforced"]["image"], layout.digest());
    let as_other = with(in_image(short, "id -un"), json!({"user": "other"}));
    assert_eq!(acme.header(EVENTS).run(as_other).events().pop().unwrap().1["stdout"], "other\n");

    let sandbox = acme.sandbox(json!({"image": short}));
    let described = acme.get(&sandbox).json(200);
    let fields = ["image", "digest", "user", "workspace"].map(|field| described[field].clone());
    assert_eq!(fields, [&name, &layout.digest(), "app", "/srv/app"]);
    acme.send("PUT", &format!("{sandbox}/files?path=notes"), "kept").is(204);
    let answer = acme.exec(&sandbox, sh("cat /srv/app/notes"));
    assert_eq!((answer.stdout(), &answer.json(200)["enforced"]), ("kept".into(), &described["enforced"]));
    assert_eq!(acme.exec(&sandbox, in_image(short, "true")).error(400, "invalid_request")["field"], "image");

    for (line, user) in server.audit(3).iter().zip(["app", "other", "app"]) {
        assert_eq!([&line["image"], &line["digest"], &line["user"]], [&name, &layout.digest(), user]);
    }
    let on_host = acme.get(&acme.sandbox(json!({}))).json(200);
    assert!(on_host["workspace"] == "/workspace" && on_host.get("digest").is_none(), "{on_host}");

    // The registry is open to the pull, and not to the guest.
    let requests = registry.log().lines().count();
    assert_ne!(
        acme.run(in_image(short, &format!("wget -qO- http://{}/v2/", registry.address))).json(200)["exit_code"],
        0
    );
    assert_eq!(registry.log().lines().count(), requests);
}

#[test]
fn a_tenant_names_only_what_its_patterns_allow_and_no_host_path() {
    let (Some(registry), Some(layout)) = (Registry::start(Auth::None), app("one")) else { return };
    let [allowed, other_tag, other_repository] =
        ["team/app:1", "team/app:2", "team/apps:1"].map(|name| registry.push(&layout.reference(), name));
    let config = |pattern: &str| {
        tenant("acme", &format!("images = [{pattern}]"))
            + &tenant("bolt", "")
            + &tenant("core", "images = ['*']")
    };
    let mut server = start(&config(&format!("'{allowed}'")));
    let [acme, bolt, core] = ["acme", "bolt", "core"].map(|name| server.client(name));
    let requests = registry.log().lines().count();
    let by_digest = format!("{allowed}@{}", layout.digest());
    let (local, missing) = (layout.reference(), "docker-archive:/no/such/file".to_owned());
    for (client, image) in [
        (&acme, &other_tag),
        (&acme, &other_repository),
        (&acme, &by_digest),
        (&bolt, &allowed),
        // `*` names no registry, so none may be on loopback.
        (&core, &allowed),
        (&core, &local),
        (&core, &missing),
    ] {
        let named = json!({"image": image});
        for answer in [
            client.run(in_image(image, "true")),
            client.post("/v1/sandboxes", named.clone()),
            client.post("/v1/images", named),
        ] {
            assert_eq!(answer.error(403, "permission_denied")["field"], "image", "{image}");
        }
    }
    for image in ["", "A B", "a:b:c", "../image", &"a".repeat(5000)] {
        assert_eq!(core.run(in_image(image, "true")).error(400, "invalid_request")["field"], "image");
    }
    assert_eq!(registry.log().lines().count(), requests);

    let sandbox = acme.sandbox(json!({"image": allowed}));
    let on_host = acme.sandbox(json!({}));
    server.reload(&config(""));
    wait_until("the sandbox stops", || acme.get(&sandbox).status == 404);
    acme.get(&on_host).is(200);
    acme.run(in_image(&allowed, "true")).error(403, "permission_denied");
}

#[test]
fn an_image_that_names_no_user_runs_as_an_ordinary_one() {
    let (Some(registry), Some(busybox)) = (Registry::start(Auth::None), crate::test_images::busybox()) else {
        return;
    };
    let image = registry.push(&busybox, "plain:1");
    let server = start(&tenant("acme", &format!("images = ['{image}']")));
    assert_eq!(server.client("acme").run(in_image(&image, "id -un")).stdout(), "sandbox\n");
}

#[test]
fn needs_root_root_inside_comes_only_from_the_policy() {
    let (Some(registry), Some(layout)) = (Registry::start(Auth::None), app("one")) else { return };
    let image = registry.push(&layout.reference(), "app:1");
    let server = with_root_policy(&format!("images = ['{image}']"));
    let acme = server.client("acme");
    let plain = acme.sandbox(json!({"image": image}));
    let given_up = acme.sandbox(json!({"image": image, "policy": "rooted", "allow_root": false}));
    for user in ["root", "0", "00", "+0", "root:app", "0:500"] {
        let job = with(sh("true"), json!({"user": user}));
        for answer in [
            acme.run(with(job.clone(), json!({"image": image}))),
            acme.post("/v1/sandboxes", json!({"image": image, "user": user})),
            acme.exec(&plain, job.clone()),
            acme.exec(&given_up, job.clone()),
            acme.post(&format!("{plain}/processes"), job),
        ] {
            assert_eq!(answer.error(403, "permission_denied")["field"], "user", "{user}");
        }
    }
    acme.post("/v1/sandboxes", json!({"image": image, "allow_root": true})).error(403, "permission_denied");
    for answer in [
        acme.exec(&plain, with(sh("true"), json!({"user": "other"}))),
        acme.exec(&plain, with(sh("true"), json!({"user": "a\nb"}))),
        acme.run(with(in_image(&image, "true"), json!({"user": "nobody"}))),
        acme.post("/v1/sandboxes", json!({"image": image, "user": "u".repeat(257)})),
        acme.run(with(sh("true"), json!({"user": "app"}))),
    ] {
        assert_eq!(answer.error(400, "invalid_request")["field"], "user");
    }

    let as_root = json!({"image": image, "policy": "rooted", "user": "root"});
    assert_eq!(acme.run(with(sh("id -u"), as_root)).stdout(), "0\n");
    if !is_root() {
        return skip("a second user needs root");
    }
    let rooted = acme.sandbox(json!({"image": image, "policy": "rooted"}));
    assert_eq!(acme.get(&rooted).json(200)["enforced"]["root_inside"], "id_range");
    assert_eq!(acme.exec(&rooted, sh("id -un")).stdout(), "app\n");
    acme.exec(&rooted, with(sh("touch /a && chown other /a"), json!({"user": "root"}))).stdout();
    let process = acme.process(&rooted, with(sh("id -un > /a; cat /a"), json!({"user": "other"})));
    assert_eq!(acme.get(&format!("{process}?wait=100")).json(200)["result"]["stdout"], "other\n");
    wait_until("the process has its line", || {
        server.audit(0).iter().any(|line| line["route"] == "process" && line["user"] == "other")
    });
}

#[test]
fn a_policys_own_image_keeps_its_user_and_hides_its_path() {
    let (Some(registry), Some(layout)) = (Registry::start(Auth::None), app("one")) else { return };
    let image = registry.push(&layout.reference(), "app:1");
    let mut server = prepared();
    server.write("local.toml", format!("{POLICY}[image]\nname = '{}'\n", layout.reference()));
    server.write("remote.toml", format!("{POLICY}[image]\nname = '{image}'\n"));
    server.write("rooted.toml", "extends = './local.toml'\n[image]\nallow_root = true\n");
    let server =
        server.started(&harness::tenant("acme", "policies = ['local.toml', 'remote.toml', 'rooted.toml']"));
    let acme = server.client("acme");
    server.stranger().get("/readyz").is(200);
    assert_eq!(acme.run(with(in_image(&image, "cat /mark"), json!({"policy": "remote"}))).stdout(), "one");
    acme.run(in_image(&image, "true")).error(403, "permission_denied");
    for more in [json!({}), json!({"policy": "remote", "image": image})] {
        let job = with(with(sh("true"), more), json!({"user": "other"}));
        assert_eq!(acme.run(job).error(403, "permission_denied")["field"], "user");
    }

    let sandbox = acme.sandbox(json!({}));
    assert_eq!(acme.get(&sandbox).json(200)["digest"], layout.digest());
    let mut answers = vec![acme.get(&sandbox), acme.get("/v1/images")];
    answers.push(acme.run(with(sh("true"), json!({"policy": "rooted", "user": "nobody"}))));
    answers.push(acme.exec(&sandbox, json!({"language": "python", "code": ""})));
    fs::set_permissions(layout.path(), Permissions::from_mode(0o000)).unwrap();
    answers.extend([acme.run(sh("true")), acme.post("/v1/sandboxes", json!({}))]);
    fs::set_permissions(layout.path(), Permissions::from_mode(0o755)).unwrap();
    let path = layout.path().to_str().unwrap();
    // With one id, every process is root.
    let unknown_user = if is_root() { 400 } else { 200 };
    for (answer, status) in answers.iter().zip([200, 200, unknown_user, 400, 503, 503]) {
        assert!(!answer.is(status).text().contains(path), "{}", answer.text());
    }
    assert!(server.log().lines().any(|line| line.contains("ERROR") && line.contains(path)));
}

#[test]
fn needs_root_a_disk_that_is_not_in_memory_is_not_reserved_as_memory() {
    let (Some(registry), Some(layout)) = (Registry::start(Auth::None), app("one")) else { return };
    if !is_root() || !std::path::Path::new("/dev/loop-control").exists() {
        return skip("a disk in a folder needs root and loop devices");
    }
    let image = registry.push(&layout.reference(), "app:1");
    let mut server = prepared();
    let stages = "[limits.compile]\nmemory = '128MiB'\n[limits.install]\nmemory = '128MiB'\n";
    let policy =
        format!("{POLICY}disk = '8GiB'\n{stages}[image]\nname = '{image}'\ndisk_folder = './disks'\n");
    server.write("patient.toml", policy).write("disks/.keep", "");
    let server = server.started(&tenant("acme", "max_memory = '2GiB'\nmax_queued = 8"));
    let (acme, sleeper) = (server.client("acme"), crate::support::process::Sleeper::new());
    let sandbox = acme.sandbox(json!({}));
    (0..6).for_each(|_| _ = acme.process(&sandbox, sh(&sleeper)));
    // The largest limit of a stage, 1.5 times the 256 MiB that the disk counts as, and 64 MiB.
    server.until_metric("memory_reserved_bytes", (128 + 384 + 64) << 20);
}

#[test]
fn a_wrong_pattern_or_login_is_refused_by_its_key_and_shows_no_password() {
    let login = "[tenants.acme.registries.'127.0.0.1:1']\nuser = 'u'\n";
    for (terms, words) in [
        ("images = ['python']".into(), "tenants.acme.images[0]: write it in full"),
        ("images = ['oci:/images/*']".into(), "never names a path"),
        (format!("{login}password = 'hunter2'"), "password_file"),
        (format!("{login}password_file = 'missing'"), "cannot read"),
        (format!("{login}password_file = 'latin1'"), "not UTF-8"),
    ] {
        let mut server = prepared();
        let serve = server.serve();
        server
            .write("latin1", b"hunter2\xe9")
            .configure(&tenant("acme", &terms))
            .try_launch(serve)
            .unwrap_err();
        assert!(server.log().contains(words) && !server.log().contains("hunter2"), "{}", server.log());
    }
    let mut server = start(&tenant("acme", ""));
    assert_eq!(server.client("acme").get("/v1/images").json(200), json!({"images": []}));
    assert!(server.reload(&tenant("acme", "images = ['127.0.0.1:1/*']")).contains("only a restart"));
}
